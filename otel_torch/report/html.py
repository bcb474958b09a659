"""The report as one HTML file that loads nothing else."""

from __future__ import annotations

import base64
import hashlib
import json
from importlib import resources
from typing import Any

from otel_torch import _names as names
from otel_torch.report import tables
from otel_torch.report.diagnosis import Diagnosis
from otel_torch.report.findings.waits import short_name
from otel_torch.report.otlp import Span
from otel_torch.report.process import Process, category
from otel_torch.report.recording import Job, Recording
from otel_torch.report.wording import duration, plain

# Spans that overlap are drawn in different rows of a lane. Phases nest, and go below all of these.
_ROWS = {"startup": 0, "step": 0, "stall": 2, "recovered": 2, "collective": 2, "graph_break": 2, "gc": 2, "phase": 3}
_MAX_PHASE_DEPTH = 3


def render(recording: Recording, diagnosis: Diagnosis) -> str:
    strings: dict[str, int] = {}
    data = {
        "verdict": plain(diagnosis.verdict),
        "state": "healthy" if diagnosis.healthy else "trouble" if diagnosis.findings else "incomplete",
        "warnings": list(map(plain, diagnosis.warnings)),
        "findings": [
            finding.as_json() | {"cost": duration(finding.seconds), "place": tables.place(finding.file, finding.line)}
            for finding in diagnosis.findings
        ],
        "bounds": names.BUCKET_BOUNDS,
        "jobs": [_job(job, figures, strings) for job, figures in zip(recording.jobs, diagnosis.jobs, strict=True)],
        "strings": list(strings),
    }
    page, style, script = (
        resources.files(__package__).joinpath(name).read_text("utf-8") for name in ("page.html", "page.css", "page.js")
    )
    # With no "<" in it, no text of the job's can end the element that holds it.
    payload = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return page.format(style=style, script=script, data=payload, style_hash=_hash(style), script_hash=_hash(script))


def _hash(source: str) -> str:
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _job(job: Job, figures: dict[str, Any], strings: dict[str, int]) -> dict[str, Any]:
    origin = int(job.start)
    lanes = [_lane(process, origin, strings) for process in job.processes]
    return {
        "id": job.id,
        "attempt": job.attempt,
        "heading": tables.heading(figures),
        "tables": [table._asdict() for table in tables.tables(figures)],
        "histograms": [
            row | {"name": short_name(row["name"])}
            for row in figures["durations"] + figures["wait_counters"]
            if row["buckets"]
        ],
        "spans": figures["spans"],
        "lanes": lanes,
    }


def _lane(process: Process, origin: int, strings: dict[str, int]) -> dict[str, Any]:
    """Each span is [start µs, length µs, row, error, category, name, key, value, key, value...], with text by index."""

    def index(text: object) -> int:
        return strings.setdefault(str(text), len(strings))

    spans = {span.span_id: span for trace in process.traces for span in trace.spans.values()}
    spans |= {span.span_id: span for span in process.landmarks}
    packed = [
        [
            (span.start - origin) // 1000,
            (span.end - span.start) // 1000,
            _row(span, spans),
            int(span.error),
            index(category(span)),
            index(span.name),
            *(
                index(list(part) if isinstance(part, tuple) else part)
                for pair in span.attributes.items()
                for part in pair
            ),
        ]
        for span in sorted(spans.values(), key=lambda span: span.start - span.end)  # Short ones are drawn on top.
    ]
    label = f"pid {process.identity.get('process.pid', '?')}" if process.rank is None else f"rank {process.rank}"
    return {"label": label, "rank": process.rank, "host": process.identity.get("host.name"), "spans": packed}


def _row(span: Span, spans: dict[str, Span]) -> int:
    row = _ROWS.get(category(span), 1)
    if row == _ROWS["phase"]:
        for _ in range(_MAX_PHASE_DEPTH - 1):
            parent = spans.get(span.parent_id)
            if parent is None or category(parent) != "phase":
                break
            span, row = parent, row + 1
    return row
