"""Whose fault a crash was, whether to retry, and the cure. `crashes.py` has found the rank that failed first.

The line is left out where it is not at fault, as for a failed GPU or a preemption, and for CUDA's errors, which come
late unless CUDA_LAUNCH_BLOCKING=1. A time limit is told from a preemption by SIGXCPU, or by SLURM_JOB_END_TIME.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from otel_torch._base import wording
from otel_torch._diagnosis.advice import endings as table
from otel_torch._diagnosis.advice import faults, mistakes
from otel_torch._diagnosis.advice.endings import Trouble
from otel_torch._diagnosis.finding import Finding
from otel_torch._diagnosis.model.endings import Ending
from otel_torch._diagnosis.model.estimate import ONCE
from otel_torch._diagnosis.model.job import Job
from otel_torch._diagnosis.model.stalls import Stall
from otel_torch._diagnosis.rules import exhaustion, learning
from otel_torch._schema import names
from otel_torch._schema.names import Fault, Pattern, StallKind, WaitsFor

# A scheduler may send its signal so long before the job's time is up.
_WARNED_AHEAD = 120.0
_SHELLS_SIGNAL = 128
_NOTICED_WITHIN = 0.05  # An error, after it was raised.
_MISTAKES_THAT_HANG = (Pattern.RAISED, Pattern.LOCKS, Pattern.EXIT)
_WAITS = {WaitsFor.DISK: Fault.DISK, WaitsFor.SOCKET_READ: Fault.NETWORK, WaitsFor.SOCKET_WRITE: Fault.NETWORK}


def of_failure(finding: Finding, job: Job, first: Sequence[Ending]) -> Finding:
    ending = first[0]
    trouble = _in_context(_trouble(ending), ending, job)
    if writer := _writer(ending, job) if trouble in (table.MISSING_FILE, table.BROKEN_FILE) else None:
        trouble = table.UNFINISHED_FILE
        finding = replace(finding, summary=f"{finding.summary} Rank {writer.process.rank} had not finished saving.")
    advice, message = trouble.advice, ending.said(names.EXCEPTION_MESSAGE) or ""
    if trouble == table.MISTAKE and (cure := mistakes.cure_of(ending.said(names.ERROR_TYPE), message)):
        advice = cure
    elif own := faults.suggestions(message, finding.summary):
        advice += f" The error itself says: {wording.sentence(own)}"
    if trouble == table.MISSING_FILE and len(job.ranks) > 1 and ending.process.steps:
        advice += " If another rank makes, moves or deletes it, let only one do that, between two barriers."
    finding = replace(finding, fault=trouble.fault, retry=trouble.retry, advice=advice)
    is_exact = ending.said(names.EXIT_LAUNCHES_BLOCK) and trouble.fault in (Fault.CODE, Fault.DATA, Fault.UNKNOWN)
    if not trouble.blames_the_line and not is_exact:
        finding = replace(finding, function=None, file=None, line=None)
    if trouble.fault == Fault.HARDWARE:
        hosts = (each.process.identity.get(names.HOST_NAME) for each in first if _trouble(each) == trouble)
        finding = replace(finding, hosts=tuple(sorted(set(filter(None, hosts)))) or None)
    if trouble.fault == Fault.PREEMPTION:
        finding = _with_lost_work(finding, job, trouble)
    if trouble in (table.KILLED, table.TIME_LIMIT):
        finding = _with_the_pause(finding, ending)
    if trouble.fault in (Fault.CODE, Fault.UNKNOWN) and ending.raised:
        finding = _with_the_nan(finding, job)
    return exhaustion.explained(finding, ending, trouble)


def of_hang(finding: Finding, hang: Stall) -> Finding:
    get = hang.span.attributes.get
    if hang.kind == StallKind.MISMATCH or get(names.STALL_PATTERN) in _MISTAKES_THAT_HANG:
        return replace(finding, fault=Fault.CODE, retry=False if hang.kind == StallKind.MISMATCH else None)
    is_the_network = get(names.STALL_PATTERN) == Pattern.NETWORK
    return replace(
        finding, fault=Fault.NETWORK if is_the_network else _WAITS.get(get(names.STALL_WAITS_FOR, ""), Fault.UNKNOWN)
    )


def _trouble(ending: Ending) -> Trouble:
    code, kind = ending.code or 0, ending.said(names.ERROR_TYPE)
    if ending.said(names.EXIT_SECONDARY):
        return table.LOST_PEER
    # Only the job has the class and the causes. Files of release 0.2 have the class's name and the message.
    recorded = faults.named(ending.said(names.EXIT_TROUBLE)) if ending.raised else None
    if recorded is not None and (kind != SystemExit.__name__ or recorded != table.UNKNOWN):
        return recorded
    if ending.raised and kind != SystemExit.__name__:
        return faults.of_error([faults.Error([kind or ""], ending.said(names.EXCEPTION_MESSAGE) or "")])
    if ending.lacked_memory:
        return table.HOST_MEMORY
    # A handler that exits by itself gives the code that a shell would.
    return faults.of_signal(-code if code < 0 else code - _SHELLS_SIGNAL) or (
        table.UNKNOWN if code > 0 else table.KILLED
    )


def _in_context(trouble: Trouble, ending: Ending, job: Job) -> Trouble:
    """What the error cannot say, and the rest of the run can."""
    time_left = ending.last_status.get(names.STATUS_TIME_LEFT, float("inf"))
    if trouble in (table.PREEMPTED, table.KILLED) and time_left < _WARNED_AHEAD:
        trouble = table.TIME_LIMIT
    if trouble == table.TIME_LIMIT and not job.saved_steps:
        return trouble._replace(retry=False)  # It would start from nothing, and get no further.
    if trouble == table.UNKNOWN and exhaustion.lacked_descriptors(ending):
        return table.DESCRIPTORS
    # The same code has worked on other batches.
    if ending.process.steps and trouble == table.BAD_INDEX:
        return trouble._replace(fault=Fault.DATA)
    if ending.process.steps and trouble == table.MISTAKE and ending.said(names.EXIT_IN_DATASET):
        return table.BAD_SAMPLE
    return trouble


def _writer(reader: Ending, job: Job) -> Ending | None:
    """Another rank whose save of this step, or of an earlier one, was not over when the read failed."""
    if reader.said(names.EXIT_IN_DATASET):
        return None
    for other in (each for each in job.endings if each is not reader and each.process.rank is not None):
        unfinished = (
            span
            for span in other.process.saves
            if (span.end - other.process.clock_offset) / 1e9 > reader.moment - _NOTICED_WITHIN
            and span.attributes.get(names.STEP_NUMBER, 0) <= reader.process.steps
        )
        if any(unfinished) or other.last_status.get(names.STATUS_SAVING):
            return other
    return None


def _with_the_pause(finding: Finding, ending: Ending) -> Finding:
    """The watchdog takes any call of the model for progress. An evaluation that never ends shows only here."""
    pause, process = ending.last_status.get(names.STATUS_LAST_STEP_AGE, 0.0), ending.process
    if pause < max(ONCE, process.table.seconds) or process.stalls or finding.file is None:
        return finding
    summary = f"{finding.summary} It had made no step for {wording.duration(pause)}, longer than it had trained."
    advice = f"Look for a loop around this line that cannot end, and give it a limit. Otherwise: {finding.advice}"
    return replace(finding, summary=summary, advice=advice)


def _with_the_nan(finding: Finding, job: Job) -> Finding:
    """An error right after the first NaN is that NaN's doing."""
    nan = next(learning.find_non_finite(job), None)
    if nan is None or job.steps - (nan.figures or {})["step"] > 1:
        return finding
    summary = f"{finding.summary} {nan.summary}"
    return replace(finding, summary=summary, advice=nan.advice, function=nan.function, file=nan.file, line=nan.line)


def _with_lost_work(finding: Finding, job: Job, trouble: Trouble) -> Finding:
    what = "reached its time limit" if trouble.name == table.TIME_LIMIT.name else "was preempted, or stopped"
    saved = job.saved_steps
    lost = max(job.steps - max(saved, default=0), 0)
    since = "since the last checkpoint" if saved else "with no checkpoint seen"
    work = f"{wording.counted(lost, 'step')} and {wording.duration(finding.seconds)}"
    summary = f"{finding.summary} The job {what}, and has lost {work} {since}."
    return replace(finding, summary=summary, figures={**(finding.figures or {}), "lost_steps": lost})
