"""Looks at the training thread about ten times a second. This is how lost time gets its line."""

import resource
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from otel_torch._base.text import Attributes
from otel_torch._base.unmocked import posix, time
from otel_torch._diagnosis.model.spent import Spent
from otel_torch._native import interpreter
from otel_torch._native.scheduler import BLOCKED, WOKEN, Alarm, ThreadStates
from otel_torch._schema import names
from otel_torch._schema.names import Doing, Part
from otel_torch._signals.hub import Probe
from otel_torch._signals.roles import Describer, GarbageSource, LoaderSource, Sampler
from otel_torch._signals.samples import Line, Sample, SampledStack, Schedule, Tick, longest
from otel_torch._signals.step_log import Step
from otel_torch._torch import device, frames, stacks
from otel_torch._torch.handlers import Handlers

LINES_ON_A_SPAN = 5
SPIN = 0.001  # Launching a kernel takes far less.

_PAUSES = {Doing.COMPILE: Part.COMPILE, Doing.CHECKPOINT: Part.CHECKPOINT, Doing.DATALOADER: Part.INPUT}


class _Circumstances(NamedTuple):
    step: int
    pause: str | None
    leased: bool
    batch: int


class _Seen(NamedTuple):
    due: float
    calls: list[interpreter.Call]
    circumstances: _Circumstances


class _State(NamedTuple):
    """What the thread did as its stack was read."""

    moment: float
    blocked: bool
    spins: bool  # It stayed in one call without the GIL.


class _Folded(NamedTuple):
    stack: SampledStack
    part: str
    line: Line | None
    doing: str
    has_users_code: bool  # Known only for a stack in no part of the model.


_NO_FRAMES = _Folded(SampledStack(), Part.PYTHON, None, Doing.IDLE, False)  # The thread has ended.

# A sample that was taken at rest, as bare as can be: the tick, the moment, the codes and lines, the step, whether it
# waited for a batch, when the last one came, and then whether it was blocked, and whether it spun.
_Bare = tuple[Tick, float, list[Any], int, bool, int, bool, bool]


