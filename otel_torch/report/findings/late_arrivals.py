"""By how much a rank is late at the collectives of its usual step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import median
from typing import Any

from otel_torch._schema import names
from otel_torch.report import profile
from otel_torch.report.findings.lags import MIN_SHARE, against_others
from otel_torch.report.otlp import Span
from otel_torch.report.process import Process
from otel_torch.report.sample import Trace

# A few steps prove a large delay; a small one takes many. Each row: steps, delay, share of the step, share of steps.
_COMPUTE_EVIDENCE = ((3, 0.02, 0.25, 1.0), (8, 0.01, MIN_SHARE, 0.8))
# A step's children are capped, and ranks reach the cap at different operations.
_OPERATIONS_COMPARED = 80
# A completion is noted on another thread, which can run just after the caller has moved on.
_CALLBACK_NANOS = 10**6
_SAMPLED_SECONDS, _SAMPLED_STEPS = 3.0, 20  # With fewer, the samples say little of the usual step.
_MAY_WAIT = ("torch/autograd/", "torch/distributed/", "torch/nn/parallel/")
_SHOWS_WAITING = (names.Timing.COMPLETION, names.Timing.DEVICE)


def delays(ranks: Sequence[Process]) -> dict[Process, float]:
    """Seconds a step, for each rank that is late. Kept steps are the best evidence, and stack samples the weakest."""
    found = _in_kept_steps(ranks)
    if found is None:
        found = _from_metrics(ranks)
    return found or _from_samples(ranks)


def _in_kept_steps(ranks: Sequence[Process]) -> dict[Process, float] | None:
    """The typical delay of each rank that is late step after step, or None if too few steps were kept to say."""
    by_step: dict[int, dict[Process, Trace]] = {}
    for process in ranks:
        for trace in process.traces:
            if trace.step is not None and (number := trace.step.attributes[names.STEP_NUMBER]) > 1:
                by_step.setdefault(number, {})[process] = trace
    seen: dict[Process, list[tuple[float, float]]] = {}
    for traces in by_step.values():
        if not any(names.COMPILE_TRIGGER in span.attributes for t in traces.values() for span in t.spans.values()):
            for process, delay in _in_step(traces).items():
                step = traces[process].step
                seen.setdefault(process, []).append((delay, step.seconds if step else 0.0))
    if all(len(samples) < _COMPUTE_EVIDENCE[0][0] for samples in seen.values()):
        return None
    return {
        process: median(delay for delay, _ in samples)
        for process, samples in seen.items()
        if any(
            len(samples) >= needed
            and sum(delay >= max(least, share * step) for delay, step in samples) >= often * len(samples)
            for needed, least, share, often in _COMPUTE_EVIDENCE
        )
    }


def _in_step(traces: dict[Process, Trace]) -> dict[Process, float]:
    # Only ranks that issued the same operations do the same work: stages of a pipeline are not compared.
    peers: dict[tuple[Any, ...], dict[Process, list[Span]]] = {}
    for process, trace in traces.items():
        issued = [span for span in trace.spans.values() if names.COLLECTIVE_OP in span.attributes]
        issued = sorted(issued, key=lambda span: span.start)[:_OPERATIONS_COMPARED]
        if issued:
            peers.setdefault(tuple(span.attributes[names.COLLECTIVE_OP] for span in issued), {})[process] = issued
    late: dict[Process, float] = {}
    for operations, issued_by in peers.items():
        if all(s.attributes.get(names.COLLECTIVE_TIMING) in _SHOWS_WAITING for i in issued_by.values() for s in i):
            # The late rank is the one that does not have to wait.
            lags = against_others({process: -seconds for process, seconds in _waited(issued_by).items()})
            late |= {process: lag.excess for process, lag in lags.items()}
            continue
        began = {process: step.start for process in issued_by if (step := traces[process].step)}
        for index in range(len(operations)):
            arrivals = {process: (issued_by[process][index].start - start) / 1e9 for process, start in began.items()}
            for process, lag in against_others(arrivals).items():
                late[process] = max(lag.excess, late.get(process, -math.inf))
    return late


def _waited(issued_by: dict[Process, list[Span]]) -> dict[Process, float]:
    """Time in the collectives that block every rank. One that issues DDP's next bucket meanwhile is still computing."""
    waited = dict.fromkeys(issued_by, 0.0)
    busy_until = dict.fromkeys(issued_by, 0)
    for index in range(min(map(len, issued_by.values()))):
        for process, issued in issued_by.items():
            busy_until[process] = max(busy_until[process], issued[index].end)
        following = ((span, process) for process, issued in issued_by.items() for span in issued[index + 1 : index + 2])
        if all(span.start >= busy_until[process] - _CALLBACK_NANOS for span, process in following):
            for process, issued in issued_by.items():
                waited[process] += (busy_until[process] - issued[index].start) / 1e9
    return waited


def _from_samples(ranks: Sequence[Process]) -> dict[Process, float]:
    """For gloo without durations, where a delay at a step's very end, as in the optimizer, shifts no arrival in it.

    On a GPU the host waits wherever it reads a result, so its samples cannot tell waiting from working.
    """
    kinds = [{each.get(names.COLLECTIVE_OP) for each, _ in p.series(names.COLLECTIVE_OPERATIONS)} for p in ranks]
    alike = all(each == kinds[0] for each in kinds)
    timed = any(process.histogram(names.COLLECTIVE_DURATION).count for process in ranks)
    if timed or not alike or any(p.profile.seconds < _SAMPLED_SECONDS or p.steps < _SAMPLED_STEPS for p in ranks):
        return {}
    spans = (span for process in ranks for trace in process.traces for span in trace.spans.values())
    if {span.attributes.get(names.COLLECTIVE_BACKEND) for span in spans} - {None} != {"gloo"}:
        return {}
    usual = {process: profile.usual_step(process.profile.windows) or 0.0 for process in ranks}
    lags = against_others({process: usual[process] * _share_of_own_work(process) for process in ranks})
    _, least, _, _ = _COMPUTE_EVIDENCE[0]
    return {process: lag.excess for process, lag in lags.items() if lag.excess >= max(least, usual[process] / 2)}


def _share_of_own_work(process: Process) -> float:
    shares = profile.shares(process.profile.windows)
    return sum(share for stack, share in shares.items() if not any(part in stack[-1].file for part in _MAY_WAIT))


def _from_metrics(ranks: Sequence[Process]) -> dict[Process, float]:
    peers: dict[int, dict[Process, float]] = {}
    for process in ranks:
        timed = [
            histogram
            for attributes, histogram in process.series(names.COLLECTIVE_DURATION)
            if attributes.get(names.COLLECTIVE_TIMING) in _SHOWS_WAITING
        ]
        count, steps = sum(histogram.count for histogram in timed), process.histogram(names.STEP_DURATION).count - 1
        if steps >= _COMPUTE_EVIDENCE[-1][0] and count >= steps:
            # The longest of each is left out: it is usually the first, which waits for the slowest startup.
            waited = sum(histogram.total - histogram.longest for histogram in timed)
            peers.setdefault(round(math.log2(count / steps)), {})[process] = -waited / steps
    _, least, _, _ = _COMPUTE_EVIDENCE[0]
    return {
        process: lag.excess
        for waited_by in peers.values()
        for process, lag in against_others(waited_by).items()
        if lag.excess >= max(least, -lag.own)
    }
