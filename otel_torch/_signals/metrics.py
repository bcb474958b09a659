"""Running totals of every metric. Exporters take snapshots; no SDK call is made per event."""

import math
import operator
import threading
from bisect import bisect_left, bisect_right
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from itertools import repeat, starmap
from typing import Generic, TypeVar

from otel_torch._schema import names
from otel_torch._schema.names import BUCKET_BOUNDS, Metric

T = TypeVar("T")

MAX_SERIES = 200
NANOS = 10**9

Labels = tuple[tuple[str, str | bool], ...]
Series = tuple[Metric, Labels]

_OVERFLOW: Labels = ((names.OVERFLOW, True),)
_UNTIMED = (names.COLLECTIVE_TIMING, names.Timing.ENQUEUE)
_UPPER_BOUNDS = (*BUCKET_BOUNDS, math.inf)


@dataclass(slots=True)
class Distribution:
    """A histogram that keeps a sum per bucket, so that it can be replayed with an exact sum."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_BOUNDS) + 1))
    sums: list[float] = field(default_factory=lambda: [0.0] * (len(BUCKET_BOUNDS) + 1))
    min: float = math.inf
    max: float = 0.0

    def add(self, ascending: Sequence[float], per_second: int = 1) -> None:
        """The durations are in such a part of a second."""
        begin = 0
        while begin < len(ascending):
            bucket = bisect_left(BUCKET_BOUNDS, ascending[begin] / per_second)
            end = bisect_right(ascending, _UPPER_BOUNDS[bucket], begin + 1, key=lambda each: each / per_second)
            self.counts[bucket] += end - begin
            self.sums[bucket] += sum(ascending[begin:end]) / per_second
            begin = end
        self.min, self.max = min(self.min, ascending[0] / per_second), max(self.max, ascending[-1] / per_second)

    def copy(self) -> "Distribution":
        return Distribution(self.counts.copy(), self.sums.copy(), self.min, self.max)


Value = Distribution | int | float
Snapshot = dict[Series, Value]
Sources = Callable[[], Iterable[Iterable[tuple[Metric, Labels, Value]]]]


class Backlog:
    """The queues that the worker empties."""

    def __init__(self) -> None:
        self._queues: list[Sized] = []
        self._limits: list[int] = []

    def watch(self, queue: Sized, capacity: int) -> None:
        self._queues.append(queue)
        self._limits.append(capacity // 4)

    def is_large(self) -> bool:
        return any(map(operator.gt, map(len, self._queues), self._limits))


class Metrics:
    def __init__(self, sources: Sources = tuple) -> None:
        """`sources` is asked at each snapshot, for values that are kept elsewhere."""
        self._sources = sources
        self._lock = threading.RLock()
        self._histograms: dict[Series, Distribution] = {}
        self._counters: dict[Series, int | float] = {}
        self._series_count: Counter[Metric] = Counter()
        self.backlog = Backlog()

    def observe(self, metric: Metric, durations: Iterable[float], labels: Labels = (), per_second: int = 1) -> None:
        if not (ascending := sorted(durations)):
            return
        if ascending[0] < 0:  # The wall clock may be set back.
            ascending = [max(seconds, 0.0) for seconds in ascending]
        with self._lock:
            series = self._capped(metric, labels)
            histogram = self._histograms.get(series) or self._histograms.setdefault(series, Distribution())
            histogram.add(ascending, per_second)

    def add(self, metric: Metric, amount: int | float, labels: Labels = ()) -> None:
        with self._lock:
            series = self._capped(metric, labels)
            self._counters[series] = self._counters.get(series, 0) + amount

    def drop(self, reason: str, count: int = 1) -> None:
        if count:
            self.add(names.DROPPED, count, ((names.DROP_REASON, reason),))

    def total(self, metric: Metric) -> tuple[float, float]:
        """The count and the sum of a histogram. Collectives whose end is not known are left out."""
        with self._lock:
            found = [
                each for (key, labels), each in self._histograms.items() if key is metric and _UNTIMED not in labels
            ]
            return float(sum(sum(each.counts) for each in found)), round(
                sum((sum(each.sums) for each in found), 0.0), 6
            )

    def snapshot(self) -> Snapshot:
        snapshot: Snapshot = {}
        for source in self._sources():
            snapshot.update(((metric, labels), value) for metric, labels, value in source)
        with self._lock:
            snapshot.update(self._counters)
            snapshot.update((series, histogram.copy()) for series, histogram in self._histograms.items())
        return snapshot

    def _capped(self, metric: Metric, labels: Labels) -> Series:
        series = (metric, labels)
        if series in self._counters or series in self._histograms:
            return series
        self._series_count[metric] += 1
        return series if self._series_count[metric] <= MAX_SERIES else (metric, _OVERFLOW)


class Mailbox(Generic[T]):
    """The bounded queue between a hot path and the worker. `put` takes no lock; a full queue drops and counts."""

    def __init__(self, metrics: Metrics, reason: str, capacity: int = 16384) -> None:
        self._items: deque[T] = deque()
        self._capacity = capacity
        self._metrics = metrics
        self._reason = reason
        self._dropped = self._reported = 0
        metrics.backlog.watch(self._items, capacity)

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T) -> None:
        if len(self._items) < self._capacity:
            self._items.append(item)
        else:
            self._dropped += 1

    def take(self, limit: int | None = None) -> Iterator[T]:
        """What is queued now, oldest first. One thread at a time may call this."""
        dropped = self._dropped
        self._metrics.drop(self._reason, dropped - self._reported)
        self._reported = dropped
        return starmap(self._items.popleft, repeat((), min(len(self._items), limit or self._capacity)))


def thinned(readings: list[int], count: int) -> list[int]:
    """The least of each run of readings of memory: what a step allocates and frees again is no growth."""
    size = -(-len(readings) // count) or 1
    return [min(readings[index : index + size]) for index in range(0, len(readings), size)]
