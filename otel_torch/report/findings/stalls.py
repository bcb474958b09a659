"""The watchdog's verdicts, each with how long the stall lasted in the end."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from otel_torch import _names as names
from otel_torch.report import wording
from otel_torch.report.findings.finding import NO_SPANS, Finding
from otel_torch.report.otlp import Span
from otel_torch.report.recording import Job

_ADVICE = {
    "missing_ranks": "Make every rank issue the same collectives. If ranks have different numbers of batches, even "
    "them out or use DDP's join(). If the pause is meant, as for a checkpoint, wrap it in otel_torch.lease().",
    "mismatch": "Make every rank call the same collective, with the same sizes and dtype, in the same order. Look "
    "for a branch on the rank or on the data.",
    "compiling": "Give all ranks the same shapes, so that they compile together, or warm up every shape before "
    "training. Until then, keep the process group's timeout above the longest compile.",
    "open_wait": "Find what should end this wait: a rank that never started, a store that cannot be reached, or a "
    "lock that a dead process holds.",
    "lease_expired": "The work took longer than its lease. If that is normal, give otel_torch.lease() more time, "
    "or raise OTEL_TORCH_COMPILE_LEASE for a compile.",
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

    @property
    def kind(self) -> str:
        return str(self.span.attributes.get(names.STALL_KIND, "no_progress"))

    @property
    def summary(self) -> str:
        return wording.sentence(self.span.attributes.get(names.STALL_SUMMARY) or f"the job stalled ({self.kind})")

    @property
    def culprits(self) -> tuple[int, ...]:
        get = self.span.attributes.get
        return tuple(get(names.STALL_CULPRIT_RANKS) or get(names.STALL_SILENT_RANKS) or ())

    @property
    def expected(self) -> bool:
        """A pause under the user's own lease, or a long compile that kept nobody waiting."""
        get = self.span.attributes.get
        leased = get(names.LEASE_REASON, "compile") != "compile"
        return self.kind == "compiling" and (leased or not get(names.STALL_WAITING_RANKS))


def stalls(job: Job) -> list[Stall]:
    recoveries = {link: span for process in job.processes for span in process.recoveries for link in span.links}
    found = []
    for span in sorted((span for process in job.processes for span in process.stalls), key=lambda span: span.end):
        recovery = recoveries.get(span.span_id)
        seconds = max(span.seconds, recovery.seconds if recovery else 0.0, _compile_seconds(job, span))
        found.append(Stall(span, seconds, recovery is not None))
    return found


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
            evidence="\n".join(filter(None, evidence)) or None,
        )


def _from_metrics(job: Job) -> Iterator[Finding]:
    verdicts: Counter[str] = Counter()
    for process in job.processes:
        verdicts.update({kind: int(n) for kind, n in process.by(names.STALLS, names.STALL_KIND).items() if n >= 1})
    del verdicts["compiling"]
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
    if get(names.STALL_SILENT_RANKS) and set(stall.culprits) <= set(get(names.STALL_SILENT_RANKS, ())):
        return _SILENT
    if get(names.STALL_ACTIVITY) == "dataloader":
        return _LOADER
    return _ADVICE.get(stall.kind, _NO_PROGRESS)
