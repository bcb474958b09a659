"""Times each wait for a batch, and the part of it that goes into starting and stopping workers."""

from collections.abc import Iterable
from functools import partial
from operator import sub
from typing import Any, NamedTuple

from otel_torch._base.patch import Function, drop_own_frame
from otel_torch._base.text import Attributes
from otel_torch._base.thread_ids import ident
from otel_torch._base.unmocked import time
from otel_torch._native.routine import SHORTEST
from otel_torch._probes.dataloader import workers
from otel_torch._probes.dataloader.evaluation import Mark, Passes
from otel_torch._schema import names
from otel_torch._schema.names import WorkersPhase
from otel_torch._signals.hub import Probe
from otel_torch._signals.metrics import NANOS, Mailbox
from otel_torch._signals.pauses import Pause
from otel_torch._signals.roles import Describer, LoaderSource, StepListener
from otel_torch._signals.samples import Sample, bounded, longest
from otel_torch._signals.step_log import Leaf
from otel_torch._signals.timeline import VISIBLE, RateLimit
from otel_torch._torch import frames, loaders, training
from otel_torch._torch.invisible import hide

WORTH_A_LINE = 10 * VISIBLE  # Walking the stack takes some microseconds.
MAX_ROUTINE_WAITS = 4 * 16384

# Start, end, the thread, its line, and whether the device had work throughout.
Wait = tuple[int, int, int, frames.Line | None, bool]


class _Turnover(NamedTuple):
    """A loader's workers starting or stopping."""

    phase: str
    start: int
    end: int
    line: frames.Line | None
    first_wait: tuple[int, int] | None = None


