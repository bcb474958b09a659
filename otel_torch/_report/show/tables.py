"""A job's figures as titled tables of text, which the terminal and the HTML page both show."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from otel_torch._base.wording import counted, duration, size
from otel_torch._diagnosis.finding import Finding
from otel_torch._schema.names import is_a_wait, short_wait_name

_MOST_RANKS_IN_ORDER = 16
# The label and the format of each figure.
OF_TRAINING = {
    "loss": ("loss at the end", "{:.4g}".format),
    "samples_per_second": ("samples a second", "{:,.1f}".format),
}


class TextTable(NamedTuple):
    title: str
    header: tuple[str, ...]  # Empty for a list of labels and values. Otherwise all columns but the first are figures.
    rows: list[tuple[str, ...]]


def blame(finding: Finding) -> str:
    """Whose fault a crash was, and what a scheduler should do. Empty for other findings."""
    if finding.fault is None:
        return ""
    retry = {True: "yes", False: "no", None: "unknown"}[finding.retry]
    return f"Fault: {finding.fault}. Retry: {retry}." + (
        f" Take out: {', '.join(finding.hosts)}." if finding.hosts else ""
    )


def heading(job: dict[str, Any]) -> str:
    parts = [
        job["service"],
        f"job {job['id']}" if job["id"] else "",
        f"attempt {job['attempt']}" * bool(job["attempt"]),
    ]
    parts += [counted(job["world_size"], "rank") * (job["world_size"] > 1), counted(job["steps"], "step")]
    parts += [duration(job["seconds"]), f"torch {job['torch_version']}" if job["torch_version"] else ""]
    parts += [job["outcome"]] if job["outcome"] != "unknown" else []
    return ", ".join(filter(None, parts))


def tables(job: dict[str, Any]) -> Iterator[TextTable]:
    if job["stalls"]:
        yield TextTable("Stalls", (), [_stall(stall) for stall in job["stalls"]])
    if rows := [(label, form(job[key])) for key, (label, form) in OF_TRAINING.items() if job[key] is not None]:
        yield TextTable("Training", (), list(rows))
    if job["lines"]:
        title = (
            f"The usual step takes {duration(job['usual_step'])}" if job["usual_step"] else "Where the run's time went"
        )
        yield TextTable(title, ("line", "time", "share"), [_line(line) for line in job["lines"]])
    if device := job["device"]:
        yield TextTable(f"On the GPU, the job is bound by the {device['bound']}", (), list(_device(device)))
    if (startup := job["startup"]) and (job["steps"] or not job["lines"]):
        parts = sorted(startup["parts"].items(), key=lambda part: -part[1])
        what = "Startup" if job["steps"] else "Startup, which no optimizer step ended,"
        title = f"{what} took {duration(startup['seconds'])}{_on_rank(startup)}"
        yield TextTable(title, (), [(name, duration(seconds)) for name, seconds in parts])
    if job["compile"]:
        yield TextTable(f"Compiles{_on_rank(job['compile'])}", (), list(_compile(job["compile"])))
    if len(job["ranks"]) > 1:
        header = ("rank", "steps", "mean step", "input", "compile", "gc", "collectives")
        title = "Ranks" if len(job["ranks"]) <= _MOST_RANKS_IN_ORDER else "Ranks, those that wait least first"
        yield TextTable(title, header, [_rank(rank) for rank in _least_waiting_first(job["ranks"])])
    for title, timed in timings(job):
        yield TextTable(title, ("name", "count", "total", "p50", "p99", "max"), [_figures(row) for row in timed])


def timings(job: dict[str, Any]) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """The histograms in titled groups, with the largest total first in each."""
    counters = job["wait_counters"]
    for title, rows in (
        ("Durations", job["durations"]),
        ("Wait counters", [row for row in counters if is_a_wait(row["name"])]),
        ("Counters that time a compile or stay open", [row for row in counters if not is_a_wait(row["name"])]),
    ):
        if rows:
            yield title, sorted(rows, key=lambda row: -row["total"])


def _line(line: dict[str, Any]) -> tuple[str, ...]:
    label = f"{place(line['file'], line['line'])} in {line['function']}"
    # A library's path is long, and its last two parts say enough.
    inside = re.sub(r"\(.*/([^/]+/[^/]+)$", r"(\1", line["inside"] or "")
    return label + (f", mostly inside {inside}" if inside else ""), duration(line["seconds"]), f"{line['share']:.0%}"


def _device(figures: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    yield "mean step on the device", duration(figures["step_mean"])
    yield "steps in which it lagged the host", f"{figures['device_bound_share']:.0%}"
    yield "peak memory", size(figures["peak_memory"])
    yield "allocations that were retried", f"{figures['allocation_retries']:,}"
    yield "out-of-memory errors", f"{figures['out_of_memory_errors']:,}"


def _on_rank(section: dict[str, Any]) -> str:
    return "" if section["rank"] is None else f" on rank {section['rank']}, the slowest"


def _stall(stall: dict[str, Any]) -> tuple[str, ...]:
    state = "expected" if stall["expected"] else "recovered" if stall["recovered"] else "no recovery seen"
    return f"{stall['kind'].replace('_', ' ')}, {duration(stall['seconds'])}", f"{stall['summary']} ({state})"


def _compile(figures: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    yield "compiles", f"{figures['count']:,} in {duration(figures['seconds'])}"
    late = figures["recompiles_after_warmup"]
    yield "recompiles", f"{figures['recompiles']:,}" + f", {late:,} of them after warm-up" * bool(late)
    lost = figures["restart_seconds"]
    yield "graph breaks", f"{figures['graph_breaks']:,}" + f"; restarts took {duration(lost)}" * bool(lost)
    if cache := figures["cache"]:
        counts = ", ".join(f"{count:,} {state}" for state, count in sorted(cache.items()))
        yield "cache hit rate", f"{figures['cache_hit_rate']:.0%} ({counts})"
    for site in figures["eager_functions"]:
        yield (
            "ran eager",
            f"{site['function']} ({site['outcome'].replace('_', ' ')}) {place(site['file'], site['line'])}",
        )


def _least_waiting_first(ranks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """In a long list the ranks that hold up the others come first, where a cut-off table still shows them."""
    if len(ranks) <= _MOST_RANKS_IN_ORDER:
        return ranks
    return sorted(ranks, key=lambda r: (r["collectives"] or 0) - r["input"] - r["compile"] - r["gc"])


def _rank(rank: dict[str, Any]) -> tuple[str, ...]:
    times = (rank[key] for key in ("step_mean", "input", "compile", "gc", "collectives"))
    label = f"{rank['rank']} on {rank['host']}" if rank["host"] else str(rank["rank"])
    return label, f"{rank['steps']:,}", *(duration(seconds) if seconds else "-" for seconds in times)


def _figures(row: dict[str, Any]) -> tuple[str, ...]:
    return (
        short_wait_name(row["name"]),
        f"{row['count']:,}",
        *(duration(row[key]) for key in ("total", "p50", "p99", "max")),
    )


def place(file: str | None, line: int | None) -> str:
    """Relative to the current folder, where the file is below it."""
    file = (file or "").removeprefix(os.getcwd() + os.sep)
    return f"{file}:{line}" if file and line is not None else file
