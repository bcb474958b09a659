"""Turns the running totals into the SDK's ready-made metric data."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from opentelemetry.sdk.metrics.export import (
    AggregationTemporality,
    Gauge,
    Histogram,
    HistogramDataPoint,
    Metric,
    MetricProducer,
    NumberDataPoint,
    ScopeMetrics,
    Sum,
)
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otel_torch import __version__
from otel_torch import _names as names
from otel_torch._signals.metrics import Distribution, Snapshot, Value
from otel_torch._text import Attributes


class Producer(MetricProducer):
    """A producer bypasses the SDK's aggregation, and so has to do temporality itself."""

    def __init__(self, snapshot: Callable[[], Snapshot], extra: Callable[[], Attributes], delta: bool) -> None:
        self._snapshot = snapshot
        self._extra = extra
        self._delta = delta
        self._began = self._produced = time.time_ns()
        self._previous: Snapshot = {}

    def produce(self, timeout_millis: float = 10_000) -> list[ScopeMetrics]:
        snapshot, extra, now = self._snapshot(), self._extra(), time.time_ns()
        points: dict[names.Metric, list[Any]] = defaultdict(list)
        for (metric, labels), value in snapshot.items():
            delta = self._is_delta(metric)
            previous = self._previous.get((metric, labels)) if delta else None
            if previous != value:
                common = ({**dict(labels), **extra}, self._produced if delta else self._began, now)
                points[metric].append(_point(common, value, previous, delta))
        self._previous, self._produced = snapshot if self._delta else {}, now
        metrics = [Metric(m.name, m.description, m.unit, self._data(m, points[m])) for m in points]
        return [ScopeMetrics(InstrumentationScope(names.SCOPE, __version__), metrics, "")] if metrics else []

    def _is_delta(self, metric: names.Metric) -> bool:
        return self._delta and metric.kind in ("histogram", "counter")

    def _data(self, metric: names.Metric, points: list[Any]) -> Histogram | Sum | Gauge:
        temporality = AggregationTemporality.DELTA if self._is_delta(metric) else AggregationTemporality.CUMULATIVE
        if metric.kind == "histogram":
            return Histogram(points, temporality)
        return Gauge(points) if metric.kind == "gauge" else Sum(points, temporality, metric.kind == "counter")


def _point(
    common: tuple[Attributes, int, int], value: Value, previous: Any, delta: bool
) -> HistogramDataPoint | NumberDataPoint:
    if not isinstance(value, Distribution):
        return NumberDataPoint(*common, value - (previous or 0))
    previous = previous or Distribution()
    counts = [now - before for now, before in zip(value.counts, previous.counts, strict=True)]
    total = sum(value.sums) - sum(previous.sums)
    low, high = (None, None) if delta else (value.min, value.max)
    return HistogramDataPoint(*common, sum(counts), total, counts, names.BUCKET_BOUNDS, low, high)
