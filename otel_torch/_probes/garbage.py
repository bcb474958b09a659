"""Time spent in Python's garbage collector."""

import gc
import itertools
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any

from otel_torch._base.unmocked import time
from otel_torch._schema import names
from otel_torch._signals.hub import Probe
from otel_torch._signals.pauses import Pause
from otel_torch._signals.roles import GarbageSource
from otel_torch._signals.step_log import Leaf
from otel_torch._signals.timeline import VISIBLE

CAPACITY = 8192

# Its number among all events, "start" or "stop", and nanoseconds since the epoch.
Event = tuple[int, str, int]


def recording_callback(events: deque[Event]) -> Callable[[str, Any], object]:
    """A gc callback that appends an event to `events`, and runs no Python code.

    A signal that arrives during a collection is handled in the next Python frame. If that frame were a gc
    callback's, its KeyboardInterrupt or SystemExit would be swallowed. So the callback is put together from
    functions that are written in C.
    """
    numbers = itertools.count()

    def recorder(phase: str) -> property:
        times = iter(time.time_ns, None)
        endless_events = zip(numbers, itertools.repeat(phase), times, strict=False)
        appends = map(events.append, endless_events)
        # Reading this property calls `next(appends, clock)`, which makes one event and appends it.
        return property(partial(next, appends))

    class Clock:
        start = recorder("start")
        stop = recorder("stop")

    # Python calls `callback(phase, info)`, which is `getattr(clock, phase, info)`.
    return partial(getattr, Clock())


class GarbageProbe(Probe, GarbageSource):
    def attach(self) -> None:
        self._events: deque[Event] = deque(maxlen=CAPACITY)
        self._previous: Event = (-1, "stop", 0)
        self.hub.metrics.backlog.watch(self._events, CAPACITY)
        self._callback = recording_callback(self._events)
        gc.callbacks.append(self._callback)
        self.patches.hooked("gc.callbacks", self._remove_callback)

    def collect(self, thorough: bool) -> Iterable[Leaf]:
        collections = list(self._take_collections())
        self.hub.metrics.observe(names.GC_DURATION, [(end - start) / 1e9 for start, end in collections])
        long = (Pause(start, end, names.Use.SLOW_STEPS) for start, end in collections if end - start >= 20 * VISIBLE)
        self.hub.pauses.add(list(long))
        shortest = self._shortest_span()
        return [Leaf(start, end, names.GC_SPAN.name) for start, end in collections if end - start >= shortest]

    def was_collecting(self, moment: int) -> bool:
        """Hundreds of short collections may follow a long one before the sampler asks."""
        before = bisect_right(self._events, moment, key=itemgetter(2))  # It cannot be iterated, as that may start one.
        return before > 0 and self._events[before - 1][1] == "start"

    def _take_collections(self) -> Iterator[tuple[int, int]]:
        """Pairs each start with the stop after it. A gap in the numbers means that the queue overflowed."""
        for _ in range(len(self._events)):
            previous_number, previous_phase, previous_time = self._previous
            self._previous = number, _, moment = self._events.popleft()
            if number != previous_number + 1:
                self.hub.metrics.drop(names.Drop.GC_QUEUE, (number - previous_number) // 2)
            elif previous_phase == "start":
                yield previous_time, moment

    def _shortest_span(self) -> int:
        """Imports and compiles make dozens of short collections, which would use up the step's children."""
        activity = self.hub.activity
        starting = self.hub.steps.number == 0
        just_compiled = activity.compiles and time.monotonic() - activity.compiles[-1][2] < 1
        return 50 * VISIBLE if starting or activity.leases or just_compiled else VISIBLE

    def _remove_callback(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)
