"""Connects the hub to its destinations: a caller's providers, or OTLP, files and the console."""

import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, MetricsData, ResourceMetrics
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, TracerProvider

from otel_torch import __version__
from otel_torch import _names as names
from otel_torch._config import Route
from otel_torch._export.files import MetricFile, SpanFile
from otel_torch._export.producer import Producer
from otel_torch._export.providers import Providers
from otel_torch._export.replay import Replay, replay_for
from otel_torch._export.resource import ResourceSource
from otel_torch._export.sender import Outage, Sender, flush_all
from otel_torch._guard import Guard
from otel_torch._patch import Patches
from otel_torch._signals.hub import Hub
from otel_torch._signals.metrics import Snapshot
from otel_torch._signals.scopes import Scopes
from otel_torch._signals.spans import ProcessorGuard
from otel_torch._storage import file_name
from otel_torch._text import Attributes
from otel_torch._torch.invisible import hide_all

SPAN_QUEUE = 4096
SPAN_BATCH = 256
METRIC_QUEUE = 8


class Pipeline:
    def __init__(self, hub: Hub, providers: Providers, snapshot: Callable[[], Snapshot], torch_version: str) -> None:
        self._hub = hub
        self._snapshot = snapshot
        self._resource = ResourceSource(hub, torch_version)
        self._patches = Patches()
        self._outages: dict[str, Outage] = {}
        self._span_senders: list[Sender[ReadableSpan]] = []
        self._metric_senders: list[Sender[tuple[MetricsData, bool]]] = []
        self._producer = Producer(snapshot, self._late_identity, hub.config.delta)
        self._replay: Replay | None = None
        described = self._resource().attributes
        parts = (described["service.name"], described["host.name"], os.getpid(), os.urandom(4).hex())
        self._stem = hub.config.directory and os.path.join(hub.config.directory, "-".join(map(file_name, parts)))

        hide_all(ProcessorGuard.filter)
        hub.spans.extra_attributes = self._identity if providers.tracer else self._late_identity
        if providers.tracer:
            _watch_application_spans(providers.tracer, hub.scopes)
        hub.spans.use((providers.tracer or self._own_tracer_provider()).get_tracer(names.SCOPE, __version__))
        if providers.meter:
            self._replay = replay_for(providers.meter)
            self._replay.connect(snapshot, self._identity)
        else:
            self._add_metric_senders()
        # A caller's force_flush may ignore its timeout, so it too runs on a thread that we can leave behind.
        theirs = [provider for provider in (providers.tracer, providers.meter) if hasattr(provider, "force_flush")]
        outage = Outage("flush the application's providers", "check their exporters")
        self._flushers: list[Sender[Any]] = [self._flusher(provider, outage) for provider in theirs]

    def export_metrics(self, complete: bool) -> None:
        if self._metric_senders and (scopes := self._producer.produce()):
            data = MetricsData([ResourceMetrics(self._resource(), scopes, "")])
            for sender in self._metric_senders:
                sender.put((data, complete))

    def flush(self, deadline: float) -> list[bool]:
        for flusher in self._flushers:
            flusher.put(None)
        return flush_all(self._senders(), deadline)

    def close(self, deadline: float) -> None:
        delivered = self.flush(deadline)
        for sender, done in zip(self._senders(), delivered, strict=True):
            sender.stop(done)
        if self._replay:
            self._replay.disconnect(self._snapshot())
        self._hub.spans.use(trace.NoOpTracer())
        # An exporter that is still retrying needs its logging and its jitter kept away from the job.
        if all(delivered):
            self._patches.undo()

    def abandon(self) -> None:
        """In a forked child: the threads are gone, and the locks, sockets and totals are the parent's."""
        self._span_senders.clear()
        self._hub.spans.use(trace.NoOpTracer())
        if self._replay:
            self._replay.connect(dict, dict)

    def _senders(self) -> list[Sender[Any]]:
        return [*self._span_senders, *self._metric_senders, *self._flushers]

    def _identity(self) -> Attributes:
        return self._hub.identity.attributes()

    def _late_identity(self) -> Attributes:
        return self._identity() if self._hub.identity.role == "rank" and not self._hub.launched_as_rank else {}

    def _flusher(self, provider: Any, outage: Outage) -> Sender[None]:
        def flush(requests: list[None]) -> None:
            if not getattr(provider, "_shutdown", False):
                provider.force_flush()

        return Sender(flush, outage, self._hub.metrics, capacity=64, batch=64, delay=None)

    def _own_tracer_provider(self) -> TracerProvider:
        config = self._hub.config
        if self._stem:
            self._add_span_sender(SpanFile(self._stem, config.file_limit), self._file_outage())
        if config.traces.console:
            from opentelemetry.sdk.trace.export import ConsoleSpanExporter

            self._add_span_sender(ConsoleSpanExporter().export, self._console_outage())
        if network := self._network("traces", config.traces):
            self._add_span_sender(*network)
        provider = _PrivateTracerProvider(resource=Resource.get_empty(), shutdown_on_exit=False)
        provider.add_span_processor(_Fanout(self._span_senders))
        return provider

    def _add_span_sender(self, export: Callable[[Sequence[ReadableSpan]], object], outage: Outage) -> None:
        def send(spans: list[ReadableSpan]) -> None:
            resource = self._resource()
            export([_with_resource(span, resource) for span in spans])

        delay, close = self._hub.config.span_delay, getattr(export, "close", lambda: None)
        sender = Sender(
            send, outage, self._hub.metrics, capacity=SPAN_QUEUE, batch=SPAN_BATCH, delay=delay, close=close
        )
        self._span_senders.append(sender)

    def _add_metric_senders(self) -> None:
        config = self._hub.config

        def add(write: Callable[[MetricsData, bool], object], outage: Outage, close: Any = lambda: None) -> None:
            def send(items: list[tuple[MetricsData, bool]]) -> None:
                # Cumulative totals that queued up during an outage are all in the latest.
                for item in items if config.delta else items[-1:]:
                    write(*item)

            self._metric_senders.append(
                Sender(
                    send, outage, self._hub.metrics, capacity=METRIC_QUEUE, batch=METRIC_QUEUE, delay=None, close=close
                )
            )

        if self._stem:
            add(MetricFile(self._stem, config.file_limit, config.delta).write, self._file_outage())
        if config.metrics.console:
            console = ConsoleMetricExporter()
            add(lambda data, complete: console.export(data), self._console_outage())
        if network := self._network("metrics", config.metrics):
            exporter, outage = network
            add(lambda data, complete: exporter(data), outage, exporter.close)

    def _network(self, signal: str, route: Route) -> tuple[Any, Outage] | None:
        if route.otlp is not None:
            advice = "run `pip check`, or set OTEL_TORCH_DIR to write files"
            # A protobuf that does not match the generated code can raise anything.
            with Guard("loading the OTLP exporter", "nothing is sent to the network", advice):
                from otel_torch._export import network

                exporter = network.NetworkExporter(signal, route.otlp, self._patches)
                outage = Outage(f"export to {route.otlp.shown}", route.otlp.advice, exporter.explain)
                return exporter, self._outages.setdefault(urlsplit(route.otlp.endpoint).netloc, outage)
        return None

    def _file_outage(self) -> Outage:
        outage = Outage(f"write to {self._hub.config.directory}", "free some space, or change OTEL_TORCH_DIR")
        return self._outages.setdefault("files", outage)

    def _console_outage(self) -> Outage:
        return self._outages.setdefault("console", Outage("write to stdout", "choose another exporter"))