class SamplerProbe(Probe, Sampler, Describer):
    def attach(self) -> None:
        self._states = ThreadStates()
        self._main_task = posix.getpid()
        self._step, self._visited = 0, set[object]()
        self._seen: _Seen | None = None
        self._handlers = Handlers()
        self._at_rest: deque[_Bare] = deque()

    def look(self, due: float) -> None:
        """After a call that kept the GIL, the thread is still on that call's line.

        Nothing here may ask whose a frame is: that can wait for the thread that reads files, which runs this too.
        """
        if self._seen is None or self._seen.due != due:
            self._seen = self._see(self.hub.activity.progress.training_thread, due)

    def _see(self, thread: int | None, due: float) -> _Seen:
        activity, calls, step = self.hub.activity, interpreter.calls_of(thread), self.hub.steps.number
        pause, leased = activity.doing(thread), activity.under_users_lease()
        return _Seen(due, calls, _Circumstances(step, pause, leased, activity.last_batch))

    def _at_work(self, due: float) -> _Seen:
        """Of the training thread, or before any step, of a handler that works in its place."""
        self.look(due)
        seen, progress = self._seen, self.hub.activity.progress
        assert seen is not None
        is_a_rank = self.hub.identity.role == names.Role.RANK
        progress.follow(None if progress.last_step else self._handlers.latest(seen.calls, is_a_rank))
        return self._see(progress.working_thread, due) if progress.handler else seen

    def _task(self) -> int:
        progress = self.hub.activity.progress
        return (handler.native_id if (handler := progress.handler) else progress.training_task) or self._main_task

    def sample(self, tick: Tick) -> None:
        seen, now = self._at_work(tick.due), time.monotonic()
        blocked, queued = self._states.read(self._task())
        spins = device.in_use() and not blocked and not seen.circumstances.pause and self._spins(seen.calls)
        self._book_those_at_rest(queued)
        self._book(tick, seen.circumstances, _State(now, blocked, spins), _fold(seen.calls), queued)

    def sample_at_rest(self, schedule: Schedule, alarm: Alarm, may_rest: Callable[[float], bool]) -> bool:
        """It wakes with cold caches, so each line here costs many times what it would in a round."""
        activity, steps, task = self.hub.activity, self.hub.steps, self._task()
        thread, on_gpu = activity.progress.training_thread, device.in_use()
        slept = alarm.sleep_until(schedule.due, 0)
        while not slept & WOKEN and may_rest(now := time.monotonic()):
            # Another of our threads may have been the first to get the GIL.
            if (self._seen and self._seen.due == schedule.due) or not (tick := schedule.tick(now)):
                break
            flat = interpreter.codes_and_lines(thread)
            seen = (tick, now, flat, steps.number, thread in activity.loading, activity.last_batch)
            if on_gpu:
                slept = alarm.sleep_until(now, task)
                spins = not slept & BLOCKED and self._spins(interpreter.as_calls(flat))
                slept |= alarm.sleep_until(now if slept & WOKEN else schedule.due, 0)
            else:
                slept, spins = alarm.sleep_until(schedule.due, task), False
            self._at_rest.append((*seen, bool(slept & BLOCKED), spins))
        return bool(slept & WOKEN)

    def catch_up(self) -> None:
        if self._at_rest:
            self._book_those_at_rest(self._states.read(self._task())[1])

    def newest_sample(self) -> Sample | None:
        newest = self._at_rest.copy()
        return self._interpret(*_dressed(newest[-1]), _fold(interpreter.as_calls(newest[-1][2])))[0] if newest else None

    def _book_those_at_rest(self, queued: float) -> None:
        bare = [self._at_rest.popleft() for _ in range(len(self._at_rest))]  # It keeps the codes, and so their ids.
        folded: dict[tuple[int, ...], _Folded] = {}  # A steady job is found in the same few places.
        for each in bare:
            flat = each[2]
            if (stack := folded.get(key := (*map(id, flat[::2]), *flat[1::2]))) is None:
                stack = folded[key] = _fold(interpreter.as_calls(flat))
            self._book(*_dressed(each), stack, queued)

    def _book(self, tick: Tick, seen: _Circumstances, state: _State, folded: _Folded, queued: float) -> None:
        if folded is _NO_FRAMES:
            return
        hub, seconds = self.hub, tick.seconds
        sample, blocked = self._interpret(tick, seen, state, folded)
        visits = self._visit(seen.step, (folded.line, sample.part))
        lacked_a_core = 0.0 if state.blocked else seconds * queued
        hub.samples.add(seen.step, sample, Spent(seconds, seconds * blocked, lacked_a_core, visits))
        if sample.part == Part.FORWARD:
            hub.samples.saw_model = hub.activity.progress.begun = True
        elif sample.part == Part.INPUT:
            hub.roles.ask(LoaderSource.input_sampled, sample)

    def _interpret(self, tick: Tick, seen: _Circumstances, state: _State, folded: _Folded) -> tuple[Sample, bool]:
        """Also says whether the thread counts as blocked."""
        activity, blocked = self.hub.activity, state.blocked
        stack, part, doing = folded.stack, folded.part, seen.pause or folded.doing
        due = time.time_ns() - int((time.monotonic() - tick.due) * 1e9)
        if seen.pause:
            part = _PAUSES[seen.pause]
        elif any(self.hub.roles.ask(GarbageSource.was_collecting, due)):
            part, blocked = Part.GC, False
        elif blocked and part == Part.PYTHON and not activity.progress.last_step and not folded.has_users_code:
            part = Part.LISTENING  # A library's own process, which has not been given the user's work yet.
        else:
            part = self._awaited(stack, part, state) or part
        # If that call was the last under a lease, the lease may be over by now.
        began, ended = activity.last_users_lease
        under_a_lease = min(ended, state.moment) - max(began, state.moment - tick.seconds)
        return Sample(stack, part, doing, seen.leased or under_a_lease > tick.seconds / 2, seen.batch), blocked

    def _visit(self, step: int, place: object) -> int:
        """1 for the first sample at a place in a step. Before the first step, for each time that it comes there."""
        is_new = step != self._step or place not in self._visited
        if step != self._step or step <= 1:
            self._step, self._visited = step, set()
        self._visited.add(place)
        return int(is_new)

    def _awaited(self, stack: SampledStack, part: str, state: _State) -> str | None:
        """The GPU or the other ranks, if the thread waits for them. Torch itself blocks for nothing else."""
        if part == Part.IMPORT or not stack.frames:
            return None
        innermost, blocked = stack.frames[-1], state.blocked
        if device.in_use():
            if device.synchronises(innermost) or (part == Part.BACKWARD if blocked else state.spins):
                return Part.DEVICE
            return None
        distributed = (self.hub.identity.world_size or 1) > 1
        # The `wait` of a collective's work has no frame.
        waits = blocked and distributed and (stack.in_torch or (stack.own[-1] and ".wait(" in frames.source(innermost)))
        return Part.WAITING if waits else None

    def _spins(self, calls: list[interpreter.Call]) -> bool:
        """Whether the running thread stays in one call without the GIL, as it does wherever it waits for CUDA.

        If it had the GIL, we would block a second time on our way back from the sleep.
        """
        blocks = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        time.sleep(SPIN)
        was_free = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - blocks <= 1
        return was_free and interpreter.calls_of(self.hub.activity.progress.working_thread) == calls

    def describe_slow_step(self, step: Step) -> Attributes:
        by_line: dict[Line, float] = {}
        for sample, spent in self.hub.samples.of_step(step.number).items():
            if line := sample.stack.line:
                by_line[line] = by_line.get(line, 0.0) + spent.seconds
        top = longest(by_line, LINES_ON_A_SPAN)
        return {
            names.STEP_LINES: [f"{frames.shown(at.file)}:{at.number} in {at.function}" for at, _ in top] or None,
            names.STEP_LINE_SECONDS: [round(seconds, 3) for _, seconds in top] or None,
        }


def _dressed(bare: _Bare) -> tuple[Tick, _Circumstances, _State]:
    tick, moment, _, step, loads, batch, blocked, spins = bare
    return tick, _Circumstances(step, Doing.DATALOADER if loads else None, False, batch), _State(moment, blocked, spins)


def _fold(calls: list[interpreter.Call]) -> _Folded:
    if not calls:
        return _NO_FRAMES
    stack, part = stacks.fold(calls)
    return _Folded(stack, part, stack.line, _doing(stack, part), part == Part.PYTHON and stacks.has_users_code(calls))


def _doing(stack: SampledStack, part: str) -> str:
    if part == Part.WAITING:
        return Doing.COLLECTIVE
    return Doing.PYTHON if any(stack.own) or part not in (Part.PYTHON, Part.LISTENING) else Doing.IDLE
