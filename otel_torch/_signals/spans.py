"""Makes spans on whichever tracer is in use, with clean values and ids that leave `random` alone."""

import copy
import logging
import random
import threading
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace import INVALID_SPAN, Link, NonRecordingSpan, Span, SpanContext, StatusCode, TraceFlags

from otel_torch._guard import Guard
from otel_torch._text import MAX_NAME, Attributes, clean, clean_attributes


class Ids(threading.local):
    """An SDK id generator. The SDK's own draws from the global `random`, which the job seeds and uses."""

    preset: tuple[int, int] | None = None

    def __init__(self) -> None:
        self._random = random.Random()

    def generate_trace_id(self) -> int:
        return self.preset[0] if self.preset else self._random.getrandbits(128) or 1

    def generate_span_id(self) -> int:
        # A span processor may start spans of its own, and they must not get these ids too.
        preset, self.preset = self.preset, None
        return preset[1] if preset else self._random.getrandbits(64) or 1

    def is_trace_id_random(self) -> bool:
        return True


class ProcessorGuard(threading.local):
    """Around each call into a tracer. The SDK logs a processor's traceback for every span; we warn once."""

    inside = False

    def __init__(self) -> None:
        self._guard = Guard("a span processor", "it may miss spans", "fix or remove it")

    def __enter__(self) -> None:
        self.inside = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        self.inside = False
        return self._guard.__exit__(kind, error, traceback)

    def filter(self, record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if self.inside and record.exc_info else None
        if isinstance(error, Exception):
            self._guard.fail(error)
        return error is None


class Spans:
    def __init__(self) -> None:
        self._ids = Ids()
        self._tracer: trace.Tracer = trace.NoOpTracer()
        self._guard = ProcessorGuard()
        # Job and rank, where the resource does not hold them.
        self.extra_attributes: Callable[[], Attributes] = dict

    def use(self, tracer: trace.Tracer) -> None:
        logger = logging.getLogger("opentelemetry.sdk.trace")
        logger.removeFilter(self._guard)
        if hasattr(tracer, "id_generator"):
            logger.addFilter(self._guard)
            # A copy, so that the provider and its other tracers stay as they are.
            tracer = copy.copy(tracer)
            tracer.id_generator = self._ids
        self._tracer = tracer

    def reserve(self, name: str, ids: tuple[int, int], parent: SpanContext | None = None) -> SpanContext:
        """The context of a span that will be made later with these ids, so that its children can leave first."""
        trace_id = parent.trace_id if parent else ids[0]
        sampled = True
        if sampler := getattr(self._tracer, "sampler", None):
            with self._guard:
                sampled = sampler.should_sample(_context_of(parent), trace_id, name).decision.is_sampled()
        return SpanContext(trace_id, ids[1], False, TraceFlags(TraceFlags.SAMPLED if sampled else TraceFlags.DEFAULT))

    def start(
        self,
        name: str,
        parent: SpanContext | None,
        start: int,
        attributes: Mapping[str, Any],
        links: Sequence[SpanContext | None] = (),
        reserved: SpanContext | None = None,
    ) -> Span:
        self._ids.preset = (reserved.trace_id, reserved.span_id) if reserved else None
        with self._guard:
            return self._tracer.start_span(
                clean(name, MAX_NAME),
                _context_of(parent),
                attributes={**clean_attributes(attributes), **self.extra_attributes()},
                links=[Link(link) for link in links if link and link.is_valid],
                start_time=start,
            )
        return INVALID_SPAN

    def end(self, span: Span, end: int, attributes: Mapping[str, Any] | None = None, error: str | None = None) -> None:
        with self._guard:
            if attributes:
                span.set_attributes(clean_attributes(attributes))
            if error is not None:
                span.set_status(StatusCode.ERROR, clean(error))
            span.end(max(end, getattr(span, "start_time", None) or 0))

    def emit(
        self,
        name: str,
        parent: SpanContext | None,
        start: int,
        end: int,
        attributes: Mapping[str, Any],
        links: Sequence[SpanContext | None] = (),
        reserved: SpanContext | None = None,
        error: str | None = None,
    ) -> SpanContext:
        """Make a span that has already ended."""
        span = self.start(name, parent, start, attributes, links, reserved)
        self.end(span, end, error=error)
        return span.get_span_context()


def is_suppressed() -> bool:
    """Whether the application has switched instrumentation off here. The SDK's tracer does not check."""
    keys = (context._SUPPRESS_INSTRUMENTATION_KEY, "suppress_instrumentation")
    return any(context.get_value(key) for key in keys)


def _context_of(parent: SpanContext | None) -> context.Context:
    if parent is None:
        return context.Context()
    # The rest of the current context, such as baggage, still reaches span processors.
    return trace.set_span_in_context(NonRecordingSpan(parent))
