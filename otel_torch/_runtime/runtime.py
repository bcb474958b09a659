"""Wiring: starts the probes, the worker and the pipeline, and undoes them."""

import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING

from otel_torch._base import slow_calls, storage, threads
from otel_torch._base.guard import Guard, warn_once
from otel_torch._base.patch import Patches
from otel_torch._base.text import MAX_NAME, redacted, users_text
from otel_torch._base.threads import Worker
from otel_torch._base.unmocked import posix, time
from otel_torch._export.providers import Providers
from otel_torch._runtime import namespaces
from otel_torch._runtime.notes import encode as encode_notes
from otel_torch._runtime.pace import Pace
from otel_torch._runtime.probes import Probes
from otel_torch._schema import names
from otel_torch._settings import process
from otel_torch._settings.config import Config, parse_duration
from otel_torch._settings.identity import Identity
from otel_torch._signals.activity import Lease
from otel_torch._signals.hub import Closing, Hub
from otel_torch._signals.metrics import Snapshot
from otel_torch._signals.roles import Note, Sampler, StatusWriter, Summarizer, Watchdog
from otel_torch._signals.samples import Schedule
from otel_torch._signals.step_log import Leaf, ManyLeaves
from otel_torch._torch import loaders, packages, training

if TYPE_CHECKING:
    from otel_torch._export.pipeline import Pipeline

# What a flush or an exit may take, and then tidying the folder. The rest of the 2 s promised is for a busy machine.
BUDGET, TIDYING = 1.5, 0.15
# A process that ends this soon, with nothing to show, only imported torch: as for `--help`, or to ask its version.
BRIEF = 5.0


