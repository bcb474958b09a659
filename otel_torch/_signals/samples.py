"""When the training thread is sampled, and what the samples have shown. No frame is kept."""

import heapq
import random
from typing import NamedTuple, TypeVar

from otel_torch._diagnosis.model.spent import Spent, add_to
from otel_torch._schema.names import SAMPLE_PERIOD

K = TypeVar("K")

MAX_STACKS_OF_A_STEP = 128
MAX_STEPS = 256  # The samples of two rests may wait to be booked, each in a step of its own.
EVALUATED = -1


class Tick(NamedTuple):
    seconds: float  # The time that a sample taken now stands for.
    due: float  # Since when it has been, by `time.monotonic()`.


class Schedule:
    """The moments at which a sample is due. They are uneven, and do not depend on when the earlier ones were taken.

    Either would make the sampler fall in step with the job: a call that keeps the GIL delays a sample to its own end.
    """

    def __init__(self, now: float) -> None:
        self._random = random.Random()
        self._covered = now
        self.due = now + SAMPLE_PERIOD

    def tick(self, now: float) -> Tick | None:
        """None if no sample is due. One that is overdue stands for all that have come due meanwhile."""
        if now < self.due:
            return None
        covered, due = self._covered, self.due
        self.due += max(now - due - 1, 0)  # A process may be stopped for days.
        while self.due <= now:
            self._covered, self.due = self.due, self.due + SAMPLE_PERIOD * (0.6 + 0.8 * self._random.random())
        return Tick(self._covered - covered, due)


class Line(NamedTuple):
    file: str
    number: int
    function: str


class SampledStack(NamedTuple):
    """The user's frames, the frame by which each library is entered, and the innermost frame. Outermost first."""

    frames: tuple[Line, ...] = ()
    own: tuple[bool, ...] = ()  # Whether each is the user's.
    depth: int = 0  # How many of them lie outside the model and the loader.
    in_torch: bool = False  # Whether the innermost frame is torch's.

    @property
    def line(self) -> Line | None:
        """The innermost line of the user's own code."""
        return next((line for line, own in zip(self.frames[::-1], self.own[::-1], strict=True) if own), None)


class Sample(NamedTuple):
    stack: SampledStack
    part: str  # One of `names.Part`.
    doing: str  # One of `names.Doing`.
    leased: bool  # Whether the user had declared a pause.
    batch: int = 0  # When its batch came, until it is known what became of that. Then EVALUATED, or 0.


Taken = list[tuple[Sample, Spent]]


class Samples:
    """The sampler adds and the ledger takes, both under the runtime's lock."""

    def __init__(self) -> None:
        self.latest: Sample | None = None
        self.saw_model = False  # Whether any was in a forward pass.
        self._by_step: dict[int, dict[Sample, Spent]] = {}

    def add(self, step: int, sample: Sample, spent: Spent) -> None:
        self.latest = sample
        folded = self._by_step.setdefault(step, {})
        if len(folded) >= MAX_STACKS_OF_A_STEP and sample not in folded:
            rarest = min(folded, key=lambda each: (not each.stack.frames, folded[each]))
            add_to(folded, rarest._replace(stack=SampledStack(), batch=min(rarest.batch, 0)), folded.pop(rarest))
        add_to(folded, sample, spent)
        if len(self._by_step) > MAX_STEPS:
            del self._by_step[next(iter(self._by_step))]

    def resolve_batches(self, current: int, evaluated: set[int]) -> None:
        """The thread is done with every batch but the `current` one, and with that too if it was evaluated."""
        for folded in self._by_step.values():
            for sample in [each for each in folded if each.batch in evaluated or 0 < each.batch < current]:
                add_to(folded, sample._replace(batch=EVALUATED * (sample.batch in evaluated)), folded.pop(sample))

    def of_step(self, step: int) -> dict[Sample, Spent]:
        return self._by_step.get(step, {})

    def take_up_to(self, step: int) -> Taken:
        numbers = [number for number in self._by_step if number <= step]
        return [pair for number in numbers for pair in self._by_step.pop(number).items()]


def longest(seconds: dict[K, float], count: int) -> list[tuple[K, float]]:
    return heapq.nlargest(count, seconds.items(), key=lambda pair: pair[1])


def bounded(seconds: dict[K, float], count: int) -> dict[K, float]:
    """The same dict, or, once it has twice `count` entries, one with the `count` longest."""
    return seconds if len(seconds) < 2 * count else dict(longest(seconds, count))
