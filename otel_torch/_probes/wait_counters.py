"""Wait counters as metrics, and slow waits as spans."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from otel_torch import _names as names
from otel_torch._guard import warn_once
from otel_torch._native import backend
from otel_torch._signals.hub import Probe
from otel_torch._signals.metrics import Distribution, Labels, Value
from otel_torch._signals.timeline import Leaf, RateLimit
from otel_torch._torch import frames, wait_counters


class _Glance(NamedTuple):
    """Where each thread was at some moment between two times. The C side knows a wait's thread, but no line."""

    start: int
    end: int
    lines: dict[int, frames.Line | None]


class WaitCounterProbe(Probe):
    name = "wait_counters"
    cost = "there are no wait metrics"

    def attach(self) -> None:
        self._slow: list[backend.SlowWait] = []
        self._limit = RateLimit(200, 2)
        self._glances: deque[_Glance] = deque(maxlen=2)  # The latest may come just after the wait's end.
        self._next_glance = 0.0
        try:
            self._backend = backend.load()
        except OSError as error:
            self._give_up(f"the C library did not load ({error})", "reinstall otel-torch with a C compiler on PATH")
            return
        if not wait_counters.is_connected(self._backend):
            fix = "call instrument() before or right after `import torch`, or set OTEL_TORCH_ENABLED=1"
            self._give_up("torch made its first wait counter before the plugin was switched on", fix)
            return
        config = self.hub.config
        self._backend.start_recording(None if config.detail == "basic" else config.slow_wait)
        self.patches.on_undo(self._backend.stop_recording)
        self.hub.metrics.sources.append(self.guard(lambda: list(self._series())))
        self.hub.activity.open_waits = self.guard(self._open_waits)

    def drain(self, thorough: bool) -> Iterable[Leaf]:
        self.hub.metrics.drop("slow_wait_ring_full", self._backend.take_dropped())
        self._slow = [wait for wait in self._backend.slow_waits() if wait_counters.is_a_wait(wait.key)]
        return ()

    def settled(self) -> None:
        hub = self.hub
        for wait in self._slow:
            if not self._limit.allows():
                hub.metrics.drop("slow_wait_rate")
                continue
            parent = hub.scopes.innermost(wait.thread, wait.start, wait.end) or hub.timeline.place_wait(wait.start)
            name = f"wait {wait_counters.short_name(wait.key)}"
            attributes = {names.WAIT_NAME: wait.key, **frames.attributes(self._line_of(wait))}
            hub.spans.emit(name, parent, wait.start, wait.end, attributes)
        self._slow = []
        self._glance()

    def _glance(self) -> None:
        """Often enough to catch each wait that turns out slow, and only while one might."""
        config, now = self.hub.config, time.monotonic()
        if config.detail == "basic" or now < self._next_glance:
            return
        if any(age >= config.slow_wait / 4 for _, age in self._open_waits()):
            self._next_glance, start = now + config.slow_wait / 2, time.time_ns()
            lines = {thread: frames.users_line(frames.stack_of(f)) for thread, f in frames.of_other_threads().items()}
            self._glances.append(_Glance(start, time.time_ns(), lines))

    def _line_of(self, wait: backend.SlowWait) -> frames.Line | None:
        during = (glance for glance in self._glances if wait.start <= glance.start and glance.end <= wait.end)
        return next((glance.lines.get(wait.thread) for glance in during), None)

    def _give_up(self, cause: str, fix: str) -> None:
        self.guard.ok, self.guard.fault = False, f"{cause}; {fix}"
        warn_once(self.guard.part, f"{cause}; wait counters are off and the rest works; {fix}")

    def _open_waits(self) -> list[tuple[str, float]]:
        return [(key, age) for key, age in self._backend.open_waits() if wait_counters.is_a_wait(key)]

    def _series(self) -> Iterator[tuple[names.Metric, Labels, Value]]:
        for key, reading in self._backend.readings():
            counts = reading.counts[:]
            labels: Labels = ((names.WAIT_NAME, key),)
            if key == backend.OVERFLOW_KEY:
                labels += ((names.OVERFLOW, True),)
            if any(counts):
                sums = [microseconds / 1e6 for microseconds in reading.sums_us]
                yield (
                    names.WAIT_DURATION,
                    labels,
                    Distribution(counts, sums, reading.min_us / 1e6, reading.max_us / 1e6),
                )
            if any(counts) or reading.open:
                yield names.WAIT_ACTIVE, labels, reading.open
                yield names.WAIT_AGE, labels, reading.age()
