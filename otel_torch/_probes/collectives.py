"""Collective and p2p operations, from the process-group hooks of torch 2.14 and later.

The hooks run inside the collective, where an exception would fail it. They only enqueue metadata.
"""

import time
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

from otel_torch._guard import Guard
from otel_torch._signals import operations
from otel_torch._signals.activity import Activity, Group, Operation
from otel_torch._signals.hub import Probe
from otel_torch._signals.metrics import Mailbox
from otel_torch._signals.timeline import Leaf
from otel_torch._torch import flight_recorder, groups
from otel_torch._torch.invisible import hide
from otel_torch._torch.operations import P2P, operation_name

MAX_OPEN = 1024

# An operation that was issued (no end), or that has ended.
Event = tuple[Group, Operation, int, str]


class _Hooks:
    def __init__(self, group: Group, seq: int, events: Mailbox[Event], activity: Activity, guard: Guard) -> None:
        self._group = group
        self._seq = seq
        self._p2p_seq = 0
        self._put = events.put
        self._activity = activity
        self._guard = guard
        self._names: dict[object, str | None] = {}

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
                    size += tensor.numel() * dtype.itemsize
            group = self._group
            if op in P2P:
                self._p2p_seq += 1
                operation = Operation(op, self._p2p_seq, time.time_ns(), dtype, shape, size, args.root)
            else:
                self._seq += 1
                operation = group.last = Operation(op, self._seq, time.time_ns(), dtype, shape, size, None)
            if len(group.open) >= MAX_OPEN:  # Each isend that nobody waits for stays open for good.
                group.open.pop(next(iter(group.open.copy())), None)
            group.open[args.op_id] = operation
            self._put((group, operation, 0, ""))
        except Exception as error:
            self._guard.fail(error)

    def after(self, args: Any) -> None:
        """Issued, which is not finished. Only on gloo can the host learn when an operation ends."""
        try:
            key, work = args.op_id, args.work
            operation = self._group.open.get(key)
            if operation is None:
                return
            if self._group.tracked and work is not None:
                work.get_future_result().add_done_callback(partial(self._finished, key))
            else:
                self._group.open.pop(key, None)
                self._put((self._group, operation, time.time_ns(), "enqueue"))
        except Exception as error:
            self._guard.fail(error)

    def _finished(self, key: int, result: Any) -> None:
        try:
            group = self._group
            operation = group.open.get(key)
            if operation is not None and result.value() == 0:  # A timeout is neither progress nor a duration.
                self._put((group, operation, time.time_ns(), "completion"))
                self._activity.progress = now = time.monotonic()
                if group.spans_world and operation.peer is None:
                    self._activity.in_step_with_all = now
            group.open.pop(key, None)
        except Exception as error:
            self._guard.fail(error)


class CollectiveProbe(Probe):
    name = "collectives"
    cost = "collectives are not shown"

    def attach(self) -> None:
        self._events: Mailbox[Event] = Mailbox(self.hub.metrics, "collective_queue_full", 32768)
        self._undo: dict[str, Any] = {}
        for method in (_Hooks.before, _Hooks.after, _Hooks._finished):
            hide(method)
        self.hub.on_group.append(self.guard(self._hook))
        self.hub.on_group_destroyed.append(self.guard(self._destroyed))

    def drain(self, thorough: bool) -> Iterable[Leaf]:
        sizes: dict[tuple[Group, str], list[int]] = defaultdict(list)
        ended: dict[tuple[Group, str, str], list[tuple[Operation, int]]] = defaultdict(list)
        for group, operation, end, timing in self._events.take():
            if end:
                ended[group, operation.op, timing].append((operation, end))
            else:
                sizes[group, operation.op].append(operation.bytes)
        for (group, op), each in sizes.items():
            operations.count(self.hub.metrics, group, op, len(each), sum(each))
        leaves: list[Leaf] = []
        for (group, op, timing), pairs in ended.items():
            durations = [(end - operation.start) / 1e9 for operation, end in pairs]
            operations.observe(self.hub.metrics, group, op, timing, durations)
            leaves += [operations.leaf(group, operation, end, timing) for operation, end in pairs]
        return leaves

    def finish(self) -> None:
        for group in list(self.hub.activity.groups.values()):
            _let_callbacks_finish(group)
        # Not with the patches, which a forked child undoes too: it must leave its parent's groups alone.
        for unregister in self._undo.values():
            unregister()

    def _hook(self, group: Group, process_group: Any) -> None:
        # Device times exist only in the flight recorder, which then reports the whole group.
        if groups.has_hooks(process_group) and (group.backend == "gloo" or not flight_recorder.device_timing()):
            group.counted, group.tracked = True, group.backend == "gloo"
            seq = groups.operations_so_far(process_group) if group.tracked else 0
            hooks = _Hooks(group, seq, self._events, self.hub.activity, self.guard)
            self._undo[group.name] = groups.register_hooks(group.name, process_group, hooks.before, hooks.after)

    def _destroyed(self, group: Group) -> None:
        self._undo.pop(group.name, None)
        _let_callbacks_finish(group)


def _let_callbacks_finish(group: Group) -> None:
    """`work.wait()` returns before gloo's thread has run our callback, for which it needs the GIL.

    If the interpreter finalizes first, that thread aborts the process.
    """
    deadline = time.monotonic() + 0.1
    while group.tracked and any(each.peer is None for each in group.open.copy().values()):
        if time.monotonic() > deadline:
            return
        time.sleep(0.001)
    time.sleep(0.001 if group.tracked else 0)
