"""What the flight recorder knows and the hooks do not.

That is everything before torch 2.14, gloo's open operations before 2.16, and on any torch the progress and
device times of GPU backends.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from otel_torch._base.guard import warn_once
from otel_torch._base.unmocked import time
from otel_torch._schema import names
from otel_torch._signals import operations
from otel_torch._signals.groups import Group, Operation
from otel_torch._signals.hub import Probe
from otel_torch._signals.roles import GroupListener, Pacer
from otel_torch._signals.step_log import Leaf
from otel_torch._torch import captures, entries, flight_recorder, groups, nccl_dump
from otel_torch._torch.entries import Entry, Raw
from otel_torch._torch.flight_recorder import Status

# Dumps for the sake of kept steps may take this share of the time.
DUMP_SHARE = 0.005
# And polls of the status, which lists every rank of every group, this share.
POLL_SHARE = 0.002
MAX_DESTROYED = 1024

RESET_WARNING = (
    "torch's flight recorder was reset; collectives from just before that may be missing from metrics and verdicts, "
    "and later ones are followed"
)


class _Issuer(NamedTuple):
    """Who has lately finished operations on a group. Only entries say that: the status has just a key."""

    thread: int | None
    among_all: bool


_UNKNOWN = frozenset({_Issuer(None, False)})


@dataclass
class _Recorder:
    """How far one of torch's recorders has been read."""

    name: str
    status: dict[str, Status] = field(default_factory=dict)
    status_at_dump: dict[str, Status] = field(default_factory=dict)
    next_entry: int = 0
    newest: int = 0  # The time of the entry before that one.
    unfinished: dict[int, Group] = field(default_factory=dict)
    issuers: dict[str, Set[_Issuer]] = field(default_factory=dict)  # By the status's key.
    groups: dict[str, Group] = field(default_factory=dict)  # By the same.
    moved: dict[str, int] = field(default_factory=dict)  # When each last had nothing open, or finished something.
    unexplained: set[str] = field(default_factory=set)  # Keys that moved, and were not taken for progress.
    dumped: int = 0  # When, in nanoseconds since the epoch.
    changed: int = 0  # When a dump last followed a change of the status.
    rest_until: float = 0.0
    next_poll: float = 0.0
    polled: float = 0.0
    rate: float = 0.0  # The most entries a second of late.

    def unread(self) -> int:
        """About how many entries have been added since the last dump."""
        before = {key: status.enqueued for key, status in self.status_at_dump.items()}
        return sum(abs(status.enqueued - before.get(key, 0)) for key, status in self.status.items())


class _Sighting(NamedTuple):
    """An entry that is new, or was unfinished at the last dump."""

    group: Group
    entry: Entry
    is_new: bool


def _warn(cause: str | None, counted: bool) -> None:
    if cause is not None:
        lost = "" if counted else " are not counted, and"
        warn_once(cause, f"collectives{lost} cannot show progress or who waits for whom in a stall: {cause}")


