"""Collective and p2p operations, from the process-group hooks of torch 2.14 and later, which only enqueue metadata."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any

from otel_torch._base.text import Attributes
from otel_torch._base.unmocked import time
from otel_torch._native.work import FAILED, UNDER_WAY
from otel_torch._probes.collectives.hooks import Hooks, Issue, Kind
from otel_torch._schema import names
from otel_torch._signals import operations
from otel_torch._signals.groups import HISTORY, Group, Operation
from otel_torch._signals.hub import Probe
from otel_torch._signals.metrics import Mailbox
from otel_torch._signals.roles import GroupListener
from otel_torch._signals.step_log import Leaf, ManyLeaves
from otel_torch._torch import flight_recorder, groups
from otel_torch._torch.invisible import hide

MAX_OPEN = 1024
CALLBACK_TIME = 0.1  # The longest that we wait for gloo's threads to be done with our callbacks.
AWAITED_WITHIN = 10**9  # If not, something stands between torch and its `wait`, as a dispatch mode may.

_KIND, _START = itemgetter(0), itemgetter(2)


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
        self._hooks: dict[Group, Hooks] = {}
        self._slept = 0  # When we last let gloo's threads run, in nanoseconds since the epoch.
        hide(Hooks.before)
        hide(Hooks.after)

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
        durations: dict[tuple[Kind, int, str], list[float]] = defaultdict(list)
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
        open_now: dict[Hooks, list[Operation]] = {kind.hooks: [] for kind in set(map(_KIND, issues))}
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
            hooks = Hooks(group, seq, self._issues, self.guard, self.hub.routine, self._waits_at_once)
            self._hooks[group] = hooks
            self._undo[group.name] = groups.register_hooks(group.name, process_group, hooks.before, hooks.after)

    def group_destroyed(self, group: Group) -> None:
        self._undo.pop(group.name, None)
        if hooks := self._hooks.pop(group, None):
            self._let_callbacks_finish({hooks})

    def _let_callbacks_finish(self, ending: set[Hooks]) -> None:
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
