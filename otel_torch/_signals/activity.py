"""What this process is doing now. Each part has one writer, named beside it, and the watchdog reads them all.

Times are `time.monotonic()`.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from otel_torch._base.thread_ids import ident
from otel_torch._base.unmocked import time
from otel_torch._native.routine import Routine
from otel_torch._schema.names import Doing, Use
from otel_torch._signals.failure import Failure
from otel_torch._signals.groups import Group, NewGroup
from otel_torch._signals.pauses import Pauses
from otel_torch._signals.progress import Progress
from otel_torch._signals.roles import GroupListener, Roles, WaitSource, Watchdog


class Lease:
    def __init__(
        self, activity: "Activity", seconds: float, reason: str, compile_id: str | None, use: str | None
    ) -> None:
        self._activity = activity
        self.seconds = seconds
        self.reason = reason
        self.compile_id = compile_id  # None unless this is a compile's lease.
        self.use = use  # What the ledger books its time to. None for the user's own lease.
        self.thread = ident()
        self.start = time.monotonic()
        self.reported = False  # Whether the watchdog has said that it ran out.
        self.lapsed = False  # Set by its holder while the work is seen not to move. It then excuses nothing.

    def remaining(self, now: float) -> float:
        return self.start + self.seconds - now

    def give_back(self) -> None:
        self._activity.end_lease(self)


class DeviceWork(NamedTuple):
    """The device has work that it has not done yet."""

    since: int | None  # When the oldest marker that it has not passed was queued, in nanoseconds since the epoch.
    uuid: str


class Activity:
    def __init__(self, pauses: Pauses, roles: Roles, routine: Routine) -> None:
        self._pauses = pauses
        self._roles = roles
        self.progress = Progress(self._changed, routine)
        # `take_lease` and `end_lease`:
        self.leases: set[Lease] = set()
        self.last_users_lease = (0.0, 0.0)  # When the latest `otel_torch.lease()` that is over began and ended.
        self.compiles: deque[tuple[str, float, float]] = deque(maxlen=1024)
        # The steps probe:
        self.torch_threads: int | None = None
        # The device probe:
        self.device_work: DeviceWork | None = None
        self.device_memory = 0  # Bytes in tensors.
        # The endings probe:
        self.failure: Failure | None = None  # An exception since which the job has not moved.
        # The learning probe:
        self.learns_nothing = False  # While the loss stays NaN or infinite.
        # With the iterator and the batch. It has a guard, and says whether C may count the batches that follow.
        self.after_batch: Callable[[Any, Any], bool] | None = None
        # The checkpoints probe:
        self.checkpoint_folder: str | None = None  # Of the latest save.
        # The dataloader probe:
        self.loading: dict[int, int] = {}  # Since when each thread has waited for a batch, in epoch nanoseconds.
        self.last_batch = 0  # When the training thread got the batch that it works on, in the same unit.
        # The process_groups probe:
        self.groups: dict[str, Group] = {}
        self.new_groups: deque[NewGroup] = deque(maxlen=16)
        self.making_group: str | None = None
        self.rendezvous = False  # Whether the process is inside init_process_group.
        self.store_address: tuple[str, int] | None = None

    def refresh_groups(self) -> None:
        """Bring each group's traffic up to date."""
        self._roles.ask(GroupListener.refresh_groups)

    def open_waits(self) -> list[tuple[str, float]]:
        return [wait for waits in self._roles.ask(WaitSource.open_waits) for wait in waits]

    def doing(self, thread: int | None) -> str | None:
        """A compile, a checkpoint or a wait for a batch, if the thread is in one."""
        uses = {lease.use for lease in self.leases.copy() if lease.thread == thread} if self.leases else None
        if uses and uses & {Use.CHECKPOINT, Use.COMPILE}:
            return Doing.CHECKPOINT if Use.CHECKPOINT in uses else Doing.COMPILE
        return Doing.DATALOADER if thread in self.loading else None

    def under_users_lease(self) -> bool:
        """Whether an `otel_torch.lease()` is held, and not only that of a compile or a checkpoint."""
        return any(lease.use is None for lease in self.leases.copy())

    def take_lease(self, seconds: float, reason: str, compile_id: str | None = None, use: str | None = None) -> Lease:
        lease = Lease(self, seconds, reason, compile_id, use if compile_id is None else Use.COMPILE)
        try:
            self.leases.add(lease)
            if lease.use is not None and self.progress.trains_on(lease.thread):
                self._pauses.begin(lease, lease.use, time.time_ns())
            self._changed()
        except BaseException:  # A signal's handler has raised, and the caller will never get the lease.
            self.end_lease(lease)
            raise
        return lease

    def end_lease(self, lease: Lease) -> None:
        self.progress.note("lease", lease.thread)
        self.leases.discard(lease)
        if lease.use is None:
            self.last_users_lease = (lease.start, time.monotonic())
        self._pauses.end(lease, time.time_ns())
        if lease.compile_id is not None:
            self.compiles.append((lease.compile_id, lease.start, time.monotonic()))
        self._changed()

    def _changed(self) -> None:
        self._roles.ask(Watchdog.activity_changed)
