"""Decodes OTLP JSON into spans and points whose known attributes have their documented types."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from sys import intern
from typing import Annotated, Any

from msgspec import Meta, Raw, Struct
from msgspec.json import Decoder

from otel_torch._diagnosis.model.histogram import Histogram
from otel_torch._diagnosis.model.telemetry import Attributes, Point, Span
from otel_torch._schema import names

# What JSON that has not the shape of OTLP raises, here and in the model. msgspec's errors are ValueErrors.
MALFORMED = (AttributeError, KeyError, IndexError, TypeError, ValueError, OverflowError)

MAX_TEXT = 16_384
_MAX_LIST = 65_536
_LARGEST = 1e30
_DELTA = (1, "AGGREGATION_TEMPORALITY_DELTA")
_ERROR = (2, "STATUS_CODE_ERROR")
_METRIC_NAMES = frozenset(metric.name for metric in names.METRICS)

_Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Finite = Annotated[float, Meta(gt=-_LARGEST, lt=_LARGEST)]


class _Message(Struct, rename="camel", gc=False):
    pass


class _Value(_Message):
    string_value: str | None = None
    int_value: int | None = None
    double_value: float | None = None
    bool_value: bool | None = None
    array_value: _Array | None = None


class _Array(_Message):
    values: list[_Value] | None = None


class _Pair(_Message):
    key: str
    value: _Value | None = None


class _Link(_Message):
    span_id: str


class _Status(_Message):
    code: int | str | None = None


class SpanMessage(_Message):
    name: str
    trace_id: str
    span_id: str
    start_time_unix_nano: _Count
    end_time_unix_nano: _Count
    parent_span_id: str | None = None
    attributes: list[_Pair] | None = None
    status: _Status | None = None
    links: list[_Link] | None = None


class _Point(_Message):
    time_unix_nano: _Count
    start_time_unix_nano: _Count = 0
    attributes: list[_Pair] | None = None
    as_double: _Finite | None = None
    as_int: int = 0
    count: _Count = 0
    sum: _Finite = 0.0
    min: _Finite | None = None
    max: _Finite | None = None
    bucket_counts: tuple[_Count, ...] | None = None
    explicit_bounds: tuple[_Finite, ...] | None = None


class _Points(_Message):
    data_points: list[_Point] | None = None
    aggregation_temporality: int | str | None = None


class _Metric(_Message):
    name: str
    histogram: _Points | None = None
    exponential_histogram: _Points | None = None
    sum: _Points | None = None
    gauge: _Points | None = None


class _Scope(_Message):
    name: str = ""


class _Scoped(_Message):
    """Its items stay undecoded, so that one that is malformed costs no other, and another library's cost nothing."""

    scope: _Scope | None = None
    spans: list[Raw] | None = None
    metrics: list[Raw] | None = None


class _Resource(_Message):
    attributes: list[_Pair] | None = None


class _OfAResource(_Message):
    resource: _Resource | None = None
    scope_spans: list[_Scoped] | None = None
    scope_metrics: list[_Scoped] | None = None


# Not strict, because OTLP writes 64-bit numbers as strings.
_decode_resources = Decoder(list[_OfAResource] | None, strict=False).decode
_decode_metric = Decoder(_Metric, strict=False).decode
_decode_array = Decoder(tuple[str | bool | int | float, ...]).decode
decode_span = Decoder(SpanMessage, strict=False).decode
# The spans of a trace lie together, and need only one string for their trace's id and one for their parent's.
_shared_id = lru_cache(maxsize=512)(str.lower)


def resources(raw: Raw | None) -> Iterator[tuple[Attributes, list[Raw]]]:
    """Each resource with the plugin's own items. `raw` is a request's `resourceSpans` or its `resourceMetrics`."""
    for entry in (raw and _decode_resources(raw)) or ():
        scopes = entry.scope_spans or entry.scope_metrics or ()
        ours = (each for each in scopes if each.scope and each.scope.name.startswith(names.SCOPE))
        if items := [item for each in ours for item in each.spans or each.metrics or ()]:
            yield _attributes(entry.resource.attributes if entry.resource else None), items


