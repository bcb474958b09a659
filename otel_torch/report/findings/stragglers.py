"""The rank that the others wait for, and why.

Only durations measured on one rank are compared. No time is ever subtracted from another rank's, so clock skew
between hosts has no effect.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median, median_low
from typing import Any

from otel_torch import _names as names
from otel_torch.report import wording
from otel_torch.report.findings.finding import Finding
from otel_torch.report.findings.waits import INPUT_ADVICE
from otel_torch.report.otlp import Span
from otel_torch.report.process import Process
from otel_torch.report.recording import Job
from otel_torch.report.sample import Trace
from otel_torch.report.wording import duration

MIN_SECONDS = 0.25
MIN_SHARE = 0.1
# How many times the other ranks' time counts as more than noise.
MIN_RATIO = {"input": 1.25, "gc": 2.0, "compile": 1.5}
# A few steps prove a large delay; a small one takes many. Each row: steps, delay, share of the step, share of steps.
_COMPUTE_EVIDENCE = ((3, 0.02, 0.25, 1.0), (8, 0.01, MIN_SHARE, 0.8))
# A step's children are capped, and ranks reach the cap at different operations.
_OPERATIONS_COMPARED = 80
# A completion is noted on another thread, which can run just after the caller has moved on.
_CALLBACK_NANOS = 10**6
_SHOWS_WAITING = ("completion", "device")

_ADVICE = {
    "input": f"Check this rank's storage and the size of its samples. {INPUT_ADVICE}",
    "compile": "Give all ranks the same shapes, by padding or bucketing, and the same compile cache.",
    "gc": "Call gc.freeze() after set-up, or gc.disable() and gc.collect() at the same step on every rank.",
    "compute": "Look for work that only this rank does (logging, larger batches), and check its device for "
    "throttling or another process. If the delay follows the host from run to run, replace the host.",
}


@dataclass(frozen=True)
class _Lag:
    """The seconds that one rank spent on one cause in the whole job, and those of a typical other rank."""

    own: float
    others: float

    @property
    def excess(self) -> float:
        return self.own - self.others


def find(job: Job, stalls: Sequence[Finding]) -> Iterator[Finding]:
    ranks = job.ranks
    if len(ranks) < 2:
        return
    steps = max(job.steps - 1, 1)  # Step 1 is only the first update.
    busy = median_low(process.histogram(names.STEP_DURATION).total for process in ranks) or job.seconds
    floor = max(MIN_SECONDS, MIN_SHARE * busy)
    explained = dict.fromkeys(ranks, 0.0)
    compiling = _against_others({process: _compiling(process) for process in ranks})
    for cause, ratio in MIN_RATIO.items():
        lags = compiling if cause == "compile" else _against_others(_paused(cause, ranks, steps))
        for process, lag in lags.items():
            explained[process] += max(0.0, lag.excess)
        late = {
            process: lag
            for process, lag in lags.items()
            if lag.excess >= floor
            and lag.own >= ratio * lag.others
            and not _is_a_stall(process, cause, lag, stalls)
            # Compiling makes garbage, and the time to collect it is part of the compile.
            and not (cause == "gc" and compiling[process].excess >= lag.excess)
        }
        if late:
            worst = max(late, key=lambda process: late[process].excess)
            summary = _describe(cause, late[worst], steps if job.steps > 1 else None)
            yield _finding(cause, worst, list(late), summary, late[worst].excess)

    delays = _delays_in_kept_steps(ranks)
    if delays is None:
        delays = _delays_from_metrics(ranks)
    unexplained = {
        process: seconds
        for process, delay in delays.items()
        if (seconds := min(delay * steps, busy)) >= floor and explained[process] < seconds / 2
    }
    if unexplained:
        worst = max(unexplained, key=lambda process: unexplained[process])
        summary = f"computes {duration(delays[worst])} longer a step than the others, which wait for it"
        yield _finding("compute", worst, list(unexplained), summary, unexplained[worst])


def _paused(cause: str, ranks: Sequence[Process], steps: int) -> dict[Process, float]:
    """Each rank's time in the loader or the collector, scaled to the same amount of work.

    A rank that was killed has older totals than one that exited, or none.
    """
    metric, span = (names.DATALOADER_DURATION, "dataloader") if cause == "input" else (names.GC_DURATION, "gc")
    work = {process: process.histogram(names.STEP_DURATION).count - 1 for process in ranks}
    if max(work.values()) < 1:  # Inference, or a job that never got going.
        work = {process: process.histogram(names.DATALOADER_DURATION).count for process in ranks}
        steps = max(work.values())
    enough = max(1, max(work.values()) // 4)
    return {p: p.seconds_after_startup(metric, span) * steps / done for p, done in work.items() if done >= enough}


def _compiling(process: Process) -> float:
    # First compiles during startup take a different time on every rank, and are no sign of a straggler.
    log = process.compiles
    began = process.startup.end if process.startup and process.steps else math.inf
    first = log.first_compiles.since(began)[1] if log.first_compiles else 0.0
    return first + sum(group.seconds for group in log.recompiles.values())


def _is_a_stall(process: Process, cause: str, lag: _Lag, stalls: Sequence[Finding]) -> bool:
    return cause == "compile" and any(
        stall.cause == "compiling" and process.rank in (stall.ranks or ()) and stall.seconds >= lag.excess / 2
        for stall in stalls
    )


def _describe(cause: str, lag: _Lag, steps: int | None) -> str:
    if cause == "compile":
        return f"spends {duration(lag.own)} compiling during the run; the others {duration(lag.others)}"
    verb, what = ("waits", "for input") if cause == "input" else ("spends", "collecting garbage")
    own, others = duration(lag.own / (steps or 1)), duration(lag.others / (steps or 1))
    return f"{verb} {own}{' a step' if steps else ''} {what}; the others {others}"


def _finding(cause: str, worst: Process, late: list[Process], what: str, seconds: float) -> Finding:
    ranks = tuple(process.rank for process in late if process.rank is not None)
    host = worst.identity.get("host.name")
    also = [rank for rank in ranks if rank != worst.rank]
    summary = f"Rank {worst.rank} {what}." + (f" Also late for this reason: {wording.ranks(also)}." if also else "")
    evidence = f"Rank {worst.rank} runs on {host}" if host else None
    file, line = worst.input_line() if cause == "input" else (None, None)
    return Finding(
        "straggler", summary, seconds, _ADVICE[cause], worst.rank, ranks, cause, file=file, line=line, evidence=evidence
    )


def _against_others(values: dict[Process, float]) -> dict[Process, _Lag]:
    """Each value beside the low median of the rest."""
    if len(values) < 2:
        return {}
    ordered = sorted(values, key=lambda process: values[process])
    middle = (len(ordered) - 2) // 2
    return {
        process: _Lag(values[process], values[ordered[middle + (index <= middle)]])
        for index, process in enumerate(ordered)
    }


def _delays_in_kept_steps(ranks: Sequence[Process]) -> dict[Process, float] | None:
    """The typical delay of each rank that is late step after step, or None if too few steps were kept to say."""
    by_step: dict[int, dict[Process, Trace]] = {}
    for process in ranks:
        for trace in process.traces:
            if trace.step is not None and (number := trace.step.attributes[names.STEP_NUMBER]) > 1:
                by_step.setdefault(number, {})[process] = trace
    seen: dict[Process, list[tuple[float, float]]] = {}
    for traces in by_step.values():
        if not any(names.COMPILE_TRIGGER in span.attributes for t in traces.values() for span in t.spans.values()):
            for process, delay in _delays_in_step(traces).items():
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


def _delays_in_step(traces: dict[Process, Trace]) -> dict[Process, float]:
    # Only ranks that issued the same operations do the same work: stages of a pipeline are not compared.
    peers: dict[tuple[Any, ...], dict[Process, list[Span]]] = {}
    for process, trace in traces.items():
        issued = [span for span in trace.spans.values() if names.COLLECTIVE_OP in span.attributes]
        issued = sorted(issued, key=lambda span: span.start)[:_OPERATIONS_COMPARED]
        if issued:
            peers.setdefault(tuple(span.attributes[names.COLLECTIVE_OP] for span in issued), {})[process] = issued
    delays: dict[Process, float] = {}
    for operations, issued_by in peers.items():
        if all(s.attributes.get(names.COLLECTIVE_TIMING) in _SHOWS_WAITING for i in issued_by.values() for s in i):
            # The late rank is the one that does not have to wait.
            lags = _against_others({process: -seconds for process, seconds in _waited(issued_by).items()})
            delays |= {process: lag.excess for process, lag in lags.items()}
            continue
        began = {process: step.start for process in issued_by if (step := traces[process].step)}
        for index in range(len(operations)):
            arrivals = {process: (issued_by[process][index].start - start) / 1e9 for process, start in began.items()}
            for process, lag in _against_others(arrivals).items():
                delays[process] = max(lag.excess, delays.get(process, -math.inf))
    return delays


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


def _delays_from_metrics(ranks: Sequence[Process]) -> dict[Process, float]:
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
        for process, lag in _against_others(waited_by).items()
        if lag.excess >= max(least, -lag.own)
    }
