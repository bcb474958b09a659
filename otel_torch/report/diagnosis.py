"""The whole report as data: a verdict, ranked findings, and each job's figures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from otel_torch import _names as names
from otel_torch.report import wording
from otel_torch.report.findings import compiles, stalls, stragglers, waits
from otel_torch.report.findings.finding import Finding
from otel_torch.report.overview import overview
from otel_torch.report.recording import Job, Recording
from otel_torch.report.wording import counted, duration


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...]
    jobs: tuple[dict[str, Any], ...]

    @property
    def healthy(self) -> bool:
        return not self.findings and not self.warnings

    @property
    def verdict(self) -> str:
        if self.findings:
            lead = "1 finding" if len(self.findings) == 1 else f"{len(self.findings):,} findings. The costliest"
            return f"{lead}: {self.findings[0].summary}"
        if self.warnings:
            return "No trouble found in what was recorded, but see the warnings."
        job = self.jobs[0]
        if len(self.jobs) > 1:
            what = counted(len(self.jobs), "job")
        else:
            what = counted(job["steps"], "step") if job["steps"] else f"a run of {duration(job['seconds'])}"
            what += f" on {job['world_size']:,} ranks" if job["world_size"] > 1 else ""
        return f"Healthy: {what} with no recompiles, graph breaks, slow waits, stragglers or stalls."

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
    for job in recording.jobs:
        stalled = list(stalls.find(job))
        found = (*stalled, *compiles.find(job), *stragglers.find(job, stalled), *waits.find(job))
        findings += (replace(finding, job=job.id, attempt=job.attempt) for finding in found)
        prefix = f"job {job.id}, attempt {job.attempt}: " if len(recording.jobs) > 1 else ""
        warnings += (wording.sentence(prefix + gap) for gap in _gaps(job))
    findings.sort(key=lambda finding: finding.order)
    return Diagnosis(tuple(findings), tuple(warnings), tuple(map(overview, recording.jobs)))


def _gaps(job: Job) -> Iterator[str]:
    if missing := job.missing_ranks:
        yield (
            f"no telemetry from {wording.ranks(missing)} of {job.world_size:,}: it was written on another host, or "
            "the process died early. The findings cover the other ranks"
        )
    # A span is written when it ends, and its children before that.
    if unfinished := [p for p in job.processes if p.startup is None and any(p.setup) and not p.steps]:
        numbers = [process.rank for process in unfinished if process.rank is not None]
        who = wording.ranks(numbers) if numbers else "the process"
        yield f"the startup of {who} never ended: it was killed before its first step, or is still running"
    dropped: Counter[str] = Counter()
    for process in job.processes:
        dropped.update({why: int(n) for why, n in process.by(names.DROPPED, names.DROP_REASON).items() if n >= 1})
    del dropped["step_children"], dropped["compile_children"]  # Caps on what one trace shows, and no loss of counts.
    if dropped:
        reasons = ", ".join(f"{why}: {count:,}" for why, count in dropped.most_common(5))
        yield f"the plugin dropped {counted(dropped.total(), 'item')} of telemetry ({reasons}), so counts may be low"