class _PrivateTracerProvider(TracerProvider):
    def _handle_fork(self) -> None:
        """A forked child abandons this provider. The SDK would run resource detectors on new threads."""


class _Fanout(SpanProcessor):
    def __init__(self, senders: list[Sender[ReadableSpan]]) -> None:
        self._senders = senders

    def on_end(self, span: ReadableSpan) -> None:
        if span.context and span.context.trace_flags.sampled:
            for sender in self._senders:
                sender.put(span)


class _ApplicationSpans(SpanProcessor):
    """Tells us which of the application's spans were open on a thread, so that slow waits nest under them."""

    def __init__(self, scopes: Scopes) -> None:
        self.scopes = scopes

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if span.instrumentation_scope and span.instrumentation_scope.name != names.SCOPE:
            self.scopes.opened(span.get_span_context(), span.start_time or 0)

    def on_end(self, span: ReadableSpan) -> None:
        if span.context:
            self.scopes.closed(span.context, span.end_time or 0)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return True


_watchers: "weakref.WeakKeyDictionary[TracerProvider, _ApplicationSpans]" = weakref.WeakKeyDictionary()


def _watch_application_spans(provider: trace.TracerProvider, scopes: Scopes) -> None:
    if isinstance(provider, TracerProvider):
        # The SDK cannot remove a processor, so each provider gets one for good.
        if provider not in _watchers:
            hide_all(_ApplicationSpans.on_start, _ApplicationSpans.on_end, _ApplicationSpans.force_flush)
            _watchers[provider] = _ApplicationSpans(scopes)
            provider.add_span_processor(_watchers[provider])
        _watchers[provider].scopes = scopes


def _with_resource(span: ReadableSpan, resource: Resource) -> ReadableSpan:
    return ReadableSpan(
        span.name,
        span.context,
        span.parent,
        resource,
        span.attributes,
        span.events,
        span.links,
        span.kind,
        status=span.status,
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )
