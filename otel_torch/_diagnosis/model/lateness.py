"""By how much the ranks are late for each other, in the steps that were kept as traces.

Only durations measured on one rank are compared, so clocks that differ have no effect.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import Any, NamedTuple, TypeVar

from otel_torch._diagnosis.model.estimate import Estimate
from otel_torch._diagnosis.model.kept import Trace
from otel_torch._diagnosis.model.process import Process
from otel_torch._diagnosis.model.telemetry import Span
from otel_torch._schema import names

K = TypeVar("K")

SHOWS_WAITING = (names.Timing.COMPLETION, names.Timing.DEVICE)
_BLOCKING = ("gloo", "mpi", None)
# A step's children are capped, and ranks reach the cap at different operations.
_OPERATIONS_COMPARED = 80
# A completion is noted on another thread, which can run just after the caller has moved on.
_CALLBACK_NANOS = 10**6

# When each of some ranks that do the same work was done with it, in seconds from any one moment.
Arrivals = dict[Process, float]


class Lateness(NamedTuple):
    """In seconds a step."""

    steady: dict[Process, Estimate]  # Beyond the median of the others.
    changing: Estimate  # What the mean rank waits for whichever is last, beyond what the steady part explains.


def others(values: dict[K, float]) -> dict[K, K]:
    """For each key, the one that has the low median of the rest."""
    ordered, middle = sorted(values, key=values.__getitem__), (len(values) - 2) // 2
    return {key: ordered[middle + (index <= middle)] for index, key in enumerate(ordered) if middle >= 0}


def of(ranks: Sequence[Process]) -> Lateness:
    kept = _ordinary_steps(ranks)
    steps = [arrivals for traces in kept for arrivals in _arrivals(traces) if len(arrivals) > 1]
    lags: dict[Process, list[float]] = defaultdict(list)
    offsets: dict[Process, list[float]] = defaultdict(list)
    for arrivals in steps:
        mean = fmean(arrivals.values())
        for process, other in others(arrivals).items():
            lags[process].append(arrivals[process] - arrivals[other])
            offsets[process].append(arrivals[process] - mean)
    doubt = _beyond_the_mean_step(kept)
    steady = {process: _mean(values, doubt) for process, values in lags.items() if len(values) > 2}
    usual = {process: fmean(values) for process, values in offsets.items()}
    waits = [_wait(arrivals) - _wait({process: usual[process] for process in arrivals}) for arrivals in steps]
    return Lateness(steady, _mean(waits, doubt) if len(waits) > 2 else Estimate(0.0))


def _beyond_the_mean_step(kept: Sequence[dict[Process, Trace]]) -> float:
    """Most kept steps of a short run are its first. What they took longer than the rest may be all of the lateness."""
    mean_step = {
        process: process.run_seconds / (count - 1)
        for process in set().union(*kept)
        if (count := process.histogram(names.STEP_DURATION).count) > 1
    }
    longer = [
        trace.step.seconds - mean_step[process]
        for traces in kept
        for process, trace in traces.items()
        if trace.step and process in mean_step
    ]
    return max(fmean(longer), 0.0) if longer else 0.0


def _mean(values: Sequence[float], doubt: float) -> Estimate:
    mean = Estimate.mean_of(values)
    return Estimate(mean.value, math.hypot(mean.error, doubt))


def _wait(arrivals: Arrivals) -> float:
    return max(arrivals.values()) - fmean(arrivals.values())


def _ordinary_steps(ranks: Sequence[Process]) -> list[dict[Process, Trace]]:
    """Without those that were kept for being slow, which are no fair sample, and those that were slow by chance."""
    by_number: dict[int, dict[Process, Trace]] = defaultdict(dict)
    lengths: dict[int, float] = defaultdict(float)
    odd = {0, 1}  # Step 1 is only the first update.
    for process in ranks:
        odd.update(step.number for step in process.profile.slow_steps if step.stack)
        for trace in (trace for trace in process.traces if trace.step is not None):
            assert trace.step is not None
            number = trace.step.attributes[names.STEP_NUMBER]
            by_number[number][process], lengths[number] = trace, max(lengths[number], trace.step.seconds)
            compiles = any(names.COMPILE_TRIGGER in span.attributes for span in trace.spans.values())
            if compiles or trace.step.attributes[names.STEP_KEPT_BECAUSE] == names.Kept.SLOW:
                odd.add(number)
    fair = sorted(by_number.keys() - odd)
    longest = names.SLOW_FACTOR * median([lengths[number] for number in fair] or [0])
    return [by_number[number] for number in fair if lengths[number] <= longest]


def _arrivals(traces: dict[Process, Trace]) -> Iterator[Arrivals]:
    # Only ranks that issued the same operations do the same work: stages of a pipeline are not compared.
    peers: dict[tuple[Any, ...], dict[Process, list[Span]]] = defaultdict(dict)
    for process, trace in traces.items():
        issued = [span for span in trace.spans.values() if names.COLLECTIVE_OP in span.attributes]
        if issued := sorted(issued, key=lambda span: span.start)[:_OPERATIONS_COMPARED]:
            peers[tuple([span.attributes[names.COLLECTIVE_OP] for span in issued])][process] = issued
    for operations, issued_by in peers.items():
        if all(s.attributes.get(names.COLLECTIVE_TIMING) in SHOWS_WAITING for i in issued_by.values() for s in i):
            # The late rank is the one that does not have to wait.
            yield {process: -seconds for process, seconds in _waited(issued_by).items()}
        # Where collectives only queue, the healthy rank waits at any later line, and looks as late as the slow one.
        elif all(s.attributes.get(names.COLLECTIVE_BACKEND) in _BLOCKING for i in issued_by.values() for s in i):
            began = {process: step.start for process in issued_by if (step := traces[process].step)}
            at_each = ({p: (issued_by[p][n].start - began[p]) / 1e9 for p in began} for n in range(len(operations)))
            yield max(at_each, key=_wait)


def _waited(issued_by: dict[Process, list[Span]]) -> dict[Process, float]:
    """Time in the collectives that block every rank. One that issues DDP's next bucket meanwhile is still computing."""
    overlapped = set()  # The places of those during which some rank issued its next.
    for issued in issued_by.values():
        busy_until = 0
        for index, span in enumerate(issued):
            if span.start < busy_until - _CALLBACK_NANOS:
                overlapped.add(index - 1)
            if span.end > busy_until:
                busy_until = span.end
    waited = {}
    for process, issued in issued_by.items():
        busy_until, seconds = 0, 0.0
        for index, span in enumerate(issued):
            if span.end > busy_until:
                busy_until = span.end
            if index not in overlapped:
                seconds += (busy_until - span.start) / 1e9
        waited[process] = seconds
    return waited
