"""What the runtime hands to each probe."""

import uuid
from collections.abc import Iterable, Sequence
from typing import Literal, Protocol

from opentelemetry import context, trace
from opentelemetry.trace import SpanContext
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_torch._base.guard import Guard
from otel_torch._base.patch import Patches
from otel_torch._base.text import Attributes
from otel_torch._native.routine import Routine
from otel_torch._schema import names, probes
from otel_torch._settings.config import Config
from otel_torch._settings.identity import Identity
from otel_torch._signals.activity import Activity
from otel_torch._signals.metrics import Metrics
from otel_torch._signals.pauses import Pauses
from otel_torch._signals.roles import Describer, MetricSource, Note, Roles, StepListener, merged
from otel_torch._signals.samples import Samples
from otel_torch._signals.scopes import Scopes
from otel_torch._signals.spans import Spans
from otel_torch._signals.step_log import Leaf, ManyLeaves, StepLog
from otel_torch._signals.timeline import Timeline

Closing = Literal["exit", "detach", "abort"]


class Control(Protocol):
    """What a probe may ask of the runtime."""

    @property
    def stem(self) -> str | None:
        """What the paths of this process's files begin with, if it writes any."""

    def encode(self, notes: Sequence[Note]) -> bytes:
        """One line for such a file."""

    def worth_keeping(self) -> bool:
        """False for a process that has done no more than import torch."""

    def wake(self) -> None:
        """A worker process has no threads and no exporter until a probe calls this."""

    def flush(self) -> None: ...

    def leave_evidence(self) -> None:
        """The job has stalled, and may be killed. The next `flush` then exports its last steps too."""

    def sum_up(self) -> None:
        """Also export what is otherwise held back until the end."""

    def close(self, why: Closing) -> None:
        """Export the last telemetry, before an exit that runs no `atexit`."""

    def status(self) -> dict[str, str]:
        """Each probe's state: "on", or why not."""


class Hub:
    def __init__(self, config: Config, identity: Identity, started: int, forked: bool, runtime: Control) -> None:
        self.config = config
        self.identity = identity
        self.launched_as_rank = identity.role == names.Role.RANK
        self.instance = str(uuid.uuid4())
        self.forked = forked
        self.runtime = runtime
        self.root = _remote_parent(config)
        self.roles = Roles()
        self.metrics = Metrics(lambda: self.roles.ask(MetricSource.readings))
        self.spans = Spans()
        self.scopes = Scopes(config.slow_wait)
        self.pauses = Pauses(self.metrics)
        self.samples = Samples()
        self.routine = Routine.new()
        self.activity = Activity(self.pauses, self.roles, self.routine)
        self.started = started  # When the process did, in nanoseconds since the epoch.
        self.steps = StepLog(self.metrics, started)
        self.timeline = Timeline(
            config,
            self.spans,
            self.metrics,
            lambda: self.identity,
            self.instance,
            self.steps,
            self.root,
            self.probe_attributes,
            lambda step: merged(self.roles.ask(Describer.describe_slow_step, step)),
        )
        # Set by the runtime. Past the deadline, which is by `time.monotonic()`, nothing may hold up the exit.
        self.closing: Closing | None = None
        self.exit_deadline = 0.0
        self.spans_stay_in_files = False
        self.rests_since: float | None = None  # The last round's `time.monotonic()`, while the worker only samples.
        # Set by the endings probe.
        self.ended_well = False

    @property
    def may_abort(self) -> bool:
        """Whether a stall may end this process. A launcher must live to stop and restart its ranks."""
        return self.config.stall_action == "abort" and self.identity.role != names.Role.LAUNCHER

    def end_step(self, end: int) -> None:
        if self.roles.is_taken(StepListener.step_ended):
            self.roles.ask(StepListener.step_ended, self.steps.current)
        self.steps.advance(end)

    def describe_status(self) -> Attributes:
        return merged(self.roles.ask(Describer.describe_status))

    def probe_attributes(self) -> Attributes:
        """What is being watched, and what is not."""
        states = self.runtime.status()
        off = [f"{name}: {state}" for name, state in states.items() if state != probes.ON]
        on = ",".join(name for name, state in states.items() if state == probes.ON)
        return {names.PROBES_ON: on, names.PROBES_OFF: off or None}


class Probe:
    """A source of telemetry. The runtime calls these methods in this order, under the probe's guard.

    `_schema/probes.py` has the table that names each one and says what it needs. `roles.py` has what else it can do.
    """

    def __init__(self, hub: Hub, guard: Guard) -> None:
        self.hub = hub
        self.guard = guard
        self.patches = Patches(guard.part)

    def attach(self) -> None:
        """Hook into torch."""
        raise NotImplementedError

    def start(self) -> None:
        """The process has something to say, and may now have threads."""

    def poll(self) -> None:
        """On the worker, in each round: ten times a second, and less often while the job keeps its pace."""

    def collect(self, thorough: bool) -> Iterable[Leaf | ManyLeaves]:
        """Turn what the hot path queued into metrics and leaves. `thorough` is set before an export."""
        return ()

    def publish(self) -> None:
        """After each `collect`, once the timeline has decided which of the steps that have ended are kept."""

    def stop(self) -> None:
        """The process is about to exit, or the plugin to be switched off. One more `collect` follows."""

    def close(self, delivered: bool) -> None:
        """The pipeline has been closed. `delivered` says whether the last telemetry got to it in time."""


def _remote_parent(config: Config) -> SpanContext | None:
    carrier = {"traceparent": config.traceparent or "", "tracestate": config.tracestate or ""}
    parent = trace.get_current_span(TraceContextTextMapPropagator().extract(carrier, context.Context()))
    return parent.get_span_context() if parent.get_span_context().is_valid else None
