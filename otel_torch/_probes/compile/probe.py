"""Works out, from Dynamo's callbacks, records and timed events, where each compile begins and ends."""

import time
from collections.abc import Callable, Iterable
from functools import partial

from otel_torch import _names as names
from otel_torch._probes.compile import describe
from otel_torch._probes.compile.spans import AUTOTUNING, DYNAMO, CompileSpans
from otel_torch._probes.compile.state import Compile, OpenRecord, PerThread
from otel_torch._signals.hub import Probe
from otel_torch._signals.timeline import Leaf
from otel_torch._torch import compile_facts as facts
from otel_torch._torch import dynamo


class CompileProbe(Probe):
    name = "compile"
    cost = "compiles are not shown and take no lease"

    def attach(self) -> None:
        self._spans = CompileSpans(self.hub)
        self._thread = PerThread()
        self.hub.metrics.sources.append(self._spans.active)
        dynamo.attach(self.patches, self.guard, self)

    def drain(self, thorough: bool) -> Iterable[Leaf]:
        self._spans.report_bursts(everything=thorough)
        return ()

    def record_opened(self, frame: facts.DynamoFrame | None) -> None:
        self.hub.wake()
        self._thread.records.append(OpenRecord(time.time_ns(), frame))

    def record_closed(self, record: facts.Record, error: BaseException | None) -> None:
        if not self._thread.records:  # It was opened before the plugin was switched on.
            return
        opened = self._thread.records.pop()
        compile, frame = opened.compile, opened.frame
        if compile is not None:
            outcome = describe.outcome(error, frame, compile.guarded, broke=bool(compile.breaks))
            if outcome == "eager_fallback" and error and (graph_break := facts.graph_break_of(error)):
                self._report_break(compile, graph_break)
            self._spans.end(compile, outcome, record, error)
        elif frame is not None and error is not None and self.guard.ok:
            # Torch gave up before the callback, as it does at the recompile limit.
            compile = Compile(DYNAMO, facts.compile_id(), opened.start, frame.subject)
            try:
                self._spans.begin(compile)
            finally:
                self._spans.leave(compile)
            limit = facts.is_recompile_limit(error)
            outcome = "recompile_limit" if limit else describe.outcome(error, frame, guarded=False, broke=False)
            self._spans.end(compile, outcome, record, error)

    def callback_entered(self, trigger: str, compile_id: str | None) -> dynamo.Exit | None:
        current = self._current()
        if trigger == AUTOTUNING and current is not None and current.event == dynamo.AUTOTUNE_EVENT:
            return None  # Torch 2.8 fires the callback inside the timed event.
        self.hub.wake()
        compile = Compile(trigger, compile_id, time.time_ns())
        opened = self._thread.records[-1] if self._thread.records else None
        recorded = opened is not None and opened.compile is None and (trigger == DYNAMO) == (opened.frame is not None)
        if opened is not None and recorded and trigger in (DYNAMO, "LAZY_BACKWARD"):
            # The span then has the extent of torch's own record, and ends when that is complete.
            compile.start, compile.subject = opened.start, opened.frame.subject if opened.frame else None
            self._enter(compile)
            opened.compile = compile
            return lambda error: self._leave(compile)
        self._enter(compile)
        return partial(self._leave_and_end, compile)

    def event_started(self, name: str, now: int, details: Callable[[], dynamo.EventDetails]) -> None:
        compile = self._current()
        if name in (dynamo.AUTOTUNE_EVENT, dynamo.CAPTURE_EVENT, dynamo.AOT_INDUCTOR_EVENT):
            self.hub.wake()
            self._enter(_compile_without_callback(name, now, details()))
        elif compile is None or compile.nested:
            return
        elif name.startswith(dynamo.ATTEMPT_EVENT):
            compile.attempts.append(now)
        elif dynamo.PHASE_EVENT.fullmatch(name):
            compile.guarded = compile.guarded or name == dynamo.GUARDS_EVENT
            self._spans.begin_phase(compile, name, now)

    def event_ended(self, name: str, now: int, error: BaseException | None) -> None:
        compile = self._current()
        if compile is None:
            return
        if name == compile.event:
            self._leave_and_end(compile, error)
        elif compile.phases and compile.phases[-1][0] == name:
            self._spans.end_phase(compile, now)

    def instant_event(self, name: str) -> None:
        if (compile := self._current()) and (match := dynamo.CACHE_EVENT.fullmatch(name)):
            compile.cache_events.add((match[1], match[2]))

    def graph_broke(self, graph_break: facts.GraphBreak) -> None:
        if compile := self._current():
            self._report_break(compile, graph_break)

    def _report_break(self, compile: Compile, graph_break: facts.GraphBreak) -> None:
        if not compile.nested and self._thread.is_new(compile, graph_break):
            self._spans.graph_break(compile, graph_break)

    def _current(self) -> Compile | None:
        # Our own stack: on torch 2.8 a nested compile wipes torch's.
        return self._thread.compiles[-1] if self._thread.compiles else None

    def _enter(self, compile: Compile) -> None:
        self._thread.compiles.append(compile)
        try:
            self._spans.begin(compile)
        except BaseException:
            self._leave(compile)
            raise

    def _leave(self, compile: Compile) -> None:
        self._spans.leave(compile)
        if compile in self._thread.compiles:
            self._thread.compiles.remove(compile)

    def _leave_and_end(self, compile: Compile, error: BaseException | None) -> None:
        self._leave(compile)
        self._spans.end(compile, "compiled" if error is None else "failed", facts.Record(), error)


def _compile_without_callback(event: str, now: int, details: dynamo.EventDetails) -> Compile:
    if event == dynamo.AUTOTUNE_EVENT:
        return Compile(AUTOTUNING, details.compile_id, now, event=event, kernel=details.kernel)
    if event == dynamo.AOT_INDUCTOR_EVENT:
        return Compile("AOT_INDUCTOR", None, now, event=event)
    subject, mode = facts.captured_subject(details.frame)
    return Compile(DYNAMO, details.compile_id, now, subject, event=event, attributes={names.COMPILE_MODE: mode})
