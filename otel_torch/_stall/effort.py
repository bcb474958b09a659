"""Whether a process that makes no progress works, only stirs, or is still: pure functions of the kernel's counters.

A still process may be ended after one timeout. One that only wakes or spins may be polling for something that will
come, or waiting for a GPU, and so gets OTEL_TORCH_BUSY_TIMEOUTS timeouts, as one that works does. Where a sandbox
hides the counters, or the C library is missing, standing still proves nothing and ends no job.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import Literal, NamedTuple

from otel_torch._signals.samples import Line

OBSERVATIONS = 8
# Work is more than one of these. A loop that polls and sleeps stays below each.
CPU_SHARE = 0.05
BYTES_A_SECOND = 100_000
CHANGED_SHARE = 0.3
# A library's thread that only wakes to look around, as tqdm's does, stays below this share of a core.
HOUSEKEEPING_SHARE = 0.001

# "cpu" is the weakest: the watched thread and native ones also spin while they wait for a GPU.
Sign = Literal["stack", "io", "helpers", "cpu"]


class Counters(NamedTuple):
    """Of one thread."""

    runs_what: Literal["user", "library", "native"]
    cpu: float = 0.0
    runs: int = 0
    bytes: int = 0
    state: str = "S"  # As in /proc/PID/stat.
    traffic: object = None  # See `Blocker`.
    is_new: bool = False  # It was started since the last progress, and so for this pause.


class Observation(NamedTuple):
    time: float
    stack: tuple[Line, ...]
    own: Counters  # Of the thread that the job is waiting for.
    others: dict[int, Counters]  # Of its other threads and its child processes, but for ours and torch's.


def sign_of_work(observations: Sequence[Observation]) -> Sign | None:
    if len(observations) < 3:
        return None
    seconds = observations[-1].time - observations[0].time

    def mostly(series: list[Counters], state: str) -> bool:
        return sum(each.state == state for each in series) > len(observations) / 2

    def computes(series: list[Counters]) -> bool:
        return series[-1].cpu - series[0].cpu >= CPU_SHARE * seconds or mostly(series, "R")

    def moves_data(series: list[Counters]) -> bool:
        first, last = series[0], series[-1]
        if last.bytes - first.bytes >= BYTES_A_SECOND * seconds or (mostly(series, "D") and last.runs > first.runs):
            return True
        # A trickle counts if the thread is there for it. A logger that has always run beside the training is not.
        traffic = [each.traffic for each in series if each.traffic is not None]
        is_served = len(traffic) > len(series) / 2 and len(set(traffic)) > 1
        return last.runs_what == "user" and (is_served or (last.is_new and last.bytes > first.bytes))

    ((_, unchanged),) = Counter(each.stack for each in observations).most_common(1)
    if len(observations) - unchanged >= max(2, CHANGED_SHARE * len(observations)):
        return "stack"
    own = [each.own for each in observations]
    if moves_data(own):
        return "io"
    others: dict[int, list[Counters]] = defaultdict(list)
    for observation in observations:
        for task, counters in observation.others.items():
            others[task].append(counters)
    if any(moves_data(each) or (computes(each) and each[-1].runs_what != "native") for each in others.values()):
        return "helpers"
    return "cpu" if any(map(computes, (own, *others.values()))) else None


def has_stirred(before: Counters | None, after: Counters | None, seconds: float) -> bool:
    """Between two observations. None is for a thread that did not exist."""
    if before is None or after is None:
        return any(each is not None and each.runs_what == "user" for each in (before, after))
    if after.state == "D":  # The kernel may be writing for it.
        return True
    if after.runs_what == "user":
        return after.state == "R" or (after.runs, after.cpu, after.traffic) != (before.runs, before.cpu, before.traffic)
    return after.cpu - before.cpu >= HOUSEKEEPING_SHARE * max(seconds, 1.0) or after.bytes > before.bytes


class Effort:
    """The observations of one pause. Times are `time.monotonic()`."""

    def __init__(self) -> None:
        self.observations: deque[Observation] = deque(maxlen=OBSERVATIONS)
        self.sign: Sign | None = None
        self.worked = 0.0
        self._helper_stirred = self._any_stirred = 0.0

    def is_due(self, now: float, timeout: float) -> bool:
        """The observations cover a quarter of the timeout, or 2 s."""
        return not self.observations or now - self.observations[-1].time >= min(timeout, 600) / 4 / OBSERVATIONS

    def add(self, after: Observation) -> None:
        if self.observations:
            before = self.observations[-1]
            seconds = after.time - before.time
            for task in before.others.keys() | after.others.keys():
                if has_stirred(before.others.get(task), counters := after.others.get(task), seconds):
                    self._any_stirred = after.time
                    if counters is None or counters.runs_what != "native":
                        self._helper_stirred = after.time
            if has_stirred(before.own, after.own, seconds):
                self._any_stirred = after.time
        self.observations.append(after)
        self.sign = sign_of_work(self.observations)
        if self.sign:
            self.worked = self.observations[len(self.observations) // 2].time

    def is_still(self, since: float, waits_for_ranks: bool) -> bool:
        """In a wait for other ranks, torch may poll or spin, on the thread itself and on the backend's."""
        return len(self.observations) > 1 and (self._helper_stirred if waits_for_ranks else self._any_stirred) < since
