"""Collective and p2p operations, from the process-group hooks of torch 2.14 and later.

The hooks run inside the collective, where an exception would fail it. They only enqueue metadata.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from otel_torch._guard import Guard
from otel_torch._signals import operations
from otel_torch._signals.activity import Group, Operation
from otel_torch._signals.hub import Probe
from otel_torch._signals.metrics import Mailbox
from otel_torch._signals.timeline import Leaf
from otel_torch._torch import flight_recorder, groups
from otel_torch._torch.invisible import hide
from otel_torch._torch.operations import P2P, operation_name

MAX_OPEN = 1024

# The group, the operation, what is timed, a list that gets the time of its end, and a future that says
# whether it succeeded, if torch has one that holds no tensor.
Issue = tuple[Group, Operation, str, list[int], Any]

_CLOCK = iter(time.time_ns, None)


class _Hooks:
    def __init__(self, group: Group, seq: int, issues: Mailbox[Issue], guard: Guard) -> None:
        self._group = group
        self._seq = seq
        self._p2p_seq = 0
        self._put = issues.put
        self._guard = guard
        self._names: dict[object, str | None] = {}
        self._issuing: dict[int, tuple[Any, ...]] = {}
        self.futures = groups.Futures() if group.backend == "gloo" else None

    def before(self, args: Any) -> None:
        if not self._guard.ok:
            return
        try:
            kind = args.name
            try:
                op = self._names[kind]
            except KeyError:
                op = self._names[kind] = operation_name(kind.name)
            if op is None:
                return
            size, dtype, shape = 0, None, ()
            if tensors := args.input_tensors or args.output_tensors:
                dtype, shape = tensors[0].dtype, tensors[0].shape
                for tensor in tensors:
                    size += tensor.numel() * tensor.itemsize
            if len(self._issuing) > MAX_OPEN:  # An operation that raises never gets to `after`.
                self._issuing.clear()
            self._issuing[args.op_id] = (op, time.time_ns(), dtype, shape, size, args.root if op in P2P else None)
        except Exception as error:
            self._guard.fail(error)

    def after(self, args: Any) -> None:
        """Issued, which is not finished. Only on gloo can the host learn when an operation ends."""
        try:
            issuing = self._issuing.pop(args.op_id, None)
            if issuing is None:
                return
            op, start, dtype, shape, size, peer = issuing
            group = self._group
            if peer is None:
                self._seq += 1
                operation = Operation(op, self._seq, start, dtype, shape, size, None)
            else:
                self._p2p_seq += 1
                operation = Operation(op, self._p2p_seq, start, dtype, shape, size, peer)
            futures = self.futures
            if futures and (work := args.work) is not None and (future := futures.of(op, work)) is not None:
                end: list[int] = []
                # This appends the time to `end` and runs no Python code, which is costly on gloo's threads.
                future.add_done_callback(partial(next, map(end.append, _CLOCK)))
                self._put((group, operation, "completion", end, future if futures.complete else None))
            else:
                self._put((group, operation, "enqueue", [time.time_ns()], None))
        except Exception as error:
            self._guard.fail(error)


class CollectiveProbe(Probe):
    name = "collectives"
    cost = "collectives are not shown"

    def attach(self) -> None:
        self._issues: Mailbox[Issue] = Mailbox(self.hub.metrics, "collective_queue_full")
        self._lock = threading.RLock()
        self._open: list[Issue] = []
        self._leaves: list[Leaf] = []
        self._undo: dict[str, Callable[[], None]] = {}
        self._futures: dict[Group, groups.Futures] = {}
        hide(_Hooks.before)
        hide(_Hooks.after)
        self.hub.on_group.append(self.guard(self._hook))
        self.hub.on_group_destroyed.append(self.guard(self._destroyed))
        self.hub.activity.refreshers.append(self.guard(self._refresh))

    def drain(self, thorough: bool) -> Iterable[Leaf]:
        with self._lock:
            self._refresh()
            leaves, self._leaves = self._leaves, []
        return leaves

    def finish(self) -> None:
        self._let_callbacks_finish(list(self.hub.activity.groups.values()))
        # Not with the patches, which a forked child undoes too: it must leave its parent's groups alone.
        for unregister in self._undo.values():
            unregister()

    def _refresh(self) -> None:
        with self._lock:
            issues = list(self._issues.take())
            for group, futures in self._futures.copy().items() if issues else ():
                if group.tracked and not futures.complete:  # The flight recorder takes over.
                    group.tracked, group.open = False, {}
            sizes: dict[tuple[Group, str], list[int]] = defaultdict(list)
            for group, operation, *_ in issues:
                sizes[group, operation.op].append(operation.bytes)
                if group.tracked and operation.peer is None:
                    group.last = operation
            for (group, op), each in sizes.items():
                operations.count(self.hub.metrics, group, op, len(each), sum(each))
            if issues or self._open:
                self._report_ended([*self._open, *issues])

    def _report_ended(self, issues: list[Issue]) -> None:
        activity = self.hub.activity
        durations: dict[tuple[Group, str, str], list[float]] = defaultdict(list)
        still_open = []
        for issue in issues:
            group, operation, timing, end, future = issue
            if not end:
                still_open.append(issue)
            elif future is None or future.value() == 0:  # A timeout is neither progress nor a duration.
                durations[group, operation.op, timing].append((end[0] - operation.start) / 1e9)
                self._leaves.append(operations.leaf(group, operation, end[0], timing))
        for (group, op, timing), each in durations.items():
            operations.observe(self.hub.metrics, group, op, timing, each)
            if timing == "completion":
                activity.progress = time.monotonic()
                if group.spans_world and op not in P2P:
                    activity.in_step_with_all = activity.progress
        self._open = still_open[-MAX_OPEN:]  # Each isend that nobody waits for stays open for good.
        for group in {issue[0] for issue in issues if issue[0].tracked}:
            group.open = dict(enumerate(issue[1] for issue in self._open if issue[0] is group))

    def _hook(self, group: Group, process_group: Any) -> None:
        # Device times exist only in the flight recorder, which then reports the whole group.
        if groups.has_hooks(process_group) and (group.backend == "gloo" or not flight_recorder.device_timing()):
            group.counted, group.tracked = True, group.backend == "gloo"
            seq = groups.operations_so_far(process_group) if group.tracked else 0
            hooks = _Hooks(group, seq, self._issues, self.guard)
            if hooks.futures:
                self._futures[group] = hooks.futures
            self._undo[group.name] = groups.register_hooks(group.name, process_group, hooks.before, hooks.after)

    def _destroyed(self, group: Group) -> None:
        self._undo.pop(group.name, None)
        self._let_callbacks_finish([group])
        self._futures.pop(group, None)

    def _let_callbacks_finish(self, ending: list[Group]) -> None:
        """`work.wait()` returns before gloo's thread has run our callback, for which it needs the GIL.

        If the interpreter finalizes first, that thread aborts the process.
        """
        deadline = time.monotonic() + 0.1
        waiting = any(group in self._futures for group in ending)
        while waiting and time.monotonic() < deadline:
            self._refresh()
            waiting = any(group in ending and operation.peer is None for group, operation, *_ in self._open)
            time.sleep(0.002)  # Also after the last callback, which the thread has yet to free.