class Runtime:
    def __init__(self, config: Config, identity: Identity, providers: Providers, forked: bool) -> None:
        self._providers = providers
        self._hub = Hub(config, identity, process.start_time(), forked, self)
        self._probes = Probes(config)
        self._patches = Patches("the runtime")
        self._wake_lock = threading.RLock()
        self._collect_lock = threading.RLock()
        self._pipeline: Pipeline | None = None
        self._worker: Worker | None = None
        self._awake = self._stopped = False
        self._began = time.monotonic()
        self._next_export = self._began + config.metric_interval
        self._pace = Pace(self._hub)
        self._exported_all = self._asked_for = False

    def attach(self) -> None:
        packages.named = self._hub.config.packages
        self._probes.attach(self._hub)
        namespaces.make_way(self._patches)
        if self._hub.identity.role != names.Role.WORKER:
            self.wake()

    def status(self) -> dict[str, str]:
        """Each probe's state: "on", or why not."""
        return self._probes.states()

    @property
    def stem(self) -> str | None:
        return self._pipeline.stem if self._pipeline else None

    def encode(self, notes: Sequence[Note]) -> bytes:
        return encode_notes(notes, self._pipeline.resource()) if self._pipeline else b""

    def worth_keeping(self) -> bool:
        hub = self._hub
        recorded = {metric for metric, _ in hub.metrics.snapshot()} - {names.GC_DURATION, names.LEASE_REMAINING}
        plain = hub.identity.role == names.Role.MAIN and hub.ended_well and hub.activity.progress.last.kind == "start"
        return bool(recorded) or not plain or self._asked_for or time.monotonic() - self._began > BRIEF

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
            self.wake()

    def heartbeat(self) -> None:
        self._hub.activity.progress.heartbeat()
        self._hub.roles.ask(Watchdog.show_life)
        self.wake()

    def take_lease(self, seconds: object, reason: object) -> Lease | None:
        try:
            duration = parse_duration(str(seconds.total_seconds() if isinstance(seconds, timedelta) else seconds))
        except ValueError as expected:
            warn_once("lease", f"lease({seconds!r}) is not {expected}; no lease is taken")
            return None
        self.wake()
        return self._hub.activity.take_lease(duration, redacted(users_text(reason, MAX_NAME)))

    def wake(self) -> None:
        if self._awake or self._stopped:
            return
        with self._wake_lock, Guard("starting the pipeline", "there is no telemetry"):
            if self._awake:
                return
            self._awake = True
            if self._hub.identity.role != names.Role.LAUNCHER:  # Its ranks will say the same.
                for problem in self._hub.config.problems:
                    warn_once(problem, problem)
            slow_calls.files.start()
            self._pace.schedule = Schedule(time.monotonic())
            self._build_pipeline()
            guard = Guard("the worker", "telemetry stops until exit")
            self._worker = Worker(names.SAMPLE_PERIOD, self._tick, guard, self._pace)
            self._probes.each(lambda probe: probe.start())
            threads.on_waking = self._look_if_due

    def flush(self) -> None:
        deadline, self._asked_for = time.monotonic() + BUDGET, True
        with Guard("flushing", "some telemetry may be late"):
            self.wake()
            if self._worker and self._pipeline:
                self._worker.call(self._export, deadline)
                self._pipeline.flush(deadline)

    def leave_evidence(self) -> None:
        def on_the_worker() -> None:
            with self._collect_lock:
                self._collect(thorough=True)
                self._hub.timeline.keep_last_steps()

        if self._worker:
            self._worker.submit(on_the_worker)

    def sum_up(self) -> None:
        """Bring the files up to date, for a report on this very process."""

        def on_the_worker() -> None:
            with self._collect_lock:
                for _ in range(2):  # The ledger books a step in the round after its end.
                    self._collect(thorough=True)
                self._hub.roles.ask(Summarizer.sum_up, False)

        if self._worker:
            self._worker.call(on_the_worker, time.monotonic() + BUDGET)
        self._hub.roles.ask(StatusWriter.write_status)
        self.flush()

    def close(self, why: Closing) -> None:
        """Export the last telemetry, and stop the threads."""
        if self._stopped:
            return
        deadline, self._hub.closing = time.monotonic() + BUDGET, why
        self._hub.exit_deadline = deadline + TIDYING
        with Guard("shutting down", "the last telemetry may be lost"):
            if not self._awake and self._has_waited():
                self.wake()
            self._stopped = True
            self._probes.each(lambda probe: probe.stop(), backwards=True)
            if self._worker and self._pipeline:
                self._worker.call(self._export_last, deadline)
                self._worker.stop(deadline)
                self._pipeline.close(deadline)
            self._probes.each(lambda probe: probe.close(self._exported_all))
        self._stopped = True

    def stop(self) -> None:
        self.close("detach")
        slow_calls.stop(self._hub.exit_deadline)
        self._detach()

    def exit(self) -> None:
        """The process is ending."""
        self.close("exit")
        with Guard("removing needless files", "they stay"):
            if (stem := self.stem) and not self.worth_keeping():
                slow_calls.files.within(self._hub.exit_deadline - time.monotonic(), lambda: _remove_files_of(stem))
        slow_calls.stop(self._hub.exit_deadline)
        self._hub.roles.ask(Watchdog.before_exit)
        self._detach()

    def fork(self) -> "Runtime":
        """In a forked child, leave this runtime as it is and make one that sleeps until it has something to say."""
        self._stopped = True
        if self._pipeline:
            self._pipeline.abandon()
        self._detach()
        identity = replace(
            self._hub.identity, role=names.Role.WORKER, run=None, rank=None, local_rank=None, world_size=None
        )
        return Runtime(replace(self._hub.config, problems=()), identity, self._providers, forked=True)

    def _detach(self) -> None:
        threads.on_waking = None
        self._probes.detach()
        self._patches.undo()

    def _build_pipeline(self) -> None:
        from otel_torch._export.pipeline import Pipeline  # The SDK is slow to import, and workers rarely need it.

        self._pipeline = Pipeline(self._hub, self._providers, self._snapshot, training.version())

    def _has_waited(self) -> bool:
        waited = any(metric == names.WAIT_DURATION for metric, _ in self._hub.metrics.snapshot())
        return waited and not loaders.in_worker()

    def _look_if_due(self) -> None:
        if time.monotonic() >= (due := self._pace.schedule.due):
            self._hub.roles.ask(Sampler.look, due)

    def _tick(self) -> None:
        now = time.monotonic()
        tick, rests = self._pace.schedule.tick(now), self._pace.may_rest(now)
        if not self._stopped and self._collect_lock.acquire(timeout=BUDGET):
            try:
                if tick is not None:
                    self._hub.roles.ask(Sampler.sample, tick)
                self._hub.roles.ask(Watchdog.show_life)
                if not rests:
                    self._probes.each(lambda probe: probe.poll())
            finally:
                self._collect_lock.release()
        if not rests:
            self._round(now)
        if self._worker is not None:
            self._worker.period = self._pace.schedule.due - time.monotonic()

    def _round(self, now: float) -> None:
        if now >= self._next_export:
            self._next_export = now + self._hub.config.metric_interval
            self._export(complete=False)
        else:
            self._collect(thorough=False)
        self._pace.round_ended(self._next_export)

    def _export(self, complete: bool = True) -> None:
        self._collect(thorough=True)
        if self._pipeline:
            self._pipeline.export_metrics(complete)

    def _export_last(self) -> None:
        self._collect(thorough=True)
        with self._collect_lock:
            if self._hub.closing != "detach":
                self._hub.timeline.keep_last_steps()
            self._hub.timeline.finish()
            self._hub.roles.ask(Summarizer.sum_up, True)
        self._export()
        self._exported_all = True

    def _snapshot(self) -> Snapshot:
        if not self._stopped:
            self._collect(thorough=True)
        return self._hub.metrics.snapshot()

    def _collect(self, thorough: bool) -> None:
        # A caller's metric reader comes here too, and must not hang behind a span processor that blocks.
        if not self._collect_lock.acquire(timeout=BUDGET):
            return
        try:
            self._hub.roles.ask(Sampler.catch_up)
            leaves: list[Leaf | ManyLeaves] = []
            self._probes.each(lambda probe: leaves.extend(probe.collect(thorough)))
            self._hub.timeline.settle(leaves)
            self._probes.each(lambda probe: probe.publish())
        finally:
            self._collect_lock.release()


def _remove_files_of(stem: str) -> None:
    folder, own = os.path.split(stem)
    for name in posix.listdir(folder):
        if name.startswith(f"{own}."):
            storage.remove(os.path.join(folder, name))
