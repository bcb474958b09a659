"""Wiring: starts the probes, the worker and the pipeline, undoes them, and handles fork and exit."""

import atexit
import functools
import multiprocessing.util
import os
import threading
import time
import uuid
from dataclasses import replace
from datetime import timedelta
from socket import gethostname
from typing import TYPE_CHECKING

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

import otel_torch
from otel_torch import _config, _identity, _imports, _process
from otel_torch import _names as names
from otel_torch._export.providers import Providers
from otel_torch._guard import Guard, warn_once
from otel_torch._probes.collectives import CollectiveProbe
from otel_torch._probes.compile.probe import CompileProbe
from otel_torch._probes.dataloader import DataLoaderProbe
from otel_torch._probes.garbage import GarbageProbe
from otel_torch._probes.process_groups import ProcessGroupProbe
from otel_torch._probes.recorded_collectives import RecordedCollectiveProbe
from otel_torch._probes.steps import StepProbe
from otel_torch._probes.wait_counters import WaitCounterProbe
from otel_torch._signals.activity import Lease
from otel_torch._signals.hub import Hub, Probe
from otel_torch._signals.metrics import Snapshot
from otel_torch._signals.timeline import Leaf
from otel_torch._stall.probe import StallProbe
from otel_torch._text import MAX_NAME, clean
from otel_torch._torch import invisible, training
from otel_torch._worker import Worker

if TYPE_CHECKING:
    from otel_torch._export.pipeline import Pipeline

TICK = 0.1
# What a flush or an exit may take. The rest of the 2 seconds promised is for a busy machine.
BUDGET = 1.5

current: "Runtime | None" = None
_abandoned: list["Runtime"] = []
_process_hooks_installed = False


def start(tracer_provider: TracerProvider | None, meter_provider: MeterProvider | None, use_globals: bool) -> None:
    global current
    providers = Providers.checked(tracer_provider, meter_provider)
    providers = providers.or_globals() if use_globals else providers
    if current is not None:
        current.reroute(providers)
        return
    config = _config.load(os.environ)
    if config.sdk_disabled or _process.is_compile_worker():
        return
    identity = _identity.detect(os.environ, _process.role(), config.job_id, gethostname(), _nonce(os.getpid()))
    current = Runtime(config, identity, providers, forked=False)
    _install_process_hooks()
    current.attach()


@functools.cache
def _nonce(pid: int) -> str:
    """The same if the plugin is switched off and on again."""
    return uuid.uuid4().hex[:16]


