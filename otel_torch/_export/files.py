"""The files in OTEL_TORCH_DIR: one per process and signal, private to their owner, rotated under a cap."""

import os
from collections.abc import Sequence
from typing import Any

from opentelemetry.sdk.metrics.export import HistogramDataPoint, Metric, MetricsData
from opentelemetry.sdk.trace import ReadableSpan

from otel_torch._export import otlp_json
from otel_torch._storage import append_privately

SEGMENTS = 8
COMPLETE_LINE_EVERY = 60


class RotatingFile:
    """Keeps the first segment, which holds startup and the first compiles, and the latest ones."""

    def __init__(self, stem: str, limit: int) -> None:
        self._stem = stem
        self._limit = limit
        self._sizes = {0: 0}
        self._segment = 0

    @property
    def at_new_segment(self) -> bool:
        return not 0 < self._sizes[self._segment] < self._limit // SEGMENTS

    def write(self, line: bytes) -> None:
        if self._sizes[self._segment] >= self._limit // SEGMENTS:
            self._segment += 1
            self._sizes[self._segment] = 0
        while sum(self._sizes.values()) + len(line) > self._limit and len(self._sizes) > 2:
            oldest = sorted(self._sizes)[1]
            del self._sizes[oldest]
            if os.path.exists(self._path(oldest)):
                os.unlink(self._path(oldest))
        append_privately(self._path(self._segment), line)
        self._sizes[self._segment] += len(line)

    def _path(self, segment: int) -> str:
        return f"{self._stem}.{segment}.jsonl" if segment else f"{self._stem}.jsonl"


class SpanFile:
    def __init__(self, stem: str, limit: int) -> None:
        self._file = RotatingFile(f"{stem}.traces", limit)

    def __call__(self, spans: Sequence[ReadableSpan]) -> None:
        self._file.write(otlp_json.encode_spans(spans))


class MetricFile:
    """Most lines leave out the series that have not changed, which is most of them."""

    def __init__(self, stem: str, limit: int, delta: bool) -> None:
        self._file = RotatingFile(f"{stem}.metrics", limit)
        self._delta = delta
        self._written: dict[object, object] = {}
        self._lines = 0

    def write(self, data: MetricsData, complete: bool) -> None:
        if complete or self._delta or self._file.at_new_segment or self._lines % COMPLETE_LINE_EVERY == 0:
            self._written = {}
        written, self._written = self._written, {}
        values: dict[object, object] = {}

        def changed(metric: Metric, point: Any) -> bool:
            series = (metric.name, *point.attributes.items())
            is_histogram = isinstance(point, HistogramDataPoint)
            values[series] = value = point.count if is_histogram else point.value
            # What is open now is on every line, because the last line may be all that anyone looks at.
            is_open = not is_histogram and not getattr(metric.data, "is_monotonic", False) and value != 0
            return bool(is_open or not written or written.get(series, 0) != value)

        if line := otlp_json.encode_metrics(data, changed):
            self._file.write(line)
        self._written = values
        self._lines += 1
