"""Everything the report remembers of one process."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from otel_torch._diagnosis.model.compile_log import CompileLog
from otel_torch._diagnosis.model.histogram import Histogram, merged
from otel_torch._diagnosis.model.kept import Largest, Trace
from otel_torch._diagnosis.model.limits import OF_A_REPORT, Limits
from otel_torch._diagnosis.model.profile import Profile
from otel_torch._diagnosis.model.table import Table, total
from otel_torch._diagnosis.model.telemetry import Attributes, Point, Span
from otel_torch._schema import names, probes

WARMUP_STEPS = 10
SETUP_SPANS = tuple(
    each.name
    for each in (names.IMPORT_TORCH_SPAN, names.IMPORT_DYNAMO_SPAN, names.INIT_GROUP_SPAN, names.NEW_GROUP_SPAN)
)
# What is true of the process, and may come on a span or a point where a caller's provider owns the resource.
_IDENTITY = (*names.IDENTITY, names.PROCESS_ROLE, names.PROBES_ON, names.PROBES_OFF)
_ADDITIVE = frozenset(metric.name for metric in names.METRICS if metric.kind in ("histogram", "counter"))
_HISTOGRAMS = frozenset(metric.name for metric in names.METRICS if metric.kind == "histogram")
ROUTINE = frozenset(each.category for each in names.SPANS if each.routine)

STEP, STARTUP, COMPILE = names.STEP_SPAN.category, names.STARTUP_SPAN.category, names.COMPILE_SPAN.category
# So many that they are neither kept nor checked for repeats.
_PLENTIFUL = (ROUTINE - {names.PROFILE_SPAN.category}) | {names.PHASE_SPAN.category, "other"}
# These sum up other things, and are no part of the timeline.
BOOKKEEPING = frozenset({names.PROFILE_SPAN.category, names.STATUS_SPAN.category, names.FINDING_SPAN.category})
_GIVE_LAST_STEP = (*BOOKKEEPING, names.EXIT_SPAN.category)
_PAUSES = (names.DATALOADER_SPAN.category, names.GC_SPAN.category)


def category(span: Span) -> str:
    if span.category is None:
        span.category = _category_of(span.name, tuple(span.attributes))
    return span.category


@lru_cache(maxsize=256)
def _category_of(name: str, keys: tuple[str, ...]) -> str:
    declared = names.span_type(name, keys)
    return declared.category if declared else "other"


@dataclass(slots=True)
class _Series:
    latest: Point
    earlier: Any = None  # The sum of the intervals that ended before the latest began.

    @property
    def value(self) -> Any:
        return self.latest.value if self.earlier is None else self.earlier + self.latest.value


class Process:
    def __init__(self, limits: Limits = OF_A_REPORT) -> None:
        self._limits = limits
        self.identity: Attributes = {}
        self.probes: dict[str, str] = {}
        self.clock_offset = 0  # Nanoseconds by which its clock is ahead of the job's.
        self.start: float = math.inf
        self.end = 0
        self.span_count = 0
        self.startup: Span | None = None
        self.last_step = 0
        self.warm_since: float = math.inf
        self.compiles = CompileLog()
        self.waits = Largest[Span](200, lambda span: span.seconds)
        self.setup = Largest[Span](200, lambda span: span.seconds)
        self.first_pauses = Largest[Span](100, lambda span: -span.start)
        self.profile = Profile(limits)
        self.latest_profile: Span | None = None  # Without its attributes.
        self.findings: dict[str, Span] = {}  # Those that it has sent itself, by their ids.
        self.checkpoints: list[Span] = []
        self.child_exit: Span | None = None  # What its parent saw of its end.
        self.is_alive = False  # Whoever read its telemetry knows.
        self._books: dict[str, float] = {}
        self._totals: dict[names.Metric, tuple[float, float]] = {}
        self.traces: list[Trace] = []
        self.landmarks: list[Span] = []
        self._rare: dict[str, list[Span]] = {}
        self._seen: set[int] = set()
        self._counts: Counter[str] = Counter()
        self._series: dict[str, dict[tuple[Any, ...], _Series]] = {}

    @property
    def rank(self) -> int | None:
        return self.identity.get(names.RANK)

    @property
    def startup_table(self) -> Table:
        return self.profile.tables(self.steps > 0)[0]

    @property
    def table(self) -> Table:
        """Of its run: the steps, or without any, all that followed the first forward pass."""
        return self.profile.tables(self.steps > 0)[1]

    @property
    def run_seconds(self) -> float:
        """As the metrics have it, like the totals of its pauses."""
        return self.histogram(names.STEP_DURATION).total or self.table.working

    @property
    def is_on_gpu(self) -> bool:
        return any(names.PROFILE_ON_GPU in window.facts for window in (*self.profile.early, *self.profile.windows))

    @property
    def device_bound_share(self) -> float | None:
        """Of its steps, if the device probe has timed some."""
        by_bound = self.by(names.DEVICE_STEP_DURATION, names.DEVICE_BOUND)
        count = merged(by_bound.values()).count
        return by_bound.get(names.Bound.DEVICE, Histogram()).count / count if count else None

    @property
    def lacks_the_devices_word(self) -> bool:
        return self.is_on_gpu and self.device_bound_share is None

    def dataset_line(self) -> tuple[str | None, int | None]:
        """Where the time of loading goes: in the loader's workers, or else in this process."""
        facts = self.profile.latest()
        return facts.get(names.DATASET_FILE), facts.get(names.DATASET_LINE)

    def input_line(self) -> tuple[str | None, int | None]:
        """The file and line of the longest wait for a batch among the sampled steps."""
        spans = (
            span for trace in self.traces for span in trace.spans.values() if span.name == names.DATALOADER_SPAN.name
        )
        longest = max(spans, key=lambda span: span.seconds, default=None)
        attributes = longest.attributes if longest else {}
        return attributes.get(names.CODE_FILE), attributes.get(names.CODE_LINE)

    def add_span(self, span: Span, kind: str) -> bool:
        """False for a repeat: an exporter's retry, or a copy of a file. Also for one past the limit of its kind."""
        attributes = span.attributes
        is_plentiful = kind in _PLENTIFUL
        if not is_plentiful and not self._admits(span, kind):
            return False
        self.span_count += kind not in BOOKKEEPING
        if span.start < self.start:
            self.start = span.start
        if span.end > self.end:
            self.end = span.end
        if names.JOB_ID in attributes or names.RANK in attributes or names.PROBES_ON in attributes:
            self._take_identity(attributes)
        if names.TIME_BY_USE in attributes:
            self._take_books(dict(zip(names.USES, attributes[names.TIME_BY_USE], strict=False)), span.end)
        if totals := attributes.get(names.STATUS_TOTALS):
            self._totals = dict(zip(names.TOTALLED, zip(totals[::2], totals[1::2], strict=False), strict=False))
        if not is_plentiful:
            self._keep(span, kind)
        elif kind == STEP:
            number = attributes.get(names.STEP_NUMBER, 0)
            if number > self.last_step and names.STEP_KEPT_BECAUSE in attributes:
                self.last_step = number
            if number > WARMUP_STEPS and span.start < self.warm_since:
                self.warm_since = span.start
        elif kind in _PAUSES and (self.startup is None or span.start < self.startup.end):
            self.first_pauses.add(span)
        return True

    def _keep(self, span: Span, kind: str) -> None:
        """Puts a span of a kind that is not plentiful where the rules look for it."""
        if kind in _GIVE_LAST_STEP:
            self.last_step = max(self.last_step, span.attributes.get(names.STEP_NUMBER, 0))
        if kind == names.PROFILE_SPAN.category:
            self.profile.add(span)
            if self.latest_profile is None or span.start > self.latest_profile.start:
                self.latest_profile = replace(span, attributes={})
        elif kind == names.FINDING_SPAN.category:
            self.findings[span.attributes.get(names.FINDING_ID, "")] = span
        elif kind == names.CHECKPOINT_SPAN.category:
            self.checkpoints.append(span)
        elif kind == COMPILE:
            self.compiles.add_compile(span)
        elif kind == names.BREAK_SPAN.category:
            self.compiles.add_break(span)
        elif kind == names.WAIT_SPAN.category:
            self.waits.add(span)
        elif kind == names.INIT_GROUP_SPAN.category:
            self.setup.add(span)
        elif kind == STARTUP:
            self.startup = span
        else:
            self._rare.setdefault(span.name, []).append(span)

    def _admits(self, span: Span, kind: str) -> bool:
        if (key := hash((span.span_id, span.start))) in self._seen:
            return False
        has_room = self._counts[kind] < self._limits.spans_of_a_kind
        if has_room:
            self._seen.add(key)
            self._counts[kind] += 1
        # The windows have a limit of their own.
        return has_room or kind == names.PROFILE_SPAN.category

    def take_back(self, spans: Iterable[Span]) -> None:
        """Spans of a file that has been rewritten or removed, as a status file is."""
        for span in (span for span in spans if span in self._rare.get(span.name, ())):
            self._rare[span.name].remove(span)
            self._seen.discard(hash((span.span_id, span.start)))
            self._counts[category(span)] -= 1

    def spans(self, declared: names.SpanType) -> list[Span]:
        """Every span of a type that is not routine and has no field of its own here, oldest first."""
        return sorted(self._rare.get(declared.name, ()), key=lambda span: span.start)

    @property
    def stalls(self) -> list[Span]:
        return self.spans(names.STALL_SPAN)

    @property
    def saves(self) -> list[Span]:
        return [
            s
            for s in self.checkpoints
            if s.attributes.get(names.CHECKPOINT_OPERATION) == names.CheckpointOperation.SAVE
        ]

    @property
    def books(self) -> dict[str, float]:
        """Its seconds by use, from the metric or from a span, whichever got further. Empty if it kept none."""
        return max(self._books, self.by(names.TIME, names.TIME_USE), key=lambda books: sum(books.values()))

    def _take_books(self, books: dict[str, float], until: int) -> None:
        if sum(books.values()) > sum(self._books.values()):
            self._books = books
            self.start = min(self.start, max(until - int(sum(books.values()) * 1e9), 0))

    def describe(self, resource: Attributes) -> None:
        self._note_probes(resource)
        self.identity.update(resource)

    def _note_probes(self, attributes: Attributes) -> None:
        """A probe that was off at any time stays off, in whatever order the lines are read."""
        for name in filter(None, attributes.get(names.PROBES_ON, "").split(",")):
            self.probes.setdefault(name, probes.ON)
        for name, _, state in (entry.partition(": ") for entry in attributes.get(names.PROBES_OFF, ())):
            self.probes[name] = state

    def add_point(self, point: Point) -> None:
        if isinstance(point.value, Histogram) != (point.metric in _HISTOGRAMS):
            raise ValueError(f"{point.metric} has the wrong metric type")
        if point.metric == names.FINDING_TIME.name:
            return
        if not point.attributes.keys().isdisjoint(_IDENTITY):
            self._take_identity(point.attributes)
        self.start, self.end = min(self.start, point.time), max(self.end, point.time)
        # Not every step is a span, and at basic detail none is.
        steps = (
            point.value.count if point.metric == names.STEP_DURATION.name and isinstance(point.value, Histogram) else 0
        )
        if steps >= WARMUP_STEPS:
            self.warm_since = min(self.warm_since, point.time)
        if point.metric == names.PROBE_FAILED.name:
            name = point.attributes.get(names.PROBE_NAME, "unknown")
            if self.probes.get(name, probes.ON) == probes.ON:
                self.probes[name] = probes.FAILED + "see the job's stderr"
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
        self._note_probes(attributes)
        for key in _IDENTITY:
            if key in attributes:
                self.identity[key] = attributes.pop(key)

    @property
    def has_metrics(self) -> bool:
        return bool(self._series)

    def forget_metrics(self) -> None:
        self._series.clear()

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
        return self.caught_up(metric, merged(value for _, value in self.series(metric)))

    def caught_up(self, metric: names.Metric, exported: Histogram) -> Histogram:
        """A process that is killed exports no more, but its status has later totals."""
        count, seconds = self._totals.get(metric, (0, 0.0))
        if int(count) <= exported.count or seconds < exported.total:
            return exported
        return exported + Histogram.of_equal(int(count) - exported.count, seconds - exported.total, names.BUCKET_BOUNDS)

    @property
    def steps(self) -> int:
        """Spans leave more often than metrics, so in a killed job they can be ahead."""
        return max(self.histogram(names.STEP_DURATION).count, self.last_step)

    @property
    def did_work(self) -> bool:
        counters = (names.COMPILE_DURATION, names.COLLECTIVE_OPERATIONS, names.DATALOADER_DURATION)
        if self.steps or self.compiles.count or self.stalls or any(each.name in self._series for each in counters):
            return True
        return any(row.part == names.Part.FORWARD for window in self.profile.early for row in window.rows)

    @property
    def was_last_seen_computing(self) -> bool:
        """Of a process without steps. One that only waits, as the parent of mp.spawn does, was not."""
        spent = total(self.profile.early[-1].rows if self.profile.early else {})
        return spent.blocked < spent.seconds / 2

    def seconds_after_startup(self, metric: names.Metric, span_name: str) -> float:
        """Time in data loading or garbage collection. Starting the loader's workers is not part of a step."""
        began = self.startup.end if self.startup and self.steps else 0
        early = sum(span.seconds for span in self.first_pauses if span.name == span_name and span.start < began)
        if began and metric == names.DATALOADER_DURATION:
            early = max(early, self.input_at_startup)
        return max(0.0, self.histogram(metric).total - early)

    @property
    def input_at_startup(self) -> float:
        """By the ledger. Only the first waits have spans."""
        books = self.profile.early[-1].facts.get(names.TIME_BY_USE, ()) if self.profile.early else ()
        return float(dict(zip(names.USES, books, strict=False)).get(names.Use.INPUT, 0.0))

    def felt_input(self) -> float:
        """Waits for a batch after startup. Where the device was watched, only as far as it stood idle for them."""
        waited = self.seconds_after_startup(names.DATALOADER_DURATION, names.DATALOADER_SPAN.name)
        if not self.histogram(names.DEVICE_STEP_DURATION).count:
            return waited
        return min(waited, sum(idle for _, idle in self.series(names.DEVICE_INPUT_IDLE)))
