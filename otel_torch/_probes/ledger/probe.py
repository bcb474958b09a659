"""Feeds the steps and the pauses to the books, and publishes them."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import chain, takewhile

from otel_torch._base.text import Attributes
from otel_torch._base.unmocked import time
from otel_torch._probes.ledger import slow
from otel_torch._probes.ledger.books import Books
from otel_torch._probes.ledger.window import WindowBuilder
from otel_torch._schema import names
from otel_torch._schema.names import Stage, Use
from otel_torch._signals.hub import Probe
from otel_torch._signals.pauses import Pause
from otel_torch._signals.roles import Describer, MetricSource, Note, Reading, Summarizer, merged
from otel_torch._signals.samples import Line, Taken
from otel_torch._signals.step_log import Step

# A process that has made no step gets its series after this long. Most of those are gone by then.
PUBLISHED_FROM = 60 * 10**9
# How long after the stall timeout a verdict can come.
VERDICT_DELAY = 15.0
# How long a step waits for its time on the device.
DEVICE_PATIENCE = 5 * 10**9
# With more pauses than this in the open step, as in a loop over batches with no optimizer, they are booked at once.
MAX_PAUSES = 64


class LedgerProbe(Probe, Summarizer, Describer, MetricSource):
    def attach(self) -> None:
        hub = self.hub
        self._started = hub.started
        self._books = Books(self._started)
        self._usual = slow.Usual()
        self._pauses: list[Pause] = []
        self._ended: list[Step] = []
        self._windows_since = time.time_ns()
        self._window = WindowBuilder(self._windows_since, self._windows_since)
        self._settled_at = self._stalled = 0
        self._saw_model = False
        self._slow_lines: deque[Line | None] = deque(maxlen=32)
        hub.pauses.wanted = True

    def publish(self) -> None:
        # The pauses of the steps that have only just ended may still be in their probes' queues.
        complete = list(takewhile(self._is_timed, self._ended)) if self.hub.config.device else self._ended
        self._ended = self._ended[len(complete) :] + self.hub.timeline.just_ended
        self._pauses += self.hub.pauses.take()
        self._book(complete)
        if not self._ended:
            self._book_open_step()
        self._settled_at = time.time_ns()
        if self.hub.steps.number <= 1:
            self._sample_without_steps(self._settled_at)
            if self._window.is_full:
                self._close_window()
        self._pauses = [pause for pause in self._pauses if pause.end > self._books.booked_until]

    def _is_timed(self, step: Step) -> bool:
        return not step.awaits_device or self.hub.closing is not None or time.time_ns() - step.end > DEVICE_PATIENCE

    def sum_up(self, final: bool) -> None:
        if final:
            self._pauses += self.hub.pauses.take()
            self._book(self._ended)
            self._ended, now = [], time.time_ns()
            self._books.advance(now, self._all_pauses())
            if self._books.starting:
                self._sample_without_steps(now)
            else:
                self._book_the_end()
        self._close_window()

    def _sample_without_steps(self, now: int) -> None:
        """No update may ever come. So the run has begun once the model works, until a first step shows otherwise."""
        samples = self.hub.samples
        self._window.add_samples(samples.take_up_to(1), Stage.TRAINING if self._saw_model else Stage.STARTUP)
        self._window.end, self._saw_model = now, samples.saw_model

    def _book_the_end(self) -> None:
        """What made earlier steps slow is no less a cost when it follows the last step."""
        time, number, window = self._books.undecided, self.hub.steps.number, self._window
        samples = self.hub.samples.take_up_to(number)
        if time > self._usual.limit:
            trouble = slow.explain(time, samples, self._usual, expected=0).trouble
            if repeats := [each for each in trouble if each.stack and each.stack.line in self._slow_lines]:
                lost, lines = int(sum(each.seconds for each in repeats) * 1e9), set(self._slow_lines)
                self._books.decide(Use.SLOW_STEPS, at_most=lost)
                window.add_slow(number, repeats)
                window.end += lost
                samples = [(sample, spent) for sample, spent in samples if sample.stack.line not in lines]
        window.add_samples(samples, Stage.ENDING)
        self._books.decide(Use.OTHER)

    def _all_pauses(self) -> list[Pause]:
        now, activity = time.time_ns(), self.hub.activity
        loading = activity.loading.get(activity.progress.training_thread or 0)
        return [*self._pauses, *self.hub.pauses.open(), *([Pause(loading, now, Use.INPUT)] if loading else ())]

    def _book(self, steps: Sequence[Step]) -> None:
        """Steps that are too short to be slow are booked together, since there may be thousands a second."""
        pauses = self._all_pauses() if steps else []
        quick: list[Step] = []
        limit = self._limit_of_a_quick_step()
        for step in steps:
            if max(step.durations) <= limit:
                quick.append(step)
                continue
            self._book_together(quick, pauses)
            self._book_together([step], pauses)
            quick, limit = [], self._limit_of_a_quick_step()
        self._book_together(quick, pauses)

    def _limit_of_a_quick_step(self) -> float:
        return -math.inf if self._usual.time is None else self._usual.limit

    def _book_together(self, steps: Sequence[Step], pauses: Sequence[Pause]) -> None:
        if not steps:
            return
        books, last = self._books, steps[-1]
        books.advance(last.end, pauses)
        samples = self.hub.samples.take_up_to(last.number)
        stalled, self._stalled = books.totals[Use.STALL] > self._stalled, books.totals[Use.STALL]
        if last.number <= 1:  # Step 1 is only the first update, and says nothing of the usual step.
            self._window.add_samples(samples, Stage.STARTUP)
            self._window.end = self._windows_since = last.end
            books.starting = False
            if last.number:
                self._close_window(ends_startup=True)
        else:
            self._judge(steps, samples, Stage.STALL if stalled else Stage.TRAINING)
        books.decide(Use.OTHER if self.hub.activity.learns_nothing else Use.PRODUCTIVE)
        if last.number > 1 and self._window.is_full:
            self._close_window()

    def _judge(self, steps: Sequence[Step], samples: Taken, stage: str) -> None:
        usual, last, own_time, window = self._usual, steps[-1], self._books.undecided, self._window
        durations = list(chain.from_iterable(step.durations for step in steps))
        window.add_steps(durations, last.number, last.end)
        window.evaluating, self._books.evaluating = window.evaluating + self._books.evaluating, 0
        usual_on_device = usual.is_usual_on_device([step.on_device for step in steps[-8:] if step.on_device])
        if len(durations) == 1 and usual.time is not None and own_time > usual.limit and not usual_on_device:
            trouble, rest, samples = slow.explain(own_time, samples, usual, expected=usual.time)
            lost = int(sum(each.seconds for each in trouble) * 1e9)
            self._books.decide(Use.SLOW_STEPS, at_most=lost)
            window.add_slow(last.number, trouble)
            self._slow_lines += (each.stack.line for each in trouble if each.stack)
            if rest != Stage.TRAINING:
                stage, other = rest, max(own_time - usual.time - lost, 0)
                self._books.decide(Use.OTHER, at_most=other)
                window.evaluating += other * (rest == Stage.EVALUATION)
        else:
            usual.add_samples(samples)
            timed = list(chain.from_iterable((step.on_device,) if step.on_device else step.durations for step in steps))
            window.add_ordinary(timed[:: len(timed) // 8 + 1])
        window.add_samples(samples, stage)
        usual.add_time(own_time, len(durations))

    def _book_open_step(self) -> None:
        """A verdict reaches back to the last progress, so time is booked only once no verdict can claim it."""
        pauses = self._all_pauses()
        stalled = any(pause.use == Use.STALL for pause in self.hub.pauses.open())
        lag = 1.0 if stalled else min(self.hub.config.stall_timeout, 3600) + VERDICT_DELAY
        until = time.time_ns() - int(lag * 1e9)
        # By now the probes have handed over every pause that had ended in the round before.
        self._books.advance(max(until, self._settled_at) if len(pauses) > MAX_PAUSES else until, pauses)

    def _close_window(self, ends_startup: bool = False) -> None:
        window, hub = self._window, self.hub
        if window.is_empty and not ends_startup:
            return
        facts = merged(hub.roles.ask(Describer.describe_window, window.end))  # What they measure begins again here.
        if self._books.starting or ends_startup:
            facts[names.TIME_BY_USE] = [round(time / 1e9, 4) for time in self._books.totals.values()]
        has_news = not window.is_empty or facts.get(names.LOSS_STEPS)  # A short startup may have had no sample.
        if has_news and hub.identity.role != names.Role.LAUNCHER:
            attributes = {**window.attributes(hub.config.redact), **facts}
            hub.spans.emit(names.PROFILE_SPAN.name, None, window.start, window.end, attributes)
        self._window = WindowBuilder(window.end, self._windows_since)

    def describe_open_window(self) -> Note | None:
        window = self._window
        if window.is_empty:
            return None
        return Note(names.PROFILE_SPAN.name, window.start, window.end, window.attributes(self.hub.config.redact))

    def readings(self) -> list[Reading]:
        if self._books.starting and time.time_ns() - self._started < PUBLISHED_FROM:
            return []
        if self.hub.identity.role == names.Role.LAUNCHER:
            return []
        return [(names.TIME, ((names.TIME_USE, use),), time / 1e9) for use, time in self._books.totals.copy().items()]

    def describe_status(self) -> Attributes:
        totals = self._books.if_it_ended(time.time_ns(), self._all_pauses())
        return {names.TIME_BY_USE: [round(time / 1e9, 4) for time in totals.values()]}
