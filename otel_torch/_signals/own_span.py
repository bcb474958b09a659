"""The span of our own pipeline, unless a setting needs the SDK's.

The SDK takes longer to import than anything else that the plugin needs, and to make a span than to encode one.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opentelemetry.trace import Link, Span, SpanContext, SpanKind, Status, StatusCode

from otel_torch._base.text import MAX_NAME, Attributes, clean, clean_attributes, error_message, users_text
from otel_torch._base.unmocked import time
from otel_torch._schema import names

MAX_ADDED = 128  # Of attributes, events and links, as in the SDK.
_UNSET = Status()


class Event(NamedTuple):
    name: str
    timestamp: int
    attributes: Attributes


class OwnSpan(Span):
    """It is read as the SDK's `ReadableSpan` is. A compile's is current in the job's backend, which may add to it."""

    kind = SpanKind.INTERNAL
    status = _UNSET
    events: Sequence[Event] = ()
    end_time: int | None = None

    def __init__(
        self,
        name: str,
        context: SpanContext,
        parent: SpanContext | None,
        start: int,
        attributes: Attributes,
        links: Sequence[Link],
        deliver: Callable[[Any], object],
    ) -> None:
        self.name = name
        self.context = context
        self.parent = parent
        self.start_time = start
        self.attributes = attributes
        self.links = links
        self._deliver = deliver

    def get_span_context(self) -> SpanContext:
        return self.context

    def is_recording(self) -> bool:
        return self.end_time is None and self.context.trace_flags.sampled

    def end(self, end_time: int | None = None) -> None:
        if self.is_recording():
            self.end_time = end_time or time.time_ns()
            self._deliver(self)

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        if self.is_recording() and len(self.attributes) < MAX_ADDED:
            self.attributes = self.attributes | _cleaned(attributes)

    def set_attribute(self, key: str, value: Any) -> None:
        self.set_attributes({key: value})

    def add_event(self, name: str, attributes: Mapping[str, Any] | None = None, timestamp: int | None = None) -> None:
        if self.is_recording() and len(self.events) < MAX_ADDED:
            event = Event(clean(name, MAX_NAME), timestamp or time.time_ns(), _cleaned(attributes or {}))
            self.events = [*self.events, event]

    def add_link(self, context: SpanContext, attributes: Mapping[str, Any] | None = None) -> None:
        if self.is_recording() and context.is_valid and len(self.links) < MAX_ADDED:
            self.links = [*self.links, Link(context)]

    def update_name(self, name: str) -> None:
        if self.is_recording():
            self.name = clean(name, MAX_NAME)

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        if self.is_recording():
            code, text = (
                (status.status_code, status.description) if isinstance(status, Status) else (status, description)
            )
            self.status = Status(code, clean(text) if text and code is StatusCode.ERROR else None)

    def record_exception(
        self,
        exception: BaseException,
        attributes: Mapping[str, Any] | None = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        said = {
            "exception.type": type(exception).__qualname__,
            names.EXCEPTION_MESSAGE: users_text(error_message(exception)),
        }
        self.add_event("exception", {**said, **(attributes or {})}, timestamp)


def _cleaned(attributes: Mapping[str, Any]) -> Attributes:
    """What is no attribute's value is left out. It may be a tensor, which must not be kept."""
    return clean_attributes({clean(key, MAX_NAME): value for key, value in attributes.items() if _is_plain(value)})


def _is_plain(value: object) -> bool:
    items = value if isinstance(value, (list, tuple)) else (value,)
    return all(isinstance(item, (str, int, float)) for item in items)
