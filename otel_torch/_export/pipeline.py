"""Connects the hub to its destinations: a caller's providers, or OTLP, files and the console."""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opentelemetry import trace

from otel_torch import __version__
from otel_torch._base.guard import warn_once
from otel_torch._base.patch import Patches
from otel_torch._base.storage import file_name
from otel_torch._base.text import Attributes
from otel_torch._base.unmocked import posix
from otel_torch._export.destinations import Destinations, ProviderFlush
from otel_torch._export.encode import Ended
from otel_torch._export.producer import Export, Producer
from otel_torch._export.providers import Providers
from otel_torch._export.resource import ResourceSource
from otel_torch._export.sender import Outage, Sender, flush_all
from otel_torch._export.shutdown import end_step_before_shutdown
from otel_torch._schema import names
from otel_torch._signals import sdk
from otel_torch._signals.hub import Hub
from otel_torch._signals.metrics import Snapshot
from otel_torch._signals.spans import ProcessorGuard
from otel_torch._torch.invisible import hide_all

if TYPE_CHECKING:
    from otel_torch._export.replay import Replay

# The variables that only the SDK's tracer understands begin so.
_OF_THE_SDK = ("OTEL_TRACES_SAMPLER", "OTEL_SPAN_", "OTEL_ATTRIBUTE_", "OTEL_EVENT_", "OTEL_LINK_")

SPAN_QUEUE = 4096
SPAN_BATCH = 256
METRIC_QUEUE = 8
# The part of the time at exit that is kept for writing down what the rest of it could not deliver.
LAST_COUNT_SECONDS = 0.1


class Pipeline:
    def __init__(self, hub: Hub, providers: Providers, snapshot: Callable[[], Snapshot], torch_version: str) -> None:
        self._hub = hub
        self._snapshot = snapshot
        self._patches = Patches("the pipeline")
        self.resource = ResourceSource(hub, torch_version)
        # Providers that the application's code hands over take the place of files. Those of the agent do not.
        by_agent = "opentelemetry.instrumentation.auto_instrumentation" in sys.modules
        self.stem = self._stem() if by_agent or not (providers.tracer and providers.meter) else None
        destinations = Destinations(hub, self.resource, self.stem)

        self._span_senders: list[Sender[Ended]] = [
            Sender(destination, hub.metrics, capacity=SPAN_QUEUE, batch=SPAN_BATCH, delay=hub.config.span_delay)
            for destination in destinations.of("traces", only_files=providers.tracer is not None)
        ]
        self._metric_senders: list[Sender[Export]] = [
            Sender(destination, hub.metrics, capacity=METRIC_QUEUE, batch=METRIC_QUEUE, delay=None)
            for destination in destinations.of("metrics", only_files=providers.meter is not None)
        ]
        outage = Outage("flush the application's providers", "check their exporters")
        self._flushers: list[Sender[None]] = [
            Sender(ProviderFlush(provider, outage), hub.metrics, capacity=64, batch=64, delay=None)
            for provider in (providers.tracer, providers.meter)
            if hasattr(provider, "force_flush")
        ]

        self._connect_spans(providers.tracer)
        hub.spans_stay_in_files = providers.tracer is None and not hub.config.traces.is_sent
        self._producer = Producer(self._late_identity, hub.config.delta)
        self._exported_drops: Snapshot = {}
        self._replay: Replay | None = None
        if providers.meter:
            from otel_torch._export.replay import replay_for

            self._replay = replay_for(providers.meter)
            self._replay.connect(snapshot, self._identity)
        if not (providers.tracer and providers.meter):
            self._disown_config_file()

    def export_metrics(self, complete: bool) -> None:
        if self._metric_senders:
            self._export(self._snapshot(), complete, self._metric_senders)

    def flush(self, deadline: float) -> list[bool]:
        for flusher in self._flushers:
            flusher.put(None)
        return flush_all(self._senders(), deadline)

    def close(self, deadline: float) -> None:
        senders, delivered = self._senders(), self.flush(deadline - LAST_COUNT_SECONDS)
        stuck = [sender for sender, done in zip(senders, delivered, strict=True) if not done]
        for sender in stuck:
            sender.give_up()
        # What was lost after the last export would otherwise be counted nowhere.
        working = [sender for sender in self._metric_senders if sender not in stuck]
        if working and _drops(snapshot := self._snapshot()) != self._exported_drops:
            self._export(snapshot, True, working)
            flush_all(working, deadline)
        for sender in senders:
            sender.stop()
        if self._replay:
            self._replay.disconnect(self._snapshot())
        self._disconnect_spans()

    def abandon(self) -> None:
        """In a forked child: the threads are gone, and the locks, sockets and totals are the parent's."""
        self._disconnect_spans()
        if self._replay:
            self._replay.connect(dict, dict)

    def _stem(self) -> str | None:
        described, directory = self.resource(), self._hub.config.directory
        parts = (described[names.SERVICE_NAME], described[names.HOST_NAME], posix.getpid(), posix.urandom(4).hex())
        return directory and os.path.join(directory, "-".join(map(file_name, parts)))

    def _connect_spans(self, theirs: trace.TracerProvider | None) -> None:
        hub = self._hub
        hide_all(ProcessorGuard.filter)
        hub.spans.extra_attributes = self._identity if theirs else self._late_identity
        if not (theirs or hub.config.traces.exporters or any(name.startswith(_OF_THE_SDK) for name in os.environ)):
            hub.spans.use_no_tracer(self._queue_span)
            return
        from otel_torch._export import processors

        # Kept, because collecting a provider runs a weak reference's callback, which can swallow a signal of the job's.
        provider = self._tracer_provider = theirs or sdk.private_tracer_provider()
        if theirs:
            processors.join(theirs, hub.scopes, self._span_senders)
            end_step_before_shutdown(theirs, hub, self._patches)
        else:
            provider.add_span_processor(processors.Fanout(self._span_senders))  # type: ignore[union-attr]
        hub.spans.use(provider.get_tracer(names.SCOPE, __version__, names.SCHEMA_URL))

    def _queue_span(self, span: Ended) -> None:
        for sender in self._span_senders:
            sender.put(span)

    def _disconnect_spans(self) -> None:
        self._span_senders.clear()
        self._patches.undo()
        self._hub.spans.use(trace.NoOpTracer())

    def _disown_config_file(self) -> None:
        if self._hub.config.sdk_config_file and self._hub.identity.role in (names.Role.MAIN, names.Role.RANK):
            warn_once(
                "config file",
                "OTEL_CONFIG_FILE is not used: the plugin's own exporter follows the OTEL_* variables; to use the "
                "file, start the job with opentelemetry-instrument",
            )

    def _export(self, snapshot: Snapshot, complete: bool, senders: list[Sender[Export]]) -> None:
        self._exported_drops = _drops(snapshot)
        if families := self._producer.produce(snapshot):
            for sender in senders:
                sender.put(Export(families, complete))

    def _senders(self) -> list[Sender[Any]]:
        return [*self._span_senders, *self._metric_senders, *self._flushers]

    def _identity(self) -> Attributes:
        return self._hub.identity.attributes()

    def _late_identity(self) -> Attributes:
        return self._identity() if self._hub.identity.role == names.Role.RANK and not self._hub.launched_as_rank else {}


def _drops(snapshot: Snapshot) -> Snapshot:
    return {series: value for series, value in snapshot.items() if series[0] == names.DROPPED}
