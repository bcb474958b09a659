"""The watchdog: notices that this process is in trouble, gets a verdict, and acts on it."""

import contextlib
import math
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from otel_torch._base.guard import debug, say
from otel_torch._base.threads import Worker, daemon_children, start_thread
from otel_torch._base.unmocked import posix, time
from otel_torch._schema import names
from otel_torch._schema.names import StallKind
from otel_torch._signals.hub import Probe
from otel_torch._signals.roles import MetricSource, Pacer, Reading, Watchdog
from otel_torch._stall import announce
from otel_torch._stall.exchange import ANSWER_TIME, Conclusion, Exchange, Outcome
from otel_torch._stall.gil_reporter import GilReporter
from otel_torch._stall.observer import Observer
from otel_torch._stall.phrases import ABORT_MESSAGE
from otel_torch._stall.verdict import is_troubled, judge_alone
from otel_torch._torch import groups
from otel_torch._torch.store import Store, hosted_by_launcher

TICK = 0.25
TICK_WHILE_STEPPING = 0.5  # The GIL monitor takes a longer silence for a call that keeps the GIL.
SUSPENDED = 3.0  # A tick this late means that the process itself was not running.
ABORT_GRACE = 2.0


class StallProbe(Probe, Watchdog, Pacer, MetricSource):
    def attach(self) -> None:
        self._observer = Observer(self.hub)
        self._worker: Worker | None = None
        self._exchange: Exchange | None = None
        self._exchange_lock = threading.RLock()  # The job's thread and the watchdog both replace the exchange.
        self._finished = False
        self._connected = False  # Whether there has ever been an exchange.
        self._conclusions: deque[Conclusion] = deque()
        self._last_tick = self._last_look = self._not_before = 0.0
        self._asked_at: float | None = None
        self._long_wait = False
        # The verdict that holds until this rank makes progress, and what we announced of it.
        self._standing: Outcome | None = None
        self._standing_since = 0.0
        self._announced: announce.Announced | None = None
        self._exit_at: float | None = None
        self._reporter: GilReporter | None = None
        self._exiting = False
        self._said_once = False

    def start(self) -> None:
        self.hub.activity.progress.note("start", None)
        self._last_tick = time.monotonic()
        self._worker = Worker(TICK, self._tick, self.guard)
        try:
            self._reporter = GilReporter(self.hub, self._observer)
        except OSError as error:  # The wait_counters probe warns of a package that was built without C.
            debug(f"nothing can speak for this process while a call keeps the GIL: {error}")
        else:
            self.guard.on_fault.append(self._reporter.pause)  # With no more beats, it would take the GIL to be held.
            self._reporter.use(self._exchange)

    def longest_rest(self) -> float:
        """What the probes know of progress is so much out of date."""
        return self._observer.patience() / 20

    def show_life(self) -> None:
        if self._reporter is not None:  # From two threads, since either may be blocked by something other than the GIL.
            self._reporter.beat()

    def activity_changed(self) -> None:
        reporter, exchange = self._reporter, self._exchange
        if reporter is not None:
            reporter.update()
        if (
            self.hub.activity.under_users_lease()
            and exchange is not None
            and not (reporter and reporter.reaches_the_others)
        ):
            exchange.post_lease_now()

    def stop(self) -> None:
        self._finished = True
        if self._worker is not None:
            self._worker.stop(time.monotonic() + 0.25)
        self._observer.rest()
        self.store_changed(None)
        self._stop_reporter()
        # A collective that ends in a timeout can look like progress, and the process then dies of it.
        if self._exit_at is None and not hasattr(sys, "last_value") and self._announced is not None:
            self.hub.activity.refresh_groups()
            self._note_progress()

    def _stop_reporter(self) -> None:
        reporter, self._reporter = self._reporter, None
        if reporter is not None:
            reporter.pause()
            self._note_hold(reporter)

    def _note_hold(self, reporter: GilReporter) -> None:
        if hold := reporter.take_ended_hold():
            announce.announce_hold(self.hub, hold)

    def before_exit(self) -> None:
        if self._exit_at is not None:
            time.sleep(max(self._exit_at - time.monotonic(), 0))
            for pid in daemon_children():  # A loader's workers would stay behind, with their memory.
                with contextlib.suppress(ProcessLookupError):
                    posix.kill(pid, signal.SIGKILL)
            posix._exit(names.ABORT_EXIT_CODE)

    def store_changed(self, store: Store | None) -> None:
        self._replace_exchange(None if store is None else lambda: store, store)

    def claim(self, key: str) -> bool | None:
        return exchange.claim(key) if (exchange := self._exchange) is not None and exchange.usable else None

    def post(self, key: str, value: str) -> None:
        if (exchange := self._exchange) is not None and exchange.usable:
            exchange.post(key, value)

    def fetch(self, key: str) -> str | None:
        return exchange.fetch(key) if (exchange := self._exchange) is not None and exchange.usable else None

    def _replace_exchange(self, open_store: Callable[[], Store] | None, store: Store | None = None) -> None:
        with self._exchange_lock:
            previous, self._exchange, self._asked_at = self._exchange, None, None
            if previous is not None:
                previous.stop(time.monotonic() + 0.25)
            if open_store is not None and not self._finished:
                self._connected = True
                self._exchange = Exchange(self.hub, self._observer, open_store, self._deliver, store)
            if self._reporter is not None:
                self._reporter.use(self._exchange)

    def _deliver(self, conclusion: Conclusion) -> None:
        self._conclusions.append(conclusion)
        if self._worker is not None:
            self._worker.wake()

    def readings(self) -> list[Reading]:
        now = time.monotonic()
        remaining = min((lease.remaining(now) for lease in self.hub.activity.leases.copy()), default=0.0)
        gauges: list[Reading] = [(names.LEASE_REMAINING, (), max(remaining, 0.0))]
        progress = self.hub.activity.progress
        # An alert on this gauge must not wake anybody for an idle notebook.
        resting = progress.quiet() >= self.hub.config.stall_timeout / 2 and self._observer.is_resting()
        return [*gauges, (names.PROGRESS_AGE, (), progress.quiet())] if progress.expected and not resting else gauges

    def _tick(self) -> None:
        now, rests_since = time.monotonic(), self.hub.rests_since
        if now - self._last_tick > SUSPENDED:
            self.hub.activity.progress.note("resumed", None)
        # While the worker rests, the job keeps its pace. One look in each rest is enough.
        if rests_since is not None and rests_since < self._last_look and not self._conclusions:
            self._last_tick = now
            self.show_life()
            return
        self._last_look = now
        if (reporter := self._reporter) is not None:
            reporter.beat()
            reporter.update()
            self._note_hold(reporter)
        if not self._exiting and self._observer.is_exiting():
            self._exiting = True
            self.hub.activity.progress.note("exit", None)
        self._note_progress()
        while self._conclusions:
            self._conclude(self._conclusions.popleft())
        if self._is_troubled():
            self._ask()
        elif self._asked_at is not None and (exchange := self._exchange) is not None:
            self._asked_at = None
            exchange.withdraw()
        if self._worker is not None:
            stepping = rests_since is not None or self.hub.activity.progress.last_step > self._last_tick
            self._worker.period = TICK_WHILE_STEPPING if stepping else TICK
        self._last_tick = time.monotonic()

    def _note_progress(self) -> None:
        if self._standing is not None and self.hub.activity.progress.last.time > self._standing_since:
            if self._announced is not None:
                announce.announce_recovery(self.hub, self._announced)
            self.hub.pauses.end(self, time.time_ns() - int(self.hub.activity.progress.quiet() * 1e9))
            self._standing, self._announced, self._not_before = None, None, 0.0

    def _is_troubled(self) -> bool:
        observer, activity, timeout = self._observer, self.hub.activity, self.hub.config.stall_timeout
        long_wait = any(age > timeout / 2 for _, age in activity.open_waits())
        if self._long_wait and not long_wait:
            activity.progress.note("wait", None)
        self._long_wait = long_wait
        if (lease := observer.lease()) and lease.remaining <= 0:
            return True
        quiet, patience = activity.progress.quiet(), observer.patience()
        if not self._connected and quiet > timeout / 2:
            self._connect_early()
        lingers = self._exiting and self.hub.steps.made
        may_stall = activity.groups or activity.loading or long_wait or lingers or observer.has_begun()
        if quiet < patience / 4 or not (may_stall or self._connected):
            observer.rest()
            return False
        observer.watch()
        due = bool(may_stall) and quiet >= patience and time.monotonic() >= self._not_before
        return due and is_troubled(observer.state(), timeout)

    def _connect_early(self) -> None:
        """A rank that is late for the rendezvous, or blocked in hosting it, has no store to clone yet."""
        identity, activity = self.hub.identity, self.hub.activity
        hosting = activity.rendezvous and identity.rank == 0 and self._long_wait
        address = groups.master_address() if hosted_by_launcher() else activity.store_address if hosting else None
        if address and identity.rank is not None and (identity.world_size or 1) > 1:
            with self._exchange_lock:
                if not self._connected:  # The job may have got its store since we looked.
                    self._replace_exchange(partial(Store.connect, *address))

    def _ask(self) -> None:
        exchange, now = self._exchange, time.monotonic()
        if exchange is not None and exchange.usable and not self._exiting:
            if (asked_at := self._asked_at) is None:
                self._asked_at = asked_at = now
                exchange.raise_alarm()
            if now - max(asked_at, exchange.last_contact) < ANSWER_TIME + exchange.period:
                return
            exchange.withdraw()
        identity, activity = self.hub.identity, self.hub.activity
        distributed = identity.rank is not None and (identity.world_size or 1) > 1
        lost = not exchange.foreign and not self._exiting if exchange is not None else activity.rendezvous
        silent_host = lost and activity.store_address is not None and bool(identity.rank) and not hosted_by_launcher()
        state, stack = self._observer.state_and_stack()
        verdict = judge_alone(state, distributed, silent_host, lost, self.hub.config.stall_timeout)
        self._conclude(Conclusion(Outcome.of(verdict), verdict, stack if verdict.culprit or not silent_host else None))

    def _conclude(self, conclusion: Conclusion) -> None:
        outcome, now = conclusion.outcome, time.monotonic()
        self._asked_at = None
        # Every rank must have seen a round close before the next one opens.
        shortest = 2 * (exchange.period if (exchange := self._exchange) else TICK)
        if outcome.kind is None:
            self._not_before = now + max(outcome.retry, shortest)
            return
        self._not_before = math.inf if outcome.fatal else now + max(self._observer.patience() / 2, shortest)
        if outcome.kind == StallKind.LEASE_EXPIRED:
            for lease in self.hub.activity.leases.copy():
                lease.reported = lease.reported or lease.remaining(now) <= 0
        is_news = self._standing is None or self._standing.signature != outcome.signature
        is_news = is_news and not (outcome.once and self._said_once)
        self._said_once |= outcome.once
        # The proof that allows an abort may come long after the verdict.
        aborting = outcome.fatal and self.hub.may_abort
        if aborting:
            # The first rank to exit makes the launcher kill the rest, so all get time to flush and dump.
            self._exit_at = now + ABORT_GRACE + shortest / 2
        if is_news:
            self._take_note(conclusion, now)
        if aborting:
            self._abort(loudly=conclusion.verdict is not None)
        if is_news:
            self.hub.runtime.flush()

    def _take_note(self, conclusion: Conclusion, now: float) -> None:
        works_on = self._standing is not None and self._standing.kind == conclusion.outcome.kind == StallKind.BUSY
        self._standing, self._standing_since = conclusion.outcome, now
        if (verdict := conclusion.verdict) is not None:
            is_said = works_on and verdict.pattern == names.Pattern.WORKING and not verdict.waiters
            self._announced = (announce.record if is_said else announce.announce)(self.hub, verdict, conclusion.stack)
        if conclusion.outcome.kind not in names.NOTICES:
            self.hub.pauses.begin(self, names.Use.STALL, time.time_ns() - int(self.hub.activity.progress.quiet() * 1e9))
            announce.save_flight_recorder(self.hub)
            self.hub.runtime.leave_evidence()

    def _abort(self, loudly: bool) -> None:
        try:
            if loudly:
                say(ABORT_MESSAGE)
            # On a thread, because the stuck one may hold the stream's lock.
            start_thread(self.guard(lambda: sys.stdout.flush()))
            self.hub.runtime.close("abort")
        finally:
            self.before_exit()