class DataLoaderProbe(Probe, Describer, LoaderSource):
    def attach(self) -> None:
        metrics = self.hub.metrics
        self._waits: Mailbox[Wait] = Mailbox(metrics, names.Drop.DATALOADER_QUEUE)
        self._turnovers: Mailbox[_Turnover] = Mailbox(metrics, names.Drop.DATALOADER_QUEUE)
        self._starting: dict[int, _Turnover] = {}  # By the iterator's id, until its first batch.
        self._first, self._starts = True, 0
        # Of the training thread: when it asked, when the batch came unless the loader had run out, and the mark.
        self._requests: Mailbox[tuple[int, int | None, Mark]] = Mailbox(metrics, names.Drop.DATALOADER_QUEUE)
        self._passes = Passes()
        self._own_lines: dict[frames.Line, float] = {}  # Of a dataset that is read without workers, in samples.
        self._limit = RateLimit(20, 1 / 60)
        self._slots = workers.WorkerSlots()
        self.patches.on_undo(self._slots.close)
        self._routine_waits: list[int] = []  # The start and the end of each wait that C has noted.
        metrics.backlog.watch(self._routine_waits, MAX_ROUTINE_WAITS)
        routine = self.hub.routine
        routine.loading, routine.waits, routine.longest_wait = self.hub.activity.loading, self._routine_waits, VISIBLE
        routine.count_name = loaders.BATCHES_GIVEN
        hide(DataLoaderProbe._fetched)
        self._turned_over = hide(self.guard(self._note_turnover))
        loaders.wrap_next_batch(self.patches, self.guard, self._timed_fetch)
        loaders.wrap_worker_start(self.patches, self._timed_start)
        loaders.when_worker_is_ready(self.patches, self.guard(partial(workers.watch_dataset, self.guard)))

    def _timed_fetch(self, original: Function) -> Function:
        hub, guard, loading = self.hub, self.guard, self.hub.activity.loading
        began = hide(guard(self._fetch_begins))

        note_request, note_batch = hub.routine.noter("request"), hub.routine.noter("batch")

        def _next_data(iterator: Any, *args: Any, **kwargs: Any) -> Any:
            timed = True  # A signal's handler may raise as soon as C has listed the thread as loading.
            try:
                is_routine = note_request(iterator)
                # A dataset may read from a loader of its own. Only the outer wait counts.
                if not is_routine and (timed := guard.ok and ident() not in loading):
                    if self._first or hub.config.device:
                        began()
                    loading[ident()] = time.time_ns()
                batch = original(iterator, *args, **kwargs)
                if is_routine and note_batch(batch):
                    timed = False
                elif timed:
                    self._fetched(iterator, batch)
                return batch
            except BaseException as error:
                if timed and isinstance(error, StopIteration):
                    self._turned_over(WorkersPhase.STOP, iterator, loading.get(ident(), 0))
                drop_own_frame(error)
                raise
            finally:
                if timed:
                    loading.pop(ident(), None)

        return _next_data

    def _timed_start(self, original: Function) -> Function:
        open_slots = hide(self.guard(self._slots.open))

        def __init__(iterator: Any, *args: Any, **kwargs: Any) -> None:
            open_slots()
            start = time.time_ns()
            try:
                original(iterator, *args, **kwargs)
            except BaseException as error:
                drop_own_frame(error)
                raise
            self._turned_over(WorkersPhase.START, iterator, start)

        return __init__

    def _fetched(self, iterator: Any, batch: Any) -> None:
        try:
            hub, thread, end = self.hub, ident(), time.time_ns()
            start = hub.activity.loading.get(thread, end)
            hub.activity.progress.note("batch", thread)
            hub.activity.progress.begun = True
            is_marked = self._note_request(iterator, start, end)
            is_routine = (after_batch := hub.activity.after_batch) is None or after_batch(iterator, batch)
            hub.routine.iterator = None
            if is_routine and (is_marked or not hub.activity.progress.expected) and not hub.config.device:
                self._leave_to_c(iterator, thread, end, is_marked)
            hidden = hub.config.device and any(hub.roles.ask(StepListener.input_wait_was_hidden, end - start))
            line = frames.callers_line() if end - start >= WORTH_A_LINE else None
            self._waits.put((start, end, thread, line, hidden))
            if self._starting and (turnover := self._starting.pop(id(iterator), None)):
                self._turnovers.put(turnover._replace(first_wait=(start, end)))
        except RecursionError:
            return
        except Exception as error:
            if not self.guard.contains(error):
                raise

    def _leave_to_c(self, iterator: Any, thread: int, now: int, is_marked: bool) -> None:
        """A batch that was trained on needs no mark, since it was not evaluated."""
        routine = self.hub.routine
        if len(self._routine_waits) < MAX_ROUTINE_WAITS:
            if routine.thread != thread:
                routine.thread = routine.thread_key = thread
            routine.moves_at_batch, routine.must_train = routine.moves, is_marked
            # Without steps, batches are all the progress, and that is so much out of date.
            routine.iterator, routine.batches_until = id(iterator), now + (routine.lasts if is_marked else SHORTEST)

    def _note_request(self, iterator: Any, start: int, end: int | None) -> bool:
        """Says whether it is the training thread's."""
        hub = self.hub
        if trains := hub.activity.progress.expected and ident() == hub.activity.progress.training_thread:
            mark = Mark(loaders.dataset_id(iterator), training.operations_so_far(), hub.steps.number)
            self._requests.put((start, end, mark))
            hub.activity.last_batch = end or 0
        return trains

    def _note_turnover(self, phase: str, iterator: Any, start: int) -> None:
        if phase == WorkersPhase.STOP:
            self._note_request(iterator, start, None)
        if loaders.has_passing_workers(iterator, phase):
            turnover = _Turnover(phase, start, time.time_ns(), frames.callers_line())
            if self.hub.activity.progress.trains_on(ident()):
                self.hub.pauses.add([Pause(start, turnover.end, names.Use.INPUT)])
            if phase == WorkersPhase.STOP:
                self._turnovers.put(turnover)
            elif len(self._starting) < 1024:
                self._starting[id(iterator)] = turnover

    def input_sampled(self, sample: Sample) -> None:
        if any(sample.stack.own[sample.stack.depth :]) and (line := sample.stack.line):
            self._own_lines[line] = self._own_lines.get(line, 0) + 1
            self._own_lines = bounded(self._own_lines, 64)

    def collect(self, thorough: bool) -> Iterable[Leaf]:
        hub, waits = self.hub, list(self._waits.take())
        self._find_evaluation()
        self._take_routine_waits()
        hub.metrics.observe(names.DATALOADER_DURATION, [(end - start) / 1e9 for start, end, *_ in waits])
        # A thread that fetches ahead of the training waits at no cost to it.
        felt = {thread for thread in {wait[2] for wait in waits} if hub.activity.progress.trains_on(thread)}
        costly = ((start, end) for start, end, thread, _, hidden in waits if thread in felt and not hidden)
        hub.pauses.add([Pause(start, end, names.Use.INPUT) for start, end in costly])
        return [
            Leaf(start, end, names.DATALOADER_SPAN.name, partial(frames.attributes, line))
            for start, end, _, line, _ in waits
            if end - start >= VISIBLE
        ]

    def _take_routine_waits(self) -> None:
        if times := self._routine_waits[:]:
            del self._routine_waits[: len(times)]
            starts, ends = times[::2], times[1::2]
            self.hub.metrics.observe(names.DATALOADER_DURATION, map(sub, ends, starts), per_second=NANOS)
            self.hub.pauses.add(Pause.many(starts, ends, names.Use.INPUT))

    def _find_evaluation(self) -> None:
        current, evaluated = self.hub.activity.last_batch, []
        for start, end, mark in self._requests.take():
            if since := self._passes.evaluated_since(mark, end):
                evaluated.append(Pause(since, start, names.Use.OTHER))
        self.hub.pauses.add(evaluated)
        self.hub.samples.resolve_batches(current, {pause.start for pause in evaluated})

    def publish(self) -> None:
        hub = self.hub
        for turnover in self._turnovers.take():
            end = turnover.end + self._wait_for_workers(turnover)
            labels = ((names.WORKERS_PHASE, turnover.phase),)
            hub.metrics.observe(names.WORKERS_DURATION, [(end - turnover.start) / 1e9], labels)
            self._starts += turnover.phase == WorkersPhase.START
            # Many short ones add up too, and their finding needs a line.
            is_shown = end - turnover.start >= 50 * VISIBLE or (self._starts == 3 and turnover.first_wait is not None)
            if hub.config.detail != "basic" and is_shown and self._limit.allows():
                attributes = {**dict(labels), **frames.attributes(turnover.line)}
                parent = hub.timeline.place_wait(turnover.start)
                hub.spans.emit(names.WORKERS_SPAN.name, parent, turnover.start, end, attributes)

    def _wait_for_workers(self, turnover: _Turnover) -> int:
        """The part of the wait for the first batch in which no worker had begun to load it."""
        if turnover.first_wait is None:
            return 0
        start, end = turnover.first_wait
        ready = min((note.ready for note in self._slots.read() if note.ready >= turnover.start), default=end)
        return max(min(ready, end) - start, 0)

    def workers_line(self) -> frames.Line | None:
        return self._slots.current_line()

    def describe_window(self, end: int) -> Attributes:
        line = self._slots.busiest_line() or next((line for line, _ in longest(self._own_lines, 1)), None)
        return {names.DATASET_FILE: frames.shown(line.file), names.DATASET_LINE: line.number} if line else {}

    def _fetch_begins(self) -> None:
        if self._first and not loaders.in_worker():
            self.hub.runtime.wake()
        self._first = False
        self.hub.roles.ask(StepListener.input_wait_begins)
