"""What there is to draw of one process: its spans, and stand-ins for the steps and the ending that have none."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from otel_torch._base import wording
from otel_torch._diagnosis.model.endings import Ending
from otel_torch._diagnosis.model.process import BOOKKEEPING, STEP, Process, category
from otel_torch._diagnosis.model.stalls import Stall
from otel_torch._diagnosis.model.step_times import StepTimes
from otel_torch._diagnosis.model.telemetry import Attributes, Span
from otel_torch._schema import names

EXIT = names.EXIT_SPAN.category
# The kinds of bar that are no category of span.
SLOW_STEP, SUMMED_STEPS, SOME_SLOW, VICTIM = "slow_step", "summed_steps", "summed_with_slow_steps", "victim"
# Few and telling, so they are drawn even where the sample of a large job has no room for them.
_ALWAYS_DRAWN = (names.STALL_SPAN.category, names.RECOVERED_SPAN.category, EXIT)


class Bar(NamedTuple):
    span: Span
    kind: str
    label: str
    is_stand_in: bool = False  # The job made no such span.


def sampled_spans(process: Process) -> Iterator[Span]:
    for trace in process.traces:
        yield from trace.spans.values()
    yield from process.landmarks


def known_spans(process: Process, stalls: Iterable[Stall]) -> dict[str, Span]:
    """By id, every span that the report still has of a process."""
    log = process.compiles
    examples = [tally.example for tally in (*log.by_outcome.values(), *log.recompiles.values())]
    examples += [found.example for found in log.breaks.values()]
    rare = [span for declared in names.SPANS for span in process.spans(declared)]
    startup = [process.startup] if process.startup else []
    spans = (*sampled_spans(process), *examples, *rare, *startup, *process.waits, *process.setup, *process.checkpoints)
    # A stall that only a status tells of has that status's id, and takes its place.
    stalled = [stall.span for stall in stalls if stall.reporter is process]
    return {span.span_id: span for span in (*spans, *stalled) if category(span) not in BOOKKEEPING}


def of_spans(
    process: Process, known: dict[str, Span], steps: StepTimes, wanted: Collection[str], is_victim: bool
) -> Iterator[Bar]:
    """The spans with the `wanted` ids are among them even if they were not sampled."""
    sampled = {span.span_id for span in sampled_spans(process)}
    for span_id, span in known.items():
        kind = category(span)
        if span_id in sampled or span_id in wanted or kind in _ALWAYS_DRAWN:
            if kind == STEP and span.attributes.get(names.STEP_NUMBER) in steps.excess:
                kind = SLOW_STEP
            elif kind == EXIT and is_victim and span.error and span.name == names.EXIT_SPAN.name:
                kind = VICTIM
            is_whole_run = span is process.startup and not process.steps
            yield Bar(span, kind, "startup, which no step ended" if is_whole_run else _label(span, kind))


def _label(span: Span, kind: str) -> str:
    declared, get = names.span_type(span.name, span.attributes), span.attributes.get
    if declared is names.STEP_SPAN and names.STEP_NUMBER in span.attributes:
        return f"step {get(names.STEP_NUMBER)}"
    if declared in (names.UNFINISHED_STEP_SPAN, names.STARTUP_SPAN):
        return declared.name
    if declared is names.EXIT_SPAN and span.error:
        error = get(names.ERROR_TYPE) or get(names.EXIT_KIND) or span.name
        return f"taken down: {error}" if kind == VICTIM else str(error)
    return "stalled, then recovered" if declared is names.RECOVERED_SPAN else span.name


def of_steps_without_spans(process: Process, steps: StepTimes, most_slow: int) -> Iterator[Bar]:
    """A bar for each of the slowest and of the last steps, and one for each run of the others."""
    unkept = [number for number in steps.excess if number in steps.numbers and number not in steps.kept]
    slow = sorted(unkept, key=lambda number: -steps.excess[number])[:most_slow]
    last = process.steps
    for number in slow:
        yield _slow_step(steps, number, f"step {number}" if number <= last else "after the last step")
    told = [number for number in steps.last if number in steps.numbers and number not in (*slow, *steps.kept)]
    for number in told:
        facts = {"note": "The process was killed before it made a span of this step. Its status file has the time."}
        yield _stand_in(STEP, f"step {number}", *steps.extent(number), facts)
    first = steps.numbers.start
    for number in sorted({*slow, *told, *(each for each in steps.kept if each in steps.numbers), steps.numbers.stop}):
        if first < number:
            yield _summed_steps(steps, first, number - 1)
        first = number + 1


def _slow_step(steps: StepTimes, number: int, label: str) -> Bar:
    facts: Attributes = {"beyond the usual step": wording.duration(steps.excess[number])}
    if line := steps.lines.get(number):
        facts |= {names.CODE_FUNCTION: line.function, names.CODE_FILE: line.file, names.CODE_LINE: line.line}
    facts["note"] = "It was timed, but not kept as a span. Its start is estimated from the steps around it."
    return _stand_in(SLOW_STEP, label, *steps.extent(number), facts)


def _summed_steps(steps: StepTimes, first: int, last: int) -> Bar:
    start, end = steps.end_of(first - 1), steps.end_of(last)
    facts = {
        "mean step": wording.duration((end - start) / 1e9 / (last - first + 1)),
        "note": "Only the sum of these steps is known. The job kept no span of them, or this report had no room.",
    }
    label = f"steps {first}-{last}" if first < last else f"step {first}"
    if slow := steps.count_slow(first, last):  # They found no room, and must not seem to have stopped.
        return _stand_in(SOME_SLOW, f"{label}, {slow:,} slow", start, end, facts)
    return _stand_in(SUMMED_STEPS, label, start, end, facts)


def of_a_silent_ending(ending: Ending, is_victim: bool) -> Iterator[Bar]:
    """A process that is killed makes no `exit` span. The bar is where it was last heard of."""
    if ending.outcome not in ("failed", "killed") or (ending.exit is not None and ending.exit.error):
        return
    code = ending.code or 0
    how = f"killed by {names.ended_by(code)}" if code < 0 else names.ended_by(code) if code else "died without a word"
    told = (names.STEP_NUMBER, names.STATUS_ACTIVITY, names.CODE_FUNCTION, names.CODE_FILE, names.CODE_LINE)
    facts = {
        key: ending.last_status[key] for key in told if ending.last_status.get(key) not in (None, names.Doing.PYTHON)
    }
    facts["note"] = "The process could not report its end. This is when and where it was last seen."
    end = ending.process.end
    bar = _stand_in(VICTIM if is_victim else EXIT, f"taken down: {how}" if is_victim else how, end, end, facts)
    bar.span.error = True
    yield bar


def _stand_in(kind: str, label: str, start: int, end: int, facts: Attributes) -> Bar:
    return Bar(Span(label, "", "", "", start, end, facts, False, (), kind), kind, label, is_stand_in=True)
