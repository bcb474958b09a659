"""Steps, from the global optimizer hooks."""

import threading
import time
import weakref
from collections.abc import Iterable
from typing import Any

from otel_torch import _imports
from otel_torch._signals.hub import Probe
from otel_torch._signals.timeline import Leaf
from otel_torch._torch import training

MAX_OPTIMIZERS = 4096


class StepCounter:
    """Decides which optimizer updates end a step.

    One optimizer leads, and its updates are the steps. Another takes over when it updates twice while
    the leader does not, as in a second phase of training.
    """

    def __init__(self) -> None:
        self._leader: weakref.ref[Any] | None = None
        self._others: dict[int, int] = {}  # When each updated since the leader last did.
        self._companions: dict[int, int] = {}  # The same for the step before.

    def ends(self, optimizer: Any, now: int) -> tuple[int, ...]:
        """The times of the steps that this update shows to have ended."""
        leader = self._leader and self._leader()
        ends: tuple[int, ...] = (now,)
        if optimizer is not leader:
            key = id(optimizer)
            if leader is not None and key not in self._others:
                if len(self._others) < MAX_OPTIMIZERS:
                    self._others[key] = now
                return ()
            if leader is not None and key not in self._companions:
                ends = (self._others[key], now)  # A newcomer: its first update was a step as well.
            self._leader = weakref.ref(optimizer)
        if self._others or self._companions:
            self._companions, self._others = self._others, {}
        return ends


class StepProbe(Probe):
    name = "steps"
    cost = "there are no step traces"

    def attach(self) -> None:
        self._counter = StepCounter()
        self._armed = True
        training.hook_optimizers(self.patches, self.guard, self._before, self._after)
        # Only so that the import is timed. Every optimizer causes it, and it takes as long as torch's own.
        self.patches.after_import("torch._dynamo", self.guard, lambda module: None)

    def drain(self, thorough: bool) -> Iterable[Leaf]:
        timed = [(name, _imports.timings.pop(name, None)) for name in ("torch", "torch._dynamo")]
        return [Leaf(*timing, f"import {name}") for name, timing in timed if timing]

    def _before(self, optimizer: Any) -> None:
        self._armed = True
        if self.hub.timeline.current.number == 0:
            self._end_startup()

    def _after(self, optimizer: Any) -> None:
        try:
            # With super().step() the hooks fire as before, before, after, after. Unlike a depth, a flag
            # survives an update that raises.
            if not self.guard.ok or (not self._armed and training.fires_twice(optimizer)):
                return
            self._armed = False
            activity, timeline = self.hub.activity, self.hub.timeline
            if timeline.current.number == 0:  # After a graph, Dynamo may trip the two hooks in either order.
                self._end_startup()
            activity.progress = activity.last_step = time.monotonic()
            activity.trained = True
            activity.training_thread = threading.get_ident()
            for end in self._counter.ends(optimizer, time.time_ns()):
                timeline.advance(end)
        except Exception as error:
            self.guard.fail(error)

    def _end_startup(self) -> None:
        with self.guard:
            self.hub.wake()
            self.hub.timeline.advance(time.time_ns())
