"""Collective and p2p operations, from the process-group hooks of torch 2.14 and later.

The hooks run inside the collective, where an exception would fail it. They only enqueue metadata.
"""

import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any

from otel_torch._base.guard import Guard
from otel_torch._base.text import Attributes
from otel_torch._base.thread_ids import ident
from otel_torch._base.unmocked import time
from otel_torch._native.work import FAILED, NOT_AWAITED_YET, UNDER_WAY, awaited
from otel_torch._schema import names
from otel_torch._signals import operations
from otel_torch._signals.groups import HISTORY, Group, Operation
from otel_torch._signals.hub import Probe
from otel_torch._signals.metrics import Mailbox
from otel_torch._signals.roles import GroupListener
from otel_torch._signals.step_log import Leaf, ManyLeaves
from otel_torch._torch import flight_recorder, groups
from otel_torch._torch.invisible import hide
from otel_torch._torch.operations import operation_name

MAX_OPEN = 1024
MAX_KINDS = 256
CALLBACK_TIME = 0.1  # The longest that we wait for gloo's threads to be done with our callbacks.
AWAITED_WITHIN = 10**9  # If not, something stands between torch and its `wait`, as a dispatch mode may.

_CLOCK = iter(time.time_ns, None)


class _Kind:
    """What all operations of one group with the same name and tensors share. A job repeats a few of them."""

    def __init__(self, hooks: "_Hooks", op: str, dtype: object, shape: tuple[int, ...], size: int) -> None:
        self.hooks = hooks
        self.op = op
        self.is_p2p = op in names.P2P
        self.dtype = dtype
        self.shape = shape
        self.bytes = size


# An operation: its kind, number, start, peer and thread; what is timed; its states as `_native/work.py` has them, of
# which the last counts; and a future that says whether it succeeded, if torch has one that holds no tensor. Thousands
# can be queued, and each further object for one brings the job's next full garbage collection nearer.
Issue = tuple[_Kind, int, int, int | None, int, str, list[int], Any]
_KIND, _START = itemgetter(0), itemgetter(2)


class _Hooks:
    def __init__(self, group: Group, seq: int, issues: Mailbox[Issue], guard: Guard, waits_at_once: str | None) -> None:
        """`waits_at_once` is the file whose blocking collectives need no callback."""
        self.group = group
        self._waits_at_once = waits_at_once
        self._seq = seq
        self._p2p_seq = 0
        self._put = issues.put
        self._guard = guard
        self._kinds: dict[tuple[Any, ...], _Kind | None] = {}
        self._issuing: dict[int, tuple[_Kind, int, int | None] | None] = {}  # By thread: both hooks run on the same.
        self.futures = groups.Futures() if group.backend == "gloo" else None
        self.last_callback = 0  # When gloo last called us back, as far as the probe has seen.

    def before(self, args: Any) -> None:
        if not self._guard.ok:
            return
        try:
            name, tensors = args.name, args.input_tensors or args.output_tensors
            key: tuple[Any, ...] = (
                (name.value, tensors[0].dtype, tensors[0].shape) if tensors else (name.value, None, ())
            )
            if len(tensors) > 1:
                key += (_bytes_of(tensors),)
            try:
                kind = self._kinds[key]
            except KeyError:
                if len(self._kinds) >= MAX_KINDS:
                    self._kinds.clear()
                op = operation_name(name.name)
                kind = self._kinds[key] = None if op is None else _Kind(self, op, key[1], key[2], _bytes_of(tensors))
            self._issuing[ident()] = (kind, time.time_ns(), args.root if kind.is_p2p else None) if kind else None
        except RecursionError:
            return
        except Exception as error:
            if not self._guard.contains(error):
                raise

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
            blocks = futures and futures.has_shown_it and peer is None and not args.async_op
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


def _leaf(ended: list[Issue], index: int) -> Leaf:
    kind, _, start, _, _, _, end, _ = issue = ended[index]
    return Leaf(start, end[-1], kind.op, partial(_attributes, issue))


def _operation(issue: Issue) -> Operation:
    kind, seq, start, peer, thread, *_ = issue
    return Operation(kind.op, seq, start, kind.dtype, kind.shape, kind.bytes, peer, thread)


def _attributes(issue: Issue) -> Attributes:
    kind, _, _, _, _, timing, _, _ = issue
    return operations.attributes(kind.hooks.group, _operation(issue), timing)


