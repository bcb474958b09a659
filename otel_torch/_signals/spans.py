"""Makes spans on whichever tracer is in use, with clean values and ids that leave `random` alone."""

import logging
import random
import threading
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, NamedTuple

from opentelemetry import context, trace
from opentelemetry.trace import (
    INVALID_SPAN,
    INVALID_SPAN_CONTEXT,
    Link,
    NonRecordingSpan,
    Span,
    SpanContext,
    StatusCode,
    TraceFlags,
)

from otel_torch._base.guard import Guard
from otel_torch._base.text import MAX_NAME, Attributes, clean, clean_attributes, users_text
from otel_torch._signals import sdk
from otel_torch._signals.metrics import Mailbox
from otel_torch._signals.own_span import OwnSpan
from otel_torch._signals.sdk import is_suppressed as is_suppressed

MAX_RESERVED = 1024
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)


class Emitted(NamedTuple):
    """A span as plain data, with its values cleaned, whether or not the tracer has sampled it."""

    name: str
    context: SpanContext
    parent: SpanContext | None
    start: int
    end: int
    attributes: Attributes
    error: bool
    links: list[SpanContext]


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


class _Sampler:
    """Asks the tracer's sampler once for each span.

    One that limits a rate may say yes when a span is reserved and no when it is made, after its children have left.
    """

    def __init__(self, sampler: Any, ids: Ids) -> None:
        self._sampler = sampler
        self._ids = ids
        self._decided: dict[tuple[int, int] | None, Any] = {}

    def decide(self, ids: tuple[int, int], parent: context.Context, name: str) -> bool:
        if len(self._decided) >= MAX_RESERVED:  # Some reserved spans are never made.
            self._decided.clear()
        result = self._decided[ids] = self._sampler.should_sample(parent, ids[0], name)
        return bool(result.decision.is_sampled())

    def should_sample(self, *arguments: Any, **options: Any) -> Any:
        return self._decided.pop(self._ids.preset, None) or self._sampler.should_sample(*arguments, **options)


class ProcessorGuard(threading.local):
    """Around each call into a tracer. The SDK logs a processor's traceback for every span; we warn once."""

    inside = False
    interruption: BaseException | None = None  # The job's own exception, if the SDK has caught one.

    def __init__(self) -> None:
        self._guard = Guard("a span processor", "it may miss spans", "fix or remove it")

    def __enter__(self) -> None:
        self.inside = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        self.inside, interruption, self.interruption = False, self.interruption, None
        if interruption is not None:
            raise interruption
        return self._guard.__exit__(kind, error, traceback)

    def filter(self, record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if self.inside and record.exc_info else None
        if error is not None and not self._guard.contains(error):
            self.interruption = error
        return error is None


class Spans:
    def __init__(self) -> None:
        self._ids = Ids()
        self._tracer: trace.Tracer = trace.NoOpTracer()
        self._sampler: _Sampler | None = None  # None where the tracer cannot be given our ids.
        self._deliver: Callable[[OwnSpan], object] | None = None  # In place of a tracer.
        self._guard = ProcessorGuard()
        # Job and rank, where the resource does not hold them.
        self.extra_attributes: Callable[[], Attributes] = dict
        self.copies: Mailbox[Emitted] | None = None  # For the diagnosis inside the job.
        self._open: dict[int, Emitted] = {}

    def use(self, tracer: trace.Tracer) -> None:
        logger = logging.getLogger("opentelemetry.sdk.trace")
        logger.removeFilter(self._guard)
        self._sampler = self._deliver = None
        if steered := sdk.steered(tracer, self._ids, self._wrap_sampler):
            logger.addFilter(self._guard)
        self._tracer = steered or tracer

    def use_no_tracer(self, deliver: Callable[[OwnSpan], object]) -> None:
        """Spans are then sampled as by the SDK's default: as their parent was, or else always."""
        self.use(trace.NoOpTracer())
        self._deliver = deliver

    def _wrap_sampler(self, sampler: object) -> _Sampler:
        self._sampler = _Sampler(sampler, self._ids)
        return self._sampler

    def reserve(self, name: str, ids: tuple[int, int], parent: SpanContext | None = None) -> SpanContext:
        """The context of a span that will be made later with these ids, so that its children can leave first.

        It is invalid under a tracer that chooses its own ids. The children are then roots, and name no false parent.
        """
        sampler = self._sampler
        if self._deliver is not None:
            return _child_of(parent, ids)
        if sampler is None:
            return INVALID_SPAN_CONTEXT
        trace_id = parent.trace_id if parent and parent.is_valid else ids[0]
        sampled = True
        with self._guard:
            sampled = sampler.decide((trace_id, ids[1]), _context_of(parent), name)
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
        with self._guard:
            if reserved is None and self._would_be_orphan(name, parent):
                parent, links = None, [*links, parent]
            name, cleaned = clean(name, MAX_NAME), clean_attributes(attributes)
            valid = [link for link in links if link and link.is_valid]
            span = self._make(name, parent, start, cleaned | self.extra_attributes(), list(map(Link, valid)), reserved)
            if self.copies is not None and span.get_span_context().is_valid:
                if len(self._open) >= MAX_RESERVED:  # Some spans never end.
                    self._open.clear()
                self._open[id(span)] = Emitted(name, span.get_span_context(), parent, start, 0, cleaned, False, valid)
            return span
        return INVALID_SPAN

    def end(self, span: Span, end: int, attributes: Mapping[str, Any] | None = None, error: str | None = None) -> None:
        with self._guard:
            if cleaned := clean_attributes(attributes) if attributes else {}:
                span.set_attributes(cleaned)
            if (began := self._open.pop(id(span), None)) is not None and self.copies is not None:
                name, own, parent, start, _, first, _, links = began
                self.copies.put(
                    Emitted(name, own, parent, start, max(end, start), first | cleaned, error is not None, links)
                )
            if error is not None:
                span.set_status(StatusCode.ERROR, users_text(error))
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

    def _make(
        self,
        name: str,
        parent: SpanContext | None,
        start: int,
        attributes: Attributes,
        links: list[Link],
        reserved: SpanContext | None,
    ) -> Span:
        ids = self._ids
        ids.preset = (reserved.trace_id, reserved.span_id) if reserved and reserved.is_valid else None
        if (deliver := self._deliver) is None:
            return self._tracer.start_span(
                name, _context_of(parent), attributes=attributes, links=links, start_time=start
            )
        own = _child_of(parent, (ids.generate_trace_id(), ids.generate_span_id()))
        return OwnSpan(name, own, parent if parent and parent.is_valid else None, start, attributes, links, deliver)

    def _would_be_orphan(self, name: str, parent: SpanContext | None) -> bool:
        """Whether its parent was sampled out, by the application or by us, and our sampler would keep the child."""
        sampler = self._sampler
        if sampler is None or parent is None or not parent.is_valid or parent.trace_flags.sampled:
            return False
        return bool(sampler.should_sample(_context_of(parent), parent.trace_id, name).decision.is_sampled())


def _child_of(parent: SpanContext | None, ids: tuple[int, int]) -> SpanContext:
    if parent is None or not parent.is_valid:
        return SpanContext(*ids, False, _SAMPLED)
    return SpanContext(parent.trace_id, ids[1], False, parent.trace_flags, parent.trace_state)


def _context_of(parent: SpanContext | None) -> context.Context:
    if parent is None or not parent.is_valid:
        return context.Context()
    # The rest of the current context, such as baggage, still reaches span processors.
    return trace.set_span_in_context(NonRecordingSpan(parent))
