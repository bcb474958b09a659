"""What the flight recorder knows and the hooks do not.

That is everything before torch 2.14, gloo's open operations before 2.16, and on any torch the progress and
device times of GPU backends.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from otel_torch._signals import operations
from otel_torch._signals.activity import Group
from otel_torch._signals.hub import Probe
from otel_torch._signals.timeline import Leaf
from otel_torch._torch import flight_recorder, groups
from otel_torch._torch.operations import P2P

# Dumps for the sake of kept steps may take this share of the time.
DUMP_SHARE = 0.005


@dataclass
class _Recorder:
    name: str
    status: dict[str, tuple[int, int]] = field(default_factory=dict)
    dumped_status: dict[str, tuple[int, int]] = field(default_factory=dict)
    next_entry: int = 0
    unfinished: set[int] = field(default_factory=set)
    dumped: int = 0
    rest_until: float = 0.0

    def unread(self) -> int:
        return sum(abs(now[0] - self.dumped_status.get(key, (0, 0))[0]) for key, now in self.status.items())


class RecordedCollectiveProbe(Probe):
    name = "flight_recorder"
    cost = "collectives may be missing from metrics and verdicts"

    def attach(self) -> None:
        self._lock = threading.RLock()
        self._recorders: dict[str, _Recorder] = {}
        self._leaves: list[Leaf] = []
        self._counting = "collectives" not in self.hub.config.disabled_probes
        self._attached = time.time_ns()
        self._capacity = flight_recorder.buffer_size()
        if groups.available():
            flight_recorder.switch_on()
        self.hub.on_group_destroyed.append(self.guard(lambda group: self._refresh()))
        self.hub.activity.refreshers.append(self.guard(self._refresh))

    def drain(self, thorough: bool) -> Iterable[Leaf]:
        counting = self._is_counting()
        with self._lock:
            for recorder in self._followed():
                self._poll(recorder)
                step_waits = self.hub.timeline.last_kept > recorder.dumped and time.monotonic() > recorder.rest_until
                if counting and (thorough or step_waits or recorder.unread() > self._capacity // 2):
                    self._read(recorder)
            leaves, self._leaves = self._leaves, []
        return leaves

    def _is_counting(self) -> bool:
        return self._counting and any(not group.counted for group in list(self.hub.activity.groups.values()))

    def _followed(self) -> Iterable[_Recorder]:
        """Worked out anew, because the hooks learn only from a group's first operation whether they can track it."""
        backends = {group.backend for group in list(self.hub.activity.groups.values()) if not group.tracked}
        for name in flight_recorder.recorders(backends):
            if name not in self._recorders:
                self._recorders[name] = _Recorder(name)
        return self._recorders.values()

    def _refresh(self) -> None:
        with self._lock:
            for recorder in self._followed():
                self._poll(recorder)
                self._read(recorder)

    def _poll(self, recorder: _Recorder) -> None:
        status, activity = flight_recorder.status(recorder.name), self.hub.activity
        advanced = [key for key, (_, done) in status.items() if done != recorder.status.get(key, (0, -1))[1]]
        recorder.status = status
        if advanced:
            activity.progress = time.monotonic()
            # The status does not say which group is which, so this holds only if all of them span the world.
            if all(group.spans_world for group in list(activity.groups.values())):
                activity.in_step_with_all = activity.progress

    def _read(self, recorder: _Recorder) -> None:
        if recorder.status == recorder.dumped_status and not recorder.unfinished:
            return
        began, recorder.dumped, recorder.dumped_status = time.monotonic(), time.time_ns(), recorder.status
        self._digest(recorder, flight_recorder.dump(recorder.name).get("entries", []))
        recorder.rest_until = began + (time.monotonic() - began) / DUMP_SHARE

    def _digest(self, recorder: _Recorder, entries: list[dict[str, Any]]) -> None:
        known = self.hub.activity.groups.copy()
        unread, unfinished = recorder.next_entry, set()
        if entries and entries[0]["time_created_ns"] > self._attached and self._is_counting():
            self.hub.metrics.drop("flight_recorder_overrun", max(entries[0]["record_id"] - unread, 0))
        sizes: dict[tuple[Group, str], list[int]] = defaultdict(list)
        for raw in entries:
            number = raw["record_id"]
            entry = flight_recorder.read_entry(raw) if number >= unread or number in recorder.unfinished else None
            group = known.get(entry.group) if entry else None
            if entry is None or group is None or group.tracked:
                continue
            operation = entry.operation
            if operation.op not in P2P and number >= unread:
                group.last = operation
            if entry.retired:
                group.open.pop(number, None)
            else:
                unfinished.add(number)
                group.open[number] = operation
            if self._counting and not group.counted and operation.start > self._attached:
                if number >= unread:
                    sizes[group, operation.op].append(operation.bytes)
                self._report(group, entry, first_sight=number >= unread)
        for group in (each for each in known.values() if not each.tracked):
            # An entry that has left the ring can never be seen to finish.
            for number in recorder.unfinished - unfinished:
                group.open.pop(number, None)
        for (group, op), each in sizes.items():
            operations.count(self.hub.metrics, group, op, len(each), sum(each))
        recorder.unfinished = unfinished
        recorder.next_entry = entries[-1]["record_id"] + 1 if entries else unread

    def _report(self, group: Group, entry: flight_recorder.Entry, first_sight: bool) -> None:
        operation = entry.operation
        timed = group.backend != "gloo" and flight_recorder.device_timing()
        if timed and entry.retired and entry.device_seconds is not None:
            operations.observe(self.hub.metrics, group, operation.op, "device", [entry.device_seconds])
            end = operation.start + int(entry.device_seconds * 1e9)
            self._leaves.append(operations.leaf(group, operation, end, "device"))
        elif entry.retired if timed else first_sight:
            # Only the arrival is known. The recorder's "discovered" times are when a poll noticed.
            self._leaves.append(operations.leaf(group, operation, operation.start, "enqueue"))