class RecordedCollectiveProbe(Probe, GroupListener, Pacer):
    def attach(self) -> None:
        self._lock = threading.RLock()
        self._recorders: dict[str, _Recorder] = {}
        self._leaves: list[Leaf] = []
        self._counting = "collectives" not in self.hub.config.disabled_probes
        self._attached = time.time_ns()
        if groups.available():
            flight_recorder.switch_on()
        # Groups whose last entries are still to be counted, and when each was destroyed.
        self._destroyed: deque[tuple[Group, int]] = deque(maxlen=2 * MAX_DESTROYED)

    def collect(self, thorough: bool) -> Iterable[Leaf]:
        with self._lock:
            counting, destroyed = self._is_counting(), len(self._destroyed)
            thorough = thorough or destroyed > MAX_DESTROYED
            for recorder in self._followed():
                if thorough or time.monotonic() >= recorder.next_poll:
                    self._poll(recorder)
                if (counting and (thorough or self._is_due(recorder))) or self._is_in_doubt(recorder):
                    self._read(recorder)
                self._note_progress(recorder)
            for _ in range(destroyed if thorough else 0):
                self._destroyed.popleft()
            leaves, self._leaves = self._leaves, []
        return leaves

    def longest_rest(self) -> float | None:
        """Entries that are to be counted must not leave the ring unread."""
        rate = max((recorder.rate for recorder in self._recorders.copy().values()), default=0.0)
        return flight_recorder.buffer_size() / 4 / rate if rate and self._is_counting() else None

    def refresh_groups(self) -> None:
        with self._lock:
            for recorder in self._followed():
                self._poll(recorder)
                self._read(recorder, even_if_unchanged=self._may_be_stale(recorder))
                self._note_progress(recorder)

    def group_created(self, group: Group, process_group: Any) -> None:
        causes = [flight_recorder.why_blind(backend, process_group) for backend in group.backends if not group.tracked]
        group.is_blind = any(causes)
        for cause in causes:
            _warn(cause, group.counted)
        if "nccl" in group.backends:
            nccl_dump.caller.start()

    def group_destroyed(self, group: Group) -> None:
        """It is kept until the next dump. One for each group that goes would hold up the job."""
        for recorder in self._recorders.copy().values():
            recorder.groups = {key: each for key, each in recorder.groups.copy().items() if each is not group}
        if self._counting and not group.counted:
            self._destroyed.append((group, time.time_ns()))

    def _is_due(self, recorder: _Recorder) -> bool:
        a_kept_step_waits = self.hub.timeline.last_kept > recorder.dumped
        rested = time.monotonic() > recorder.rest_until
        return (a_kept_step_waits and rested) or recorder.unread() > flight_recorder.buffer_size() // 2

    def _is_in_doubt(self, recorder: _Recorder) -> bool:
        """Whether to look who moves a group: it is new, or steps have stopped and another thread may have it now."""
        if not recorder.unexplained or time.monotonic() < recorder.rest_until:
            return False
        progress = self.hub.activity.progress
        unchecked = min(time.monotonic() - progress.last_step, (time.time_ns() - recorder.dumped) / 1e9)
        overdue = progress.expected and unchecked > self.hub.config.stall_timeout / 4
        return overdue or not recorder.unexplained <= recorder.issuers.keys()

    def _may_be_stale(self, recorder: _Recorder) -> bool:
        """Much leaves the status as it was: a reset, NCCL's blocking mode, a collective with the last send's number.

        So the watchdog gets a dump all the same, less often the longer the status has stood still.
        """
        pause = min((recorder.dumped - recorder.changed) / 1e9, self.hub.config.stall_timeout / 4)
        return time.monotonic() > recorder.rest_until and (time.time_ns() - recorder.dumped) / 1e9 > pause

    def _groups(self) -> list[Group]:
        return [*self.hub.activity.groups.copy().values(), *(group for group, _ in self._destroyed.copy())]

    def _is_counting(self) -> bool:
        return self._counting and any(not group.counted for group in self._groups())

    def _followed(self) -> Iterable[_Recorder]:
        """Worked out anew, because the hooks learn only from a group's first operation whether they can track it."""
        for name in flight_recorder.recorders({group.backend for group in self._groups() if not group.tracked}):
            if name not in self._recorders:
                self._recorders[name] = _Recorder(name)
                if name == "gloo":  # When its group was made, the hooks may still have hoped to track it.
                    _warn(flight_recorder.why_blind(name, None), counted=not self._is_counting())
        return self._recorders.values()

    def _poll(self, recorder: _Recorder) -> None:
        before = {key: status.completed for key, status in recorder.status.items()}
        began, unread = time.thread_time(), recorder.unread()
        recorder.status = flight_recorder.status(recorder.name)
        seconds, recorder.polled = time.monotonic() - recorder.polled, time.monotonic()
        recorder.rate = max((recorder.unread() - unread) / max(seconds, names.SAMPLE_PERIOD), 0.99 * recorder.rate)
        recorder.next_poll = time.monotonic() + (time.thread_time() - began) / POLL_SHARE
        recorder.unexplained.update(key for key, now in recorder.status.items() if now.completed != before.get(key, -1))
        for key, now in recorder.status.items():
            if now.completed == now.enqueued or now.completed != before.get(key):
                recorder.moved[key] = time.time_ns()

    def _note_progress(self, recorder: _Recorder) -> None:
        """A group that a side thread used last is left for the next dump: the training thread may use it too."""
        progress = self.hub.activity.progress
        for key in list(recorder.unexplained):
            for thread, among_all in recorder.issuers.get(key, ()):
                if progress.trains_on(thread):
                    progress.collective_finished(thread, among_all)
                    recorder.unexplained.discard(key)

    def _read(self, recorder: _Recorder, even_if_unchanged: bool = False) -> None:
        if recorder.status == recorder.status_at_dump and not recorder.unfinished and not even_if_unchanged:
            return
        began, now = time.monotonic(), time.time_ns()
        dump = flight_recorder.full_dump(recorder.name)
        if dump is None:
            self._do_without(recorder)
            return
        self._go_by_status(recorder, {})
        if recorder.status != recorder.status_at_dump:
            recorder.changed = now
        recorder.dumped, recorder.status_at_dump = now, recorder.status
        dumped: list[Raw] = dump.get("entries", [])
        if self._was_reset(recorder, dumped):
            warn_once("recorder reset", RESET_WARNING)
            self._forget_open(recorder)
            recorder.next_entry, recorder.unfinished = 0, {}
        self._count_overrun(recorder, dumped)
        sightings = list(self._sightings(recorder, dumped))
        self._follow(recorder, sightings)
        self._explain(recorder, sightings)
        self._report(recorder, [each for each in sightings if self._is_ours_to_report(each)])
        if dumped:
            recorder.next_entry, recorder.newest = entries.number_of(dumped[-1]) + 1, entries.time_of(dumped[-1])
        recorder.rest_until = began + (time.monotonic() - began) / DUMP_SHARE

    def _do_without(self, recorder: _Recorder) -> None:
        """While there can be no dump, only the status shows what is open, and whatever moves may be progress."""
        self._forget_open(recorder)
        self._go_by_status(recorder, {} if captures.is_capturing() else recorder.status)
        if not recorder.unexplained <= recorder.issuers.keys():
            self.hub.activity.progress.collective_finished(None, among_all=False)
            recorder.unexplained &= recorder.issuers.keys()

    def _go_by_status(self, recorder: _Recorder, status: dict[str, Status]) -> None:
        """It has only numbers. Those of p2p operations are mixed in with them, and mean nothing to other ranks."""
        for key, group in recorder.groups.copy().items():
            traffic, now = group.recorded[recorder.name], status.get(key)
            traffic.unread_open = traffic.unread_last = None
            if now is not None and not traffic.has_p2p:
                latest = Operation("a collective", now.enqueued, recorder.moved[key], None, (), 0, None, recorded=False)
                traffic.unread_last = latest
                if now.enqueued > now.completed:
                    traffic.unread_open = latest._replace(seq=max(now.completed, 0) + 1)

    def _forget_open(self, recorder: _Recorder) -> None:
        for number, group in recorder.unfinished.items():
            group.recorded[recorder.name].open.pop(number, None)

    def _was_reset(self, recorder: _Recorder, dumped: list[Raw]) -> bool:
        """A reset empties the recorder, leaves the status, and numbers the next entries from 0."""
        if not dumped:
            return any(status.completed >= 0 for status in recorder.status.values())
        index = recorder.next_entry - 1 - entries.number_of(dumped[0])
        return index >= len(dumped) or (index >= 0 and entries.time_of(dumped[index]) != recorder.newest)

    def _count_overrun(self, recorder: _Recorder, dumped: list[Raw]) -> None:
        if dumped and entries.time_of(dumped[0]) > self._attached and self._is_counting():
            missed = entries.number_of(dumped[0]) - recorder.next_entry
            self.hub.metrics.drop(names.Drop.RECORDER_OVERRUN, max(missed, 0))

    def _sightings(self, recorder: _Recorder, dumped: list[Raw]) -> Iterator[_Sighting]:
        living = self.hub.activity.groups.copy()
        # A new default group starts the names afresh, so a name may have had several owners.
        former: dict[str, list[tuple[Group, int]]] = defaultdict(list)
        for gone, until in self._destroyed.copy():
            former[gone.name].append((gone, until))

        def is_wanted(number: int) -> bool:
            return number >= recorder.next_entry or number in recorder.unfinished

        for entry in entries.read(dumped, is_wanted, flight_recorder.retires_nothing(recorder.name)):
            start = entry.operation.start
            owners = (gone for gone, until in former.get(entry.group, ()) if start <= until)
            group = recorder.unfinished.get(entry.number) or next(owners, living.get(entry.group))
            if group is not None and start >= group.made:
                yield _Sighting(group, entry, entry.number >= recorder.next_entry)

    def _follow(self, recorder: _Recorder, sightings: list[_Sighting]) -> None:
        """Bring each group's recorded traffic up to date."""
        unfinished, still_open = {}, set()
        timed = flight_recorder.device_timing(recorder.name)
        for group, entry, is_new in sightings:
            traffic = group.recorded[recorder.name]
            recorder.groups[entry.status_key] = group
            traffic.has_p2p |= entry.operation.op in names.P2P
            if is_new and entry.operation.op not in names.P2P:
                traffic.issued(entry.operation)
            # What is issued during a capture only becomes part of the graph. NCCL records some of it, for good.
            if entry.retired or (recorder.name != "gloo" and captures.was_capturing(entry.operation.start)):
                continue
            if not entry.finished:
                traffic.open[entry.number] = entry.operation
                still_open.add(entry.number)
            if not entry.finished or timed:
                unfinished[entry.number] = group
        for number, group in recorder.unfinished.items():
            if number not in still_open:  # It has finished, or has left the ring and can never be seen to.
                group.recorded[recorder.name].open.pop(number, None)
        recorder.unfinished = unfinished

    def _explain(self, recorder: _Recorder, sightings: list[_Sighting]) -> None:
        """Learn who uses each group, and settle whether what has moved was progress."""
        issuers: dict[str, set[_Issuer]] = defaultdict(set)
        for group, entry, _ in sightings:
            if entry.finished:
                among_all = group.spans_world and entry.operation.op not in names.P2P
                issuers[entry.status_key].add(_Issuer(entry.operation.thread, among_all))
        recorder.issuers = {**dict.fromkeys(recorder.unexplained, _UNKNOWN), **recorder.issuers, **issuers}
        self._note_progress(recorder)
        recorder.unexplained.clear()

    def _is_ours_to_report(self, sighting: _Sighting) -> bool:
        return self._counting and not sighting.group.counted and sighting.entry.operation.start > self._attached

    def _report(self, recorder: _Recorder, sightings: list[_Sighting]) -> None:
        # With device timing an operation is reported when it is retired, and else when it is first seen.
        timed = flight_recorder.device_timing(recorder.name)
        sizes: dict[tuple[Group, str], list[int]] = defaultdict(list)
        for group, entry, is_new in sightings:
            if is_new:
                sizes[group, entry.operation.op].append(entry.operation.bytes)
            if entry.retired if timed else is_new:
                self._report_one(group, entry, entry.device_seconds if timed else None)
        for (group, op), each in sizes.items():
            operations.count(self.hub.metrics, group, op, len(each), sum(each))

    def _report_one(self, group: Group, entry: Entry, device_seconds: float | None) -> None:
        operation = entry.operation
        if device_seconds is None:
            # Only the arrival is known. The recorder's "discovered" times are when a poll noticed.
            self._leaves.append(operations.leaf(group, operation, operation.start, names.Timing.ENQUEUE))
        else:
            operations.observe(self.hub.metrics, group, operation.op, names.Timing.DEVICE, [device_seconds])
            end = operation.start + int(device_seconds * 1e9)
            self._leaves.append(operations.leaf(group, operation, end, names.Timing.DEVICE))
