"""Spans, and our points of metrics, as OTLP requests."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from opentelemetry.trace import SpanContext, StatusCode

from otel_torch._export.producer import Family
from otel_torch._otlp.build import Attributes, Builder, Ids, Message
from otel_torch._signals.own_span import OwnSpan

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

Ended: TypeAlias = "OwnSpan | ReadableSpan"


def spans(builder: Builder, resource: Attributes, items: Sequence[Ended]) -> Message:
    return builder.request("spans", resource, (_span(builder, span) for span in items))


def metrics(builder: Builder, resource: Attributes, families: Sequence[Family]) -> Message:
    messages = (
        builder.metric(family.metric, family.form, family.temporality, (builder.point(*each) for each in family.points))
        for family in families
    )
    return builder.request("metrics", resource, messages)


def _span(builder: Builder, span: Ended) -> Message:
    assert span.context is not None
    return builder.span(
        span.name,
        _ids(span.context),
        span.start_time or 0,
        span.end_time or 0,
        span.attributes,
        error=(span.status.description or "") if span.status.status_code is StatusCode.ERROR else None,
        kind=span.kind.value + 1,  # OTLP counts from "unspecified".
        parent=span.parent.span_id if span.parent else None,
        parent_is_remote=bool(span.parent and span.parent.is_remote),
        links=[_ids(link.context) for link in span.links],
        events=[(event.name, event.timestamp, event.attributes) for event in span.events],
    )


def _ids(context: SpanContext) -> Ids:
    return Ids(context.trace_id, context.span_id, context.trace_state.to_header() if context.trace_state else "")
