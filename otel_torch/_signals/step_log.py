"""Where each step ended. Times are nanoseconds since the epoch."""

import operator
import threading
from collections.abc import Callable, Sequence
from itertools import compress, pairwise
from typing import NamedTuple

from opentelemetry.trace import SpanContext

from otel_torch._base.text import Attributes
from otel_torch._schema import names
from otel_torch._signals.metrics import Metrics

CAPACITY = 16384
FIRST_STEPS = frozenset(range(6))
# It takes some more to tell whether the late rank changes. A prime keeps out of step with what a job does now and then.
FIRST_STEPS_OF_RANKS = FIRST_STEPS | frozenset(range(9, 100, 7))
LAST_STEPS = 5  # So many are kept before an ending.
BRIEF = 20 * 10**6  # No step that is shorter counts as slow.


class Leaf(NamedTuple):
    """Something that becomes a span only if the step that it began in is kept."""

    start: int
    end: int
    name: str
    attributes: Callable[[], Attributes] = dict


class ManyLeaves(NamedTuple):
    """Leaves that are made only for the steps that want them."""

    starts: Sequence[int]  # In ascending order.
    leaf: Callable[[int], Leaf]  # Given its index.


class Step:
    """One step, or a run of brief ones that nothing refers to. That has the number of its last."""

    # These two are known once the worker has taken the step from the log.
    end: int = 0
    durations: Sequence[int] = ()
    kept: str | None = None
    context: SpanContext | None = None
    held: tuple[Leaf, ...] = ()
    children: int = 0
    compiles: int = 0
    # The device probe owns these two.
    awaits_device: bool = False
    on_device: int | None = None  # How long it took there.

    def __init__(self, number: int, start: int) -> None:
        self.number = number
        self.start = start

    def last(self, count: int) -> list["Step"]:
        """The last so many steps of a run, each by itself."""
        if len(self.durations) == 1:
            return [self]
        steps, end = [], self.end
        for back, duration in enumerate(reversed(self.durations[-count:])):
            step = Step(self.number - back, end - duration)
            step.end, step.durations, end = end, [duration], step.start
            steps.append(step)
        return steps[::-1]


class StepLog:
    """The job's thread only notes a time. Most steps of a fast job never get an object of their own."""

    def __init__(self, metrics: Metrics, started: int) -> None:
        self._metrics = metrics
        self._lock = threading.RLock()
        self._first, self._start = 0, started  # Of the oldest step that has not been taken.
        # The hot path appends to this, and takes no lock. It must call `advance` instead now and then.
        self.ends: list[int] = []
        self._taken: list[int] = []  # The latest few of those that have been.
        self._referred_to: dict[int, Step] = {}
        metrics.backlog.watch(self.ends, CAPACITY)

    @property
    def number(self) -> int:
        """Of the step that is under way. Startup is 0."""
        with self._lock:
            return self._first + len(self.ends)

    @property
    def made(self) -> int:
        return max(self.number - 1, 0)

    @property
    def current(self) -> Step:
        with self._lock:
            ended = len(self.ends)
            number, start = self._first + ended, self.ends[ended - 1] if ended else self._start
            return self._referred_to.setdefault(number, Step(number, start))

    def latest(self) -> tuple[int, list[int]]:
        """How many steps have been made, and the bounds of the last few: the start of the first, and each one's end."""
        with self._lock:
            ended = len(self.ends)
            times = self._taken + self.ends[max(ended - LAST_STEPS - 1, 0) : ended]
            return max(self._first + ended - 1, 0), times[-LAST_STEPS - 1 :]

    def advance(self, now: int) -> None:
        """End the current step, and begin the next."""
        if len(self.ends) >= CAPACITY:
            _, times, _ = self._remove_ended()
            self._metrics.drop(names.Drop.STEP_QUEUE, len(times) - 1)
        self.ends.append(now)

    def take(self, every: int, alone: frozenset[int] = FIRST_STEPS) -> list[Step]:
        """The steps that have ended since the last call. For one thread at a time.

        Each `every`th comes by itself, and so does each with a number in `alone`.
        """
        first, times, referred_to = self._remove_ended()
        durations = list(map(operator.sub, times[1:], times))

        def between(begin: int, end: int) -> Step:
            step = referred_to.get(first + begin) or Step(first + end - 1, times[begin])
            step.end, step.durations = times[end], durations[begin:end]
            return step

        numbers = range(first, first + len(durations))
        long = compress(numbers, map(BRIEF.__le__, durations)) if max(durations, default=0) >= BRIEF else ()
        apart = [n - first for n in (*long, *numbers[-first % every :: every], *alone, *referred_to) if n in numbers]
        cuts = {0, len(durations), *apart, *(index + 1 for index in apart)}
        return [between(begin, end) for begin, end in pairwise(sorted(cuts))]

    def _remove_ended(self) -> tuple[int, list[int], dict[int, Step]]:
        """The number of the first, its start and each one's end, and those that something refers to."""
        with self._lock:
            first, times = self._first, [self._start, *self.ends[:]]
            del self.ends[: len(times) - 1]
            self._first, self._start = first + len(times) - 1, times[-1]
            self._taken = (self._taken + times[1:][-LAST_STEPS - 1 :])[-LAST_STEPS - 1 :]
            referred_to = self._referred_to
            self._referred_to = {number: step for number, step in referred_to.items() if number == self._first}
        return first, times, referred_to
