"""When each step of a process ended, although only a few of them have spans."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from otel_torch._diagnosis.model.endings import Ending
from otel_torch._diagnosis.model.process import STEP, Process, category
from otel_torch._diagnosis.model.table import Frame, users_line
from otel_torch._diagnosis.model.telemetry import Span
from otel_torch._schema import names

# A step that is slow only by its span must also take this much longer than the usual one, as when the job keeps it.
_SLOW_MARGIN = 0.05


class StepTimes:
    """The ends of some steps are known: those of kept steps, and of the last step of each window.

    Between two of them, each slow step gets its excess, and all steps share the rest of the time evenly.
    Times are nanoseconds by the process's own clock.
    """

    def __init__(self, process: Process) -> None:
        self._process = process
        self.kept = _kept_steps(process)
        self.excess: dict[int, float] = defaultdict(float)  # The seconds of each slow step beyond the usual one.
        self.lines: dict[int, Frame] = {}  # The user's line that took most of them, where a sample shows it.
        self.last = _last_steps(process)  # When each began and ended, by its status.
        self._note_slow_steps()
        self._numbers: list[int] = []
        self._ends: list[int] = []
        for number, end in sorted(dict(self._known_ends()).items()):
            self._add_end(number, end)
        self._add_last_step()
        self._slow = sorted(self.excess)
        self._excess_so_far = [0.0, *accumulate(self.excess[number] * 1e9 for number in self._slow)]

    @property
    def numbers(self) -> range:
        """Of the steps that can be placed in time."""
        return range(self._numbers[0] + 1, self._numbers[-1] + 1) if self._numbers else range(0)

    def end_of(self, number: int) -> int:
        """For a step outside `numbers`, it is the nearest time that is known."""
        if not self._numbers:
            return int(self._process.end)
        number = min(max(number, self._numbers[0]), self._numbers[-1])
        index = bisect_left(self._numbers, number)
        if self._numbers[index] == number:
            return self._ends[index]
        (first, last), (began, ended) = self._numbers[index - 1 : index + 1], self._ends[index - 1 : index + 1]
        excess = self._excess_between(first, last)
        scale = min((ended - began) / excess, 1.0) if excess else 0.0
        even = (ended - began - excess * scale) / (last - first)
        return min(began + int(even * (number - first) + self._excess_between(first, number) * scale), ended)

    def extent(self, number: int) -> tuple[int, int]:
        span = self.kept.get(number)
        return (span.start, span.end) if span else (self.end_of(number - 1), self.end_of(number))

    def count_slow(self, first: int, last: int) -> int:
        return bisect_right(self._slow, last) - bisect_left(self._slow, first)

    def _excess_between(self, after: int, up_to: int) -> float:
        so_far = self._excess_so_far
        return so_far[bisect_right(self._slow, up_to)] - so_far[bisect_right(self._slow, after)]

    def _note_slow_steps(self) -> None:
        """The windows leave out the steps that a pause made slow, as a checkpoint or a compile does."""
        process = self._process
        for step in sorted(process.profile.slow_steps, key=lambda step: step.excess):
            self.excess[step.number] += step.excess
            if line := users_line(step.stack):
                self.lines[step.number] = line
        windows = [window for window in process.profile.windows if window.usual]
        starts = [window.start for window in windows]

        def note(number: int, start: int, seconds: float, besides_the_step: bool) -> None:
            usual = windows[max(bisect_right(starts, start) - 1, 0)].usual or 0.0
            excess = seconds if besides_the_step else seconds - usual
            if number > 1 and excess > max((names.SLOW_FACTOR - 1) * usual, _SLOW_MARGIN):
                self.excess[number] = max(self.excess[number], excess)

        for span in process.checkpoints if windows else ():
            number = span.attributes.get(names.STEP_NUMBER, 0) + 1
            if number <= process.steps and not span.attributes.get(names.CHECKPOINT_BACKGROUND):
                note(number, span.start, span.seconds, besides_the_step=True)
        for number, span in self.kept.items():
            if windows:
                note(number, span.start, span.seconds, besides_the_step=False)
            elif span.attributes[names.STEP_KEPT_BECAUSE] == names.Kept.SLOW:
                self.excess[number] = 0.0

    def _known_ends(self) -> Iterator[tuple[int, int]]:
        """The most exact come last."""
        process = self._process
        for window in process.profile.windows:
            if (last := window.facts.get(names.STEP_NUMBER, 0)) >= max(window.steps, 1):
                # What was slow after the job's last step counts as one more step, with which the window ends.
                afterwards = sum(step.excess for step in window.slow_steps if step.number > last)
                yield last - window.steps, window.start
                yield last, window.end - int(afterwards * 1e9)
                if afterwards:
                    yield last + 1, window.end
        if process.startup is not None and process.steps:
            yield 0, process.startup.end
        for number, (start, end) in self.last.items():
            yield from ((number - 1, start), (number, end))
        yield from ((number - 1, span.start) for number, span in self.kept.items())
        yield from ((number, span.end) for number, span in self.kept.items())

    def _add_end(self, number: int, end: int) -> None:
        """A clock that was set back would put a step before the one that it follows."""
        if not self._numbers or (number > self._numbers[-1] and end >= self._ends[-1]):
            self._numbers.append(number)
            self._ends.append(end)

    def _add_last_step(self) -> None:
        """A process that was killed has closed no window around its last steps."""
        process, status = self._process, Ending(self._process).status
        if status is not None and names.STATUS_LAST_STEP_AGE in status.attributes:
            age = int(status.attributes[names.STATUS_LAST_STEP_AGE] * 1e9)
            self._add_end(status.attributes.get(names.STEP_NUMBER, 0), status.end - age)
        steps = process.histogram(names.STEP_DURATION)
        if process.startup is not None and steps.count:  # Steps follow each other without a gap.
            self._add_end(steps.count, min(process.startup.end + int(steps.total * 1e9), process.end))


def _last_steps(process: Process) -> dict[int, tuple[int, int]]:
    """A process that is killed makes no spans of them."""
    status = Ending(process).status
    if status is None:
        return {}
    get, found = status.attributes.get, {}
    end = status.end - int(get(names.STATUS_LAST_STEP_AGE, 0) * 1e9)
    for number, seconds in zip(
        range(get(names.STEP_NUMBER, 0), 0, -1), get(names.STATUS_LAST_STEPS, ())[::-1], strict=False
    ):
        found[number] = (start := end - int(seconds * 1e9), end)
        end = start
    return found


def _kept_steps(process: Process) -> dict[int, Span]:
    spans = (*(trace.step for trace in process.traces if trace.step is not None), *process.landmarks)
    return {
        number: span
        for span in spans
        if category(span) == STEP
        and names.STEP_KEPT_BECAUSE in span.attributes
        and (number := span.attributes.get(names.STEP_NUMBER, 0)) > 0
    }
