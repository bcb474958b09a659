"""Decides which steps become traces, and gives each span its step."""

import math
import statistics
import threading
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter

from opentelemetry.trace import SpanContext

from otel_torch._base.text import Attributes
from otel_torch._base.unmocked import time
from otel_torch._schema import names
from otel_torch._schema.names import Kept
from otel_torch._settings.config import Config
from otel_torch._settings.identity import RANKS_PER_TRACE, Identity
from otel_torch._signals.metrics import NANOS, Metrics
from otel_torch._signals.spans import Spans
from otel_torch._signals.step_log import FIRST_STEPS, FIRST_STEPS_OF_RANKS, LAST_STEPS, Leaf, ManyLeaves, Step, StepLog

STARTUP_LIMIT = 600 * 10**9
MAX_CHILDREN = 100
MAX_COMPILES_PER_TRACE = 128
VISIBLE = 10**6  # A shorter wait for a batch or the collector is not worth a span.
SLOW_MARGIN = 50 * 10**6


class RateLimit:
    def __init__(self, burst: int, per_second: float) -> None:
        self._burst = self._tokens = float(burst)
        self._per_second = per_second
        self._checked = time.monotonic()

    def allows(self) -> bool:
        now = time.monotonic()
        self._tokens = min(self._burst, self._tokens + (now - self._checked) * self._per_second)
        self._checked = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


