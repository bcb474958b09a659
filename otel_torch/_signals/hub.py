"""What the runtime hands to each probe."""

import uuid
from collections.abc import Callable, Iterable
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace import SpanContext
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_torch._config import Config
from otel_torch._guard import Guard
from otel_torch._identity import Identity
from otel_torch._patch import Patches
from otel_torch._signals.activity import Activity, Group
from otel_torch._signals.metrics import Metrics
from otel_torch._signals.scopes import Scopes
from otel_torch._signals.spans import Spans
from otel_torch._signals.timeline import Leaf, Timeline


class Hub:
    def __init__(self, config: Config, identity: Identity, started: int, wake: Callable[[], object]) -> None:
        self.config = config
        self.identity = identity
        self.launched_as_rank = identity.role == "rank"
        self.instance = str(uuid.uuid4())
        # A worker process has no threads and no exporter until a probe calls this.
        self.wake = wake
        self.root = _remote_parent(config)
        self.metrics = Metrics()
        self.spans = Spans()
        self.scopes = Scopes(config.slow_wait)
        self.activity = Activity()
        self.timeline = Timeline(
            config, self.spans, self.metrics, lambda: self.identity, self.instance, started, self.root
        )
        # Called with each new group and torch's object for it, which they must not keep.
        self.on_group: list[Callable[[Group, Any], object]] = []
        self.on_group_destroyed: list[Callable[[Group], object]] = []
        # Called with the job's store, or None when the job lets go of it.
        self.on_store: list[Callable[[Any], object]] = []


class Probe:
    """A source of telemetry. The runtime calls each method under the probe's guard."""

    name: str
    cost: str  # What the user loses if it fails.

    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self.guard = Guard(f"the {self.name} probe", self.cost)
        self.patches = Patches()

    def attach(self) -> None:
        raise NotImplementedError

    def awake(self) -> None:
        """The process has something to say, and may now have threads."""

    def drain(self, thorough: bool) -> Iterable[Leaf]:
        """Turn what the hot path queued into metrics and leaves. `thorough` is set before an export."""
        return ()

    def settled(self) -> None:
        """The timeline has judged the steps that ended before the last `drain`."""

    def finish(self) -> None:
        """The process is about to exit, or the plugin to be switched off."""


def _remote_parent(config: Config) -> SpanContext | None:
    carrier = {"traceparent": config.traceparent or "", "tracestate": config.tracestate or ""}
    parent = trace.get_current_span(TraceContextTextMapPropagator().extract(carrier, context.Context()))
    return parent.get_span_context() if parent.get_span_context().is_valid else None
