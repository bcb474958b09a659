"""OTLP's protobuf requests, made with `opentelemetry-proto` alone.

The SDK's encoders come in packages that pin the SDK's version, and installing one would replace the application's.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext, StatusCode

from otel_torch import __version__
from otel_torch._export.producer import Buckets, Family, Point
from otel_torch._otlp.messages import REQUESTS
from otel_torch._schema.names import BUCKET_BOUNDS, SCHEMA_URL, SCOPE

_SCOPE = {"scope": {"name": SCOPE, "version": __version__}, "schema_url": SCHEMA_URL}
_PARENT_IS_LOCAL, _PARENT_IS_REMOTE = 0x100, 0x300


def encode_spans(resource: Resource, spans: Sequence[ReadableSpan]) -> Any:
    request = REQUESTS["traces"]()
    scope = _add_resource(request.resource_spans, resource).scope_spans.add(**_SCOPE)
    for span in spans:
        _add_span(scope.spans, span)
    return request


def encode_metrics(resource: Resource, families: Sequence[Family]) -> Any:
    request = REQUESTS["metrics"]()
    scope = _add_resource(request.resource_metrics, resource).scope_metrics.add(**_SCOPE)
    for family in families:
        metric = family.metric
        data = getattr(
            scope.metrics.add(name=metric.name, description=metric.description, unit=metric.unit), family.form
        )
        if family.form != "gauge":
            data.aggregation_temporality = family.temporality
        if family.form == "sum":
            data.is_monotonic = metric.kind == "counter"
        for point in family.points:
            _add_point(data.data_points, point)
    return request


def _add_resource(groups: Any, resource: Resource) -> Any:
    group = groups.add(schema_url=SCHEMA_URL)
    _describe(group.resource, resource.attributes)
    return group


def _add_span(spans: Any, span: ReadableSpan) -> None:
    assert span.context is not None
    encoded = spans.add(
        **_ids(span.context),
        name=span.name,
        kind=span.kind.value + 1,  # OTLP counts from "unspecified".
        start_time_unix_nano=span.start_time,
        end_time_unix_nano=span.end_time,
        flags=_PARENT_IS_REMOTE if span.parent and span.parent.is_remote else _PARENT_IS_LOCAL,
    )
    _describe(encoded, span.attributes)
    if span.parent:
        encoded.parent_span_id = span.parent.span_id.to_bytes(8, "big")
    for link in span.links:
        encoded.links.add(**_ids(link.context))
    for event in span.events:
        _describe(encoded.events.add(time_unix_nano=event.timestamp, name=event.name), event.attributes)
    if span.status.status_code is StatusCode.ERROR:
        encoded.status.code, encoded.status.message = StatusCode.ERROR.value, span.status.description or ""


def _ids(context: SpanContext) -> dict[str, Any]:
    return {
        "trace_id": context.trace_id.to_bytes(16, "big"),
        "span_id": context.span_id.to_bytes(8, "big"),
        "trace_state": context.trace_state.to_header() if context.trace_state else None,
    }


def _add_point(points: Any, point: Point) -> None:
    value: dict[str, Any]
    if isinstance(point.value, Buckets):
        counts, total, low, high = point.value
        value = {"count": sum(counts), "sum": total, "min": low, "max": high}
        value |= {"bucket_counts": counts, "explicit_bounds": BUCKET_BOUNDS}
    else:
        value = {"as_int" if isinstance(point.value, int) else "as_double": point.value}
    _describe(points.add(start_time_unix_nano=point.start, time_unix_nano=point.time, **value), point.attributes)


def _describe(owner: Any, attributes: Mapping[str, Any] | None) -> None:
    for key, value in (attributes or {}).items():
        _fill(owner.attributes.add(key=key).value, value)


def _fill(encoded: Any, value: object) -> None:
    if isinstance(value, bool):
        encoded.bool_value = value
    elif isinstance(value, int) and -(2**63) <= value < 2**63:
        encoded.int_value = value
    elif isinstance(value, float):
        encoded.double_value = value
    elif isinstance(value, (list, tuple)):
        encoded.array_value.SetInParent()
        for item in value:
            _fill(encoded.array_value.values.add(), item)
    else:
        encoded.string_value = str(value)
