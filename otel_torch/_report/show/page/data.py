"""All that the page's scripts know. They name no attribute, category or kind of finding themselves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from otel_torch._base import wording
from otel_torch._base.wording import counted, duration, plain
from otel_torch._diagnosis.catalog import is_fatal
from otel_torch._diagnosis.finding import Finding
from otel_torch._report.attempts import grouped
from otel_torch._report.read.recording import Recording
from otel_torch._report.result import Diagnosis
from otel_torch._report.show import tables
from otel_torch._report.show.page import hangs, palette, strip
from otel_torch._report.show.page.lanes import Lanes, Strings
from otel_torch._report.show.timeline import facts
from otel_torch._report.show.timeline.attempt import Attempt, placed
from otel_torch._report.show.timeline.marks import mark_of
from otel_torch._schema import names

Json = dict[str, Any]

# What the figures of a column measure, where its name does not say.
MEASURES = {
    "steps": "count",
    "mean step": "time a step",
    **dict.fromkeys(("input", "compile", "gc", "collectives"), "total time"),
    "p50": "typical",
    "p99": "1 in 100",
    "max": "worst",
}


def page_data(recording: Recording, diagnosis: Diagnosis) -> Json:
    strings = Strings()
    findings = [_finding(finding) for finding in diagnosis.findings]
    jobs = []
    for index, group in enumerate(grouped(recording.jobs)):
        attempts, figures = placed(group, diagnosis), [diagnosis.jobs[each] for each in group.indexes]
        timeline, links = _timeline(attempts, strings)
        jobs.append(_job(attempts, figures) | {"timeline": timeline, "strip": strip.strip(attempts)})
        for place, link in links.items():
            findings[place] |= link | {"jobIndex": index}
    return {
        "verdict": plain(diagnosis.verdict),
        "state": "healthy" if diagnosis.healthy else "trouble" if diagnosis.findings else "incomplete",
        "warnings": list(map(plain, diagnosis.warnings)),
        "findings": findings,
        "jobs": jobs,
        "firstJob": findings[0]["jobIndex"] if findings else len(jobs) - 1,
        "units": [*wording.UNITS, ("h", 3600, None)],
        "bounds": names.BUCKET_BOUNDS,
        "attributes": {key: _attribute(key) for key in names.ATTRIBUTES if key in strings},
        "strings": list(strings),
    }


def _attribute(key: str) -> Json:
    declared = names.ATTRIBUTES[key]
    return {
        "label": facts.label(key),
        "meaning": f"{key}: {declared.meaning.replace('`', '')}",
        # Our sentences mark names with backticks. In other text, a backtick is the user's or torch's.
        "isProse": key in (names.STALL_SUMMARY, names.PROBES_OFF),
    }


def _finding(finding: Finding) -> Json:
    fields = finding.as_json()
    return fields | {
        "fatal": is_fatal(finding),
        "place": tables.place(finding.file, finding.line),
        "blame": plain(tables.blame(finding)),
        "command": finding.command,
        "excuse": "accepted" if fields.get("accepted") else None if finding.actionable else "unavoidable",
    }


def _timeline(attempts: Sequence[Attempt], strings: Strings) -> tuple[Json, dict[int, Json]]:
    """The timeline, and where each finding is on it."""
    lanes, length = Lanes(attempts), attempts[-1].whole[1]
    marks = {place: (index, mark_of(each, place)) for index, each in enumerate(attempts) for place in each.findings}
    stalls = [(attempt, stall) for attempt in attempts for stall in attempt.job.stalls]
    places = lanes.places([*(mark.span for _, mark in marks.values() if mark.span), *(each.span for _, each in stalls)])
    drawn = [hangs.hang(attempt, stall) | {"span": places[id(stall.span)]} for attempt, stall in stalls]
    links = {
        place: {
            "attemptIndex": index,
            "span": places.get(id(mark.span)),
            "view": mark.view,
            "marks": strip.thinned(mark.extents, length),
        }
        for place, (index, mark) in marks.items()
    }
    styles = (style for _, stall in stalls for style in hangs.styles(stall))
    return lanes.as_json(strings, styles) | {"hangs": drawn, "length": length}, links


def _job(attempts: Sequence[Attempt], figures: Sequence[Json]) -> Json:
    """`figures` are those of each attempt."""
    job, last = attempts[-1].job, figures[-1]
    whole = last.get("all_attempts", last)
    name = ", ".join(filter(None, (job.service, f"job {job.id}" if job.id else "")))
    if attempts[1:]:
        ranks = f", {counted(last['world_size'], 'rank')}" * (last["world_size"] > 1)
        heading = f"{name}{ranks}, {counted(len(attempts), 'attempt')}, {duration(whole['seconds'])}"
    else:
        name, heading = name + f", attempt {job.attempt}" * bool(job.attempt), tables.heading(last)
    return {
        "title": plain(f"{name} · otel-torch report"),
        "name": plain(name),
        "heading": plain(heading),
        "startMillis": attempts[0].job.start / 1e6,
        "outcome": last["outcome"],
        "goodput": whole["goodput"],
        "ledger": [
            {"use": use, "seconds": seconds, "colour": palette.of_use(use)}
            for use, seconds in whole["time"].items()
            if seconds >= 1e-6  # Less is left over from rounding.
        ],
        "attempts": [_attempt(*pair) for pair in zip(attempts, figures, strict=True)],
    }


def _attempt(attempt: Attempt, figures: Json) -> Json:
    return {
        "name": f"attempt {attempt.job.attempt}",
        "summary": f"{counted(figures['steps'], 'step')} in {duration(figures['seconds'])}",
        "outcome": figures["outcome"],
        "start": attempt.whole[0],
        "end": attempt.whole[1],
        "startMillis": attempt.job.start / 1e6,
        "histograms": [
            {"title": title, "rows": [row | {"name": names.short_wait_name(row["name"])} for row in rows]}
            for title, timed in tables.timings(figures)
            if (rows := [row for row in timed if row["buckets"]])
        ],
        "tables": [
            table._asdict() | {"measures": [MEASURES.get(column) for column in table.header]}
            for table in tables.tables(figures)
        ],
    }
