"""The watchdog's verdicts, each with how long the stall lasted in the end."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from otel_torch._base import wording
from otel_torch._schema import names
from otel_torch._schema.names import Pattern, StallKind
from otel_torch.report.endings import Ending
from otel_torch.report.findings.finding import NO_SPANS, Finding
from otel_torch.report.job import Job
from otel_torch.report.otlp import Span
from otel_torch.report.process import Process

_ADVICE = {
    StallKind.MISSING_RANKS: (
        "Make every rank issue the same collectives. If ranks have different numbers of batches, even them out or use "
        "DDP's join(). If the pause is meant, as for a checkpoint, wrap it in otel_torch.lease()."
    ),
    StallKind.MISMATCH: (
        "Make every rank call the same collective, with the same sizes and dtype, in the same order. Look for a branch "
        "on the rank or on the data."
    ),
    StallKind.COMPILING: (
        "Give all ranks the same shapes, so that they compile together, or warm up every shape before training. Until "
        "then, keep the process group's timeout above the longest compile."
    ),
    StallKind.DEVICE: (
        "The line only waits: the kernel was launched before it. Run with CUDA_LAUNCH_BLOCKING=1 to get the line that "
        "launches it, and check the card with `nvidia-smi -q`."
    ),
    StallKind.BUSY: (
        "The other ranks stand idle meanwhile. Share this work among them, or do it before the job. If the pause is "
        "meant, wrap it in otel_torch.lease(), and keep the process group's timeout above it."
    ),
    StallKind.OPEN_WAIT: (
        "Find what should end this wait: a rank that never started, a store that cannot be reached, or a lock that a "
        "dead process holds."
    ),
    StallKind.LEASE_EXPIRED: (
        "The work took longer than its lease. If that is normal, give otel_torch.lease() more time, or raise "
        "OTEL_TORCH_COMPILE_LEASE for a compile."
    ),
}
_BY_PATTERN = {
    Pattern.RAISED: (
        "Mend that error. Keep collectives, such as a barrier, out of `finally` and `except`: the other ranks do not "
        "get there, so the error stays hidden until a timeout."
    ),
    Pattern.GIL: (
        "One call at this line did not return, and let no other thread run. Bound its input, as for a regular "
        "expression that backtracks, or run it in a subprocess with a timeout. If it is meant to be long, wrap it in "
        "otel_torch.lease()."
    ),
    Pattern.ENDLESS: (
        "Look for a loop around this line that cannot end. If the work is meant to be that long, call "
        "otel_torch.heartbeat() in it, or raise OTEL_TORCH_BUSY_TIMEOUTS."
    ),
    Pattern.ALL_SEND: (
        "Each rank sends first, and a send waits for its recv. Let one side receive first, or use isend and irecv."
    ),
    Pattern.ALL_RECEIVE: "Each rank receives first, so nothing is sent. Let one side send first, or use irecv.",
    Pattern.TAGS: "Give the send and its recv the same tag.",
    Pattern.NETWORK: (
        "Check that the hosts can reach each other: MASTER_ADDR, firewalls, and the network interface that "
        "GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME names."
    ),
    Pattern.LOCKS: (
        "The thread waits for a lock that is never released: a deadlock. Take locks in the same order in every thread, "
        "and hold none while you wait for another thread."
    ),
    Pattern.EXIT: "Tell this thread to stop at the end of the script, or start it with daemon=True.",
}
_NO_PROGRESS = (
    "Look at what this line waits for. If the pause is meant, as for evaluation or a checkpoint, wrap it in "
    "otel_torch.lease() or call otel_torch.heartbeat() during it."
)
_SILENT = "Check the host of each silent rank: the process was killed or stopped, or native code holds the GIL."
_LOADER = "The rank is stuck in its DataLoader. Check the storage it reads, and whether a worker has died."


@dataclass(frozen=True)
class Stall:
    span: Span
    seconds: float
    recovered: bool
    reporter: Process = field(default_factory=Process, compare=False)  # The span's times are by its clock.

    @property
    def kind(self) -> str:
        return str(self.span.attributes.get(names.STALL_KIND, StallKind.NO_PROGRESS))

    @property
    def summary(self) -> str:
        return wording.sentence(self.span.attributes.get(names.STALL_SUMMARY) or f"the job stalled ({self.kind})")

    @property
    def culprits(self) -> tuple[int, ...]:
        get = self.span.attributes.get
        return tuple(get(names.STALL_CULPRIT_RANKS) or get(names.STALL_SILENT_RANKS) or ())

    @property
    def waiters(self) -> tuple[int, ...]:
        return tuple(self.span.attributes.get(names.STALL_WAITING_RANKS, ()))

    @property
    def is_notice(self) -> bool:
        return self.kind in names.NOTICES

    @property
    def expected(self) -> bool:
        """A pause under the user's own lease, or long work that kept nobody waiting."""
        get = self.span.attributes.get
        leased = get(names.LEASE_REASON, names.COMPILE_LEASE) != names.COMPILE_LEASE
        return self.is_notice and (leased or not self.waiters)


