"""The whole report as data: a verdict, ranked findings, and each job's figures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from otel_torch._base import wording
from otel_torch._base.wording import counted, duration
from otel_torch._diagnosis.catalog import findings_of, is_only_costly, rank_of
from otel_torch._diagnosis.finding import Finding
from otel_torch._diagnosis.model.job import Job
from otel_torch._report import attempts, watched
from otel_torch._report.overview import overview
from otel_torch._report.read.recording import Recording
from otel_torch._schema import names, probes


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...]
    jobs: tuple[dict[str, Any], ...]
    blind_spots: tuple[watched.BlindSpot, ...] = ()

    @property
    def healthy(self) -> bool:
        return not self.findings and not self.warnings and all(spot.is_by_default for spot in self.blind_spots)

    @property
    def verdict(self) -> str:
        return f"{self._result()} {watched.not_watched(list(self.blind_spots))}" if self.blind_spots else self._result()

    def _result(self) -> str:
        if self.findings:
            which = "The costliest" if is_only_costly(self.findings[0]) else "The gravest"
            lead = "1 finding" if len(self.findings) == 1 else f"{len(self.findings):,} findings. {which}"
            return f"{lead}: {self.findings[0].summary}"
        if self.warnings:
            return "No trouble found in what was recorded, but see the warnings."
        if not self.healthy:
            return "No trouble found in what was watched."
        job = self.jobs[0]
        if len(self.jobs) > 1:
            what = counted(len(self.jobs), "job")
        else:
            what = counted(job["steps"], "step") if job["steps"] else "a run"
            what += f" on {job['world_size']:,} ranks" if job["world_size"] > 1 else ""
        what += " so far" if any(job["outcome"] == "running" for job in self.jobs) else ""
        uses = sum((Counter(job["time"]) for job in self.jobs), Counter[str]())
        shares = [
            f"{seconds / uses.total():.0%} {use.replace('_', ' ')}"
            for use, seconds in uses.most_common(3)
            if seconds >= uses.total() / 20
        ]
        went = f", {wording.listed(shares, 'and')}" if shares else ""
        return f"Healthy: {what} in {duration(uses.total())}{went}."

    def as_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "healthy": self.healthy,
            "findings": [finding.as_json() for finding in self.findings],
            "warnings": list(self.warnings),
            "jobs": list(self.jobs),
        }


def diagnose(recording: Recording) -> Diagnosis:
    findings: list[Finding] = []
    warnings = list(recording.warnings)
    figures = []
    for index, job in enumerate(recording.jobs):
        found = [replace(finding, job_index=index) for finding in findings_of(job)]
        findings += found
        figures.append(overview(job, found))
        prefix = f"job {job.id}, attempt {job.attempt}: " if len(recording.jobs) > 1 else ""
        warnings += (wording.sentence(prefix + gap) for gap in _gaps(job))
    for group in attempts.grouped(recording.jobs):
        if group.jobs[1:]:
            figures[group.indexes[-1]]["all_attempts"] = group.figures(figures, findings)
    findings.sort(key=rank_of)
    return Diagnosis(
        findings=tuple(findings),
        warnings=tuple(warnings),
        jobs=tuple(figures),
        blind_spots=tuple(watched.blind_spots(recording.jobs)),
    )


def _gaps(job: Job) -> Iterator[str]:
    if missing := job.missing_ranks:
        yield (
            f"no telemetry from {wording.ranks(missing)} of {job.world_size:,}: it was written on another host, or "
            "the process died early. The findings cover the other ranks"
        )
    for name, state in job.probes.items():
        if state.startswith(probes.FAILED):
            yield f"the {name} probe {state}; run `otel-torch doctor` in the job's environment"
    # A span is written when it ends, and its children before that.
    unexplained = [ending.process for ending in job.endings if ending.outcome == "unknown"]
    if unfinished := [p for p in unexplained if p.startup is None and any(p.setup) and not p.steps]:
        numbers = [process.rank for process in unfinished if process.rank is not None]
        who = wording.ranks(numbers) if numbers else "the process"
        yield f"the startup of {who} never ended: it was killed before its first step, or is still running"
    for ending in (ending for ending in job.endings if ending.outcome != "failed"):
        for span in ending.process.spans(names.THREAD_FAILED_SPAN)[:1]:
            get = span.attributes.get
            place = f"{get(names.CODE_FILE)}:{get(names.CODE_LINE)}"
            yield f"the thread {get(names.EXIT_THREAD)} ended with {get(names.ERROR_TYPE)} at {place}; the job went on"
    dropped: Counter[str] = Counter()
    for process in job.processes:
        dropped.update({why: int(n) for why, n in process.by(names.DROPPED, names.DROP_REASON).items() if n >= 1})
    del (
        dropped[names.Drop.STEP_CHILDREN],
        dropped[names.Drop.COMPILE_CHILDREN],
    )
    if dropped:
        reasons = ", ".join(f"{why}: {count:,}" for why, count in dropped.most_common(5))
        yield f"the plugin dropped {counted(dropped.total(), 'item')} of telemetry ({reasons}), so counts may be low"
