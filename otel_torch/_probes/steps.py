"""Steps, from the global optimizer hooks."""

import weakref
from collections.abc import Iterable
from typing import Any

from otel_torch import _imports
from otel_torch._base.text import Attributes
from otel_torch._base.thread_ids import ident
from otel_torch._base.unmocked import time
from otel_torch._schema import names
from otel_torch._signals.hub import Probe
from otel_torch._signals.roles import Describer, StepListener, TrainingListener
from otel_torch._signals.step_log import Leaf
from otel_torch._torch import sizes, training

MAX_OPTIMIZERS = 4096
_IMPORTS = {"torch": names.IMPORT_TORCH_SPAN, training.COMPILER: names.IMPORT_DYNAMO_SPAN}


class StepCounter:
    """Decides which optimizer updates end a step.

    One optimizer leads, and its updates are the steps. Another takes over when it updates twice while
    the leader does not, as in a second phase of training.
    """

    def __init__(self) -> None:
        self._leader: weakref.ref[Any] | None = None
        self._others: dict[int, int] = {}  # When each updated since the leader last did.
        self._companions: dict[int, int] = {}  # The same for the step before.

    def leads_alone(self, optimizer: Any) -> bool:
        """Whether it is the leader, and no other optimizer updates. Each of its updates then simply ends a step."""
        return not (self._others or self._companions) and self._leader is not None and self._leader() is optimizer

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


class StepProbe(Probe, Describer):
    def attach(self) -> None:
        self._counter = StepCounter()
        self._armed = self._starting = True
        self._update: training.Update | None = None  # The latest that began a step.
        self._sizes: dict[int, sizes.Sizes] = {}  # Of each optimizer, at its first update.
        self._is_whole = False  # Whether no other call has continued it.
        self.hub.routine.step_ends = self.hub.steps.ends
        training.hook_optimizers(self.patches, self.guard, *self._hooks())
        # Only so that the import is timed.
        self.patches.after_import(training.COMPILER, self.guard, lambda module: None)

    def collect(self, thorough: bool) -> Iterable[Leaf]:
        timed = [(span, _imports.timings.pop(module, None)) for module, span in _IMPORTS.items()]
        return [Leaf(*timing, span.name) for span, timing in timed if timing]

    def describe_window(self, end: int) -> Attributes:
        held = sizes.total(self._sizes.copy().values())
        is_distributed = (self.hub.identity.world_size or 1) > 1
        return {names.MEMORY_OF_MODEL: held, names.PROFILE_GRADIENT_BYTES: held[1] if held and is_distributed else None}

    def _hooks(self) -> tuple[training.Hook, training.Hook]:
        """The model has pushed them out of the processor's caches, so each object that they touch costs time."""
        note_update = self.hub.routine.noter("update")
        end_startup, updated = self.guard(self._end_startup), self.guard(self._updated)

        # Near the recursion limit, even the call of a guarded function is one too many.

        def before(optimizer: Any, args: object, kwargs: object) -> None:
            self._armed = True
            try:
                if self._starting:
                    end_startup()
            except RecursionError:
                return

        def after(optimizer: Any, args: object, kwargs: object) -> None:
            try:
                if not note_update(optimizer):
                    updated(optimizer)
            except RecursionError:
                return

        return before, after

    def _updated(self, optimizer: Any) -> None:
        routine, now = self.hub.routine, time.time_ns()
        routine.updates_until = 0
        # With super().step() the hooks fire as before, before, after, after. Unlike a depth, a flag
        # survives an update that raises.
        if not self._armed and training.fires_twice(optimizer):
            return
        self._armed = False
        if self._starting:  # After a graph, Dynamo may trip the two hooks in either order.
            self._end_startup()
            now = time.time_ns()
        self.hub.activity.progress.stepped(training.is_in_backward())
        if id(optimizer) not in self._sizes and len(self._sizes) < MAX_OPTIMIZERS:
            self._sizes[id(optimizer)] = sizes.of_optimizer(optimizer)
        self.hub.roles.ask(TrainingListener.updated, optimizer)
        earlier, update = self._update, training.update_of(optimizer, routine.passes)
        if earlier is not None and update.continues(earlier):
            self._is_whole = False
            return
        is_routine, self._is_whole, self._update = self._is_whole, True, update
        for end in self._counter.ends(optimizer, now):
            self.hub.end_step(end)
        is_routine = is_routine and not self.hub.roles.is_taken(StepListener.step_ended)
        if is_routine and self._counter.leads_alone(optimizer) and training.has_one_step(optimizer):
            routine.optimizer, routine.trainer = id(optimizer), ident()
            routine.updates_from, routine.updates_until = now, now + routine.lasts

    def _end_startup(self) -> None:
        self._starting = False
        self.hub.runtime.wake()
        self.hub.activity.torch_threads = training.threads()
        self.hub.steps.advance(time.time_ns())
