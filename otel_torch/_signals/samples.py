"""What the stack sampler has seen, folded by stack as it comes. No frame is kept."""

import heapq
from typing import Literal, NamedTuple, TypeVar

K = TypeVar("K")

MAX_STACKS_OF_A_STEP = 128
MAX_STEPS = 128


class Line(NamedTuple):
    file: str
    number: int
    function: str


Phase = Literal["python", "forward", "backward", "optimizer", "collective", "evaluation", "dataset"]


class Stack(NamedTuple):
    """The user's frames, the frame by which each library is entered, and the innermost frame. Outermost first."""

    frames: tuple[Line, ...]
    own: tuple[bool, ...]  # Whether each is the user's.
    phase: Phase
    in_torch: bool  # Whether the innermost frame is torch's.

    @property
    def line(self) -> Line | None:
        """The innermost line of the user's own code."""
        return next((line for line, own in zip(self.frames[::-1], self.own[::-1], strict=True) if own), None)


class Sample(NamedTuple):
    stack: Stack
    doing: str  # One of `names.Doing`.
    leased: bool  # Whether the user had declared a pause.


Folded = dict[Sample, float]  # Seconds.


class Samples:
    """The sampler adds and the ledger takes, both under the runtime's drain lock."""

    def __init__(self) -> None:
        self.latest: Sample | None = None
        self._by_step: dict[int, Folded] = {}

    def add(self, step: int, sample: Sample, seconds: float) -> None:
        self.latest = sample
        folded = self._by_step.setdefault(step, {})
        folded[sample] = folded.get(sample, 0.0) + seconds
        self._by_step[step] = bounded(folded, MAX_STACKS_OF_A_STEP)
        if len(self._by_step) > MAX_STEPS:
            del self._by_step[next(iter(self._by_step))]

    def of_step(self, step: int) -> Folded:
        return self._by_step.get(step, {})

    def take_up_to(self, step: int) -> list[tuple[Sample, float]]:
        numbers = [number for number in self._by_step if number <= step]
        return [pair for number in numbers for pair in self._by_step.pop(number).items()]


def longest(seconds: dict[K, float], count: int) -> list[tuple[K, float]]:
    return heapq.nlargest(count, seconds.items(), key=lambda pair: pair[1])


def bounded(seconds: dict[K, float], count: int) -> dict[K, float]:
    """The same dict, or, once it has twice `count` entries, one with the `count` longest."""
    return seconds if len(seconds) < 2 * count else dict(longest(seconds, count))
