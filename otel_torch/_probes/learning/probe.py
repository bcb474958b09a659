"""Hands the job's backward passes, updates and batches to the parts that watch them, and says what they have seen."""

from typing import Any

from otel_torch._base.text import Attributes
from otel_torch._base.unmocked import time
from otel_torch._probes.learning.loading import Loading
from otel_torch._probes.learning.losses import Losses
from otel_torch._probes.learning.objective import Objective
from otel_torch._probes.learning.replicas import Replicas
from otel_torch._probes.learning.seen import Seen, next_look
from otel_torch._probes.learning.updates import Updates
from otel_torch._schema import names
from otel_torch._schema.names import Sign
from otel_torch._signals.hub import Probe
from otel_torch._signals.roles import Describer, MetricSource, Reading, Summarizer, TrainingListener, Watchdog
from otel_torch._torch import backward, frames, models, values
from otel_torch._torch.invisible import hide

# A rank that only got a NaN from another lets that one speak first.
GIVES_WAY_FOR = 1.0
_ONE_TROUBLE = {Sign.WEIGHTS: Sign.LOSS, Sign.DRIFTED: Sign.UNSYNCED}


class LearningProbe(Probe, TrainingListener, Describer, Summarizer, MetricSource):
    def attach(self) -> None:
        self._reader = values.Reader(self.hub.config.device)
        self._updates = Updates(self._reader, self._saw)
        self._losses = Losses(self.hub.routine, self._reader, self._saw, self._updates.spoilt_at)
        self._objective = Objective(self._saw, self._losses.curve)
        self._loading = Loading(self.hub.routine, self._saw)
        self._replicas = Replicas(self.hub, self._reader, self._saw)
        self._seen: dict[str, tuple[Seen, float]] = {}
        self._said: set[str] = set()
        self._next_look, self._has_gradients = 2, False
        self._routine = self.hub.routine
        self._look_at_pass, self._look_at_batch = self.guard(self._backward_begins), self.guard(self._batch_fetched)
        backward.before_each(self.patches, hide(self._before_backward), self._routine.noter("pass"))
        models.when_replicated(self.patches, hide(self.guard(self._add_replica)))
        self.hub.activity.after_batch = self._after_batch
        self.patches.on_undo(lambda: setattr(self.hub.activity, "after_batch", None))

    # On the job's threads. The first two may run in every step, where a guard's own cost would be most of theirs.

    def _before_backward(self, loss: Any) -> None:
        """For a pass that C has not dealt with."""
        try:
            routine = self._routine
            routine.passes += 1
            if routine.passes_left > 0 and self.guard.ok and self._losses.note_if_routine(loss):
                routine.passes_left -= 1
                self._loading.trained()
            else:
                routine.passes_left = 0
                self._look_at_pass(loss)
        except RecursionError:
            return
        except Exception as error:
            if not self.guard.contains(error):
                raise

    def _after_batch(self, iterator: Any, batch: Any) -> bool:
        try:
            if not self.guard.ok or self._loading.count_if_routine(iterator, batch):
                return True
            self._look_at_batch(iterator, batch)
        except RecursionError:
            return False
        except Exception as error:
            if not self.guard.contains(error):
                raise
        return False

    def _backward_begins(self, loss: Any) -> None:
        step = self.hub.steps.number or 1
        self._has_gradients = True
        self._reader.deliver()
        self._losses.note(loss, step)
        self._objective.backward_begins(loss, step)
        self._loading.trained()
        self.hub.activity.learns_nothing = self._losses.is_lastingly_bad
        if self._updates.suspect is not None:
            with values.unobserved():
                self._updates.search(loss)
        self._routine.passes_left = self._losses.routine_passes(step, loss)
        if self._replicas.models:
            self._compare_replicas(loss, step)

    def _compare_replicas(self, loss: Any, step: int) -> None:
        if step >= self._next_look:
            while self._next_look <= step:
                self._next_look = next_look(self._next_look)
            batch, self._loading.latest_print = self._loading.latest_print, None
            with values.unobserved():
                self._replicas.look(step, batch, values.scalar(loss) if type(loss) in values.PLAIN else None)
        self._loading.wants_print = step + 1 >= self._next_look
        self._routine.passes_left = min(self._routine.passes_left, self._next_look - step - 2)
        if self._loading.wants_print:
            self._routine.iterator = None

    def _batch_fetched(self, iterator: Any, batch: Any) -> None:
        self._loading.fetched(iterator, batch, self.hub.steps.number or 1)

    def _add_replica(self, ddp: Any, *args: Any, **kwargs: Any) -> None:
        self._replicas.add(ddp)
        self._routine.passes_left = 0

    def updated(self, optimizer: Any) -> None:
        step = self.hub.steps.number
        if self._has_gradients and self._updates.is_due(optimizer, step):  # Some methods need no gradients.
            with values.unobserved():
                self._replicas.updated(self._updates.look(optimizer, step))
                self._objective.updated(optimizer, step)
            if self._updates.suspect is not None:
                self._routine.passes_left = 0

    def _saw(self, seen: Seen) -> None:
        if seen.chance is None or not self._seen:  # Any other sign says why the loss stays there.
            self._seen.setdefault(_ONE_TROUBLE.get(seen.sign, seen.sign), (seen, time.monotonic()))

    # On the worker.

    def poll(self) -> None:
        if time.monotonic() - self.hub.activity.progress.last_step < self.hub.config.stall_timeout:
            self._replicas.compare()
        self._say(final=False)

    def sum_up(self, final: bool) -> None:
        if final:
            self._updates.report_zero_rate(self.hub.steps.made)
            self._objective.judge(self.hub.steps.made, has_ended=True)
            if self.hub.activity.failure is not None:
                self._losses.report_any_bad()
        self._say(final)

    def _say(self, final: bool) -> None:
        for trouble, (seen, when) in self._seen.copy().items():
            gives_way = trouble == Sign.LOSS and not seen.is_origin and (self.hub.identity.world_size or 1) > 1
            if trouble not in self._said and (final or not gives_way or time.monotonic() - when > GIVES_WAY_FOR):
                self._said.add(trouble)
                self._emit(seen, self._is_first_to_say(trouble, seen))

    def _is_first_to_say(self, trouble: str, seen: Seen) -> bool:
        """Without a store, a rank that knows more than the others speaks, or else rank 0."""
        knows_more = seen.is_origin or seen.other_rank is not None
        answers = self.hub.roles.ask(Watchdog.claim, f"learning/{self.hub.identity.attempt}/{trouble}")
        return answers[0] if answers else knows_more or not self.hub.identity.rank

    def _emit(self, seen: Seen, speaks: bool) -> None:
        attributes = {
            names.SIGN: seen.sign,
            names.STEP_NUMBER: seen.step,
            names.SIGN_IS_ORIGIN: seen.is_origin or None,
            names.SIGN_OPERATION: seen.operation,
            names.SIGN_NAMES: list(seen.names) or None,
            names.SIGN_COUNT: seen.weights,
            names.SIGN_FINITE_AT: seen.finite_at,
            names.SIGN_OTHER_RANK: seen.other_rank,
            names.SIGN_CHANCE: seen.chance,
            names.SIGN_SPEAKS: speaks or None,
            **frames.attributes(seen.line),
        }
        self.hub.spans.emit(names.SIGN_SPAN.name, None, seen.since, time.time_ns(), attributes, [self.hub.root])

    def describe_window(self, end: int) -> Attributes:
        losses, world = self._losses, self.hub.identity.world_size or 1
        points = [losses.points.popleft() for _ in range(len(losses.points))]
        is_visible = not any(group.is_blind for group in self.hub.activity.groups.copy().values())
        is_alone = self._loading.shards == world > 1 and not self._replicas.has_any_in_training
        return {
            names.LOSS_STEPS: [step for step, _ in points] or None,
            names.LOSS_VALUES: [float(f"{value:.6g}") for _, value in points] or None,
            names.VALUES_UNREAD: losses.is_unread or None,
            names.ITEMS_PICKED: self._objective.items_picked,
            names.FINITE_AGAIN: losses.finite_again,
            names.TRAINS_ALONE: (is_alone and is_visible) or None,
        }

    def readings(self) -> list[Reading]:
        loss, samples = self._losses.mean(), self._routine.trained
        found: list[Reading] = [] if loss is None else [(names.LOSS, (), loss)]
        return [*found, (names.SAMPLES, (), samples)] if samples else found