def span(message: SpanMessage) -> Span:
    start, end = message.start_time_unix_nano, message.end_time_unix_nano
    status, links = message.status, message.links
    return Span(
        intern(message.name[:MAX_TEXT]),
        _shared_id(message.trace_id),
        message.span_id.lower(),
        _shared_id(message.parent_span_id or ""),
        start,
        end if end > start else start,
        _attributes(message.attributes),
        status.code in _ERROR if status else False,
        tuple(link.span_id.lower() for link in links) if links else (),
    )


def points(raw: Raw) -> Iterator[Point]:
    metric = _decode_metric(raw)
    numbers = metric.sum or metric.gauge
    data = numbers or metric.histogram or metric.exponential_histogram
    if data is None or metric.name not in _METRIC_NAMES:
        return
    for point in data.data_points or ():
        number = point.as_int if point.as_double is None else point.as_double
        yield Point(
            intern(metric.name),
            _attributes(point.attributes),
            point.start_time_unix_nano,
            point.time_unix_nano,
            data.aggregation_temporality in _DELTA,
            _finite(number) if numbers else _histogram(point),
        )


def _histogram(point: _Point) -> Histogram:
    counts, bounds = point.bucket_counts or (), _shared(point.explicit_bounds or ())
    if counts and len(counts) != len(bounds) + 1:
        raise ValueError("a histogram's counts do not fit its buckets")
    return Histogram(point.count, point.sum, point.min, point.max, bounds, counts)


@lru_cache(maxsize=16)
def _shared(bounds: tuple[float, ...]) -> tuple[float, ...]:
    return bounds


def _finite(raw: Any) -> float:
    number = float(raw)
    if not abs(number) < _LARGEST:
        raise ValueError(f"{number} is not a usable number")
    return number


def _attributes(pairs: list[_Pair] | None) -> Attributes:
    attributes: Attributes = {}
    for pair in pairs or ():
        if (given := pair.value) is None:
            continue
        key, wanted = _DECLARED.get(pair.key) or (intern(pair.key), None)
        # Nearly all are text or whole numbers that have their declared type already.
        if wanted is str and given.string_value is not None:
            attributes[key] = intern(given.string_value[:MAX_TEXT])
        elif wanted is int and given.string_value is None and given.int_value is not None:
            attributes[key] = given.int_value
        elif (value := _value(given)) is not None:
            attributes[key] = value if wanted is None else wanted(value)
    return attributes


def _value(value: _Value) -> Any:
    if value.string_value is not None:
        return intern(value.string_value[:MAX_TEXT])
    if value.int_value is not None:
        return value.int_value
    if value.double_value is not None:
        return value.double_value if math.isfinite(value.double_value) else None
    if value.array_value is not None:
        return tuple(map(_value, (value.array_value.values or ())[:_MAX_LIST]))
    return value.bool_value


def _tuple_of(kind: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    def convert(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str) and value.startswith("["):  # Jaeger gives an array back as a string of JSON.
            value = _decode_array(value)
        return tuple(map(kind, value if isinstance(value, tuple) else (value,)))

    return convert


# A Collector processor, or OTEL_RESOURCE_ATTRIBUTES, can turn a number into a string. Nothing downstream need care.
_CONVERTERS: dict[str, Callable[[Any], Any]] = {"string": str, "int": int, "double": _finite, "boolean": bool}
_CONVERTERS |= {f"{name}[]": _tuple_of(convert) for name, convert in _CONVERTERS.items()}
# With the schema's own string for each key, so that all spans share it.
_DECLARED = {key: (key, _CONVERTERS[declared.type]) for key, declared in names.ATTRIBUTES.items()}
