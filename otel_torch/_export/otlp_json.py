"""OTLP JSON as the specification has it: hex ids, integer enums, 64-bit integers and NaN as strings.

Written directly, because protobuf's JSON printer gets ids wrong, is slow under the GIL, and would make
the file exporter depend on the job's protobuf version.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opentelemetry.sdk.metrics.export import Gauge, Histogram, HistogramDataPoint, Metric, MetricsData
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext, StatusCode

from otel_torch import __version__
from otel_torch._names import SCOPE

Json = dict[str, Any]

_SCOPE = {"name": SCOPE, "version": __version__}
_STATUS_ERROR = 2


def encode_spans(spans: Sequence[ReadableSpan]) -> bytes:
    """One line for spans that share a resource."""
    scope = {"scope": _SCOPE, "spans": [_span(span) for span in spans]}
    return _line({"resourceSpans": [{"resource": _resource(spans[0].resource), "scopeSpans": [scope]}]})


def encode_metrics(data: MetricsData, keep: Callable[[Metric, Any], bool]) -> bytes:
    """One line with the points that `keep` accepts, or nothing if there are none."""
    (group,) = data.resource_metrics
    metrics = [
        _metric(metric, points)
        for scope in group.scope_metrics
        for metric in scope.metrics
        if (points := [point for point in metric.data.data_points if keep(metric, point)])
    ]
    resource = {"resource": _resource(group.resource), "scopeMetrics": [{"scope": _SCOPE, "metrics": metrics}]}
    return _line({"resourceMetrics": [resource]}) if metrics else b""


def _line(request: Json) -> bytes:
    return json.dumps(request, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def _resource(resource: Resource) -> Json:
    return {"attributes": _attributes(resource.attributes)}


def _span(span: ReadableSpan) -> Json:
    assert span.context is not None
    encoded = {
        **_ids(span.context),
        "name": span.name,
        "kind": span.kind.value + 1,  # OTLP counts from "unspecified".
        "startTimeUnixNano": str(span.start_time),
        "endTimeUnixNano": str(span.end_time),
        "attributes": _attributes(span.attributes),
    }
    if span.parent:
        encoded["parentSpanId"] = f"{span.parent.span_id:016x}"
    if span.links:
        encoded["links"] = [_ids(link.context) for link in span.links]
    if span.events:
        encoded["events"] = [
            {"timeUnixNano": str(event.timestamp), "name": event.name, "attributes": _attributes(event.attributes)}
            for event in span.events
        ]
    if span.status.status_code is StatusCode.ERROR:
        encoded["status"] = {"code": _STATUS_ERROR, "message": span.status.description or ""}
    return encoded


def _ids(context: SpanContext) -> Json:
    state = {"traceState": context.trace_state.to_header()} if context.trace_state else {}
    return {"traceId": f"{context.trace_id:032x}", "spanId": f"{context.span_id:016x}", **state}


def _metric(metric: Metric, points: list[Any]) -> Json:
    data: Any = metric.data
    body: Json = {"dataPoints": [_point(point) for point in points]}
    if isinstance(data, Gauge):
        kind = "gauge"
    else:
        kind = "histogram" if isinstance(data, Histogram) else "sum"
        body["aggregationTemporality"] = int(data.aggregation_temporality)
        if kind == "sum":
            body["isMonotonic"] = data.is_monotonic
    return {"name": metric.name, "unit": metric.unit, kind: body}


def _point(point: Any) -> Json:
    encoded: Json = {"startTimeUnixNano": str(point.start_time_unix_nano), "timeUnixNano": str(point.time_unix_nano)}
    if point.attributes:
        encoded["attributes"] = _attributes(point.attributes)
    if isinstance(point, HistogramDataPoint):
        encoded["count"], encoded["sum"] = str(point.count), _double(point.sum)
        encoded["bucketCounts"] = [str(count) for count in point.bucket_counts]
        encoded["explicitBounds"] = [int(bound) if bound >= 1 else bound for bound in point.explicit_bounds]
        if point.min is not None and point.max is not None:
            encoded["min"], encoded["max"] = _double(point.min), _double(point.max)
    elif isinstance(point.value, int):
        encoded["asInt"] = str(point.value)
    else:
        encoded["asDouble"] = _double(point.value)
    return encoded


def _attributes(attributes: Mapping[str, Any] | None) -> list[Json]:
    return [{"key": key, "value": _value(value)} for key, value in (attributes or {}).items()]


def _value(value: object) -> Json:
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int):
        return {"intValue": str(value)}
    if isinstance(value, float):
        return {"doubleValue": _double(value)}
    if isinstance(value, (list, tuple)):
        return {"arrayValue": {"values": [_value(item) for item in value]}}
    return {"stringValue": str(value)}


def _double(number: float) -> float | str:
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"
