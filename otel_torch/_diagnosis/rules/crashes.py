"""The rank that failed first in each attempt."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterator, Sequence
from dataclasses import replace

from otel_torch._base import wording
from otel_torch._diagnosis.advice.stall_advice import UNMATCHED_TRANSFER
from otel_torch._diagnosis.finding import Finding
from otel_torch._diagnosis.model.endings import Ending, failures
from otel_torch._diagnosis.model.estimate import ONCE
from otel_torch._diagnosis.model.job import Job
from otel_torch._diagnosis.model.stalls import Stall
from otel_torch._diagnosis.model.telemetry import Span
from otel_torch._diagnosis.rules import blame
from otel_torch._schema import names
from otel_torch._schema.names import Fault

EXCEPTION, KILLED, OUT_OF_MEMORY = "exception", "killed", "out_of_memory"

_IN_A_TRANSFER = re.compile(r'distributed_c10d\.py", line \d+, in (send|recv)')
_SEE_THE_STALL = "The job hung before it ended. The stall finding says what to change."


def find(job: Job) -> Iterator[Finding]:
    """The job failed or was killed. There is one finding for each attempt, for the rank that failed first.

    The ranks that it took down are its `victims`. Where the evidence ties, `ranks` holds every candidate. `cause` is
    `exception` (also for an exit code other than 0), `killed` or `out_of_memory`. The cost is the time since the last
    checkpoint was saved, or else the whole attempt.

    `fault`, `retry` and `hosts` say [whose fault it was](crashes.md#whose-fault-it-was). The error's class, errno
    and causes decide that first, and its text last. A line that is not at fault is left out. An error right after a
    NaN has that NaN's line, and one that follows a `memory_growth` has the leak's.
    """
    first, victims = failures(job.endings)
    if not first and not victims:
        return
    hang = next((stall for stall in reversed(job.stalls) if _held_up(stall, first or victims)), None)
    if first and (first[0].raised or hang is None or (len(first) == 1 and _died_of_itself(first[0], hang))):
        finding = _explained(_raised(first) if first[0].raised else _died(first), job, first)
    elif hang is not None:
        finding = blame.of_hang(_hung(hang, [*first, *victims]), hang)
    else:
        finding = _no_rank_by_itself(job, victims)
    taken_down = tuple(rank for rank in _ranks([*first, *victims]) if rank not in (finding.ranks or ()))
    if taken_down:
        finding = replace(finding, summary=f"{finding.summary} That took down {wording.ranks(taken_down)}.")
    yield replace(finding, seconds=_unsaved_seconds(job), victims=taken_down or None)


def _explained(finding: Finding, job: Job, first: Sequence[Ending]) -> Finding:
    return blame.of_failure(replace(finding, seconds=_unsaved_seconds(job)), job, first)


def _held_up(stall: Stall, first: Sequence[Ending]) -> bool:
    """A rank that was only slow holds up the job too, if those that waited for it ran into their timeout."""
    return not stall.recovered and (not stall.is_notice or _timed_out(first[0], stall))


def _timed_out(ending: Ending, hang: Stall) -> bool:
    """Gloo raises at the group's timeout, and NCCL's watchdog aborts the process."""
    is_in_the_wait = ending.process.rank in hang.waiters or hang.kind == names.StallKind.MISMATCH
    return is_in_the_wait and bool(ending.said(names.EXIT_SECONDARY) or ending.code == -signal.SIGABRT)


def _died_of_itself(ending: Ending, hang: Stall) -> bool:
    """Unlike one that somebody ended because the job hung. A dead rank makes the others hang, and gives no answer."""
    if _timed_out(ending, hang):
        return False
    get, rank = hang.span.attributes.get, ending.process.rank
    silent = rank in get(names.STALL_SILENT_RANKS, ()) and get(names.STALL_PATTERN) != names.Pattern.GIL
    return silent or (ending.process.child_exit is not None and ending.code not in (-signal.SIGTERM, -signal.SIGINT))


def _ranks(endings: Sequence[Ending]) -> tuple[int, ...]:
    return tuple(sorted(ending.process.rank for ending in endings if ending.process.rank is not None))


def _who(endings: Sequence[Ending]) -> str:
    return wording.ranks(_ranks(endings)).capitalize() if _ranks(endings) else "The process"


def _place(span: Span | None) -> str:
    return f"{span.attributes.get(names.CODE_FILE)}:{span.attributes.get(names.CODE_LINE)}" if span else "?"


def _when(ending: Ending) -> str:
    process = ending.process
    if process.steps:
        return f"after step {process.steps:,}"
    # One that has run its model for a while may have no optimizer.
    ran = process.table.seconds
    return (
        f"at least {wording.duration(int(ran))} after its first forward pass"
        if ran >= ONCE
        else "before its first step"
    )


def _raised(first: Sequence[Ending]) -> Finding:
    ending, said = first[0], first[0].said
    assert ending.exit is not None
    kind, message = said(names.ERROR_TYPE), wording.first_line(said(names.EXCEPTION_MESSAGE) or "", 200)
    alike = [each for each in first if each.said(names.ERROR_TYPE) == kind]
    if kind == SystemExit.__name__:
        what = f"exited with code {ending.code} {_when(ending)}" + (
            "" if message.isdigit() or not message else f": {message}"
        )
    else:
        thread = f" in its thread `{said(names.EXIT_THREAD)}`" if said(names.EXIT_THREAD) else ""
        what = f"raised {kind}{thread} {_when(ending)}" + (f": {message}" if message else "")
    sizes = {
        name: said(key)
        for name, key in (("asked", names.DEVICE_ASKED), ("free", names.DEVICE_FREE))
        if said(key) is not None
    }
    if len(sizes) == 2:
        asked, free = map(wording.size, sizes.values())
        what = f"ran out of GPU memory {_when(ending)}: it asked for {asked}, with {free} free"
    summary = wording.sentence(f"{_who(alike)} {what}")
    others = [
        f"Rank {e.process.rank} raised {e.said(names.ERROR_TYPE)} at the same time, at {_place(e.exit)}"
        for e in first
        if e not in alike
    ]
    no_memory = said(names.EXIT_OUT_OF_MEMORY)
    return Finding(
        "crash",
        summary,
        0.0,
        "",
        rank=ending.process.rank,
        ranks=_ranks(first) or None,
        cause=OUT_OF_MEMORY if no_memory else EXCEPTION,
        function=said(names.CODE_FUNCTION),
        file=said(names.CODE_FILE),
        line=said(names.CODE_LINE),
        evidence="\n".join(filter(None, [(said(names.CODE_STACKTRACE) or "").rstrip(), *others[:4]])) or None,
        figures={"step": ending.process.steps, **sizes},
        span_id=ending.exit.span_id,
    )


def _died(first: Sequence[Ending]) -> Finding:
    ending, code = first[0], first[0].code
    last = ending.last_status
    no_memory = ending.lacked_memory
    if ending.outcome == "failed":
        what, cause = f"ended with {names.ended_by(code)}" if code else "failed", EXCEPTION
    else:
        by_a_signal = f"{'was' if len(first) == 1 else 'were'} killed by {names.ended_by(code or 0)}"
        what, cause = by_a_signal if code else "died without a word", OUT_OF_MEMORY if no_memory else KILLED
    summary = f"{_who(first)} {what} {_when(ending)}{', when memory had run out' if no_memory else ''}."
    if len(first) > 1:
        summary += " Nothing shows which was first."
    seen = (
        f"{_who([each])} was last seen at {_place(each.status)} on {each.process.identity.get(names.HOST_NAME)}"
        for each in first[:4]
        if each.status is not None and names.CODE_FILE in each.status.attributes
    )
    return Finding(
        "crash",
        summary,
        0.0,
        "",
        rank=ending.process.rank,
        ranks=_ranks(first) or None,
        cause=cause,
        function=last.get(names.CODE_FUNCTION),
        file=last.get(names.CODE_FILE),
        line=last.get(names.CODE_LINE),
        evidence="\n".join(seen) or None,
        figures={"step": ending.process.steps},
    )


def _hung(hang: Stall, down: Sequence[Ending]) -> Finding:
    """The ranks that waited are the ones that time out, and the ones that torchrun blames."""
    timed_out = next((ending for ending in down if ending.raised or _timed_out(ending, hang)), None)
    aborted = any(ending.code == names.ABORT_EXIT_CODE for ending in down)
    how = "the watchdog ended it" if aborted else "a timeout ended it" if timed_out else "it was killed"
    who = f"{wording.ranks(hang.culprits).capitalize()} held up the job" if hang.culprits else "The job hung"
    get = hang.span.attributes.get
    return Finding(
        "crash",
        f"{who} until {how}.",
        0.0,
        _SEE_THE_STALL,
        rank=hang.culprits[0] if hang.culprits else None,
        ranks=hang.culprits or None,
        cause=EXCEPTION if timed_out and not aborted else KILLED,
        file=get(names.CODE_FILE),
        line=get(names.CODE_LINE),
        evidence=hang.summary,
        span_id=hang.span.span_id,
    )


def _no_rank_by_itself(job: Job, down: Sequence[Ending]) -> Finding:
    cut_off = sorted((ending for ending in down if ending.raised), key=lambda ending: ending.moment)
    if not cut_off:
        finding = _died(down)
        summary = finding.summary.replace("Nothing shows which was first.", "Their launcher was told to stop.")
        return _explained(replace(finding, summary=summary, rank=None if len(down) > 1 else finding.rank), job, down)
    finding = _raised(cut_off[:1])
    left = [ending for ending in job.endings if ending.outcome == "finished" and ending.process.rank is not None]
    if left:
        suspects = _ranks(left)
        summary = f"{_who(left)} ended {_when(left[0])}, while the others still needed it."
        advice = "Make every rank run the same number of steps and collectives, as with DDP's join()."
        advice = UNMATCHED_TRANSFER if _IN_A_TRANSFER.search(finding.evidence or "") else advice
        fault, retry = Fault.CODE, False
    elif job.missing_ranks:
        suspects = tuple(job.missing_ranks)
        summary = f"The first failure was in {wording.ranks(suspects)}, which left no telemetry here."
        advice = "Copy the files of the other hosts into this folder, or look in the logs of those ranks."
        fault, retry = Fault.UNKNOWN, None
    else:
        return _explained(finding, job, cut_off)
    rank = suspects[0] if len(suspects) == 1 else None
    found = Finding(
        "crash", summary, 0.0, advice, rank, suspects, EXCEPTION, evidence=finding.summary, fault=fault, retry=retry
    )
    # The rank that has left has no line. The one at which it was missed shows what it skipped.
    return replace(found, function=finding.function, file=finding.file, line=finding.line) if left else found


def _unsaved_seconds(job: Job) -> float:
    saved = [span.end - process.clock_offset for process in job.processes for span in process.saves]
    return min(max((job.end - max(saved)) / 1e9, 0.0), job.seconds) if saved else job.seconds
