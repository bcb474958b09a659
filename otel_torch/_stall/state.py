"""What each rank tells the others in a stall, and what is concluded from it. Plain data, sent as JSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

# A group's ranks as (start, stop, step) runs: 16,384 ranks are three numbers.
Runs = tuple[tuple[int, int, int], ...]


class Issued(NamedTuple):
    seq: int
    op: str
    dtype: str | None
    sizes: str

    @property
    def shape(self) -> str:
        return f"{self.dtype}{self.sizes}" if self.dtype else ""


class Waiting(NamedTuple):
    """The oldest operation that a rank has issued and not finished."""

    group: str
    label: str
    members: Runs
    issued: Issued
    seconds: float
    half_timeout: float  # Of the group.
    peer: int | None = None  # The other side of a send or recv, as a global rank.
    backend: str = ""
    bytes: int = 0


class OpenWait(NamedTuple):
    key: str
    name: str
    seconds: float
    on_store: bool  # Whether it is for another rank, unlike a lock or a cache.


class LeaseState(NamedTuple):
    reason: str
    seconds: float
    remaining: float
    compile_id: str | None = None  # None unless it is a compile's lease.
    shares: Sequence[tuple[str, float]] = ()  # Seconds per compile id since the last step.


class RankState(NamedTuple):
    rank: int
    quiet: float  # Seconds since the last progress.
    activity: str = "python"
    file: str = ""
    line: int = 0
    expects_progress: bool = False
    rendezvous: bool = False
    issued: Mapping[str, Issued] = {}  # The latest collective on each group.
    waiting: Waiting | None = None
    wait: OpenWait | None = None
    lease: LeaseState | None = None

    def encode(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> "RankState":
        raw = cls(*json.loads(text))
        waiting = raw.waiting and Waiting(*raw.waiting)
        if waiting:
            members = tuple((start, stop, step) for start, stop, step in waiting.members)
            waiting = waiting._replace(members=members, issued=Issued(*waiting.issued))
        issued = {group: Issued(*each) for group, each in raw.issued.items()}
        wait, lease = raw.wait and OpenWait(*raw.wait), raw.lease and LeaseState(*raw.lease)
        return raw._replace(issued=issued, waiting=waiting, wait=wait, lease=lease)


class Verdict(NamedTuple):
    kind: str
    summary: str
    seconds: float
    fatal: bool  # Whether OTEL_TORCH_STALL_ACTION=abort ends the job for it.
    culprits: Sequence[int] = ()
    waiters: Sequence[int] = ()
    silent: Sequence[int] = ()
    culprit: RankState | None = None  # The first culprit, if it answered.
    waiter: RankState | None = None  # One of the ranks that wait for it directly.


class AllClear(NamedTuple):
    """Nothing is stuck yet, and it is not worth asking again for this long."""

    seconds: float


def to_runs(ranks: Sequence[int]) -> Runs:
    runs: list[tuple[int, int, int]] = []
    for rank in sorted(ranks):
        start, stop, step = runs[-1] if runs else (0, 0, 0)
        if runs and (stop == start + 1 or rank == stop - 1 + step):
            runs[-1] = (start, rank + 1, rank - stop + 1)
        else:
            runs.append((rank, rank + 1, 1))
    return tuple(runs)


def from_runs(runs: Runs) -> Iterator[int]:
    return chain.from_iterable(range(*run) for run in runs)
