"""Reads OTLP JSON into objects that tests can assert on. It shares no code with the product."""

import json
from dataclasses import dataclass, field
from pathlib import Path


def plain(value):
    ((kind, content),) = value.items()
    if kind == "arrayValue":
        return [plain(item) for item in content.get("values", [])]
    return int(content) if kind == "intValue" else content


def attributes(owner):
    return {pair["key"]: plain(pair["value"]) for pair in owner.get("attributes", [])}


class Described:
    def __getitem__(self, key):
        return {**self.resource, **self.attributes}[key]

    def get(self, key):
        return {**self.resource, **self.attributes}.get(key)

    @property
    def rank(self):
        return self.get("pytorch.rank")


@dataclass(repr=False)
class Span(Described):
    name: str
    trace: str
    id: str
    parent: str | None
    start: float
    end: float
    attributes: dict
    resource: dict
    links: list
    error: str | None

    @property
    def seconds(self):
        return self.end - self.start

    def __repr__(self):
        return f"<{self.name} {self.seconds:.3f}s {str(self.attributes)[:400]}>"


@dataclass
class Point(Described):
    name: str
    attributes: dict
    resource: dict = field(repr=False)
    value: float  # The count, for a histogram.
    raw: dict = field(repr=False, compare=False)
    temporality: int | None


class Telemetry:
    def __init__(self, requests):
        self.spans, self.points = [], []
        for request in requests:
            for group in request.get("resourceSpans", []):
                raws = [raw for scope in group["scopeSpans"] for raw in scope["spans"]]
                self.spans += [_span(raw, attributes(group["resource"])) for raw in raws]
            for group in request.get("resourceMetrics", []):
                for metric in (metric for scope in group["scopeMetrics"] for metric in scope["metrics"]):
                    self.points += _points(metric, attributes(group["resource"]))
        self.spans.sort(key=lambda span: span.start)

    @classmethod
    def from_folder(cls, folder):
        texts = [path.read_text() for path in sorted(Path(folder).glob("*.jsonl"))]
        return cls(json.loads(line) for text in texts for line in text.splitlines(keepends=True) if line.endswith("\n"))

    def named(self, name):
        """`step` also finds `step rank 1`."""
        return [span for span in self.spans if span.name == name or span.name.startswith(f"{name} rank ")]

    def compiles(self, trigger=None):
        found = [span for span in self.spans if "pytorch.compile.trigger" in span.attributes]
        return [span for span in found if trigger in (None, span["pytorch.compile.trigger"])]

    def children(self, parent):
        return [span for span in self.spans if span.parent == parent.id]

    def parent(self, child):
        return next((span for span in self.spans if span.id == child.parent), None)

    def history(self, name, *values, rank=None):
        """Every point of a metric whose attributes include `values`."""
        points = [p for p in self.points if p.name == name and rank in (None, p.rank)]
        return [point for point in points if all(value in point.attributes.values() for value in values)]

    def latest(self, name, *values, rank=None):
        """The last point of each series of each process."""
        series = {}
        for point in self.history(name, *values, rank=rank):
            labels = [pair for pair in point.attributes.items() if pair[0] not in point.resource]
            series[point["service.instance.id"], tuple(labels)] = point
        return list(series.values())

    def total(self, name, *values, rank=None):
        return sum(point.value for point in self.latest(name, *values, rank=rank))


def _span(raw, resource):
    status = raw.get("status", {})
    return Span(
        raw["name"],
        raw["traceId"],
        raw["spanId"],
        raw.get("parentSpanId") or None,
        int(raw["startTimeUnixNano"]) / 1e9,
        int(raw["endTimeUnixNano"]) / 1e9,
        attributes(raw),
        resource,
        [link["spanId"] for link in raw.get("links", [])],
        status.get("message", "") if status.get("code") == 2 else None,
    )


def _points(metric, resource):
    body = metric.get("histogram") or metric.get("sum") or metric["gauge"]
    for raw in body["dataPoints"]:
        value = raw["asDouble"] if "asDouble" in raw else int(raw.get("count") or raw.get("asInt") or 0)
        yield Point(metric["name"], attributes(raw), resource, value, raw, body.get("aggregationTemporality"))
