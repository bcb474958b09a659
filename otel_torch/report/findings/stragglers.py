"""The rank that the others wait for, and why.

Only durations measured on one rank are compared. No time is ever subtracted from another rank's, so clock skew
between hosts has no effect.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from statistics import median_low

from otel_torch._base import wording
from otel_torch._base.wording import duration
from otel_torch._schema import names
from otel_torch.report import profile
from otel_torch.report.findings import late_arrivals, slow_devices
from otel_torch.report.findings.finding import Finding
from otel_torch.report.findings.lags import MIN_SECONDS, MIN_SHARE, Lag, against_others
from otel_torch.report.findings.stalls import find as find_stalls
from otel_torch.report.findings.waits import INPUT_ADVICE
from otel_torch.report.process import Process
from otel_torch.report.recording import Job

# How many times the other ranks' time counts as more than noise.
MIN_RATIO = {"input": 1.25, "gc": 2.0, "compile": 1.5}

_ADVICE = {
    "input": f"Check this rank's storage and the size of its samples. {INPUT_ADVICE}",
    "compile": "Give all ranks the same shapes, by padding or bucketing, and the same compile cache.",
    "gc": "Call gc.freeze() after set-up, or gc.disable() and gc.collect() at the same step on every rank.",
    "compute": "Look for work that only this rank does (logging, larger batches), and check its device for "
    "throttling or another process. If the delay follows the host from run to run, replace the host.",
}


def find(job: Job, stalls: Sequence[Finding] | None = None) -> Iterator[Finding]:
    """One rank is late step after step, and the others wait for it.

    The cost is that rank's time beyond the median of the others, and must be 0.25 s and a tenth of the job's step
    time. `cause` is `input` if its DataLoader time a step is 1.25 times the others', `gc` if its garbage collection
    takes twice theirs, and `compile` if its compiles after startup take 1.5 times theirs. It is `compute` if none of
    these explains it, and the rank is late at the collectives of kept steps: by 20 ms and a quarter of the step in each
    of at least 3, or by 10 ms and a tenth in 80% of at least 8. Where gloo's collectives have no durations, half a step
    more outside the backward pass and the collectives counts too. It is `device`, with `OTEL_TORCH_DEVICE=1`, if its
    GPU takes a tenth of a step longer than the others' to reach the backward pass, and its host does not explain that.
    """
    ranks = job.ranks
    if len(ranks) < 2:
        return
    stalled = list(find_stalls(job)) if stalls is None else stalls
    steps = max(job.steps - 1, 1)  # Step 1 is only the first update.
    busy = median_low(process.histogram(names.STEP_DURATION).total for process in ranks) or job.seconds
    floor = max(MIN_SECONDS, MIN_SHARE * busy)
    explained = dict.fromkeys(ranks, 0.0)
    compiling = against_others({process: _compiling(process) for process in ranks})
    for cause, ratio in MIN_RATIO.items():
        lags = compiling if cause == "compile" else against_others(_paused(cause, ranks, steps))
        for process, lag in lags.items():
            explained[process] += max(0.0, lag.excess)
        late = {
            process: lag
            for process, lag in lags.items()
            if lag.excess >= floor
            and lag.own >= ratio * lag.others
            and not _is_a_stall(process, cause, lag, stalled)
            # Compiling makes garbage, and the time to collect it is part of the compile.
            and not (cause == "gc" and compiling[process].excess >= lag.excess)
        }
        if late:
            worst = max(late, key=lambda process: late[process].excess)
            summary = _describe(cause, late[worst], steps if job.steps > 1 else None)
            yield _finding(job, cause, worst, list(late), summary, late[worst].excess)

    if slow_device := slow_devices.slowest(job):
        yield slow_device
        for process in (process for process in ranks if process.rank in (slow_device.ranks or ())):
            explained[process] += slow_device.seconds

    delays = late_arrivals.delays(ranks)
    unexplained = {
        process: seconds
        for process, delay in delays.items()
        if (seconds := min(delay * steps, busy)) >= floor and explained[process] < seconds / 2
    }
    if unexplained:
        worst = max(unexplained, key=lambda process: unexplained[process])
        summary = f"computes {duration(delays[worst])} longer a step than the others, which wait for it"
        yield _finding(job, "compute", worst, list(unexplained), summary, unexplained[worst])


def _paused(cause: str, ranks: Sequence[Process], steps: int) -> dict[Process, float]:
    """Each rank's time in the loader or the collector, scaled to the same amount of work.

    A rank that was killed has older totals than one that exited, or none.
    """
    work = {process: process.histogram(names.STEP_DURATION).count - 1 for process in ranks}
    if max(work.values()) < 1:  # Inference, or a job that never got going.
        work = {process: process.histogram(names.DATALOADER_DURATION).count for process in ranks}
        steps = max(work.values())
    enough = max(1, max(work.values()) // 4)
    if cause == "gc":  # Startup's short collections have no spans to subtract, and outweigh a killed job's first steps.
        enough = max(enough, min(20, steps // 2))
    paused = {
        p: p.felt_input() if cause == "input" else p.seconds_after_startup(names.GC_DURATION, names.GC_SPAN.name)
        for p in ranks
    }
    return {process: paused[process] * steps / done for process, done in work.items() if done >= enough}


def _compiling(process: Process) -> float:
    # First compiles during startup take a different time on every rank, and are no sign of a straggler.
    log = process.compiles
    began = process.startup.end if process.startup and process.steps else math.inf
    first = log.first_compiles.since(began)[1] if log.first_compiles else 0.0
    return first + sum(group.seconds for group in log.recompiles.values())


def _is_a_stall(process: Process, cause: str, lag: Lag, stalled: Sequence[Finding]) -> bool:
    return cause == "compile" and any(
        stall.cause == names.StallKind.COMPILING
        and process.rank in (stall.ranks or ())
        and stall.seconds >= lag.excess / 2
        for stall in stalled
    )


def _describe(cause: str, lag: Lag, steps: int | None) -> str:
    if cause == "compile":
        return f"spends {duration(lag.own)} compiling during the run; the others {duration(lag.others)}"
    verb, what = ("waits", "for input") if cause == "input" else ("spends", "collecting garbage")
    own, others = duration(lag.own / (steps or 1)), duration(lag.others / (steps or 1))
    return f"{verb} {own}{' a step' if steps else ''} {what}; the others {others}"


def _finding(job: Job, cause: str, worst: Process, late: list[Process], what: str, seconds: float) -> Finding:
    ranks = tuple(process.rank for process in late if process.rank is not None)
    host = worst.identity.get(names.HOST_NAME)
    also = [rank for rank in ranks if rank != worst.rank]
    summary = f"Rank {worst.rank} {what}." + (f" Also late for this reason: {wording.ranks(also)}." if also else "")
    evidence = f"Rank {worst.rank} runs on {host}" if host else None
    file, line, where = _place(cause, worst, [process for process in job.ranks if process not in late])
    evidence = "\n".join(filter(None, (where, evidence))) or None
    return Finding(
        "straggler", summary, seconds, _ADVICE[cause], worst.rank, ranks, cause, file=file, line=line, evidence=evidence
    )


def _place(cause: str, worst: Process, peers: Sequence[Process]) -> tuple[str | None, int | None, str | None]:
    """The file and line at which the rank differs from its peers, and what shows it."""
    if cause == "input":
        file, line = worst.dataset_line()
        return *worst.input_line(), f"Its dataset spends most time at {file}:{line}" if file else None
    if cause == "compile" and worst.compiles.recompiles:
        example = max(worst.compiles.recompiles.values(), key=lambda group: group.seconds).example
        return example.attributes.get(names.CODE_FILE), example.attributes.get(names.CODE_LINE), None
    own = profile.lines_of_a_step(worst.profile.windows)
    theirs = profile.lines_of_a_step([window for peer in peers for window in peer.profile.windows])
    odd = max(own, key=lambda line: own[line] - theirs.get(line, 0.0), default=None)
    if odd is None or not theirs or own[odd] - theirs.get(odd, 0.0) < MIN_SHARE * sum(own.values()):
        return None, None, None
    place = profile.deeper_place(odd, profile.shares(worst.profile.windows).items())
    shows = f"This line takes {duration(own[odd])} a step there, and {duration(theirs.get(odd, 0.0))} on the others"
    return odd.file, odd.line, shows + (f"\nThe time lies in {place}" if place else "")