def stalls(job: Job) -> list[Stall]:
    recoveries = {
        link: span for process in job.processes for span in process.spans(names.RECOVERED_SPAN) for link in span.links
    }
    found = []
    reported = [(process, span) for process in job.processes for span in process.stalls]
    for process, span in sorted(reported, key=lambda pair: pair[1].end):
        recovery = recoveries.get(span.span_id)
        seconds = max(span.seconds, recovery.seconds if recovery else 0.0, _compile_seconds(job, span))
        found.append(Stall(span, seconds, recovery is not None, process))
    found += (stall for ending in job.endings if (stall := _held(ending, found)))
    return [_to_the_end(job, stall, found) for stall in found]


def _to_the_end(job: Job, stall: Stall, found: list[Stall]) -> Stall:
    """A hang that nothing shows to have ended lasted as long as the job did."""
    later_step = any(trace.step is not None and trace.step.start > stall.span.end for trace in stall.reporter.traces)
    overtaken = any(other.recovered and other.span.end > stall.span.end for other in found)
    if stall.recovered or stall.is_notice or later_step or overtaken:
        return stall
    began = stall.span.start - stall.reporter.clock_offset
    return replace(stall, seconds=max(stall.seconds, min((job.end - began) / 1e9, job.seconds)))


def _held(ending: Ending, found: list[Stall]) -> Stall | None:
    """A call that has kept the GIL to the end. Only C could say so, in the process's status."""
    status, rank = ending.status, ending.process.rank
    if status is None or not status.attributes.get(names.STATUS_STUCK):
        return None
    if any(not stall.recovered and rank in stall.culprits for stall in found):
        return None
    get, held = status.attributes.get, status.attributes.get(names.STATUS_GIL_HELD, 0.0)
    who = "this process" if rank is None else f"rank {rank}"
    attributes = {
        names.STALL_KIND: StallKind.NO_PROGRESS,
        names.STALL_PATTERN: Pattern.GIL,
        names.STALL_SUMMARY: f"{who} makes no progress: it is in one call that keeps the GIL",
        names.STALL_CULPRIT_RANKS: () if rank is None else (rank,),
        names.CODE_FILE: get(names.CODE_FILE),
        names.CODE_LINE: get(names.CODE_LINE),
    }
    start = status.end - int(held * 1e9)
    span = replace(status, name=names.STALL_SPAN.name, start=start, attributes=attributes, error=True, category=None)
    return Stall(span, held, recovered=False, reporter=ending.process)


def seconds_stalled(job: Job) -> float:
    return _covered([stall for stall in stalls(job) if not stall.is_notice])


