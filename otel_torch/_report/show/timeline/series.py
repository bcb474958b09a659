"""An attempt's step duration, uses of time, memory and loss over time, from the windows of its table of time."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from otel_torch._diagnosis.finding import Finding
from otel_torch._diagnosis.model import ledger
from otel_torch._diagnosis.model.process import Process
from otel_torch._diagnosis.model.profile import Window
from otel_torch._diagnosis.model.table import Frame, Row, total
from otel_torch._report.show.timeline.attempt import Attempt, Extent
from otel_torch._report.show.timeline.marks import mark_of, stall_extent
from otel_torch._schema import names
from otel_torch._schema.names import Part, Resource, Stage, Use

MAX_RANKS = 32  # Besides those that findings name. The ranks of a job wait for each other, so a few speak for all.
MEMORY = {Resource.HOST: "memory", Resource.DEVICE: "GPU memory"}
_PAUSES = {Part.COMPILE: Use.COMPILE, Part.INPUT: Use.INPUT, Part.CHECKPOINT: Use.CHECKPOINT}
_STAGES = {Stage.STARTUP: Use.STARTUP, Stage.EVALUATION: Use.OTHER, Stage.PAUSED: Use.OTHER}


class Stretch(NamedTuple):
    """Some steps in a row. The durations leave out those of `slow_steps`."""

    extent: Extent
    first: int
    last: int
    usual: float
    longest: float


class SlowStep(NamedTuple):
    extent: Extent
    number: int
    process: Process
    line: Frame | None


class Column(NamedTuple):
    extent: Extent
    shares: dict[str, float]  # By use. They add up to 1.


def stretches(attempt: Attempt) -> Iterator[Stretch]:
    """A window each. After the last window, as in a job that was killed, there are only kept steps and sums."""
    process, steps = attempt.leader, attempt.steps[attempt.leader]
    windows = [window for window in process.profile.windows if window.steps]
    for window in windows:
        last = window.facts.get(names.STEP_NUMBER, window.steps)
        first = last - window.steps + 1
        usual = window.usual or (window.seconds - window.slow_seconds) / window.steps
        slow = sum(first <= number <= last for number in steps.excess)
        yield Stretch(
            attempt.extent(process, window.start, window.end), first, last, usual, max(_longest(window, slow), usual)
        )
    # Step 1 is only the first update.
    done = max(1, steps.numbers.start - 1, *(window.facts.get(names.STEP_NUMBER, 0) for window in windows))
    alone = {*steps.kept, *steps.excess}
    edges = {done, steps.numbers.stop - 1, *alone, *(number - 1 for number in alone)}
    for before, last in pairwise(sorted(edge for edge in edges if done <= edge < steps.numbers.stop)):
        start, end = steps.extent(before + 1)[0], steps.extent(last)[1]
        if last not in steps.excess:
            mean = (end - start) / 1e9 / (last - before)
            yield Stretch(attempt.extent(process, start, end), before + 1, last, mean, mean)


def _longest(window: Window, but_for: int) -> float:
    for seconds, count in sorted(window.durations.items(), reverse=True):
        if (but_for := but_for - count) < 0:
            return seconds
    return 0.0


def slow_steps(attempt: Attempt) -> list[SlowStep]:
    """Each once, on a rank that knows the line if there is one. The others were slow because they waited for it."""
    found: dict[int, Process] = {}
    for process in _some_processes(attempt):
        steps = attempt.steps[process]
        for number in (number for number in steps.excess if number in steps.numbers):
            if number not in found or (number in steps.lines and number not in attempt.steps[found[number]].lines):
                found[number] = process
    return [
        SlowStep(attempt.extent(process, *steps.extent(number)), number, process, steps.lines.get(number))
        for number, process in sorted(found.items())
        for steps in [attempt.steps[process]]
    ]


def _some_processes(attempt: Attempt) -> list[Process]:
    processes, named = attempt.job.processes, {finding.rank for finding in attempt.findings.values()}
    spread = processes[:: len(processes) // (MAX_RANKS + 1) + 1]
    return list(dict.fromkeys((attempt.leader, *spread, *(each for each in processes if each.rank in named - {None}))))


def step_durations(attempt: Attempt) -> list[tuple[int, float]]:
    """One curve of the usual and the slow steps: each time at which it changes, and its seconds from then on."""
    usual, slow = list(stretches(attempt)), [step.extent for step in slow_steps(attempt)]
    starts = [each.extent[0] for each in usual]
    points = {each.extent[0]: each.usual for each in usual}
    points |= {end: usual[max(bisect_right(starts, end) - 1, 0)].usual for _, end in slow if usual}
    points |= {start: (end - start) / 1e6 for start, end in slow}
    return sorted(points.items())


def memory_of(attempt: Attempt, process: Process, resource: str) -> list[tuple[int, int]]:
    readings = (reading for window in _windows(process) for reading in window.readings[resource])
    return [(attempt.micros(process, nanos), size) for nanos, size in readings]


def memory(attempt: Attempt, resource: str) -> list[tuple[int, int]]:
    """Of the process that held most."""

    def peak(process: Process) -> int:
        return max((size for window in _windows(process) for _, size in window.readings[resource]), default=0)

    return memory_of(attempt, max(attempt.job.processes, key=peak), resource)


def loss(attempt: Attempt) -> list[tuple[int, float, int]]:
    """The mean over the ranks, each with its step. Without steps there is nothing to tell its time by."""
    process, steps = attempt.leader, attempt.steps[attempt.leader]
    points = attempt.job.losses if steps.numbers else ()
    return [(attempt.micros(process, steps.end_of(number)), value, number) for number, value in points]


def uses(attempt: Attempt) -> list[Column]:
    """From the attempt's start to its end, with the ranks put together as they are for its goodput."""
    if not _windows(attempt.leader):
        return []
    overheads = [finding for finding in attempt.findings.values() if finding.booked_as]
    of_ranks = [_columns(attempt, process, overheads) for process in _some_processes(attempt) if _windows(process)]
    stalls = [stall_extent(attempt, stall) for stall in attempt.job.stalls if not stall.is_notice]
    start, end = attempt.whole
    in_vain_from = min((mark_of(attempt, at).extents[0][0] for at in _lasting_nans(attempt)), default=end)
    extents = (attempt.whole, attempt.training, *(each.extent for each in of_ranks[0]), *stalls)
    edges = {in_vain_from, *(edge for extent in extents for edge in extent)}
    columns = []
    for extent in pairwise(sorted(edge for edge in edges if start <= edge <= end)):
        if any(began <= extent[0] < ended for began, ended in stalls):
            shares = {Use.STALL: 1.0}
        elif seen := [shares for each in of_ranks if (shares := _shares_in(extent, each))]:
            shares = _together(seen)
        else:
            is_early = extent[0] < attempt.training[0] or not (attempt.job.steps or attempt.leader.table.rows)
            shares = {Use.STARTUP if is_early else Use.OTHER: 1.0}
        if extent[0] >= in_vain_from and Use.PRODUCTIVE in shares:
            shares[Use.OTHER] = shares.get(Use.OTHER, 0.0) + shares.pop(Use.PRODUCTIVE)
        columns.append(Column(extent, shares))
    return columns


