"""Spans that are written to a file of their own, past the pipeline."""

import os
from collections.abc import Sequence

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext, Status, StatusCode

from otel_torch._base.text import clean, clean_attributes
from otel_torch._export import otlp_json
from otel_torch._signals.hub import Note


def encode(notes: Sequence[Note], resource: Resource) -> bytes:
    """One line of OTLP JSON."""
    spans = [
        ReadableSpan(
            note.name,
            SpanContext(int.from_bytes(os.urandom(16), "big"), int.from_bytes(os.urandom(8), "big"), is_remote=False),
            resource=resource,
            attributes=clean_attributes(note.attributes),
            status=Status() if note.error is None else Status(StatusCode.ERROR, clean(note.error)),
            start_time=note.start,
            end_time=note.end,
        )
        for note in notes
    ]
    return otlp_json.encode_spans(spans)
