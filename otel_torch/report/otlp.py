"""Decodes OTLP JSON into spans and points whose known attributes have their documented types."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from sys import intern
from typing import Any

from otel_torch._schema import names
from otel_torch.report.histogram import Histogram

Attributes = dict[str, Any]

# What decoding raises for JSON that has not the shape of OTLP.
MALFORMED = (AttributeError, KeyError, IndexError, TypeError, ValueError, OverflowError)

MAX_TEXT = 16_384
_MAX_LIST = 65_536
_DELTA = (1, "AGGREGATION_TEMPORALITY_DELTA")
_ERROR = (2, "STATUS_CODE_ERROR")
_METRIC_NAMES = frozenset(metric.name for metric in names.METRICS)


@dataclass(slots=True)
class Span:
    name: str
    trace_id: str
    span_id: str
    parent_id: str
    start: int  # Nanoseconds, by the clock of the span's own host.
    end: int
    attributes: Attributes
    error: bool
    links: tuple[str, ...]
    category: str | None = field(default=None, compare=False)  # Where `process.category` keeps its answer.

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / 1e9


@dataclass(slots=True)
class Point:
    metric: str
    attributes: Attributes
    start: int
    time: int
    delta: bool
    value: float | Histogram


def resources(body: dict[str, Any], signal: str) -> Iterator[tuple[Attributes, list[Any]]]:
    """Each resource with the plugin's own spans or metrics, undecoded. `signal` is "Spans" or "Metrics"."""
    for entry in body.get(f"resource{signal}") or ():
        items = [
            item
            for scoped in entry.get(f"scope{signal}") or ()
            if (scoped.get("scope") or {}).get("name", "").startswith(names.SCOPE)
            for item in scoped.get(signal.lower()) or ()
        ]
        if items:
            yield _attributes((entry.get("resource") or {}).get("attributes")), items


def span(raw: dict[str, Any]) -> Span:
    start = _unsigned(raw["startTimeUnixNano"])
    status, links = raw.get("status"), raw.get("links")
    return Span(
        intern(raw["name"][:MAX_TEXT]),
        raw["traceId"].lower(),
        raw["spanId"].lower(),
        (raw.get("parentSpanId") or "").lower(),
        start,
        max(start, _unsigned(raw["endTimeUnixNano"])),
        _attributes(raw.get("attributes")),
        status.get("code") in _ERROR if status else False,
        tuple(link["spanId"].lower() for link in links) if links else (),
    )


def points(metric: dict[str, Any]) -> Iterator[Point]:
    name = metric["name"]
    if name not in _METRIC_NAMES:
        return
    for kind in ("histogram", "exponentialHistogram", "sum", "gauge"):
        data = metric.get(kind) or {}
        for raw in data.get("dataPoints") or ():
            yield Point(
                name,
                _attributes(raw.get("attributes")),
                _unsigned(raw.get("startTimeUnixNano", 0)),
                _unsigned(raw["timeUnixNano"]),
                data.get("aggregationTemporality") in _DELTA,
                _finite(raw.get("asDouble", raw.get("asInt", 0))) if kind in ("sum", "gauge") else _histogram(raw),
            )


def _histogram(raw: dict[str, Any]) -> Histogram:
    counts = tuple(map(int, raw.get("bucketCounts") or ()))
    bounds = _bounds(tuple(raw.get("explicitBounds") or ()))
    if counts and (len(counts) != len(bounds) + 1 or min(counts) < 0 or max(counts) >= 2**64):
        raise ValueError("a histogram's counts do not fit its buckets")
    low, high = (None if raw.get(key) is None else _finite(raw[key]) for key in ("min", "max"))
    return Histogram(_unsigned(raw.get("count", 0)), _finite(raw.get("sum", 0)), low, high, bounds, counts)


@lru_cache(maxsize=16)
def _bounds(raw: tuple[Any, ...]) -> tuple[float, ...]:
    return tuple(map(_finite, raw))


def _unsigned(raw: Any) -> int:
    number = int(raw)
    if not 0 <= number < 2**64:
        raise ValueError(f"{number} is not an unsigned 64-bit number")
    return number


def _finite(raw: Any) -> float:
    number = float(raw)
    if not abs(number) < 1e30:
        raise ValueError(f"{number} is not a usable number")
    return number


def _attributes(pairs: Any) -> Attributes:
    attributes = {}
    for pair in pairs or ():
        key, value = intern(pair["key"]), _value(pair.get("value") or {})
        wanted = _TYPES.get(key)
        if value is not None:
            attributes[key] = value if wanted is None or type(value) is wanted else wanted(value)
    return attributes


def _value(wrapped: dict[str, Any]) -> Any:
    if "stringValue" in wrapped:
        return intern(wrapped["stringValue"][:MAX_TEXT])
    if "intValue" in wrapped:
        return int(wrapped["intValue"])
    if "doubleValue" in wrapped:
        number = float(wrapped["doubleValue"])
        return number if math.isfinite(number) else None
    if "boolValue" in wrapped:
        return bool(wrapped["boolValue"])
    if "arrayValue" in wrapped:
        return tuple(map(_value, (wrapped["arrayValue"].get("values") or ())[:_MAX_LIST]))
    return None


def _tuple_of(kind: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(map(kind, value if isinstance(value, tuple) else (value,)))


# A Collector processor, or OTEL_RESOURCE_ATTRIBUTES, can turn a number into a string. Nothing downstream need care.
_CONVERTERS: dict[str, Callable[[Any], Any]] = {"string": str, "int": int, "double": _finite, "boolean": bool}
_CONVERTERS |= {f"{name}[]": _tuple_of(convert) for name, convert in _CONVERTERS.items()}
_TYPES = {key: _CONVERTERS[declared.type] for key, declared in names.ATTRIBUTES.items()}
