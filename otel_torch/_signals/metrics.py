"""Running totals of every metric. Exporters take snapshots; no SDK call is made per event."""

import math
import threading
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from otel_torch import _names as names
from otel_torch._names import BUCKET_BOUNDS, Metric

T = TypeVar("T")

MAX_SERIES = 200

Labels = tuple[tuple[str, str | bool], ...]
Series = tuple[Metric, Labels]

_OVERFLOW: Labels = ((names.OVERFLOW, True),)


@dataclass(slots=True)
class Distribution:
    """A histogram that keeps a sum per bucket, so that it can be replayed with an exact sum."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_BOUNDS) + 1))
    sums: list[float] = field(default_factory=lambda: [0.0] * (len(BUCKET_BOUNDS) + 1))
    min: float = math.inf
    max: float = 0.0

    def add(self, seconds: float) -> None:
        bucket = bisect_left(BUCKET_BOUNDS, seconds)
        self.counts[bucket] += 1
        self.sums[bucket] += seconds
        if seconds < self.min:
            self.min = seconds
        if seconds > self.max:
            self.max = seconds

    def copy(self) -> "Distribution":
        return Distribution(self.counts.copy(), self.sums.copy(), self.min, self.max)


Value = Distribution | int | float
Snapshot = dict[Series, Value]
Source = Callable[[], Iterable[tuple[Metric, Labels, Value]] | None]


class Metrics:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._histograms: dict[Series, Distribution] = {}
        self._counters: dict[Series, int | float] = {}
        self._series_count: Counter[Metric] = Counter()
        # Asked at each snapshot, for values that are kept elsewhere.
        self.sources: list[Source] = []

    def observe(self, metric: Metric, durations: Iterable[float], labels: Labels = ()) -> None:
        with self._lock:
            histogram = None
            for seconds in durations:
                if histogram is None:
                    series = self._capped(metric, labels)
                    histogram = self._histograms.get(series) or self._histograms.setdefault(series, Distribution())
                # The wall clock may be set back.
                histogram.add(seconds if seconds > 0 else 0.0)

    def add(self, metric: Metric, amount: int | float, labels: Labels = ()) -> None:
        with self._lock:
            series = self._capped(metric, labels)
            self._counters[series] = self._counters.get(series, 0) + amount

    def drop(self, reason: str, count: int = 1) -> None:
        if count:
            self.add(names.DROPPED, count, ((names.DROP_REASON, reason),))

    def snapshot(self) -> Snapshot:
        snapshot: Snapshot = {}
        for source in self.sources:
            snapshot.update(((metric, labels), value) for metric, labels, value in source() or ())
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

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T) -> None:
        if len(self._items) < self._capacity:
            self._items.append(item)
        else:
            self._dropped += 1

    def take(self, limit: int | None = None) -> Iterator[T]:
        """Yield what is queued now, oldest first. One thread at a time may call this."""
        dropped = self._dropped
        self._metrics.drop(self._reason, dropped - self._reported)
        self._reported = dropped
        for _ in range(min(len(self._items), limit or self._capacity)):
            yield self._items.popleft()
