"""Opens and closes one compile: its lease, its place in the OTel context, its span and its metrics."""

import time

from opentelemetry import context, trace
from opentelemetry.trace import SpanContext

from otel_torch import _names as names
from otel_torch._probes.compile import describe
from otel_torch._probes.compile.bursts import OWN_SPANS, Burst, Bursts
from otel_torch._probes.compile.state import Compile, Forward, Forwards
from otel_torch._signals.hub import Hub
from otel_torch._signals.metrics import Labels, Value
from otel_torch._signals.spans import is_suppressed
from otel_torch._text import MAX_NAME, clean, error_message
from otel_torch._torch import compile_facts as facts

DYNAMO = "DYNAMO"
AUTOTUNING = "TRITON_AUTOTUNING"
MAX_CHILDREN = 96
MAX_MESSAGE = 1024

_OUTER = context.create_key("otel_torch.compile")


class CompileSpans:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._forwards = Forwards()
        self._bursts = Bursts()
        self._open: dict[str, set[Compile]] = {}

    def begin(self, compile: Compile) -> None:
        hub = self._hub
        compile.lease = hub.activity.take_lease(hub.config.compile_lease, "compile", compile.compile_id or "")
        outer = context.get_value(_OUTER)
        if isinstance(outer, Compile) and not outer.ended:
            outer.suppressed.append(None)
            compile.nested = True
            return
        self._open.setdefault(compile.trigger, set()).add(compile)
        inside = context.set_value(_OUTER, compile)
        if not is_suppressed() and self._start_span(compile):
            inside = trace.set_span_in_context(compile.span, inside)
        compile.token = context.attach(inside)

    def leave(self, compile: Compile) -> None:
        """Runs in the frame that began the compile, because a context must be detached where it was attached."""
        compile.ended = True
        if compile.lease is not None:
            compile.lease.give_back()
        self._open.get(compile.trigger, set()).discard(compile)
        if compile.token is not None:
            context.detach(compile.token)

    def end(self, compile: Compile, outcome: str, record: facts.Record, error: BaseException | None) -> None:
        if compile.nested:
            return
        hub, now = self._hub, time.time_ns()
        restart_time = (compile.attempts[-1] - compile.attempts[0]) / 1e9 if compile.attempts else None
        self._count(compile, outcome, record, (now - compile.start) / 1e9, restart_time)
        if (burst := compile.burst) is not None:
            if burst.kernels > OWN_SPANS and error is None:
                burst.merge(compile.start, now, compile.kernel)
            elif burst.kernels > OWN_SPANS:
                compile.span = self._span(compile, burst.parent, None)
            burst.last_end, burst.tuning = now, False
        while compile.phases:
            self.end_phase(compile, now)
        failure = error if outcome == "failed" else None
        attributes = {
            names.COMPILE_OUTCOME: outcome,
            names.COMPILE_SUPPRESSED_COUNT: len(compile.suppressed),
            names.COMPILE_RESTART_COUNT: len(compile.attempts) - 1 if compile.attempts else None,
            names.COMPILE_TIME_BEFORE_RESTART: restart_time,
            names.COMPILE_CACHE: describe.cache_state(compile.cache_events),
            names.ERROR_TYPE: None if failure is None else type(failure).__qualname__,
            **describe.record_attributes(record, hub.config.redact),
        }
        message = None if failure is None else "" if hub.config.redact else error_message(failure, MAX_MESSAGE)
        hub.scopes.closed(compile.span.get_span_context(), now)
        hub.spans.end(compile.span, now, attributes, message)

    def begin_phase(self, compile: Compile, name: str, now: int) -> None:
        if parent := self._parent_of_child(compile):
            attributes = {names.COMPILE_PHASE: name, names.COMPILE_ID: compile.compile_id}
            span = self._hub.spans.start(name, parent, now, attributes)
            compile.phases.append((name, span))
            self._hub.scopes.opened(span.get_span_context(), now)

    def end_phase(self, compile: Compile, now: int) -> None:
        _, span = compile.phases.pop()
        self._hub.scopes.closed(span.get_span_context(), now)
        self._hub.spans.end(span, now)

    def graph_break(self, compile: Compile, graph_break: facts.GraphBreak) -> None:
        attributes = describe.break_attributes(graph_break, self._hub.config.redact)
        self._hub.metrics.add(names.GRAPH_BREAKS, 1, _function_label(attributes.get(names.CODE_FUNCTION)))
        if self._parent_of_child(compile):
            now, attributes[names.COMPILE_ID] = time.time_ns(), compile.compile_id
            self._hub.spans.emit("graph_break", compile.span.get_span_context(), now, now, attributes)

    def report_bursts(self, everything: bool) -> None:
        for burst in self._bursts.take_finished(time.time_ns(), everything):
            forward = self._forwards.find(None, burst.compile_id)
            merged = Compile(AUTOTUNING, burst.compile_id, burst.merged_start, forward.subject if forward else None)
            merged.attributes = {
                names.COMPILE_OUTCOME: "compiled",
                names.COMPILE_SUPPRESSED_COUNT: 0,
                names.COMPILE_KERNEL_COUNT: burst.merged,
                names.COMPILE_KERNELS: [kernel for _, kernel in burst.slowest] or None,
            }
            self._hub.spans.end(self._span(merged, burst.parent, forward.context if forward else None), burst.last_end)

    def active(self) -> list[tuple[names.Metric, Labels, Value]]:
        return [
            (names.COMPILE_ACTIVE, ((names.COMPILE_TRIGGER, trigger),), len(compiles))
            for trigger, compiles in self._open.copy().items()
        ]

    def _start_span(self, compile: Compile) -> bool:
        hub, key = self._hub, facts.compile_key()
        forward = None if compile.trigger == DYNAMO else self._forwards.find(key, compile.compile_id)
        compile.subject = compile.subject or (forward.subject if forward else None)
        burst: Burst | None = None
        if compile.trigger == AUTOTUNING:
            burst = compile.burst = self._bursts.kernel_began(compile.compile_id, compile.start)
            compile.attributes[names.COMPILE_KERNEL_COUNT] = 1
            compile.attributes[names.COMPILE_KERNELS] = [compile.kernel] if compile.kernel else None
            if burst.kernels > OWN_SPANS:
                return False
        current = trace.get_current_span().get_span_context()
        parent, step = hub.timeline.place_compile(current if current.is_valid else None)
        if burst is not None:
            burst.parent = parent
        compile.span = self._span(compile, parent, forward.context if forward else None, step)
        span_context = compile.span.get_span_context()
        hub.scopes.opened(span_context, compile.start)
        if compile.trigger == DYNAMO and compile.compile_id:
            self._forwards.add(key, compile.compile_id, Forward(compile.subject, span_context))
        return span_context.is_valid

    def _span(self, compile: Compile, parent: SpanContext | None, *links: SpanContext | None) -> trace.Span:
        name = compile.trigger.lower() + (f" {compile.subject.line.function}" if compile.subject else "")
        attributes = {
            names.COMPILE_ID: compile.compile_id,
            names.COMPILE_TRIGGER: compile.trigger,
            **describe.subject_attributes(compile.subject),
            **compile.attributes,
        }
        return self._hub.spans.start(name, parent, compile.start, attributes, links)

    def _parent_of_child(self, compile: Compile) -> SpanContext | None:
        if self._hub.config.detail == "basic" or not compile.span.is_recording():
            return None
        compile.children += 1
        if compile.children > MAX_CHILDREN:
            self._hub.metrics.drop("compile_children")
            return None
        return (compile.phases[-1][1] if compile.phases else compile.span).get_span_context()

    def _count(
        self, compile: Compile, outcome: str, record: facts.Record, seconds: float, restart_time: float | None
    ) -> None:
        metrics = self._hub.metrics
        labels = ((names.COMPILE_TRIGGER, compile.trigger), (names.COMPILE_OUTCOME, outcome))
        metrics.observe(names.COMPILE_DURATION, [seconds], labels)
        function = _function_label(compile.subject.line.function if compile.subject else None)
        if record.recompile_reason and outcome != "recompile_limit":
            metrics.add(names.RECOMPILES, 1, function)
        if restart_time:
            metrics.add(names.RESTART_TIME, restart_time, function)


def _function_label(function: str | None) -> Labels:
    return ((names.CODE_FUNCTION, clean(function or "unknown", MAX_NAME)),)
