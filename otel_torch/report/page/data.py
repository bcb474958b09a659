"""All that the page's scripts know. They name no attribute, category or kind of finding themselves."""

from __future__ import annotations

from typing import Any

from otel_torch._base import wording
from otel_torch._base.wording import plain
from otel_torch._schema import names
from otel_torch.report import tables
from otel_torch.report.diagnosis import Diagnosis
from otel_torch.report.findings.finding import Finding
from otel_torch.report.otlp import Span
from otel_torch.report.page import hangs, looks
from otel_torch.report.page.lanes import Lanes, Strings
from otel_torch.report.page.leads import Leads, job_of
from otel_torch.report.recording import Recording

# What the figures of a column measure, where its name does not say.
MEASURES = {
    "steps": "count",
    "mean step": "time a step",
    **dict.fromkeys(("input", "compile", "gc", "collectives"), "total time"),
    "p50": "typical",
    "p99": "1 in 100",
    "max": "worst",
}


def page_data(recording: Recording, diagnosis: Diagnosis) -> dict[str, Any]:
    leads = [Leads(job) for job in recording.jobs]
    wanted: list[list[Span]] = [[] for _ in leads]
    findings = []
    for finding in diagnosis.findings:
        index = job_of(finding, leads)
        if span := leads[index].span_of(finding):
            wanted[index].append(span)
        findings.append(_finding(finding) | {"jobIndex": index, "span": span.span_id if span else None})
    strings = Strings()
    jobs = [_job(*parts, strings) for parts in zip(leads, diagnosis.jobs, wanted, strict=True)]
    return {
        "verdict": plain(diagnosis.verdict),
        "state": "healthy" if diagnosis.healthy else "trouble" if diagnosis.findings else "incomplete",
        "warnings": list(map(plain, diagnosis.warnings)),
        "findings": findings,
        "jobs": jobs,
        "firstJob": findings[0]["jobIndex"] if findings else len(jobs) - 1,
        "units": [*wording.UNITS, ("h", 3600, None)],
        "bounds": names.BUCKET_BOUNDS,
        "errorColour": looks.ERROR,
        "strings": list(strings),
    }


def _finding(finding: Finding) -> dict[str, Any]:
    fields = finding.as_json()
    return fields | {
        "fatal": finding.kind == "crash",
        "place": tables.place(finding.file, finding.line),
        "command": finding.command,
        "excuse": "accepted" if fields.get("accepted") else None if finding.actionable else "unavoidable",
    }


def _job(leads: Leads, figures: dict[str, Any], wanted: list[Span], strings: Strings) -> dict[str, Any]:
    job = leads.job
    lanes = Lanes(job, wanted, leads.stalls)
    stalls = list(hangs.hangs(leads.stalls, lanes))
    linked = {span.span_id for span in wanted} | {stall["span"] for stall in stalls}
    name = [job.service, f"job {job.id}" if job.id else "", f"attempt {job.attempt}" if job.attempt else ""]
    return {
        "title": plain(f"{', '.join(filter(None, name))} · otel-torch report"),
        "heading": tables.heading(figures),
        "startMillis": job.start / 1e6,
        "outcome": figures.get("outcome"),
        "goodput": figures.get("goodput"),
        "ledger": [
            {"use": use, "seconds": seconds, "colour": looks.USES.get(use, looks.DEFAULT.colour)}
            for use, seconds in (figures.get("time") or {}).items()
            if seconds > 0
        ],
        "timeline": lanes.as_json(strings, linked) | {"hangs": stalls},
        "histograms": [
            row | {"name": names.short_wait_name(row["name"])}
            for row in figures["durations"] + figures["wait_counters"]
            if row["buckets"]
        ],
        "tables": [
            table._asdict() | {"measures": [MEASURES.get(column) for column in table.header]}
            for table in tables.tables(figures)
        ],
    }
