"""Time spent in Python's garbage collector."""

import gc
import itertools
import time
from collections import deque
from collections.abc import Iterable
from functools import partial

from otel_torch import _names as names
from otel_torch._signals.hub import Probe
from otel_torch._signals.timeline import VISIBLE, Leaf

CAPACITY = 8192


class GarbageProbe(Probe):
    name = "gc"
    cost = "garbage collection is not shown"

    def attach(self) -> None:
        self._events: deque[tuple[int, str, int]] = deque(maxlen=CAPACITY)
        self._previous = (-1, "stop", 0)
        numbers = itertools.count()

        # The callback must run no Python code. A signal that arrives during a collection is handled in
        # the next Python frame, and if that is a gc callback its KeyboardInterrupt or SystemExit is
        # swallowed. So `callback(phase, info)` is `getattr(clock, phase, info)`, and each property
        # advances an iterator, written in C, that appends the time.
        def stamp(phase: str) -> property:
            events = zip(numbers, itertools.repeat(phase), iter(time.time_ns, None), strict=False)
            return property(partial(next, map(self._events.append, events)))

        callback = partial(getattr, type("Clock", (), {"start": stamp("start"), "stop": stamp("stop")})())
        gc.callbacks.append(callback)
        self.patches.on_undo(lambda: gc.callbacks.remove(callback) if callback in gc.callbacks else None)

    def drain(self, thorough: bool) -> Iterable[Leaf]:
        collections = []
        for _ in range(len(self._events)):
            (before, phase, start), self._previous = self._previous, self._events.popleft()
            number, _, end = self._previous
            if number != before + 1:
                self.hub.metrics.drop("gc_queue_full", (number - before) // 2)
            elif phase == "start":
                collections.append((start, end))
        self.hub.metrics.observe(names.GC_DURATION, [(end - start) / 1e9 for start, end in collections])
        # Imports and compiles make dozens of short collections, which would use up the step's children.
        timeline, activity = self.hub.timeline, self.hub.activity
        compiled = activity.compiles and time.monotonic() - activity.compiles[-1][2] < 1
        shortest = VISIBLE * (50 if timeline.current.number == 0 or activity.leases or compiled else 1)
        return [Leaf(start, end, "gc") for start, end in collections if end - start >= shortest]