class CollectiveProbe(Probe, GroupListener):
    def attach(self) -> None:
        self._issues: Mailbox[Issue] = Mailbox(self.hub.metrics, names.Drop.COLLECTIVE_QUEUE)
        self._lock = threading.RLock()
        self._open: list[Issue] = []
        self._ended: list[Issue] = []
        self._waits_at_once: str | None = None
        self._undo: dict[str, Callable[[], None]] = {}
        self._hooks: dict[Group, _Hooks] = {}
        self._slept = 0  # When we last let gloo's threads run, in nanoseconds since the epoch.
        hide(_Hooks.before)
        hide(_Hooks.after)

    def collect(self, thorough: bool) -> Iterable[ManyLeaves]:
        with self._lock:
            self.refresh_groups()
            ended, self._ended = self._ended, []
        ended.sort(key=_START)
        return [ManyLeaves(list(map(_START, ended)), partial(_leaf, ended))] if ended else []

    def stop(self) -> None:
        self._let_callbacks_finish(set(self._hooks.values()))
        # Not with the patches, which a forked child undoes too: it must leave its parent's groups alone.
        for unregister in self._undo.values():
            unregister()

    def refresh_groups(self) -> None:
        with self._lock:
            issues = list(self._issues.take())
            self._report_issued(issues)
            if issues or self._open:
                self._report_ended([*self._open, *issues])

    def _report_issued(self, issues: list[Issue]) -> None:
        counts = Counter(map(_KIND, issues))
        for hooks in {kind.hooks for kind in counts if kind.hooks.group.tracked}:
            own = (issue for issue in reversed(issues) if issue[0].hooks is hooks and not issue[0].is_p2p)
            for issue in list(islice(own, HISTORY))[::-1]:
                hooks.group.hooked.issued(_operation(issue))
        for kind, count in counts.items():
            group, futures = kind.hooks.group, kind.hooks.futures
            operations.count(self.hub.metrics, group, kind.op, count, count * kind.bytes)
            if futures and not futures.complete:  # The flight recorder takes over.
                group.tracked = False

    def _report_ended(self, issues: list[Issue]) -> None:
        durations: dict[tuple[_Kind, int, str], list[float]] = defaultdict(list)
        still_open, now = [], time.time_ns()
        for issue in issues:
            kind, _, start, _, thread, timing, states, future = issue
            if (end := states[-1]) < FAILED:
                if end == UNDER_WAY or now - start < AWAITED_WITHIN:
                    still_open.append(issue)
                continue
            if states[0] == UNDER_WAY and end > kind.hooks.last_callback:
                kind.hooks.last_callback = end
            # A timeout is neither progress nor a duration.
            if end != FAILED and (future is None or groups.succeeded(future)):
                durations[kind, thread, timing].append((end - start) / 1e9)
                self._ended.append(issue)
        for (kind, thread, timing), each in durations.items():
            group = kind.hooks.group
            operations.observe(self.hub.metrics, group, kind.op, timing, each)
            if timing == names.Timing.COMPLETION:
                self.hub.activity.progress.collective_finished(thread, group.spans_world and not kind.is_p2p)
        self._open = still_open[-MAX_OPEN:]  # Each isend that nobody waits for stays open for good.
        open_now: dict[_Hooks, list[Operation]] = {kind.hooks: [] for kind in set(map(_KIND, issues))}
        for issue in self._open:
            open_now[issue[0].hooks].append(_operation(issue))
        for hooks, unfinished in open_now.items():
            hooks.group.hooked.open = dict(enumerate(unfinished))

    def group_created(self, group: Group, process_group: Any) -> None:
        # Device times exist only in the flight recorder, which then reports the whole group.
        if groups.has_hooks(process_group) and not flight_recorder.device_timing(group.backend):
            group.counted, group.tracked = True, group.backend == "gloo"
            seq = groups.operations_so_far(process_group) if group.tracked else 0
            if group.tracked and self._waits_at_once is None:
                self._waits_at_once = groups.time_waits(self.patches)
            hooks = self._hooks[group] = _Hooks(group, seq, self._issues, self.guard, self._waits_at_once)
            self._undo[group.name] = groups.register_hooks(group.name, process_group, hooks.before, hooks.after)

    def group_destroyed(self, group: Group) -> None:
        self._undo.pop(group.name, None)
        if hooks := self._hooks.pop(group, None):
            self._let_callbacks_finish({hooks})

    def _let_callbacks_finish(self, ending: set[_Hooks]) -> None:
        """`work.wait()` returns before gloo's thread has run our callback, for which it needs the GIL.

        If the interpreter finalizes first, that thread aborts the process.
        """
        deadline = time.monotonic() + CALLBACK_TIME
        while time.monotonic() < deadline:
            self.refresh_groups()
            called_back = (kind for kind, _, _, _, _, _, states, _ in self._open if states[0] == UNDER_WAY)
            to_run = any(kind.hooks in ending and not kind.is_p2p for kind in called_back)
            to_free = any(hooks.last_callback > self._slept for hooks in ending)
            if not to_run and not to_free:
                return
            self._slept = time.time_ns()
            time.sleep(0.002)
