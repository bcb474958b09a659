"""Everything the report remembers of one process."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from otel_torch import _names as names
from otel_torch.report.compile_log import CompileLog
from otel_torch.report.histogram import Histogram, merged
from otel_torch.report.otlp import Attributes, Point, Span
from otel_torch.report.sample import Largest, Trace

WARMUP_STEPS = 10
SETUP_SPANS = ("import torch", "import torch._dynamo", "init_process_group", "new_group")
_IDENTITY = (names.JOB_ID, names.JOB_ATTEMPT, names.RANK, names.LOCAL_RANK, names.WORLD_SIZE, names.PROCESS_ROLE)
_ADDITIVE = frozenset(metric.name for metric in names.METRICS if metric.kind in ("histogram", "counter"))
_HISTOGRAMS = frozenset(metric.name for metric in names.METRICS if metric.kind == "histogram")
_BY_NAME = {"graph_break": "graph_break", "dataloader": "dataloader", "gc": "gc", "stall": "stall"}
_BY_NAME |= {"recovered": "recovered", **dict.fromkeys(SETUP_SPANS, "setup")}


def category(span: Span) -> str:
    attributes = span.attributes
    if known := _BY_NAME.get(span.name):
        return known
    if names.COLLECTIVE_OP in attributes:
        return "collective"
    if names.COMPILE_TRIGGER in attributes:
        return "compile"
    if names.COMPILE_PHASE in attributes:
        return "phase"
    if names.WAIT_NAME in attributes:
        return "wait"
    if span.name.startswith("startup"):
        return "startup"
    return "step" if span.name.startswith(("step", "unfinished step")) else "other"


@dataclass(slots=True)
class _Series:
    latest: Point
    earlier: Any = None  # The sum of the intervals that ended before the latest began.

    @property
    def value(self) -> Any:
        return self.latest.value if self.earlier is None else self.earlier + self.latest.value


class Process:
    def __init__(self) -> None:
        self.identity: Attributes = {}
        self.start: float = math.inf
        self.end = 0
        self.span_count = 0
        self.startup: Span | None = None
        self.last_step = 0
        self.warm_since: float = math.inf
        self.compiles = CompileLog()
        self.stalls: list[Span] = []
        self.recoveries: list[Span] = []
        self.waits = Largest[Span](200, lambda span: span.seconds)
        self.setup = Largest[Span](200, lambda span: span.seconds)
        self.first_pauses = Largest[Span](100, lambda span: -span.start)
        self.traces: list[Trace] = []
        self.landmarks: list[Span] = []
        self._seen: set[int] = set()
        self._series: dict[str, dict[tuple[Any, ...], _Series]] = {}

    @property
    def rank(self) -> int | None:
        return self.identity.get(names.RANK)

    def input_line(self) -> tuple[str | None, int | None]:
        """The file and line of the longest wait for a batch among the sampled steps."""
        spans = (span for trace in self.traces for span in trace.spans.values() if span.name == "dataloader")
        longest = max(spans, key=lambda span: span.seconds, default=None)
        attributes = longest.attributes if longest else {}
        return attributes.get(names.CODE_FILE), attributes.get(names.CODE_LINE)

    def add_span(self, span: Span, kind: str) -> bool:
        """False for a repeat: an exporter's retry, or a copy of a file."""
        attributes = span.attributes
        if kind not in ("collective", "step", "phase", "dataloader", "gc", "other"):
            key = hash((span.span_id, span.start))
            if key in self._seen:
                return False
            self._seen.add(key)
        self.span_count += 1
        if span.start < self.start:
            self.start = span.start
        if span.end > self.end:
            self.end = span.end
        if names.JOB_ID in attributes or names.RANK in attributes:
            self._take_identity(attributes)
        if kind == "step":
            number = attributes.get(names.STEP_NUMBER, 0)
            if names.STEP_KEPT_BECAUSE in attributes:
                self.last_step = max(self.last_step, number)
            if number > WARMUP_STEPS:
                self.warm_since = min(self.warm_since, span.start)
        elif kind in ("dataloader", "gc"):
            if self.startup is None or span.start < self.startup.end:
                self.first_pauses.add(span)
        elif kind == "compile":
            self.compiles.add_compile(span)
        elif kind == "graph_break":
            self.compiles.add_break(span)
        elif kind == "wait":
            self.waits.add(span)
        elif kind == "setup":
            self.setup.add(span)
        elif kind == "startup":
            self.startup = span
        elif kind == "stall":
            self.stalls.append(span)
        elif kind == "recovered":
            self.recoveries.append(span)
        return True

    def add_point(self, point: Point) -> None:
        if isinstance(point.value, Histogram) != (point.metric in _HISTOGRAMS):
            raise ValueError(f"{point.metric} has the wrong metric type")
        self._take_identity(point.attributes)
        self.start, self.end = min(self.start, point.time), max(self.end, point.time)
        # Not every step is a span, and at basic detail none is.
        steps = (
            point.value.count if point.metric == names.STEP_DURATION.name and isinstance(point.value, Histogram) else 0
        )
        if steps >= WARMUP_STEPS:
            self.warm_since = min(self.warm_since, point.time)
        family = self._series.setdefault(point.metric, {})
        key = tuple(sorted(point.attributes.items()))
        series = family.get(key)
        if series is None:
            family[key] = _Series(point)
        elif point.time > series.latest.time:
            restarted = point.start > series.latest.time
            if point.delta or (restarted and point.metric in _ADDITIVE):
                series.earlier = series.value
            series.latest = point
        elif point.delta and point.time < series.latest.time:
            series.earlier = point.value if series.earlier is None else series.earlier + point.value

    def _take_identity(self, attributes: Attributes) -> None:
        for key in _IDENTITY:
            if key in attributes:
                self.identity[key] = attributes.pop(key)

    def series(self, metric: names.Metric) -> Iterator[tuple[Attributes, Any]]:
        for series in self._series.get(metric.name, {}).values():
            yield series.latest.attributes, series.value

    def by(self, metric: names.Metric, attribute: str) -> dict[str, Any]:
        """A metric's values, added up for each value of one attribute."""
        totals: dict[str, Any] = {}
        for attributes, value in self.series(metric):
            label = attributes.get(attribute, "other")
            totals[label] = totals[label] + value if label in totals else value
        return totals

    def histogram(self, metric: names.Metric) -> Histogram:
        return merged(value for _, value in self.series(metric))

    @property
    def steps(self) -> int:
        """Spans leave more often than metrics, so in a killed job they can be ahead."""
        return max(self.histogram(names.STEP_DURATION).count, self.last_step)

    @property
    def did_work(self) -> bool:
        counters = (names.COMPILE_DURATION, names.COLLECTIVE_OPERATIONS, names.DATALOADER_DURATION)
        return bool(self.steps or self.compiles.count or self.stalls or any(m.name in self._series for m in counters))

    def seconds_after_startup(self, metric: names.Metric, span_name: str) -> float:
        """Time in data loading or garbage collection. Starting the loader's workers is not part of a step."""
        began = self.startup.end if self.startup and self.steps else 0
        early = sum(span.seconds for span in self.first_pauses if span.name == span_name and span.start < began)
        return max(0.0, self.histogram(metric).total - early)
