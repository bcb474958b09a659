"""Every second of a job, booked to one use, from the books that its processes kept."""

from __future__ import annotations

from collections.abc import Sequence

from otel_torch._schema import names
from otel_torch._schema.names import Use
from otel_torch.report.findings import stalls
from otel_torch.report.job import Job
from otel_torch.report.process import Process

Books = dict[str, float]
# A rank that ended with fewer steps than this share of the job's cannot speak for the job.
_NEARLY_ALL_STEPS = 0.9


def time_by_use(job: Job) -> Books:
    stalled = stalls.seconds_stalled(job)
    complete = [process for process in job.processes if process.steps >= _NEARLY_ALL_STEPS * job.steps]
    return combine(job.seconds, [process.books or _estimate(process) for process in complete], stalled)


def combine(seconds: float, ranks: Sequence[Books], stalled: float = 0.0) -> Books:
    """A job trains only while all of its ranks do. A rank that waits for another cannot know why, and that one does.

    So the job has the least productive and startup time of any rank, and the most of each kind of pause. Each use
    gets what it claims of the time that is still left.
    """

    def each(use: str) -> list[float]:
        return [max(books.get(use, 0.0), 0.0) for books in ranks] or [0.0]

    claims = {Use.PRODUCTIVE: min(each(Use.PRODUCTIVE)), Use.STARTUP: min(each(Use.STARTUP))}
    claims |= {use: max(each(use)) for use in names.PRECEDENCE if use != Use.SLOW_STEPS}
    # A process that is killed in a stall has not booked its last moments.
    claims[Use.STALL] = max(claims[Use.STALL], stalled)
    # Waiting for another rank's pause makes a step slow too, so these get only what the pauses leave.
    claims |= {Use.OTHER: min(each(Use.OTHER)), Use.SLOW_STEPS: max(each(Use.SLOW_STEPS))}
    later_start = max(each(Use.STARTUP)) - claims[Use.STARTUP]
    booked, left = dict.fromkeys(names.USES, 0.0), max(seconds, 0.0)
    for use, claim in (*claims.items(), (Use.STARTUP, later_start), (Use.OTHER, left)):
        taken = min(claim, left)
        booked[use] += taken
        left -= taken
    return booked


def _estimate(process: Process) -> Books:
    """For a process that kept no books: one of release 0.1, or one whose ledger probe was off."""
    began = process.startup.end if process.startup else process.start
    log, steps = process.compiles, process.histogram(names.STEP_DURATION)
    compiling, loading = log.seconds_since(0), process.histogram(names.DATALOADER_DURATION).total
    in_steps = log.seconds_since(began) + process.seconds_after_startup(
        names.DATALOADER_DURATION, names.DATALOADER_SPAN.name
    )
    stalled = sum(span.seconds for span in process.spans(names.RECOVERED_SPAN))
    startup = (began - process.start) / 1e9 if process.steps else (process.end - process.start) / 1e9
    in_startup = compiling + loading - (in_steps if process.steps else 0.0)
    return {
        Use.PRODUCTIVE: steps.total - in_steps - stalled,
        Use.STARTUP: startup - in_startup,
        Use.COMPILE: compiling,
        Use.INPUT: loading,
    }
