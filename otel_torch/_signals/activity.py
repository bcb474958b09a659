"""What this process is doing: progress, leases, and its place in each process group.

Probes write here with single assignments, and the watchdog reads. Times are `time.monotonic()`.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Lease:
    def __init__(self, activity: "Activity", seconds: float, reason: str, compile_id: str | None) -> None:
        self._activity = activity
        self.seconds = seconds
        self.reason = reason
        self.compile_id = compile_id  # None unless this is a compile's lease.
        self.thread = threading.get_ident()
        self.start = time.monotonic()
        self.reported = False

    def remaining(self, now: float) -> float:
        return self.start + self.seconds - now

    def give_back(self) -> None:
        self._activity.progress = now = time.monotonic()
        self._activity.leases.discard(self)
        if self.compile_id is not None:
            self._activity.compiles.append((self.compile_id, self.start, now))


class Operation(NamedTuple):
    """A collective or p2p operation that this rank has issued."""

    op: str
    seq: int
    start: int  # Nanoseconds since the epoch.
    dtype: object
    sizes: Sequence[int]
    bytes: int
    peer: int | None  # For p2p, the other side's rank in the group.

    @property
    def dtype_name(self) -> str | None:
        return None if self.dtype is None else str(self.dtype).removeprefix("torch.")


@dataclass(eq=False)
class Group:
    name: str  # Unique in the job, and the same on each rank.
    label: str  # What people call it.
    backend: str
    spans_world: bool
    counted: bool = False  # Whether hooks count its operations. If not, the flight recorder does.
    tracked: bool = False  # Whether hooks see its operations finish. If not, the flight recorder does.
    open: dict[int, Operation] = field(default_factory=dict)
    last: Operation | None = None  # The latest collective.


class Activity:
    def __init__(self) -> None:
        self.progress = time.monotonic()
        self.last_step = 0.0
        self.trained = False  # Whether progress is expected: there has been a step or a heartbeat.
        self.training_thread = threading.main_thread().ident
        self.loading: dict[int, int] = {}  # Since when each thread has waited for a batch, in epoch nanoseconds.
        self.leases: set[Lease] = set()
        self.compiles: deque[tuple[str, float, float]] = deque(maxlen=1024)
        self.groups: dict[str, Group] = {}
        self.rendezvous = False  # Whether the process is inside init_process_group.
        self.store_address: tuple[str, int] | None = None
        self.in_step_with_all = 0.0  # When a collective among all ranks last finished.
        # Set by the probes that know.
        self.open_waits: Callable[[], Iterable[tuple[str, float]] | None] = tuple
        self.refreshers: list[Callable[[], object]] = []

    def refresh_groups(self) -> None:
        """Bring each group's `open` and `last` up to date."""
        for refresh in self.refreshers:
            refresh()

    def take_lease(self, seconds: float, reason: str, compile_id: str | None = None) -> Lease:
        lease = Lease(self, seconds, reason, compile_id)
        self.leases.add(lease)
        return lease