class Timeline:
    def __init__(
        self,
        config: Config,
        spans: Spans,
        metrics: Metrics,
        identity: Callable[[], Identity],
        instance: str,
        log: StepLog,
        root: SpanContext | None,
        watched: Callable[[], Attributes],
        describe_slow: Callable[[Step], Attributes],
    ) -> None:
        self._watched = watched
        self._describe_slow = describe_slow
        self._config = config
        self._spans = spans
        self._metrics = metrics
        self._identity = identity
        self._instance = instance
        self._root = root
        self._enabled = (
            config.detail != "basic"
            and "steps" not in config.disabled_probes
            and identity().role != names.Role.LAUNCHER
        )
        self._lock = threading.RLock()
        self._log = log
        self._kept: deque[Step] = deque(maxlen=256)
        self._last: deque[Step] = deque(maxlen=LAST_STEPS)  # With their leaves, in case no more steps follow.
        self._durations: deque[int] = deque(maxlen=31)
        # Ten of each at once, and then one a minute.
        self._limits = {reason: RateLimit(10, 1 / 60) for reason in (Kept.SLOW, Kept.COMPILE)}
        log.current.kept = Kept.STARTUP if self._enabled else None
        self.last_kept = 0  # When the latest kept step ended.
        self.just_ended: list[Step] = []  # Those that the latest `settle` judged.

    @property
    def usual_step(self) -> float:
        return statistics.median(self._durations or [0])

    def place_compile(self, application: SpanContext | None) -> tuple[SpanContext | None, SpanContext | None]:
        """The parent of a compile that starts now, and the step to link to if that is not the parent."""
        step = self._log.current
        context = self._pin(step, Kept.COMPILE)
        step.compiles += 1
        ranks = min(self._identity().world_size or 1, RANKS_PER_TRACE)
        parent = application or self._root
        if parent is None and step.compiles <= MAX_COMPILES_PER_TRACE // ranks:
            return context, None
        return parent, context

    def place_wait(self, start: int) -> SpanContext | None:
        """The parent of a slow wait that no other span was open around."""
        current = self._log.current
        step = current if start >= current.start else self._kept_step_at(start)
        if step is None or step.children >= MAX_CHILDREN:
            return self._root
        step.children += 1
        return self._pin(step, Kept.SLOW) or self._root

    def settle(self, leaves: Sequence[Leaf | ManyLeaves]) -> None:
        """Judge the steps that have ended, and give each leaf to its step. Runs on the worker."""
        current = self._log.current
        every = 1 if self._config.detail == "full" else self._config.step_interval
        self.just_ended = ended = self._log.take(every, self._first_steps())
        durations = chain.from_iterable(step.durations for step in ended if step.number)
        self._metrics.observe(names.STEP_DURATION, durations, per_second=NANOS)
        if not self._enabled:
            self._durations.extend(step.durations[-1] for step in ended if step.number > 1)
            return
        fresh = [step for step in ended if self._judge(step)]
        self._last.extend(step for run in ended[-LAST_STEPS:] for step in run.last(LAST_STEPS))
        parents = self._hand_out(leaves, fresh, current) if leaves else ()
        for step in fresh:
            self._emit(step, step.end)
        for step in parents:
            if step.kept:
                self._emit_children(step)
        if current.kept == Kept.STARTUP and self._log.number == 0:
            if time.time_ns() - current.start > STARTUP_LIMIT:
                self.finish()
            elif self._identity().run:
                # Evidence leaves while startup lasts, as soon as the trace id is final.
                self._emit_children(current)

    def keep_last_steps(self) -> None:
        """The process ends, or has stalled and may be killed. Runs on the worker, after `settle`."""
        for step in self._last:
            if step.number and step.kept is None:
                step.kept = Kept.LAST
                self._emit(step, step.end)

    def finish(self) -> None:
        """End the open span, at exit or when startup has lasted too long."""
        step = self._log.current
        if step.number == 0 and step.kept:
            self._emit(step, time.time_ns())
        elif step.context is not None:
            self._emit(step, time.time_ns(), unfinished=True)
        step.kept = step.context = None

    def _hand_out(self, leaves: Sequence[Leaf | ManyLeaves], fresh: list[Step], current: Step) -> list[Step]:
        """Returns the steps that have ended and got some."""
        steps = sorted({*self._kept, *fresh, *self._last}, key=attrgetter("start"))
        starts = [step.start for step in steps]
        parents: dict[Step, None] = {}
        for leaf in leaves:
            if isinstance(leaf, ManyLeaves):
                self._adopt_many(current, leaf, math.inf)
                first = max(bisect_right(starts, leaf.starts[0]) - 1, 0)
                parents |= dict.fromkeys(step for step in steps[first:] if self._adopt_many(step, leaf, step.end))
            elif leaf.start >= current.start:
                self._adopt(current, leaf)
            elif (index := bisect_right(starts, leaf.start)) and leaf.start < (step := steps[index - 1]).end:
                self._adopt(step, leaf)
                parents[step] = None
        return list(parents)

    def _judge(self, step: Step) -> bool:
        duration = step.end - step.start
        if len(step.durations) > 1:
            self._durations.extend(step.durations)
        elif step.number:
            step.kept = self._planned(step.number) or step.kept
            if step.kept is None and self._is_slow(duration) and self._limits[Kept.SLOW].allows():
                step.kept = Kept.SLOW
            if step.number > 1:  # Step 1 is only the optimizer's update.
                self._durations.append(duration)
        return step.kept is not None

    def _first_steps(self) -> frozenset[int]:
        return FIRST_STEPS_OF_RANKS if (self._identity().world_size or 1) > 1 else FIRST_STEPS

    def _planned(self, number: int) -> str | None:
        if number in self._first_steps():
            return Kept.FIRST
        if number % self._config.step_interval == 0:
            return Kept.INTERVAL
        return Kept.DETAIL if self._config.detail == "full" else None

    def _is_slow(self, duration: int) -> bool:
        if duration < SLOW_MARGIN or len(self._durations) < 3:
            return False
        usual = self.usual_step
        return duration > max(names.SLOW_FACTOR * usual, usual + SLOW_MARGIN)

    def _pin(self, step: Step, reason: str) -> SpanContext | None:
        if self._enabled and step.number and step.kept is None:
            step.kept = self._planned(step.number) or (reason if self._limits[reason].allows() else None)
        return self._context(step) if step.kept else None

    def _kept_step_at(self, moment: int) -> Step | None:
        return next((step for step in reversed(self._kept) if step.start <= moment < step.end), None)

    def _adopt(self, step: Step, leaf: Leaf) -> None:
        step.children += 1
        if step.children <= MAX_CHILDREN:
            step.held += (leaf,)

    def _adopt_many(self, step: Step, many: ManyLeaves, end: float) -> bool:
        own = range(bisect_left(many.starts, step.start), bisect_left(many.starts, end))
        step.held += tuple(map(many.leaf, own[: max(MAX_CHILDREN - step.children, 0)]))
        step.children += len(own)
        return bool(own)

    def _context(self, step: Step) -> SpanContext:
        with self._lock:
            if step.context is None:
                ids = self._identity().step_ids(step.number, self._instance)
                step.context = self._spans.reserve(self._name(step), ids, None if step.number else self._root)
            return step.context

    def _name(self, step: Step, unfinished: bool = False) -> str:
        name = (
            names.UNFINISHED_STEP_SPAN if unfinished else names.STEP_SPAN if step.number else names.STARTUP_SPAN
        ).name
        rank = self._identity().rank
        return name if rank is None else f"{name} rank {rank}"

    def _emit(self, step: Step, end: int, unfinished: bool = False) -> None:
        self._emit_children(step)
        dropped = max(step.children - MAX_CHILDREN, 0)
        self._metrics.drop(names.Drop.STEP_CHILDREN, dropped)
        attributes: Attributes = {
            names.STEP_NUMBER: None if unfinished else step.number,
            names.STEP_KEPT_BECAUSE: step.kept,
            names.STEP_DROPPED_CHILDREN: dropped or None,
            # For a caller's provider, whose resource cannot say it.
            **({} if step.number else self._watched()),
        }
        if step.number and (step.kept == Kept.SLOW or self._is_slow(end - step.start)) and not unfinished:
            attributes |= self._describe_slow(step)
        parent, link = (None, self._root) if step.number else (self._root, None)
        self._spans.emit(self._name(step, unfinished), parent, step.start, end, attributes, [link], self._context(step))
        if step.end:
            self._kept.append(step)
        self.last_kept = end

    def _emit_children(self, step: Step) -> None:
        held, step.held = step.held, ()
        for leaf in held:
            self._spans.emit(leaf.name, self._context(step), leaf.start, leaf.end, leaf.attributes())