def _compile_seconds(job: Job, stall: Span) -> float:
    """The whole of the compile that a stall names. It can outlast the timeout of the ranks that waited for it."""
    compile_id = stall.attributes.get(names.COMPILE_ID)
    culprits = stall.attributes.get(names.STALL_CULPRIT_RANKS, ())
    compiles = [
        span
        for process in job.ranks
        if compile_id is not None and process.rank in culprits
        for span in process.landmarks
        if span.attributes.get(names.COMPILE_ID) == compile_id and names.COMPILE_TRIGGER in span.attributes
    ]
    return max((span.seconds for span in compiles), default=0.0)


def find(job: Job) -> Iterator[Finding]:
    """The watchdog found the job stuck, or ranks waited for one that was compiling or visibly busy.

    `cause` is the kind of verdict. The cost is the stall's length, up to the recovery, the end of the compile, or
    the end of the job. A pause under your own `lease()` is listed in the report, and is no finding.
    """
    repeats: dict[object, list[Stall]] = {}
    for stall in stalls(job):
        if not stall.expected:
            get = stall.span.attributes.get
            repeats.setdefault((stall.kind, stall.culprits, get(names.CODE_FILE), get(names.CODE_LINE)), []).append(
                stall
            )
    if not any(process.stalls for process in job.processes):
        yield from _from_metrics(job)
    for group in repeats.values():
        longest = max(group, key=lambda stall: stall.seconds)
        get = longest.span.attributes.get
        notes = [longest.summary]
        if len(group) > 1:
            notes.append(f"This was reported {len(group):,} times.")
        if all(stall.recovered for stall in group):
            notes.append("The job went on afterwards.")
        waiting_at = get(names.STALL_WAITING_AT)
        evidence = [get(names.CODE_STACKTRACE, "").rstrip(), f"The others wait at {waiting_at}" if waiting_at else ""]
        evidence += (f"Also {place}" for place in get(names.STALL_OTHER_PLACES, ()))
        yield Finding(
            "stall",
            " ".join(notes),
            _covered(group),
            _advice(longest),
            rank=longest.culprits[0] if longest.culprits else None,
            ranks=longest.culprits or None,
            cause=longest.kind,
            file=get(names.CODE_FILE),
            line=get(names.CODE_LINE),
            count=len(group),
            span_id=longest.span.span_id,
            evidence="\n".join(filter(None, evidence)) or None,
        )


def _from_metrics(job: Job) -> Iterator[Finding]:
    verdicts: Counter[str] = Counter()
    for process in job.processes:
        verdicts.update({kind: int(n) for kind, n in process.by(names.STALLS, names.STALL_KIND).items() if n >= 1})
    for notice in names.NOTICES:
        del verdicts[notice]
    idle = max((age for process in job.processes for _, age in process.series(names.PROGRESS_AGE)), default=0.0)
    longest_step = max(process.histogram(names.STEP_DURATION).longest for process in job.processes)
    for kind, count in verdicts.items():
        summary = f"The watchdog reported {wording.counted(count, 'stall')} ({kind})."
        yield Finding("stall", summary, max(idle, longest_step), NO_SPANS, cause=kind, count=count)


def _covered(group: list[Stall]) -> float:
    """With the store down, each rank reports the same stall. That time counts once."""
    total = end = 0.0
    for stall in sorted(group, key=lambda stall: stall.span.start):
        start = (stall.span.start - group[0].span.start) / 1e9
        overlap = max(0.0, end - start) if total else 0.0
        if stall.seconds > overlap:
            total, end = total + stall.seconds - overlap, start + stall.seconds
    return total


def _advice(stall: Stall) -> str:
    get = stall.span.attributes.get
    if get(names.STALL_PATTERN) in _BY_PATTERN:
        return _BY_PATTERN[get(names.STALL_PATTERN, "")]
    if stall.kind == StallKind.BUSY:
        return _ADVICE[stall.kind]
    if get(names.STALL_SILENT_RANKS) and set(stall.culprits) <= set(get(names.STALL_SILENT_RANKS, ())):
        return _SILENT
    if get(names.STALL_ACTIVITY) == names.Doing.DATALOADER:
        return _LOADER
    return _ADVICE.get(stall.kind, _NO_PROGRESS)
