"""Takes in spans, and keeps those that the rules and the page need."""

from __future__ import annotations

from collections.abc import Iterable

from otel_torch._diagnosis.model.kept import Largest, TraceSample
from otel_torch._diagnosis.model.limits import Limits
from otel_torch._diagnosis.model.process import BOOKKEEPING, ROUTINE, STEP, Process, category
from otel_torch._diagnosis.model.telemetry import Span
from otel_torch._schema import names

_NOTABLE_STEPS = (names.Kept.SLOW, names.Kept.COMPILE)


class Intake:
    """For the processes of one job, or of all that a report reads."""

    def __init__(self, limits: Limits) -> None:
        self._sample = TraceSample[Process](limits.sampled_spans)
        self._landmarks = Largest[tuple[Process, Span]](limits.landmarks, lambda item: item[1].seconds)

    def add(self, process: Process, span: Span) -> bool:
        """False for a step that is not in the sample, whose children then need not be added."""
        kind = category(span)
        if not process.add_span(span, kind) or kind in BOOKKEEPING:
            return True
        if kind not in ROUTINE or span.attributes.get(names.STEP_KEPT_BECAUSE) in _NOTABLE_STEPS:
            self._landmarks.add((process, span))
        return self._sample.add(process, span) or kind != STEP

    def _hand_out(self) -> None:
        for process, trace in self._sample.finish():
            process.traces.append(trace)
        # The last steps are no part of the sample, which the rules take to be an even one.
        for process, span in (*self._landmarks, *self._sample.of_last_steps()):
            process.landmarks.append(span)


def hand_out(intakes: Iterable[Intake], processes: Iterable[Process]) -> None:
    """Gives each process its part of what has been kept so far."""
    for process in processes:
        process.traces, process.landmarks = [], []
    for intake in intakes:
        intake._hand_out()
