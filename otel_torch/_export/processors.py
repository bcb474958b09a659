"""Our span processors, on our own provider and on the application's."""

import weakref

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, TracerProvider

from otel_torch._export.encode import Ended
from otel_torch._export.sender import Sender
from otel_torch._schema import names
from otel_torch._signals.scopes import Scopes
from otel_torch._torch.invisible import hide_all


class Fanout(SpanProcessor):
    """Queues each span for each sender."""

    def __init__(self, senders: list[Sender[Ended]]) -> None:
        self.senders = senders

    def on_end(self, span: ReadableSpan) -> None:
        if span.context and span.context.trace_flags.sampled:
            for sender in self.senders:
                sender.put(span)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return True


class _Guest(Fanout):
    """On the application's provider, it passes on only our spans.

    Of the others it notes which were open on a thread, so that slow waits nest under them.
    """

    scopes: Scopes

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if not _is_ours(span):
            self.scopes.opened(span.get_span_context(), span.start_time or 0)

    def on_end(self, span: ReadableSpan) -> None:
        if span.context:
            self.scopes.closed(span.context, span.end_time or 0)
        if self.senders and _is_ours(span):
            super().on_end(span)


_guests: "weakref.WeakKeyDictionary[trace.TracerProvider, _Guest]" = weakref.WeakKeyDictionary()


def join(provider: trace.TracerProvider, scopes: Scopes, senders: list[Sender[Ended]]) -> None:
    """Watch the application's provider. The SDK cannot remove a processor, so each provider gets one for good."""
    if not isinstance(provider, TracerProvider):
        return
    is_new = provider not in _guests
    guest = _guests.setdefault(provider, _Guest(senders))
    guest.scopes, guest.senders = scopes, senders
    if is_new:
        hide_all(_Guest.on_start, _Guest.on_end, _Guest.force_flush)
        provider.add_span_processor(guest)


def _is_ours(span: ReadableSpan) -> bool:
    return span.instrumentation_scope is not None and span.instrumentation_scope.name == names.SCOPE
