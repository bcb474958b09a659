"""The two hooks of a process group. They run inside the collective, where an exception would fail it."""

import sys
from functools import partial
from typing import Any

from otel_torch._base.guard import Guard
from otel_torch._base.thread_ids import ident
from otel_torch._base.unmocked import time
from otel_torch._native.routine import Routine
from otel_torch._native.work import NOT_AWAITED_YET, UNDER_WAY, awaited
from otel_torch._schema import names
from otel_torch._signals.groups import Group
from otel_torch._signals.metrics import Mailbox
from otel_torch._torch import groups, layout
from otel_torch._torch.operations import operation_name

MAX_KINDS = 256

_CLOCK = iter(time.time_ns, None)


class Kind:
    """What all operations of one group with the same name and tensors share. A job repeats a few of them."""

    def __init__(self, hooks: "Hooks", op: str, tensors: list[Any], is_async: bool) -> None:
        self.hooks = hooks
        self.op = op
        self.is_p2p = op in names.P2P
        self.blocks = not is_async and not self.is_p2p
        self.dtype: object = tensors[0].dtype if tensors else None
        self.shape: tuple[int, ...] = tensors[0].shape if tensors else ()
        self.bytes = _bytes_of(tensors)


# An operation: its kind, number, start, peer and thread; what is timed; its states as `_native/work.py` has them, of
# which the last counts; and a future that says whether it succeeded, if torch has one that holds no tensor. Thousands
# can be queued, and each further object for one brings the job's next full garbage collection nearer.
Issue = tuple[Kind, int, int, int | None, int, str, list[int], Any]


class Hooks:
    def __init__(
        self, group: Group, seq: int, issues: Mailbox[Issue], guard: Guard, routine: Routine, waits_at_once: str | None
    ) -> None:
        """`waits_at_once` is the file whose blocking collectives need no callback."""
        self._routine, self._kind_in_c = routine, routine.noter("kind")
        self.group = group
        self._waits_at_once = waits_at_once
        self._seq = seq
        self._p2p_seq = 0
        self._put = issues.put
        self._guard = guard
        self._kinds: dict[object, Kind | None] = {}
        self._issuing: dict[int, tuple[Kind, int, int | None] | None] = {}  # By thread: both hooks run on the same.
        self.futures = groups.Futures() if group.backend == "gloo" else None
        self.last_callback = 0  # When gloo last called us back, as far as the probe has seen.

    def before(self, args: Any) -> None:
        if not self._guard.ok:
            return
        try:
            kind = self._kinds.get(key := self._kind_in_c(args)) or self._kind_of(args, key)
            self._issuing[ident()] = (kind, time.time_ns(), args.root if kind.is_p2p else None) if kind else None
        except RecursionError:
            return
        except Exception as error:
            if not self._guard.contains(error):
                raise

    def _kind_of(self, args: Any, key: object) -> Kind | None:
        """`key` is what C has made of the arguments, if it can read them. Asking torch takes five times as long."""
        name, tensors, is_async = args.name, args.input_tensors or args.output_tensors, args.async_op
        if not key:
            first = (tensors[0].dtype, tensors[0].shape) if tensors else None
            key = (name.value, is_async, first, len(tensors) > 1 and _bytes_of(tensors))
        if key not in self._kinds:
            if len(self._kinds) >= MAX_KINDS:
                self._kinds.clear()
            op = operation_name(name.name)
            self._kinds[key] = None if op is None else Kind(self, op, tensors, is_async)
            layout.learn_hook_arguments(self._routine, args)
        return self._kinds.get(key)

    def after(self, args: Any) -> None:
        """Issued, which is not finished. Only on gloo can the host learn when an operation ends."""
        try:
            thread = ident()
            issuing = self._issuing.pop(thread, None)
            if issuing is None:
                return
            kind, start, peer = issuing
            if peer is None:
                seq = self._seq = self._seq + 1
            else:
                seq = self._p2p_seq = self._p2p_seq + 1
            futures = self.futures
            blocks = kind.blocks and futures and futures.has_shown_it
            # A thread of C++ may issue one too, with no frame below this.
            if blocks and (caller := sys._getframe().f_back) and caller.f_code.co_filename == self._waits_at_once:
                end = awaited[thread] = [NOT_AWAITED_YET]
                self._put((kind, seq, start, peer, thread, names.Timing.COMPLETION, end, None))
            elif futures and (work := args.work) is not None and (future := futures.of(kind.op, work)) is not None:
                end = [UNDER_WAY]
                # This appends the time to `end` and runs no Python code, which is costly on gloo's threads.
                future.add_done_callback(partial(next, map(end.append, _CLOCK)))
                result = future if futures.complete else None
                self._put((kind, seq, start, peer, thread, names.Timing.COMPLETION, end, result))
            else:
                self._put((kind, seq, start, peer, thread, names.Timing.ENQUEUE, [time.time_ns()], None))
        except RecursionError:
            return
        except Exception as error:
            if not self._guard.contains(error):
                raise


def _bytes_of(tensors: list[Any]) -> int:
    return sum([tensor.numel() * tensor.itemsize for tensor in tensors])
