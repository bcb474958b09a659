"""Steps that take far longer than the usual one, by the line that took the time."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise

from otel_torch._base import wording
from otel_torch._base.wording import counted, duration
from otel_torch._schema import names
from otel_torch.report import profile
from otel_torch.report.findings import slowdowns, stalls
from otel_torch.report.findings.finding import Finding, once_per_job
from otel_torch.report.histogram import Histogram
from otel_torch.report.job import Job
from otel_torch.report.process import Process
from otel_torch.report.profile import Frame, SlowStep

MIN_SECONDS = 1.0
MIN_SHARE = 0.05
ONCE_SECONDS = 5.0  # A step that was slow only once is worth a finding from this excess.
LONG_EXCESS = 0.25
RARE_SHARE = 0.1
CHECKPOINT_SECONDS = 2.0
CHECKPOINT_ONCE_SECONDS = 60.0  # In a short run, any one checkpoint is a large share.
CHECKPOINT_SHARE = 0.1
GC_SECONDS = 3.0
GC_SHARE = 0.2

_ADVICE = (
    "Do this less often, make it faster, or hand it to a background thread. If the pause is meant, wrap it in "
    "otel_torch.lease()."
)
_CHECKPOINT_ADVICE = {
    names.CheckpointOperation.SAVE: (
        "Save less often, save to a faster disk, or save in the background, as torch.distributed.checkpoint.async_save "
        "does."
    ),
    names.CheckpointOperation.LOAD: "Load it once before the loop, or load it in a DataLoader's workers.",
}
_GC_ADVICE = "Call gc.freeze() once the model and the data are set up, so that Python's collector passes over them."

_Keyed = Iterator[tuple[Hashable, Finding]]


def find(job: Job) -> Iterator[Finding]:
    """Some steps take far longer than the usual one: twice as long, and 20 ms more.

    The cost is their excess. With the `cause` `python`, one of your lines took that time, and it adds up to 1 s and a
    twentieth of the training. Evaluation, a larger batch, a wait for another rank and a pause under `lease()` do not
    count. Nor does what a busy machine explains: the steps must come at a period, take a quarter of a second more, or
    be on a line that usual steps hardly run. Garbage collection counts from 3 s and a fifth of the training. With the
    `cause` `checkpoint`, saves or loads between steps take 2 s and a tenth of the training. If they all follow the same
    step, they are one checkpoint, which counts from a minute. `figures` has the `period`.
    """
    # Steps count as slow until the usual step has caught up with a slowdown, and a stall makes its step slow too.
    stalled = list(stalls.find(job))
    explained = {(finding.file, finding.line) for finding in (*slowdowns.find(job), *stalled)}
    for finding in once_per_job(job, _by_line):
        if (finding.file, finding.line) not in explained and not _is_a_stall(finding, stalled):
            yield finding
    yield from once_per_job(job, _checkpoints)
    yield from _garbage(job)


def _is_a_stall(finding: Finding, stalled: Sequence[Finding]) -> bool:
    """After a call that kept the GIL, the sampler may get its turn only when the thread is on a later line."""
    return finding.count == 1 and any(
        finding.rank in (stall.ranks or (None,)) and abs(stall.seconds - finding.seconds) < finding.seconds / 4
        for stall in stalled
    )


def _by_line(process: Process) -> _Keyed:
    windows = process.profile.windows
    usual = profile.usual_step(windows) or 0.0
    usual_shares = profile.by_line(profile.shares(windows).items())
    waited = process.profile.total(names.CPU_TRAINER_WAITED)
    for line, steps in _grouped(process.profile.slow_steps).items():
        seconds = sum(step.excess for step in steps)
        if seconds < max(MIN_SECONDS if len(steps) > 1 else ONCE_SECONDS, MIN_SHARE * process.profile.seconds):
            continue
        period, typical = period_of([step.number for step in steps]), _typical(steps)
        rare = usual_shares.get(line, 0.0) < RARE_SHARE
        long = typical >= LONG_EXCESS and (rare or typical >= 4 * usual or waited < seconds / 3)
        if not (period or long or (rare and waited < seconds / 2)):
            continue
        which = f"Every {wording.ordinal(period)} step takes" if period else f"{counted(len(steps), 'step')} took"
        summary = (
            f"{which} {duration(seconds / len(steps))} longer than the usual {duration(usual)}, in `{line.function}`: "
            f"{duration(seconds)} in all."
        )
        place = profile.deeper_place(line, ((step.stack, step.excess) for step in steps))
        numbers = ", ".join(str(step.number) for step in steps[:6]) + (", …" if len(steps) > 6 else "")
        yield (
            line,
            Finding(
                "slow_steps",
                summary,
                seconds,
                _ADVICE,
                cause="python",
                function=line.function,
                file=line.file,
                line=line.line,
                count=len(steps),
                evidence=f"Steps {numbers}" + (f"\nThe time lies in {place}" if place else ""),
                figures={"period": period} if period else None,
                span_id=_span_of(process, steps),
            ),
        )


def _grouped(slow_steps: Sequence[SlowStep]) -> dict[Frame, list[SlowStep]]:
    by_line: dict[Frame | None, list[SlowStep]] = defaultdict(list)
    for step in slow_steps:
        by_line[profile.users_line(step.stack)].append(step)
    unseen = by_line.pop(None, [])
    grouped = {}
    for line, steps in by_line.items():
        assert line is not None
        typical = _typical(steps)
        # A step shorter than the sampler's period may have no sample. It is this line's if it keeps the same beat.
        alike = [step for step in unseen if typical / 2 <= step.excess <= min(2 * typical, LONG_EXCESS)]
        if len(steps) >= len(alike) / 4 and (period := period_of([step.number for step in (*steps, *alike)])):
            ((beat, _),) = Counter(step.number % period for step in steps).most_common(1)
            steps = steps + [step for step in alike if step.number % period == beat]
            unseen = [step for step in unseen if step.number % period != beat]
        # The far shorter ones are noise that happened to be on the same line.
        grouped[line] = sorted(step for step in steps if step.excess >= typical / 5)
    return grouped


def _typical(steps: Sequence[SlowStep]) -> float:
    return profile.weighted_median([(step.excess, step.excess) for step in steps]) or 0.0


def period_of(numbers: Sequence[int]) -> int | None:
    """The gap between step numbers, if most gaps are the same."""
    gaps = Counter(later - earlier for earlier, later in pairwise(sorted(set(numbers))))
    if not gaps:
        return None
    ((gap, count),) = gaps.most_common(1)
    return gap if gap > 1 and count >= max(2, 0.6 * gaps.total()) else None


def _span_of(process: Process, steps: Sequence[SlowStep]) -> str | None:
    numbers = {step.number for step in steps}
    kept = (span for span in process.landmarks if names.STEP_KEPT_BECAUSE in span.attributes)
    return next((span.span_id for span in kept if span.attributes.get(names.STEP_NUMBER) in numbers), None)


def _checkpoints(process: Process) -> _Keyed:
    training = process.histogram(names.STEP_DURATION).total or process.profile.seconds
    for operation, advice in _CHECKPOINT_ADVICE.items():
        spans = [span for span in process.checkpoints if span.attributes.get(names.CHECKPOINT_OPERATION) == operation]
        felt = [span for span in spans if not span.attributes.get(names.CHECKPOINT_BACKGROUND)]
        between = [span for span in felt if 0 < span.attributes.get(names.STEP_NUMBER, 0) < process.steps]
        # Spans are rate-limited, and the histogram is not.
        in_all = process.by(names.CHECKPOINT_DURATION, names.CHECKPOINT_OPERATION).get(operation, Histogram())
        count = len(between) + max(in_all.count - len(felt), 0)
        seconds = sum(span.seconds for span in between) + max(in_all.total - sum(span.seconds for span in felt), 0.0)
        after_steps = {span.attributes.get(names.STEP_NUMBER, 0) for span in felt} - {0}
        least = CHECKPOINT_SECONDS if len(after_steps) > 1 else CHECKPOINT_ONCE_SECONDS
        if not between or seconds < max(least, CHECKPOINT_SHARE * training):
            continue
        longest = max(between, key=lambda span: span.seconds)
        get, period = longest.attributes.get, period_of([span.attributes[names.STEP_NUMBER] for span in between])
        size = get(names.CHECKPOINT_BYTES)
        speed = (
            f" for {wording.size(size)}, {wording.size(size / longest.seconds)}/s" if size and longest.seconds else ""
        )
        beat = f", after every {wording.ordinal(period)} step," if period else ""
        summary = (
            f"{counted(count, f'checkpoint {operation}')}{beat} "
            f"took {duration(seconds)}, {min(seconds / (training or seconds), 1):.0%} of the training."
        )
        yield (
            operation,
            Finding(
                "slow_steps",
                summary,
                seconds,
                advice,
                cause="checkpoint",
                function=get(names.CODE_FUNCTION),
                file=get(names.CODE_FILE),
                line=get(names.CODE_LINE),
                count=count,
                evidence=f"The longest, through {get(names.CHECKPOINT_API)}, took {duration(longest.seconds)}{speed}",
                figures={"period": period} if period else None,
                span_id=longest.span_id,
            ),
        )


def _garbage(job: Job) -> Iterator[Finding]:
    """Where every rank has it. One rank that collects more than the others is a straggler."""

    def lost(process: Process) -> float:
        collecting = process.seconds_after_startup(names.GC_DURATION, names.GC_SPAN.name)
        unexplained = sum(step.excess for step in process.profile.slow_steps)
        return min(collecting, process.books.get(names.Use.SLOW_STEPS, 0.0) - unexplained)

    least = min(job.processes, key=lost)
    if lost(least) >= max(GC_SECONDS, GC_SHARE * least.profile.seconds):
        summary = f"Python's garbage collector paused the training for {duration(lost(least))}."
        yield Finding("slow_steps", summary, lost(least), _GC_ADVICE, cause="python")
