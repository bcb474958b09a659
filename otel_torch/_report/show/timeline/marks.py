"""When each finding's trouble took place."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from otel_torch._diagnosis.catalog import is_fatal, is_only_costly
from otel_torch._diagnosis.finding import Finding
from otel_torch._diagnosis.model.compile_log import Tally
from otel_torch._diagnosis.model.kept import LAST_STEPS
from otel_torch._diagnosis.model.process import COMPILE, ROUTINE, Process, category
from otel_torch._diagnosis.model.stalls import Stall
from otel_torch._diagnosis.model.table import users_line
from otel_torch._diagnosis.model.telemetry import Span
from otel_torch._report.show.timeline.attempt import Attempt, Extent
from otel_torch._report.show.timeline.bars import EXIT, VICTIM, Bar
from otel_torch._schema import names


class Mark(NamedTuple):
    extents: list[Extent]  # Never empty, and in order.
    span: Span | None  # The one that shows it best.
    view: Extent | None = None  # What to look at, where the surroundings of that span do not say enough.


def mark_of(attempt: Attempt, place: int) -> Mark:
    finding, span = attempt.findings[place], attempt.span_of[place]
    stall = next((stall for stall in attempt.job.stalls if stall.span is span), None)
    if is_fatal(finding) and stall is None:
        return _crash(attempt, finding, span)
    if is_fatal(finding):
        return Mark([(attempt.whole[1], attempt.whole[1])], span)
    if stall is not None:
        return Mark([stall_extent(attempt, each) for each in _like(stall, attempt)], span)
    if finding.kind == "restart" and attempt.previous is not None:
        last_step = attempt.previous.training[1] if attempt.previous.job.steps else attempt.previous.whole[0]
        extent = last_step, attempt.training[0] if attempt.job.steps else attempt.whole[1]
        return Mark([extent], span, extent)
    if finding.kind == "slow_start":
        return Mark([(attempt.whole[0], attempt.training[0])], span)
    if extents := sorted(_slow_steps(attempt, finding)):
        return Mark(extents, span, None if span else extents[0])
    if span is None or category(span) in ROUTINE:  # It goes on in step after step.
        return Mark([attempt.training], span)
    process = attempt.owner_of(span)
    if not is_only_costly(finding):  # From then on, the job did not learn.
        began = attempt.steps[process].end_of(span.attributes.get(names.STEP_NUMBER, 1) - 1)
        return Mark([attempt.extent(process, min(span.start, began), process.end)], span)
    return Mark(sorted(attempt.extent(process, *each) for each in _repeats(process, span, finding)), span)


def stall_extent(attempt: Attempt, stall: Stall) -> Extent:
    span, reporter = stall.span, stall.reporter
    end = span.start + round(stall.seconds * 1e9)
    # The span ends with the verdict, but the job stayed stuck.
    if span.error and not stall.recovered and span in reporter.stalls[-1:]:
        end = max(end, reporter.end)
    return attempt.extent(reporter, span.start, end)


def _like(stall: Stall, attempt: Attempt) -> list[Stall]:
    def key(each: Stall) -> object:
        return each.kind, each.culprits, _place(each.span)

    return sorted((each for each in attempt.job.stalls if key(each) == key(stall)), key=lambda each: each.span.start)


def _place(span: Span) -> tuple[str | None, int | None]:
    return span.attributes.get(names.CODE_FILE), span.attributes.get(names.CODE_LINE)


def _crash(attempt: Attempt, finding: Finding, span: Span | None) -> Mark:
    """In view are the last steps of each rank, the error, and the ranks that it took down."""
    endings: list[tuple[Process, Bar]] = [
        (process, bar) for process, bars in attempt.bars.items() for bar in bars if bar.kind in (EXIT, VICTIM)
    ]
    failed = [(process, bar) for process, bar in endings if bar.span.error] or endings
    if not failed:
        return Mark([(attempt.whole[1], attempt.whole[1])], span)
    # A rank can have left with no error, while the others still needed it.
    own = [pair for pair in endings if pair[1].span is span]
    own = own or [pair for pair in endings if pair[0].rank == finding.rank and pair[1].span.error]
    process, bar = (own or sorted(failed, key=lambda pair: pair[1].kind == VICTIM))[0]
    extent = attempt.extent(process, bar.span.start, bar.span.end)
    lead_ups = [
        attempt.micros(each, steps.end_of(steps.numbers[-1] - LAST_STEPS))
        for each, steps in attempt.steps.items()
        if steps.numbers
    ]
    start = min(*lead_ups, extent[0]) if lead_ups else attempt.whole[0]
    end = max(extent[1], *(attempt.micros(each, its.span.end) for each, its in failed))
    return Mark([extent], bar.span, (start, end))


def _slow_steps(attempt: Attempt, finding: Finding) -> Iterator[Extent]:
    """For a finding that counts one line's slow steps. A step with no sample is among them if it keeps the beat."""
    if finding.kind not in ("slow_steps", "overhead") or not finding.count or finding.cause == "checkpoint":
        return
    place, period = (finding.file, finding.line), int((finding.figures or {}).get("period", 0))

    def at_the_line(process: Process) -> dict[int, float]:
        lines = ((step, users_line(step.stack)) for step in process.profile.slow_steps)
        return {step.number: step.excess for step, line in lines if line and line[:2] == place}

    ranks = {finding.rank} if finding.rank is not None else set(finding.ranks or ())
    found = {process: at_the_line(process) for process in attempt.job.processes if not ranks or process.rank in ranks}
    process = max(found, key=lambda each: sum(found[each].values()), default=attempt.leader)
    excess, steps = found.get(process, {}), attempt.steps[process]
    if excess and period:
        beat = max(excess, key=excess.__getitem__) % period
        unseen = (step for step in process.profile.slow_steps if not step.stack and step.number % period == beat)
        excess = {step.number: step.excess for step in unseen} | excess
    for number in sorted(excess, key=lambda number: -excess[number])[: finding.count]:
        yield attempt.extent(process, *steps.extent(number))


def _repeats(process: Process, span: Span, finding: Finding) -> list[tuple[float, float]]:
    """The span, and the others that the finding counts with it."""
    log = process.compiles
    tallies: Iterable[Tally] = (
        log.recompiles.values()
        if finding.kind == "recompile"
        else (*log.bypasses.values(), *log.recordings.values(), *log.cuda_graph_skips.values(), *log.tunings.values())
    )
    if finding.count != 1 and (tally := next((each for each in tallies if span.start in each.starts), None)):
        return [(start, start + seconds * 1e9) for start, seconds in zip(tally.starts, tally.durations, strict=True)]
    alike = {
        each.span_id: each
        for each in (span, *process.checkpoints, *process.waits, *process.landmarks)
        if each is span or (category(each) != COMPILE and _likeness(each) == _likeness(span))
    }
    return [(each.start, each.end) for each in alike.values()]


def _likeness(span: Span) -> object:
    return span.name, _place(span), span.attributes.get(names.BREAK_TYPE)