def _lasting_nans(attempt: Attempt) -> list[int]:
    """The ledger does not count the steps after one as productive."""
    return [place for place, finding in attempt.findings.items() if finding.kind == "non_finite"]


def _shares_of_training(process: Process) -> dict[str, float]:
    """Over all its steps. Its status has the totals."""
    books = {use: seconds for use in (Use.PRODUCTIVE, Use.INPUT) if (seconds := process.books.get(use, 0.0)) > 0}
    return {use: seconds / sum(books.values()) for use, seconds in books.items()} or {Use.PRODUCTIVE: 1.0}


def _windows(process: Process) -> list[Window]:
    return [*process.profile.early, *process.profile.windows]


def _columns(attempt: Attempt, process: Process, overheads: Sequence[Finding]) -> list[Column]:
    """One process's own, from its start."""
    windows = _windows(process)
    columns = [Column(attempt.extent(process, process.start, windows[0].start), {Use.STARTUP: 1.0})]
    for window in (window for window in windows if window.seconds > 0):
        is_startup = process.steps > 0 and not (window.steps or window.slow_steps)
        seconds = _seconds_by_use(window, is_startup, overheads)
        shares = {use: each / sum(seconds.values()) for use, each in seconds.items()}
        columns.append(Column(attempt.extent(process, window.start, window.end), shares))
    # A process that is killed closes no last window. The others may only have waited for it, so it must still count.
    if attempt.job.steps and (covered := columns[-1].extent[1]) < attempt.training[1]:
        columns.append(Column((covered, attempt.training[1]), _shares_of_training(process)))
    return columns


