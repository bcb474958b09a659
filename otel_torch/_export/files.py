"""The files in OTEL_TORCH_DIR as destinations: what each line holds, and what is kept when they reach their cap."""

from collections import deque
from collections.abc import Iterator

from otel_torch._export import encode
from otel_torch._export.encode import Ended
from otel_torch._export.producer import Buckets, Export, Family, worth_sending
from otel_torch._export.resource import ResourceSource
from otel_torch._export.rotation import RotatingFile
from otel_torch._export.sender import Destination, Outage
from otel_torch._otlp import build
from otel_torch._schema import names
from otel_torch._signals.hub import Hub

COMPLETE_LINE_EVERY = 60
# After the first exports, a job that is taking steps gets a line for only one export in so many.
FIRST_EXPORTS = 30
EXPORTS_PER_LINE = 6
MAX_AWAITED_PARENTS = 64

Values = dict[tuple[object, ...], float]


def is_rare(span: Ended) -> bool:
    """Whether it is more than what a healthy job makes all the time."""
    attributes = span.attributes or {}
    declared = names.span_type(span.name, attributes)
    return not (declared and declared.routine) or attributes.get(names.STEP_KEPT_BECAUSE) == names.Kept.SLOW


class SpanFiles(Destination[Ended]):
    """Once the first segment is full, rare spans go to a file of their own, which routine ones cannot push out."""

    def __init__(self, stem: str, hub: Hub, resource: ResourceSource, outage: Outage) -> None:
        self.outage = outage
        self._metrics = hub.metrics
        self._resource = resource
        self._limit = hub.config.file_limit
        self._routine = RotatingFile(f"{stem}.traces", self._limit)
        self._rare = RotatingFile(f"{stem}.traces.rare", self._limit)
        # A step ends after the compile in it, and must be kept as long.
        self._parents: deque[int] = deque(maxlen=MAX_AWAITED_PARENTS)

    def write(self, items: list[Ended]) -> None:
        spans = items
        while spans and self._routine.segment == 0:
            line, count = next(self._lines(spans))
            self._append(self._routine, line, count)
            self._sort(spans[:count])
            spans = spans[count:]
        if spans and self._rare.size == 0:
            # Its presence tells a reader that the segments which are gone held nothing rare.
            self._append(self._rare, build.NO_SPANS, 0)
        for file, part in zip((self._rare, self._routine), self._sort(spans), strict=True):
            for line, count in self._lines(part):
                self._append(file, line, count)

    def is_precious(self, item: Ended) -> bool:
        return is_rare(item)

    def lost(self, items: list[Ended]) -> None:
        self._metrics.drop(names.Drop.RARE_SPANS, sum(map(is_rare, items)))

    def _sort(self, spans: list[Ended]) -> tuple[list[Ended], list[Ended]]:
        """Into the rare ones with their parents, and the rest."""
        rare, routine = [], []
        for span in spans:
            if is_rare(span) or (span.context and span.context.span_id in self._parents):
                rare.append(span)
                if span.parent and span.parent.span_id not in self._parents:
                    self._parents.append(span.parent.span_id)
            else:
                routine.append(span)
        return rare, routine

    def _lines(self, spans: list[Ended]) -> Iterator[tuple[bytes, int]]:
        """Lines no larger than a segment, so that the cap can hold, and how many spans each has."""
        if not spans:
            return
        line = build.line(encode.spans(build.JSON, self._resource(), spans))
        if len(line) <= self._routine.segment_size or len(spans) == 1:
            yield line, len(spans)
        else:
            yield from self._lines(spans[: len(spans) // 2])
            yield from self._lines(spans[len(spans) // 2 :])

    def _append(self, file: RotatingFile, line: bytes, count: int) -> None:
        rare, routine = self._rare, self._routine
        while rare.size + routine.size + len(line) > self._limit:
            if rare.can_shrink and (rare.size > self._limit / 2 or not routine.can_shrink):
                self._metrics.drop(names.Drop.RARE_SPANS, rare.shrink())
            else:
                routine.shrink()
        file.append(line, count)


class MetricFiles(Destination[Export]):
    """Most lines leave out the series that have not changed, which is most of them."""

    def __init__(self, stem: str, hub: Hub, resource: ResourceSource, outage: Outage) -> None:
        self.outage = outage
        self._resource = resource
        self._limit = hub.config.file_limit
        self._delta = hub.config.delta
        self._file = RotatingFile(f"{stem}.metrics", self._limit)
        self._written: Values = {}
        self._exports = self._lines = 0
        self._steps = 0.0

    def write(self, items: list[Export]) -> None:
        for families, complete in worth_sending(items, self._delta):
            values = _values(families)
            can_wait = self._can_wait(values)
            if complete or self._delta or self._file.at_new_segment:
                self._write(families, values)
            elif not can_wait:
                whole = self._lines % COMPLETE_LINE_EVERY == 0
                self._write(families if whole else self._changes(families, values), values)

    def _can_wait(self, values: Values) -> bool:
        """While steps advance, a later line will say the same. A hang or a new series must be on file at once."""
        self._exports += 1
        before = self._steps
        self._steps = sum(value for series, value in values.items() if series[0] == names.STEP_DURATION.name)
        is_due = self._exports <= FIRST_EXPORTS or self._exports % EXPORTS_PER_LINE == 0
        return self._steps > before and not is_due and values.keys() <= self._written.keys()

    def _changes(self, families: list[Family], values: Values) -> list[Family]:
        def is_news(family: Family, series: tuple[object, ...]) -> bool:
            # What is open now is on every line, because the last line may be all that anyone looks at.
            is_open = family.metric.kind in ("gauge", "updown") and values[series] != 0
            return is_open or self._written.get(series, 0) != values[series]

        return [
            family._replace(points=points)
            for family in families
            if (points := [p for p in family.points if is_news(family, (family.metric.name, *p.attributes.items()))])
        ]

    def _write(self, families: list[Family], values: Values) -> None:
        if families:
            line = build.line(encode.metrics(build.JSON, self._resource(), families))
            while self._file.size + len(line) > self._limit:
                self._file.shrink()
            self._file.append(line)
        self._written = values
        self._lines += 1


def _values(families: list[Family]) -> Values:
    """One number for each series, which changes when the series does."""
    return {
        (family.metric.name, *attributes.items()): sum(value.counts) if isinstance(value, Buckets) else value
        for family in families
        for attributes, _, _, value in family.points
    }
