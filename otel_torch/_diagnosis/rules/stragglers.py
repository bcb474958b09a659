"""The ranks that the others wait for, and why. The baseline is the other ranks' own work."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median_low

from otel_torch._base import wording
from otel_torch._base.wording import duration
from otel_torch._diagnosis.advice import lost_time
from otel_torch._diagnosis.finding import Finding
from otel_torch._diagnosis.model.estimate import DRIFT, EXCESSIVE, Estimate, excess, is_worth_a_finding
from otel_torch._diagnosis.model.job import Job
from otel_torch._diagnosis.model.lateness import SHOWS_WAITING, others
from otel_torch._diagnosis.model.process import WARMUP_STEPS, Process
from otel_torch._diagnosis.model.profile import together
from otel_torch._diagnosis.model.table import Table, by_line, largest_gain, place_in, total
from otel_torch._diagnosis.rules import host, slow_devices
from otel_torch._schema import names

_SLOW_HOST = (
    "check its device for throttling or another process. If the delay follows the host from run to run, "
    "replace the host."
)
_ADVICE = {
    "input": f"Check this rank's storage and the size of its samples. {lost_time.INPUT}",
    "compile": "Give all ranks the same shapes, by padding or bucketing, and the same compile cache.",
    "gc": "Call gc.freeze() after set-up, or gc.disable() and gc.collect() at the same step on every rank.",
    "compute": f"Look for work that only this rank does, such as logging, or else {_SLOW_HOST}",
}

_LATE = EXCESSIVE._replace(seconds=0.25)  # Ranks are timed exactly, so a short run will do.

Costs = dict[Process, Estimate]


def find(job: Job) -> Iterator[Finding]:
    """One rank is late step after step, and the others wait for it.

    The cost is that rank's time beyond the median of the others, and must be *excessive*. `cause` is `input`, `gc` or
    `compile` if that explains it, and else `compute`, with the line at which the rank differs from the others. It is
    `device`, with `OTEL_TORCH_DEVICE=1`, if its GPU is late for the backward pass, and its host is not.

    A quarter of a second is enough here. In a short run, a small delay needs `OTEL_TORCH_DETAIL=full` to show.
    """
    if len(job.ranks) < 2:
        return
    explained: dict[Process, float] = defaultdict(float)
    compiling = {process: _compiling(process) for process in job.ranks}
    for cause, paused in (("input", _paused("input", job)), ("gc", _paused("gc", job)), ("compile", compiling)):
        costs = _beyond_the_others(paused)
        for process, cost in costs.items():
            explained[process] += max(cost.value, 0.0)
        if cause == "gc":  # Compiling makes garbage, and the time to collect it is part of the compile.
            compiled = _beyond_the_others(compiling)
            costs = {process: cost for process, cost in costs.items() if compiled[process].value < cost.value}
        if cause == "compile":
            costs = {process: cost for process, cost in costs.items() if not _stalled_compiling(job, process, cost)}
        if late := _worth_a_finding(job, costs):
            worst = next(iter(late))
            yield _finding(job, cause, late, _describe(cause, paused[worst], paused[others(paused)[worst]], job))
    if slow_device := slow_devices.slowest(job):
        yield slow_device
        for process in (process for process in job.ranks if process.rank in (slow_device.ranks or ())):
            explained[process] += slow_device.seconds
    yield from _computing(job, explained)


def find_imbalance(job: Job) -> Iterator[Finding]:
    """The ranks wait for each other's uneven work, and no one rank is at fault.

    Either the late rank changes from step to step, or one stage of a pipeline has more of the model's work than the
    others. The cost is the time waited for that, and must be *excessive*. The line is the one with most of the work.
    """
    if len(job.ranks) < 2:
        return
    table, each_step = together([process.table for process in job.ranks]), job.lateness.changing
    cost = each_step * _steps(job)
    # On a busy machine the ranks take turns to wait for a core.
    queued = table.estimate(total(table.usual_rows).queued).value / len(job.ranks)
    if is_worth_a_finding(excess(cost, Estimate(queued)), _busy(job), EXCESSIVE):
        work = table.own_rows
        yield Finding(
            "imbalance",
            f"The ranks' work is uneven: each waits {duration(each_step.rounded())} a step for whichever is last.",
            cost.rounded(_busy(job)),
            lost_time.UNEVEN_BATCHES,
            ranks=_numbers(job.ranks),
            evidence="This is the line with most of the work" if work else None,
        ).at(next(iter(by_line(work)), None))


def _steps(job: Job) -> int:
    return max(job.steps - 1, 1)  # Step 1 is only the first update.


def _busy(job: Job) -> float:
    return median_low(process.run_seconds for process in job.ranks) or job.seconds


def _numbers(processes: Sequence[Process]) -> tuple[int, ...]:
    return tuple(sorted(process.rank for process in processes if process.rank is not None))


def _beyond_the_others(seconds: dict[Process, float]) -> Costs:
    return {
        process: excess(Estimate(seconds[process]), Estimate(seconds[other], DRIFT * seconds[other]))
        for process, other in others(seconds).items()
    }


def _worth_a_finding(job: Job, costs: Costs) -> Costs:
    """The costliest first."""
    busy = _busy(job)
    worth = ((p, cost) for p, cost in costs.items() if is_worth_a_finding(cost, busy, _LATE, among=len(job.ranks)))
    return dict(sorted(worth, key=lambda pair: (-pair[1].value, pair[0].rank)))


def _paused(cause: str, job: Job) -> dict[Process, float]:
    """Each rank's time in the loader or the collector, scaled to the same amount of work.

    A rank that was killed has older totals than one that exited, or none.
    """
    work, steps = {process: process.histogram(names.STEP_DURATION).count - 1 for process in job.ranks}, _steps(job)
    if max(work.values()) < 1:  # Inference, or a job that never got going.
        work = {process: process.histogram(names.DATALOADER_DURATION).count for process in job.ranks}
        steps = max(work.values())
    enough = max(1, max(work.values()) // 4)
    if cause == "gc":  # Startup's short collections have no spans to subtract, and outweigh a killed job's first steps.
        enough = max(enough, min(2 * WARMUP_STEPS, steps // 2))
    if any(process.startup for process in job.ranks):  # Totals alone do not say how much of them was startup's.
        work = {process: done for process, done in work.items() if process.startup}
    elif cause == "gc":
        work = {p: done for p, done in work.items() if p.run_seconds > p.books.get(names.Use.STARTUP, 0.0)}
    paused = {
        p: p.felt_input() if cause == "input" else p.seconds_after_startup(names.GC_DURATION, names.GC_SPAN.name)
        for p in job.ranks
    }
    return {process: paused[process] * steps / done for process, done in work.items() if done >= enough}


def _compiling(process: Process) -> float:
    # First compiles during startup take a different time on every rank, and are no sign of a straggler.
    log = process.compiles
    began = process.startup.end if process.startup and process.steps else math.inf
    first = log.first_compiles.since(began)[1] if log.first_compiles else 0.0
    return first + sum(group.seconds for group in log.recompiles.values())


def _stalled_compiling(job: Job, process: Process, cost: Estimate) -> bool:
    stalls = (stall for stall in job.stalls if stall.kind == names.StallKind.COMPILING and not stall.expected)
    return sum(stall.seconds for stall in stalls if process.rank in stall.culprits) >= cost.value / 2


def _describe(cause: str, own: float, theirs: float, job: Job) -> str:
    if cause == "compile":
        return f"spends {duration(own)} compiling during the run; the others {duration(theirs)}"
    verb, what = ("waits", "for input") if cause == "input" else ("spends", "collecting garbage")
    each = " a step" * (job.steps > 1)
    return f"{verb} {duration(own / _steps(job))}{each} {what}; the others {duration(theirs / _steps(job))}"


def _computing(job: Job, explained: dict[Process, float]) -> Iterator[Finding]:
    """Kept steps are the most exact evidence. Samples need no collective to be timed, and metrics no spans."""
    in_kept_steps = {process: delay * _steps(job) for process, delay in job.lateness.steady.items()}
    sampled = _by_samples(job)
    for costs in (in_kept_steps, sampled) if in_kept_steps or sampled else (_by_metrics(job),):
        if late := _worth_a_finding(job, {p: cost for p, cost in costs.items() if explained[p] < cost.value / 2}):
            worst, cost = next(iter(late.items()))
            longer = f"{duration((cost * (1 / _steps(job))).rounded())} longer{' a step' * (job.steps > 1)}"
            finding = _finding(job, "compute", late, f"computes {longer} than the others, which wait for it")
            # A host that waits for its device now and then may have been ahead of it.
            yield host.with_any_doubt(finding, worst) if worst.table.waiting_share.least() > 0 else finding
            return


def _by_samples(job: Job) -> Costs:
    tables = {process: process.table for process in job.ranks if process.table.usual_rows}
    costs = {}
    for process, other in others({process: -table.waiting_share.value for process, table in tables.items()}).items():
        table = tables[process]
        queued = table.usual_share(total(table.usual_rows).queued).value
        share = excess(excess(tables[other].waiting_share, table.waiting_share), Estimate(0.0, DRIFT * queued))
        if process.is_on_gpu:
            share = min(share, excess(_hosts_own(table), _hosts_own(tables[other])), key=lambda each: each.value)
        if tables[other].recurs(tables[other].where(lambda row: row.is_in_usual_step and row.waits)):
            costs[process] = share * table.time(table.usual_rows).value
    return costs


def _hosts_own(table: Table) -> Estimate:
    """The share that cannot be a hidden wait for the device. Any launch of a kernel can, once the queue is full."""
    rows = table.own_rows.items()
    return table.usual_share(
        sum(spent.blocked if row.part in names.MODEL_PARTS else spent.seconds for row, spent in rows)
    )


def _by_metrics(job: Job) -> Costs:
    peers: dict[int, dict[Process, float]] = defaultdict(dict)
    for process in job.ranks:
        series = process.series(names.COLLECTIVE_DURATION)
        timed = [histogram for labels, histogram in series if labels.get(names.COLLECTIVE_TIMING) in SHOWS_WAITING]
        count, steps = sum(histogram.count for histogram in timed), process.histogram(names.STEP_DURATION).count - 1
        if count >= steps >= WARMUP_STEPS:
            # The longest of each is left out: it is usually the first, which waits for the slowest startup.
            waited = sum(histogram.total - histogram.longest for histogram in timed)
            # Collectives may overlap, as DDP's buckets do, but no rank waits for longer than it runs.
            peers[round(math.log2(count / steps))][process] = -min(waited, process.run_seconds) / steps * _steps(job)
    return {process: cost for waited in peers.values() for process, cost in _beyond_the_others(waited).items()}


def _finding(job: Job, cause: str, late: Costs, what: str) -> Finding:
    (worst, cost), ranks = next(iter(late.items())), _numbers(list(late))
    also = [rank for rank in ranks if rank != worst.rank]
    summary = f"Rank {worst.rank} {what}." + (f" Also late for this reason: {wording.ranks(also)}." if also else "")
    seconds = cost.rounded(_busy(job)) if cause == "compute" else min(cost.value, job.seconds)
    finding = _placed(Finding("straggler", summary, seconds, _ADVICE[cause], worst.rank, ranks, cause), job, late)
    machine = worst.identity.get(names.HOST_NAME)
    notes = filter(None, (finding.evidence, machine and f"Rank {worst.rank} runs on {machine}"))
    return replace(finding, evidence="\n".join(notes) or None)


def _placed(finding: Finding, job: Job, late: Costs) -> Finding:
    """With the line at which the rank differs from its peers, and what shows it."""
    worst = next(iter(late))
    if finding.cause == "input":
        (file, line), dataset = worst.input_line(), worst.dataset_line()
        evidence = f"Its dataset spends most time at {dataset[0]}:{dataset[1]}" if dataset[0] else None
        return replace(finding, file=file, line=line, evidence=evidence)
    if finding.cause == "compile" and worst.compiles.recompiles:
        get = max(worst.compiles.recompiles.values(), key=lambda group: group.seconds).example.attributes.get
        return replace(finding, file=get(names.CODE_FILE), line=get(names.CODE_LINE))
    if finding.cause == "gc":
        return finding.at(next(iter(by_line(worst.table.where(lambda row: row.is_called_collection))), None))
    peers = together([process.table for process in job.ranks if process not in late])
    gain = largest_gain(worst.table, peers)
    if gain is None or gain.share.least() <= 0:
        return finding
    notes = [f"This line takes {duration(gain.after)} a step there, and {duration(gain.before)} on the others"]
    notes = notes * bool(gain.after) + [f"The time lies in {place}" for place in filter(None, [place_in(gain.rows)])]
    finding = replace(finding.at(gain.line), evidence="\n".join(notes))
    if max(gain.rows, key=gain.rows.__getitem__).part not in names.MODEL_PARTS:
        return finding
    if job.is_a_pipeline:
        summary = f"The pipeline's stages are uneven. {finding.summary}"
        return replace(finding, kind="imbalance", cause=None, summary=summary, advice=lost_time.UNEVEN_STAGES)
    return replace(finding, advice=f"{lost_time.UNEVEN_BATCHES} If they have that, {_SLOW_HOST}")
