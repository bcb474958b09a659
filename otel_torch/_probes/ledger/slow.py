"""Whether a step was slow, and what its extra time was: trouble, evaluation, or simply a larger batch."""

import statistics
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from otel_torch._schema.names import Doing, Use
from otel_torch._signals.samples import Line, Sample, Stack, bounded
from otel_torch._signals.step_log import BRIEF
from otel_torch._torch import device

FACTOR = 2
STEPS_FOR_A_MEDIAN = 3
FAMILIAR_SHARE = 0.02
MAX_PLACES = 512
# Half a second of forward passes without one sample in a backward pass is no training.
SHORTEST_EVALUATION = 0.5

Weighted = Sequence[tuple[Sample, float]]


class Extra(NamedTuple):
    use: str
    stack: Stack | None = None  # What took it, if it is this rank's own trouble.


class Usual:
    """What an ordinary step is like of late."""

    def __init__(self) -> None:
        self.time: int | None = None  # Without its pauses.
        self.batches = 0
        self._times: deque[int] = deque(maxlen=31)
        self._on_device: deque[int] = deque(maxlen=31)
        self._places: dict[Line, float] = {}
        self._sampled = 0.0

    @property
    def limit(self) -> float:
        """A step that takes longer is slow."""
        return float("inf") if self.time is None else _limit(self.time)

    def add_time(self, time: int, steps: int) -> None:
        """Slow steps count too, so that a lasting change becomes the new usual."""
        self._times.extend([time // steps] * min(steps, 8))
        if len(self._times) >= STEPS_FOR_A_MEDIAN:
            self.time = statistics.median_low(self._times)

    def is_usual_on_device(self, times: Sequence[int]) -> bool:
        """Also takes note of these times. A host that has run ahead may pause, and the device never feel it."""
        self._on_device.extend(times)
        if not times or len(self._on_device) <= STEPS_FOR_A_MEDIAN:
            return False
        return times[-1] <= _limit(statistics.median_low(self._on_device))

    def add_samples(self, samples: Weighted) -> None:
        for sample, seconds in samples:
            for place in sample.stack.frames[-1:]:
                self._places[place] = self._places.get(place, 0.0) + seconds
                self._sampled += seconds
        self._places = bounded(self._places, MAX_PLACES)

    def is_model_work(self, stack: Stack) -> bool:
        """Computing in the model, unlike a call that its code makes only now and then."""
        if stack.phase in ("python", "evaluation", "dataset"):
            return False
        place = stack.frames[-1]
        in_a_librarys_layer = place.function == "forward" and not stack.own[-1]
        return stack.in_torch or in_a_librarys_layer or self._places.get(place, 0.0) > FAMILIAR_SHARE * self._sampled


def _limit(usual: int) -> int:
    return max(FACTOR * usual, usual + BRIEF)


def explain(time: int, batches: int, samples: Weighted, usual: Usual, distributed: bool) -> Extra:
    """For a slow step, which took `time` without its pauses."""
    if batches >= usual.batches + 2:  # It went through another loader.
        return Extra(Use.OTHER)
    samples = [
        (sample, seconds) for sample, seconds in samples if sample.doing in (Doing.PYTHON, Doing.COLLECTIVE, Doing.IDLE)
    ]
    total = sum(seconds for _, seconds in samples)
    if not total:
        return Extra(Use.SLOW_STEPS)

    def share(fits: Callable[[Sample], bool]) -> float:
        return sum(seconds for sample, seconds in samples if fits(sample)) / total

    ordinary = (usual.time or 0) / time  # So much of the step would have been there anyway.
    # With none of the user's lines, a notebook or a server is waiting for its next task.
    if (
        share(lambda each: each.leased or each.stack.phase == "evaluation" or each.doing == Doing.IDLE)
        > (1 - ordinary) / 2
    ):
        return Extra(Use.OTHER)
    # On a GPU the host runs ahead, and waits for the work of several steps where it next reads a result.
    if (
        device.in_use()
        and share(lambda each: any(map(device.synchronises, each.stack.frames[-1:]))) > (1 - ordinary) / 2
    ):
        return Extra(Use.PRODUCTIVE)
    if share(lambda each: not usual.is_model_work(each.stack)) > (1 - ordinary) / 2:
        odd: dict[Stack, float] = {}
        for sample, seconds in samples:
            if not usual.is_model_work(sample.stack):
                odd[sample.stack] = odd.get(sample.stack, 0.0) + seconds
        return Extra(Use.SLOW_STEPS, _most_typical(odd))
    if distributed and share(lambda each: each.stack.phase in ("backward", "collective")) >= 0.9 - ordinary:
        return Extra(Use.SLOW_STEPS)  # It waited for another rank, which knows why.
    trained = share(lambda each: each.stack.phase in ("backward", "optimizer")) > ordinary
    return Extra(Use.PRODUCTIVE if trained or total < SHORTEST_EVALUATION else Use.OTHER)


def _most_typical(stacks: dict[Stack, float]) -> Stack:
    """The longest stack below the user's line that has most of the time. In a library, no two samples are alike."""
    by_line: dict[Line | None, float] = {}
    for stack, seconds in stacks.items():
        by_line[stack.line] = by_line.get(stack.line, 0.0) + seconds
    return max(stacks, key=lambda stack: (by_line[stack.line], stacks[stack]))