class Runtime:
    def __init__(
        self, config: _config.Config, identity: _identity.Identity, providers: Providers, forked: bool
    ) -> None:
        self._providers = providers
        self._hub = hub = Hub(config, identity, _process.start_time(), self._wake)
        self._wake_lock = threading.RLock()
        self._drain_lock = threading.RLock()
        self._pipeline: Pipeline | None = None
        self._worker: Worker | None = None
        self._awake = self._stopped = False
        self._next_export = time.monotonic() + config.metric_interval
        self._stall = StallProbe(hub, self.flush, self._close)
        off = set(config.disabled_probes)
        off |= {"gc"} if "steps" in off else set()
        off |= {"flight_recorder"} if off >= {"collectives", "stall"} else set()
        # Groups come last, because those that exist already are announced to the probes before.
        kinds = (WaitCounterProbe, CompileProbe, StepProbe, DataLoaderProbe, GarbageProbe, CollectiveProbe)
        probes = [*(kind(hub) for kind in kinds), RecordedCollectiveProbe(hub), self._stall]
        self._probes: list[Probe] = [p for p in (*probes, ProcessGroupProbe(hub, forked)) if p.name not in off]

    def attach(self) -> None:
        api = (otel_torch.flush, otel_torch.heartbeat, otel_torch.lease.__enter__, otel_torch.lease.__exit__)
        invisible.hide_all(*api, *_imports.OWN, _after_fork, _finalize_with_multiprocessing, _at_multiprocessing_exit)
        invisible.hide_all(*_imports.PASSING_ON, callees=False)
        for probe in self._probes:
            probe.guard(probe.attach)()
        self._register_exit()
        if self._hub.identity.role != "worker":
            self._wake()

    def status(self) -> dict[str, str]:
        """Each probe's state: "on", or why not."""
        disabled = dict.fromkeys(self._hub.config.disabled_probes - {"none"}, "off by OTEL_TORCH_DISABLED_PROBES")
        return {**disabled, **{probe.name: probe.guard.fault or "on" for probe in self._probes}}

    def reroute(self, providers: Providers) -> None:
        """The application has providers after all. They replace our pipeline, but not earlier ones of its own."""
        merged = Providers(self._providers.tracer or providers.tracer, self._providers.meter or providers.meter)
        if merged == self._providers:
            return
        self._providers = merged
        with self._wake_lock:
            if self._pipeline is not None:
                self._pipeline.close(time.monotonic() + BUDGET)
                self._build_pipeline()
            self._wake()
        self._register_exit()

    def heartbeat(self) -> None:
        activity = self._hub.activity
        activity.progress = time.monotonic()
        activity.trained = True
        self._wake()

    def take_lease(self, seconds: object, reason: object) -> Lease | None:
        try:
            duration = _config.parse_duration(
                str(seconds.total_seconds() if isinstance(seconds, timedelta) else seconds)
            )
        except ValueError as expected:
            warn_once("lease", f"lease({seconds!r}) is not {expected}; no lease is taken")
            return None
        self._wake()
        return self._hub.activity.take_lease(duration, clean(reason, MAX_NAME))

    def flush(self) -> None:
        deadline = time.monotonic() + BUDGET
        with Guard("flushing", "some telemetry may be late"):
            self._wake()
            if self._worker and self._pipeline:
                self._worker.call(self._export, deadline)
                self._pipeline.flush(deadline)

    def stop(self) -> None:
        global current
        self._close()
        self._detach()
        if current is self:
            current = None

    def _close(self) -> None:
        if self._stopped:
            return
        deadline = time.monotonic() + BUDGET
        with Guard("shutting down", "the last telemetry may be lost"):
            if not self._awake and self._has_waited():
                self._wake()
            self._stopped = True
            for probe in reversed(self._probes):
                probe.guard(probe.finish)()
            if self._worker and self._pipeline:
                self._worker.call(self._export_last, deadline)
                self._worker.stop(deadline)
                self._pipeline.close(deadline)
        self._stopped = True

    def fork(self) -> "Runtime":
        """In a forked child, leave this runtime as it is and make one that sleeps until it has something to say."""
        self._stopped = True
        if self._pipeline:
            self._pipeline.abandon()
        self._detach()
        identity = replace(self._hub.identity, role="worker", run=None, rank=None, local_rank=None, world_size=None)
        return Runtime(replace(self._hub.config, problems=()), identity, self._providers, forked=True)

    def _detach(self) -> None:
        atexit.unregister(self._at_exit)
        for probe in self._probes:
            probe.guard.ok = False
            probe.patches.undo()

    def _wake(self) -> None:
        if self._awake or self._stopped:
            return
        with self._wake_lock, Guard("starting the pipeline", "there is no telemetry"):
            if self._awake:
                return
            self._awake = True
            if self._hub.identity.role != "launcher":  # Its ranks will say the same.
                for problem in self._hub.config.problems:
                    warn_once(problem, problem)
            self._build_pipeline()
            self._worker = Worker("worker", TICK, self._tick, Guard("the worker", "telemetry stops until exit"))
            for probe in self._probes:
                probe.guard(probe.awake)()

    def _build_pipeline(self) -> None:
        from otel_torch._export.pipeline import Pipeline  # The SDK is slow to import, and workers rarely need it.

        self._pipeline = Pipeline(self._hub, self._providers, self._snapshot, training.version())

    def _register_exit(self) -> None:
        # Last in, first out: this must come after a caller's providers have registered their shutdown.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)

    def _at_exit(self) -> None:
        self.stop()
        self._stall.exit_if_aborting()

    def _has_waited(self) -> bool:
        waited = any(metric == names.WAIT_DURATION for metric, _ in self._hub.metrics.snapshot())
        return waited and not training.in_loader_worker()

    def _tick(self) -> None:
        if time.monotonic() >= self._next_export:
            self._next_export = time.monotonic() + self._hub.config.metric_interval
            self._export(complete=False)
        else:
            self._drain(thorough=False)

    def _export(self, complete: bool = True) -> None:
        self._drain(thorough=True)
        if self._pipeline:
            self._pipeline.export_metrics(complete)

    def _export_last(self) -> None:
        self._drain(thorough=True)
        with self._drain_lock:
            self._hub.timeline.finish()
        self._export()

    def _snapshot(self) -> Snapshot:
        if not self._stopped:
            self._drain(thorough=True)
        return self._hub.metrics.snapshot()

    def _drain(self, thorough: bool) -> None:
        # A caller's metric reader comes here too, and must not hang behind a span processor that blocks.
        if not self._drain_lock.acquire(timeout=BUDGET):
            return
        try:
            leaves: list[Leaf] = []
            for probe in self._probes:
                if probe.guard.ok:
                    with probe.guard:
                        leaves.extend(probe.drain(thorough))
            self._hub.timeline.settle(leaves)
            for probe in self._probes:
                if probe.guard.ok:
                    with probe.guard:
                        probe.settled()
        finally:
            self._drain_lock.release()


def _install_process_hooks() -> None:
    """These cannot be undone, so they are installed once and act on whichever runtime is current."""
    global _process_hooks_installed
    if not _process_hooks_installed:
        _process_hooks_installed = True
        os.register_at_fork(after_in_child=_after_fork)
        # A multiprocessing child leaves through os._exit, and forgets its parent's finalizers at its start.
        multiprocessing.util.register_after_fork(_finalize_with_multiprocessing, _finalize_with_multiprocessing)
        if multiprocessing.parent_process():
            _finalize_with_multiprocessing()


def _finalize_with_multiprocessing(*_: object) -> None:
    multiprocessing.util.Finalize(None, _at_multiprocessing_exit, exitpriority=-100)


def _at_multiprocessing_exit() -> None:
    if current is not None:
        current._at_exit()


def _after_fork() -> None:
    global current
    parent, current = current, None
    if parent is not None:
        # Kept alive: freeing the parent's store client or channel here could disturb the parent's.
        _abandoned.append(parent)
        with Guard("restarting after a fork", "this process has no telemetry"):
            current = parent.fork()
            current.attach()
