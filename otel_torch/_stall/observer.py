"""Looks at this process from another thread, and describes it as a RankState."""

import linecache
import math
import sys
import threading
import time
from collections import defaultdict
from types import FrameType

from otel_torch._signals.activity import Group, Lease, Operation
from otel_torch._signals.hub import Hub
from otel_torch._stall.state import Issued, LeaseState, OpenWait, RankState, Waiting, to_runs
from otel_torch._text import MAX_STACK, clean
from otel_torch._torch import frames, groups, wait_counters
from otel_torch._torch.frames import Line

MAX_SHARES = 8
TIMEOUTS_KEPT_FOR = 10.0


class Observer:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._activity = hub.activity
        self._half_timeouts: dict[Group, float] = {}
        self._timeouts_read = 0.0
        self._marked_at: float | None = None

    def quiet(self) -> float:
        return time.monotonic() - self._activity.progress

    def patience(self) -> float:
        """The shortest time after which anything in this process can be a stall."""
        now = time.monotonic()
        if now - self._timeouts_read > TIMEOUTS_KEPT_FOR:  # A job may change a group's timeout.
            self._half_timeouts, self._timeouts_read = {}, now
        halves = map(self._half_timeout, self._activity.groups.copy().values())
        return min([self._hub.config.stall_timeout, *halves])

    def notice_forward_passes(self) -> None:
        """An evaluation loop may have no loader and no optimizer. Seeing it call its model again is progress.

        A hook on modules would be visible to Dynamo. Holding a frame would hold its tensors. So we flip
        a flag on the frame that only a line tracer reads: a later call's frame does not have it flipped.
        """
        calls = [frame for frame in frames.walk(self._frame(self._thread())) if frames.is_module_call(frame)]
        if calls and calls[-1].f_trace_lines:
            calls[-1].f_trace_lines = False
            if self._marked_at == self._activity.progress:
                self._activity.progress = time.monotonic()
            self._marked_at = self._activity.progress

    def lease(self) -> LeaseState | None:
        """The lease that has run out, or else the one that ends first."""
        now = time.monotonic()
        leases = sorted(
            (each for each in self._activity.leases.copy() if not each.reported), key=lambda each: each.start
        )
        if not leases:
            return None
        # A compile inside the user's lease, such as a warm-up's, has its own.
        compiles = [each for each in leases if each.compile_id is not None]
        first = min(leases, key=lambda each: each.remaining(now))
        lease = first if first.remaining(now) <= 0 or not compiles else compiles[0]
        return LeaseState(
            lease.reason, lease.seconds, lease.remaining(now), lease.compile_id, self._shares(compiles, now)
        )

    def state(self) -> RankState:
        return self._describe(frames.stack_of(self._frame(self._thread())))

    def state_and_stack(self) -> tuple[RankState, str]:
        stack = frames.stack_of(self._frame(self._thread()))
        return self._describe(stack), self._format(stack)

    def _describe(self, stack: list[Line]) -> RankState:
        activity, timeout = self._activity, self._hub.config.stall_timeout
        activity.refresh_groups()
        quiet, lease, wait = self.quiet(), self.lease(), self._open_wait()
        issued: dict[str, Issued] = {}
        unfinished: list[tuple[Group, Operation]] = []
        for group in activity.groups.copy().values():
            last, operations = group.last, group.open.copy().values()
            if last is not None:
                issued[group.name] = _issued(last)
            # On gloo an isend that nobody waits for stays open for good, and harms nobody.
            unfinished += [(group, op) for op in operations if op.peer is None or not group.tracked or _blocks(stack)]
        # Collectives before p2p; the oldest collective, but the newest p2p, for the same reason.
        oldest = min(
            unfinished, key=lambda pair: pair[1].start if pair[1].peer is None else 2**64 - pair[1].start, default=None
        )
        waiting = self._waiting(*oldest) if oldest else None
        loading_since = min(activity.loading.copy().values(), default=None)
        loading_long = loading_since is not None and (time.time_ns() - loading_since) / 1e9 >= timeout
        doing = {
            "wait": wait is not None and (lease is None or wait.seconds >= min(timeout, quiet) / 2),
            "compile": lease is not None and lease.compile_id is not None,
            "dataloader": loading_since is not None,
            "collective": waiting is not None or bool(stack and frames.is_in_distributed(stack[-1])),
            "python": True,
        }
        line = frames.users_line(stack) or Line("", 0, "")
        return RankState(
            self._hub.identity.rank or 0,
            round(quiet, 3),
            next(name for name, is_doing in doing.items() if is_doing),
            clean(line.file, 512),
            line.number,
            loading_long or (activity.trained and not self._may_idle()),
            activity.rendezvous,
            issued,
            waiting,
            wait,
            lease,
        )

    def _may_idle(self) -> bool:
        """A notebook waits for its user, a pool's worker for a task, and a script that has ended for its threads."""
        main = threading.main_thread()
        ended = not main.is_alive() and self._activity.training_thread == main.ident
        return ended or self._hub.identity.role == "worker" or hasattr(sys, "ps1") or "ipykernel" in sys.modules

    def _waiting(self, group: Group, operation: Operation) -> Waiting:
        members = groups.members(group.name)
        peer = members[operation.peer] if operation.peer is not None and 0 <= operation.peer < len(members) else None
        # A recv from any rank has no peer. It is numbered 0, which every member has reached.
        issued = (
            _issued(operation)._replace(seq=0) if operation.peer is not None and peer is None else _issued(operation)
        )
        seconds = round((time.time_ns() - operation.start) / 1e9, 3)
        half_timeout = self._half_timeout(group)
        return Waiting(
            group.name,
            group.label,
            to_runs(members),
            issued,
            seconds,
            half_timeout,
            peer,
            group.backend,
            operation.bytes,
        )

    def _open_wait(self) -> OpenWait | None:
        waits = self._activity.open_waits() or ()
        # Waits nest, as the store's inside init_process_group. The outermost has been open longest.
        key, age = max(waits, key=lambda wait: (round(wait[1], 1), ".c10d." in wait[0]), default=(None, 0.0))
        return (
            OpenWait(key, wait_counters.short_name(key), round(age, 3), wait_counters.is_store_wait(key))
            if key
            else None
        )

    def _shares(self, open_compiles: list[Lease], now: float) -> list[tuple[str, float]]:
        if not open_compiles:
            return []
        spent: dict[str, float] = defaultdict(float)
        finished = [each for each in self._activity.compiles.copy() if each[2] > self._activity.last_step]
        for compile_id, start, end in (
            *finished,
            *((each.compile_id or "", each.start, now) for each in open_compiles),
        ):
            spent[compile_id] += end - start
        return sorted(((name, round(seconds, 3)) for name, seconds in spent.items()), key=lambda s: -s[1])[:MAX_SHARES]

    def _half_timeout(self, group: Group) -> float:
        known = self._half_timeouts
        if group not in known:
            known[group] = (groups.timeout(group.name) or math.inf) / 2
        return known[group]

    def _thread(self) -> int | None:
        """The thread that the job is waiting for."""
        activity = self._activity
        threads = [lease.thread for lease in activity.leases.copy()] + list(activity.loading.copy())
        return threads[0] if threads and activity.training_thread not in threads else activity.training_thread

    def _frame(self, thread: int | None) -> FrameType | None:
        current = frames.of_other_threads()
        return current.get(thread or 0) or current.get(threading.main_thread().ident or 0)

    def _format(self, stack: list[Line]) -> str:
        entries = []
        for line in stack:
            source = "" if self._hub.config.redact else linecache.getline(line.file, line.number).strip()
            entry = f'  File "{line.file}", line {line.number}, in {line.function}\n'
            entries.append(clean(entry, 600) + (f"    {clean(source, 200)}\n" if source else ""))
        # The outermost frames hold the user's line and the innermost the cause, so the middle goes.
        while sum(map(len, entries)) > MAX_STACK - 100:
            del entries[len(entries) // 2]
        return "Traceback (most recent call last):\n" + "".join(entries)


def _issued(operation: Operation) -> Issued:
    return Issued(operation.seq, operation.op, operation.dtype_name, str(list(operation.sizes)))


def _blocks(stack: list[Line]) -> bool:
    """Whether the thread is in send, recv or a request's `wait`, which is C++ and has no frame."""
    if not stack:
        return False
    line = stack[-1]
    in_wait = ".wait(" in linecache.getline(line.file, line.number) and line.function != "wait"
    return frames.is_in_distributed(line) or in_wait