def _seconds_by_use(window: Window, is_startup: bool, overheads: Sequence[Finding]) -> dict[str, float]:
    """The slow steps were timed. The samples divide the rest."""
    lines = {(finding.file, finding.line) for finding in overheads if finding.booked_as == Use.SLOW_STEPS}
    slow = min(window.slow_seconds, window.seconds)
    planned = sum(step.excess for step in window.slow_steps if any(frame[:2] in lines for frame in step.stack))
    seconds = defaultdict(float, {Use.SLOW_STEPS: slow - min(planned, slow), ledger.OVERHEAD: min(planned, slow)})
    # The time after the last step lies outside the window, and stalls are cut out of it.
    rows = {row: spent for row, spent in window.rows.items() if row.stage not in (Stage.ENDING, Stage.STALL)}
    rest, sampled = window.seconds - slow, total(rows).seconds
    for row, spent in rows.items():
        use = _PAUSES.get(row.part, Use.STARTUP) if is_startup else _use_of(row, overheads)
        seconds[use] += rest * spent.seconds / sampled
    if not rows:
        seconds[Use.STARTUP if is_startup else Use.PRODUCTIVE] = rest
    return seconds


def _use_of(row: Row, overheads: Sequence[Finding]) -> str:
    if row.stage != Stage.STARTUP and any(_is_counted_by(finding, row) for finding in overheads):
        return ledger.OVERHEAD
    if row.part == Part.LISTENING and row.stage != Stage.STARTUP:
        return Use.OTHER
    return _PAUSES.get(row.part) or _STAGES.get(row.stage, Use.PRODUCTIVE)


def _is_counted_by(finding: Finding, row: Row) -> bool:
    if finding.cause == "evaluation":
        return row.stage == Stage.EVALUATION
    if finding.cause == "communication":
        return row.part == Part.WAITING
    if finding.cause == "debug_mode":
        return row.part == Part.DEBUG
    if finding.file is None:
        return row.part == Part.GC
    return row.line is not None and row.line[:2] == (finding.file, finding.line)


def _shares_in(extent: Extent, columns: Sequence[Column]) -> dict[str, float]:
    """Empty unless the columns cover most of the extent."""
    micros: dict[str, float] = {}
    for (start, end), shares in columns:
        if (overlap := min(end, extent[1]) - max(start, extent[0])) > 0:
            for use, share in shares.items():
                micros[use] = micros.get(use, 0.0) + share * overlap
    covered = sum(micros.values())
    return {use: each / covered for use, each in micros.items()} if covered > (extent[1] - extent[0]) / 2 else {}


def _together(ranks: Sequence[dict[str, float]]) -> dict[str, float]:
    """The others wait for one rank's overhead, so it comes first."""
    overhead = max(shares.get(ledger.OVERHEAD, 0.0) for shares in ranks)
    booked = ledger.combine(1 - overhead, ranks) | {ledger.OVERHEAD: overhead}
    return {use: booked[use] for use in ledger.USES if booked[use] >= 0.0005}
