"""The watchdog's verdicts as findings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from otel_torch._base import wording
from otel_torch._diagnosis.advice import stall_advice
from otel_torch._diagnosis.finding import NO_SPANS, Finding
from otel_torch._diagnosis.model.job import Job
from otel_torch._diagnosis.model.stalls import Stall, covered
from otel_torch._schema import names


def find(job: Job) -> Iterator[Finding]:
    """The watchdog found the job stuck, or ranks waited for one that was compiling or visibly busy.

    `cause` is the kind of verdict. The cost is the stall's length, up to the recovery, the end of the compile, or
    the end of the job. A pause under your own `lease()` is listed in the report, and is no finding.

    If a time limit or a person ends the job during a `busy` notice, that notice counts as the stall.
    """
    repeats: dict[object, list[Stall]] = {}
    for stall in job.stalls:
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
            covered(group),
            stall_advice.of(longest),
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
