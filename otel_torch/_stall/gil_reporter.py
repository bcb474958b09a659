"""Keeps the GIL monitor ready to speak for this process, should one call keep the GIL from all of Python's threads.

The monitor needs CPython 3.10 to 3.14 with the GIL. It gives the training thread's line, whichever thread keeps the
GIL. Other ranks learn that line only through a TCPStore: with another store the rank is silent. The span follows
when the call returns, and until then only the status file has the verdict.
"""

import math
import threading
from json import dumps

from otel_torch._base import machine, masking, threads
from otel_torch._base.guard import debug
from otel_torch._base.unmocked import posix, time
from otel_torch._native import gil_monitor
from otel_torch._schema import names
from otel_torch._signals.hub import Hub
from otel_torch._signals.roles import Note
from otel_torch._stall import reading
from otel_torch._stall.exchange import Exchange
from otel_torch._stall.observer import Observer
from otel_torch._stall.phrases import ABORT_MESSAGE, HOLDING
from otel_torch._stall.state import RankState
from otel_torch._torch import packages

# By then a rank that waits for this one has given the verdict, and this one need not.
OTHERS_SPEAK_WITHIN = 8.0


class GilReporter:
    def __init__(self, hub: Hub, observer: Observer) -> None:
        """Raises OSError if the library was not built."""
        self._hub = hub
        self._observer = observer
        self._gil_monitor = gil_monitor.load()
        self._orders = gil_monitor.Orders()
        self._lock = threading.RLock()
        self._basis: object = None
        self._packages: set[str] = set()
        self._exchange: Exchange | None = None
        self._key = machine.process_key(posix.getpid())
        self.beat = self._gil_monitor.beat
        self.take_ended_hold = self._gil_monitor.take_ended_hold
        if not self._gil_monitor.reads_frames:
            debug("this Python's frames cannot be read from C, so a call that keeps the GIL will have no line")
        self.update()
        self.resume()

    @property
    def reaches_the_others(self) -> bool:
        return bool(self._orders.host)

    def resume(self) -> None:
        self._gil_monitor.start()
        threads.foreign.add(self)

    def pause(self) -> int:
        threads.foreign.discard(self)
        self.beat()
        return self._gil_monitor.stop()

    def use(self, exchange: Exchange | None) -> None:
        self._exchange = exchange
        if exchange is not None:
            exchange.on_tick = self._gil_monitor.exchange_beat
        self.update()

    def _name_packages(self) -> None:
        if self._packages != packages.met:
            self._packages = packages.met.copy()
            self._gil_monitor.set_own_packages(self._packages)

    def update(self) -> None:
        """On the job's thread too, whenever a lease begins or ends: the next thing that it does may keep the GIL."""
        hub, progress, orders = self._hub, self._hub.activity.progress, self._orders
        with self._lock:
            self._name_packages()
            lease, exchange = self._observer.lease(), self._exchange
            door = exchange.door if exchange else None
            basis = (hub.identity, hub.runtime.stem, progress.expected, progress.training_thread, door)
            leases, children = frozenset(hub.activity.leases.copy()), threads.daemon_children()
            if self._basis == (basis, leases, children, lease is None):
                return
            if not isinstance(self._basis, tuple) or self._basis[0] != basis:
                self._prepare(exchange)
            self._basis = (basis, leases, children, lease is None)
            orders.lease_until = time.monotonic() + lease.remaining if lease else 0.0
            orders.children[:] = (children + [0] * gil_monitor.MAX_CHILDREN)[: gil_monitor.MAX_CHILDREN]
            state = RankState(
                rank=hub.identity.rank or 0,
                quiet=gil_monitor.HELD,
                file=gil_monitor.FILE,
                line=gil_monitor.LINE,
                expects_progress=progress.expected,
                lease=lease and lease._replace(remaining=gil_monitor.LEASE_LEFT, shares=()),
                holds_gil=True,
                unproven=gil_monitor.STIRS,  # type: ignore[arg-type]
            )
            # The time makes each post differ from the last, which is how a reader knows that it is fresh.
            orders.set_text("post", gil_monitor.template(f"{state.encode()}\n{gil_monitor.NOW}"))
            self._gil_monitor.give(orders)

    def _prepare(self, exchange: Exchange | None) -> None:
        hub, config, orders = self._hub, self._hub.config, self._orders
        progress, distributed = hub.activity.progress, (hub.identity.world_size or 1) > 1
        watched = progress.expected and not reading.is_interactive() and not reading.is_under_pytest()
        orders.thread, orders.task = progress.training_thread or 0, progress.training_task or posix.getpid()
        orders.timeout = config.stall_timeout if watched else math.inf
        orders.report_after = config.stall_timeout + (OTHERS_SPEAK_WITHIN if distributed else 0.0)
        aborts = hub.may_abort and machine.counts_runs()
        orders.abort_still = orders.report_after if aborts else 0.0
        orders.abort_stirring = max(config.busy_timeouts * config.stall_timeout, orders.report_after) if aborts else 0.0
        orders.exit_code = names.ABORT_EXIT_CODE
        door = exchange.door if exchange else None
        orders.exchange_period = exchange.period if exchange else 0.0
        for name, text in zip(("host", "port", "key", "heard_key"), door or ("",) * 4, strict=True):
            orders.set_text(name, str(text).encode())
        who = f"rank {hub.identity.rank}" if distributed else "this process"
        doing = f"{HOLDING} at {gil_monitor.FILE}:{gil_monitor.LINE}"
        message = f"stall after {gil_monitor.WHOLE_SECONDS} s: {who} makes no progress: it is {doing}"
        orders.set_text("message", gil_monitor.template(f"otel_torch: {message}\n"))
        orders.set_text("abort_message", f"otel_torch: {ABORT_MESSAGE}\n".encode())
        masking.read_environment()
        orders.set_text("secrets", "".join(f"{dumps(each)[1:-1]}\n" for each in masking.secrets_in_paths()).encode())
        stem = hub.runtime.stem
        orders.set_text("path", (stem + names.HELD_SUFFIX).encode(errors="surrogateescape") if stem else b"")
        status, ending = self._notes()
        orders.set_text("note", gil_monitor.template(hub.runtime.encode([status])))
        orders.set_text("abort_note", gil_monitor.template(hub.runtime.encode([status, ending])))

    def _notes(self) -> tuple[Note, Note]:
        held = {
            names.CODE_FILE: gil_monitor.FILE,
            names.CODE_LINE: gil_monitor.LINE,
            names.STATUS_PROCESS: self._key,
            names.STATUS_GIL_HELD: gil_monitor.HELD,
            names.STATUS_STUCK: gil_monitor.STUCK,
        }
        aborted = {
            names.EXIT_KIND: names.Exit.ABORTED,
            names.EXIT_CODE: names.ABORT_EXIT_CODE,
            names.ERROR_TYPE: names.STALL_SPAN.name,
        }
        return (
            Note(names.STATUS_SPAN.name, gil_monitor.NOW, gil_monitor.NOW, held),
            Note(names.EXIT_SPAN.name, gil_monitor.NOW, gil_monitor.NOW, aborted, "the watchdog ended the job"),
        )
