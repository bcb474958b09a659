"""The watchdog: notices that this process is in trouble, gets a verdict, and acts on it."""

import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from otel_torch import _names as names
from otel_torch._guard import say
from otel_torch._signals.hub import Hub, Probe
from otel_torch._signals.metrics import Labels, Value
from otel_torch._stall import announce
from otel_torch._stall.exchange import ANSWER_TIME, Conclusion, Exchange, Outcome
from otel_torch._stall.observer import Observer
from otel_torch._stall.verdict import NOTICE, is_troubled, judge_alone
from otel_torch._torch import groups
from otel_torch._torch.store import Store, hosted_by_launcher
from otel_torch._worker import Worker, start_thread

TICK = 0.25
SUSPENDED = 3.0  # A tick this late means that the process itself was not running.
ABORT_EXIT_CODE = 75  # EX_TEMPFAIL: try again.
ABORT_GRACE = 2.0


class StallProbe(Probe):
    name = "stall"
    cost = "a stall will not be reported"

    def __init__(self, hub: Hub, flush: Callable[[], object], close: Callable[[], object]) -> None:
        super().__init__(hub)
        self._flush = flush
        self._close = close
        self._observer = Observer(hub)
        self._worker: Worker | None = None
        self._exchange: Exchange | None = None
        self._connected = False  # Whether there has ever been an exchange.
        self._conclusions: deque[Conclusion] = deque()
        self._last_tick = self._not_before = 0.0
        self._asked_at: float | None = None
        self._long_wait = False
        # The verdict that holds until this rank makes progress, and what we announced of it.
        self._standing: Outcome | None = None
        self._standing_since = 0.0
        self._announced: announce.Announced | None = None
        self._exit_at: float | None = None

    def attach(self) -> None:
        self.hub.on_store.append(self.guard(self._use_store))
        self.hub.metrics.sources.append(self.guard(self._gauges))

    def awake(self) -> None:
        self.hub.activity.progress = self._last_tick = time.monotonic()
        self._worker = Worker("watchdog", TICK, self._tick, self.guard)

    def finish(self) -> None:
        if self._worker is not None:
            self._worker.stop(time.monotonic() + 0.25)
        self._use_store(None)
        # A collective that ends in a timeout can look like progress, and the process then dies of it.
        if self._exit_at is None and not hasattr(sys, "last_value") and self._announced is not None:
            self.hub.activity.refresh_groups()
            self._note_progress()

    def exit_if_aborting(self) -> None:
        if self._exit_at is not None:
            time.sleep(max(self._exit_at - time.monotonic(), 0))
            os._exit(ABORT_EXIT_CODE)

    def _use_store(self, store: Store | None) -> None:
        self._replace_exchange(None if store is None else lambda: store)

    def _replace_exchange(self, open_store: Callable[[], Store] | None) -> None:
        if self._exchange is not None:
            self._exchange.stop(time.monotonic() + 0.25)
        self._exchange = open_store and Exchange(self.hub, self._observer, open_store, self._deliver)
        self._connected = self._connected or open_store is not None
        self._asked_at = None

    def _deliver(self, conclusion: Conclusion) -> None:
        self._conclusions.append(conclusion)
        if self._worker is not None:
            self._worker.wake()

    def _gauges(self) -> list[tuple[names.Metric, Labels, Value]]:
        now = time.monotonic()
        remaining = min((lease.remaining(now) for lease in self.hub.activity.leases.copy()), default=0.0)
        gauges: list[tuple[names.Metric, Labels, Value]] = [(names.LEASE_REMAINING, (), max(remaining, 0.0))]
        return [*gauges, (names.PROGRESS_AGE, (), self._observer.quiet())] if self.hub.activity.trained else gauges

    def _tick(self) -> None:
        now = time.monotonic()
        if now - self._last_tick > SUSPENDED:
            self.hub.activity.progress = now
        self._note_progress()
        while self._conclusions:
            self._conclude(self._conclusions.popleft())
        if self._is_troubled():
            self._ask()
        elif self._asked_at is not None and self._exchange is not None:
            self._asked_at = None
            self._exchange.withdraw()
        self._last_tick = time.monotonic()

    def _note_progress(self) -> None:
        if self._standing is not None and self.hub.activity.progress > self._standing_since:
            if self._announced is not None and self._announced.kind != NOTICE:
                announce.announce_recovery(self.hub, self._announced)
            self._standing, self._announced, self._not_before = None, None, 0.0

    def _is_troubled(self) -> bool:
        observer, activity, timeout = self._observer, self.hub.activity, self.hub.config.stall_timeout
        long_wait = any(age > timeout / 2 for _, age in activity.open_waits() or ())
        if self._long_wait and not long_wait:
            activity.progress = time.monotonic()
        self._long_wait = long_wait
        if (lease := observer.lease()) and lease.remaining <= 0:
            return True
        quiet, patience = observer.quiet(), observer.patience()
        if not self._connected and quiet > timeout / 2:
            self._connect_early()
        if quiet < patience / 4 or not (activity.trained or activity.groups or activity.loading or long_wait):
            return False
        observer.notice_forward_passes()
        due = quiet >= patience and time.monotonic() >= self._not_before
        return due and is_troubled(observer.state(), timeout)

    def _connect_early(self) -> None:
        """A rank that is late for the rendezvous, or blocked in hosting it, has no store to clone yet."""
        identity, activity = self.hub.identity, self.hub.activity
        hosting = activity.rendezvous and identity.rank == 0 and self._long_wait
        address = groups.master_address() if hosted_by_launcher() else activity.store_address if hosting else None
        if address and identity.rank is not None and (identity.world_size or 1) > 1:
            self._replace_exchange(partial(Store.connect, *address))

    def _ask(self) -> None:
        exchange, now = self._exchange, time.monotonic()
        if exchange is not None and exchange.usable:
            if self._asked_at is None:
                self._asked_at = now
                exchange.raise_alarm()
            if now - max(self._asked_at, exchange.last_contact) < ANSWER_TIME + exchange.period:
                return
            exchange.withdraw()
        identity, activity = self.hub.identity, self.hub.activity
        distributed = identity.rank is not None and (identity.world_size or 1) > 1
        lost = exchange is not None or activity.rendezvous
        silent_host = lost and activity.store_address is not None and bool(identity.rank) and not hosted_by_launcher()
        state, stack = self._observer.state_and_stack()
        verdict = judge_alone(state, distributed, silent_host, lost, self.hub.config.stall_timeout)
        self._conclude(Conclusion(Outcome.of(verdict), verdict, stack if verdict.culprit or not silent_host else None))

    def _conclude(self, conclusion: Conclusion) -> None:
        outcome, now = conclusion.outcome, time.monotonic()
        self._asked_at = None
        # Every rank must have seen a round close before the next one opens.
        shortest = 2 * (self._exchange.period if self._exchange else TICK)
        if outcome.kind is None:
            self._not_before = now + max(outcome.retry, shortest)
            return
        self._not_before = math.inf if outcome.fatal else now + max(self._observer.patience() / 2, shortest)
        if outcome.kind == "lease_expired":
            for lease in self.hub.activity.leases.copy():
                lease.reported = lease.reported or lease.remaining(now) <= 0
        if self._standing is not None and self._standing.signature == outcome.signature:
            return
        self._standing, self._standing_since = outcome, now
        if conclusion.verdict is not None:
            self._announced = announce.announce(self.hub, conclusion.verdict, conclusion.stack)
        aborting = outcome.fatal and self.hub.config.stall_action == "abort" and self.hub.identity.role != "launcher"
        if aborting:
            # The first rank to exit makes the launcher kill the rest, so all get time to flush and dump.
            self._exit_at = now + ABORT_GRACE + shortest / 2
        if outcome.kind != NOTICE:
            announce.save_flight_recorder(self.hub)
        if aborting:
            self._abort(loudly=conclusion.verdict is not None)
        self._flush()

    def _abort(self, loudly: bool) -> None:
        try:
            if loudly:
                say(f"ending the job with exit code {ABORT_EXIT_CODE}, because OTEL_TORCH_STALL_ACTION=abort")
            # On a thread, because the stuck one may hold the stream's lock.
            start_thread("stdout", self.guard(lambda: sys.stdout.flush()))
            self._close()
        finally:
            self.exit_if_aborting()
