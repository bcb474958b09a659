"""The batches that the job trains on: how many samples they hold, and whether each epoch brings the same order."""

from dataclasses import dataclass, field
from typing import Any

from otel_torch._base.unmocked import time
from otel_torch._native.routine import Routine
from otel_torch._probes.learning.seen import Report, Seen
from otel_torch._schema.names import Sign
from otel_torch._torch import batches, frames, layout, loaders

BATCHES_COMPARED = 2
MAX_DATASETS = 64


@dataclass
class _Pass:
    """Over one dataset, by a loader that shuffles."""

    seen: Seen
    shuffling: batches.Shuffling
    before: "_Pass | None"
    prints: list[str | None] = field(default_factory=list)  # Of its first batches.
    samples: int = 0  # That were trained on.
    repeats: int = 0


class Loading:
    """On the job's threads."""

    def __init__(self, routine: Routine, report: Report) -> None:
        self._routine = routine  # It counts the samples that a backward pass has followed, and those that none has yet.
        self._report = report
        self._dataset = 0  # Of the latest batch.
        self._credited = 0  # Of the samples that were trained on, those that have been added to their pass.
        self._passes: dict[int, _Pass] = {}
        self.shards = 0
        self.wants_print = False
        self.latest_print: str | None = None

    def count_if_routine(self, iterator: Any, batch: Any) -> bool:
        """False, with nothing done, unless this batch only has to be counted."""
        size = None if self.wants_print else batches.routine_size(iterator, batch, self._dataset, BATCHES_COMPARED)
        if size is None:
            return False
        routine = self._routine
        routine.untrained, routine.batch_size = routine.untrained + size, batches.size_given(iterator)
        if not routine.tensor_class:
            layout.learn(routine, batches.first_item(batch))
        return True

    def fetched(self, iterator: Any, batch: Any, step: int) -> None:
        dataset = loaders.dataset_id(iterator)
        self._credit()
        if dataset != self._dataset:  # Those before were evaluated.
            self._dataset, self._routine.untrained = dataset, 0
        self._routine.untrained += batches.size(iterator, batch)
        if batches.is_first_of_its_pass(iterator):
            self._begin_pass(iterator, step)
        current = self._passes.get(dataset)
        if current is not None and len(current.prints) < BATCHES_COMPARED:
            current.prints.append(batches.fingerprint(batch))
            self._routine.passes_left = 0  # So that `trained` is called.
        if self.wants_print:
            self.latest_print = batches.fingerprint(batch)

    def trained(self) -> None:
        routine = self._routine
        routine.trained, routine.untrained = routine.trained + routine.untrained, 0
        current = self._passes.get(self._dataset)
        if current is not None and current.before is not None and len(current.prints) == BATCHES_COMPARED:
            self._compare(current, current.before)

    def _credit(self) -> None:
        if (current := self._passes.get(self._dataset)) is not None:
            current.samples += self._routine.trained - self._credited
        self._credited = self._routine.trained

    def _begin_pass(self, iterator: Any, step: int) -> None:
        self.shards = batches.shards(iterator) or self.shards
        before = self._passes.pop(self._dataset, None)
        if before is not None and (len(before.prints) < BATCHES_COMPARED or not before.samples):
            before = before.before  # It was only a peek, or an evaluation.
        if (shuffling := batches.shuffling(iterator)) is not None:
            if len(self._passes) >= MAX_DATASETS:
                del self._passes[next(iter(self._passes))]
            seen = Seen(Sign.SAME_ORDER, step, time.time_ns(), frames.callers_line())
            self._passes[self._dataset] = _Pass(seen, shuffling, before)

    def _compare(self, current: _Pass, before: _Pass) -> None:
        current.before = None
        if current.shuffling.seed is not None:
            # A pass that was broken off may be taken up again, as after a search for the learning rate.
            is_same = current.shuffling == before.shuffling and before.samples > before.shuffling.samples / 2
        else:
            is_same = current.prints == before.prints and len(set(current.prints) - {None}) == BATCHES_COMPARED
        if is_same:
            current.repeats, current.seen = before.repeats + 1, before.seen if before.repeats else current.seen
            # By chance a small dataset can begin alike.
            if current.shuffling.seed is not None or (current.repeats >= 2 and before.samples >= 16):
                self._report(current.seen)
