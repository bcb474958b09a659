"""A job's figures, as they appear under `jobs` in the JSON report."""

from __future__ import annotations

from collections import Counter
from datetime import datetime, timezone
from typing import Any

from otel_torch import _names as names
from otel_torch.report.findings import stalls, waits
from otel_torch.report.histogram import Histogram, merged
from otel_torch.report.process import SETUP_SPANS, Process
from otel_torch.report.recording import Job


def overview(job: Job) -> dict[str, Any]:
    return {
        "id": job.id,
        "attempt": job.attempt,
        "service": job.service,
        "torch_version": job.processes[0].identity.get(names.TORCH_VERSION),
        "started": datetime.fromtimestamp(job.start / 1e9, timezone.utc).isoformat(timespec="seconds"),
        "seconds": job.seconds,
        "world_size": job.world_size,
        "missing_ranks": job.missing_ranks,
        "steps": job.steps,
        "spans": sum(process.span_count for process in job.processes),
        "startup": _startup(job),
        "compile": _compile(job),
        "durations": [_figures(name, histogram) for name, histogram in _durations(job).items() if histogram.count],
        "wait_counters": [_figures(name, histogram) for name, histogram in _wait_counters(job)],
        "ranks": [_rank(process) for process in job.ranks],
        "stalls": [
            {
                "kind": stall.kind,
                "summary": stall.summary,
                "seconds": stall.seconds,
                "culprit_ranks": stall.culprits,
                "recovered": stall.recovered,
                "expected": stall.expected,
            }
            for stall in stalls.stalls(job)
        ],
    }


def _figures(name: str, histogram: Histogram) -> dict[str, Any]:
    return {
        "name": name,
        "count": histogram.count,
        "total": histogram.total,
        "p50": histogram.quantile(0.5),
        "p99": histogram.quantile(0.99),
        "max": histogram.longest,
        # The last bucket has no upper bound.
        "buckets": [[bound, n] for bound, n in zip((*histogram.bounds, None), histogram.counts, strict=False) if n],
    }


def _by(job: Job, metric: names.Metric, attribute: str) -> dict[str, Histogram]:
    totals: dict[str, Histogram] = {}
    for process in job.processes:
        for label, histogram in process.by(metric, attribute).items():
            totals[label] = totals.get(label, Histogram()) + histogram
    return totals


def _durations(job: Job) -> dict[str, Histogram]:
    durations = {
        name: merged(process.histogram(metric) for process in job.processes)
        for name, metric in (
            ("step", names.STEP_DURATION),
            ("dataloader", names.DATALOADER_DURATION),
            ("gc", names.GC_DURATION),
            ("compile", names.COMPILE_DURATION),
        )
    }
    for process in job.processes:
        for attributes, histogram in process.series(names.COLLECTIVE_DURATION):
            name = f"{attributes.get(names.COLLECTIVE_OP, 'other')} ({attributes.get(names.COLLECTIVE_TIMING, '?')})"
            durations[name] = durations.get(name, Histogram()) + histogram
    return durations


def _wait_counters(job: Job) -> list[tuple[str, Histogram]]:
    """Real waits first, then the counters that repeat a compile or are open by design."""
    used = [pair for pair in _by(job, names.WAIT_DURATION, names.WAIT_NAME).items() if pair[1].count]
    return sorted(used, key=lambda pair: (waits.NOT_A_WAIT.search(pair[0]) is not None, -pair[1].total))


def _rank(process: Process) -> dict[str, Any]:
    waited = process.by(names.COLLECTIVE_DURATION, names.COLLECTIVE_TIMING)
    timed = merged(histogram for timing, histogram in waited.items() if timing != "enqueue")
    return {
        "rank": process.rank,
        "host": process.identity.get("host.name"),
        "steps": process.steps,
        "step_mean": process.histogram(names.STEP_DURATION).mean,
        "input": process.histogram(names.DATALOADER_DURATION).total,
        "compile": process.compiles.seconds_since(0),
        "gc": process.histogram(names.GC_DURATION).total,
        "collectives": timed.total if timed.count else None,
    }


def _startup(job: Job) -> dict[str, Any] | None:
    """Where the slowest rank's startup went."""
    started = [(process, process.startup) for process in job.processes if process.startup is not None]
    if not started:
        return None
    process, startup = max(started, key=lambda pair: pair[1].seconds)
    log = process.compiles
    parts = dict.fromkeys((*SETUP_SPANS, "compile", "dataloader"), 0.0)
    parts["compile"] = log.seconds_since(0) - log.seconds_since(startup.end)
    for span in (*process.setup, *process.first_pauses):
        if span.name in parts and span.start < startup.end:
            parts[span.name] += span.seconds
    parts["other"] = max(0.0, startup.seconds - sum(parts.values()))
    return {
        "rank": process.rank,
        "seconds": startup.seconds,
        "parts": {name: seconds for name, seconds in parts.items() if seconds >= 0.001},
    }


def _compile(job: Job) -> dict[str, Any] | None:
    """Counts and times are those of the rank that compiled longest. The cache is counted over all ranks."""
    compiling = [process for process in job.processes if process.compiles.count]
    if not compiling:
        return None
    process = max(compiling, key=lambda process: process.compiles.seconds_since(0))
    log = process.compiles
    cache = sum((other.compiles.cache for other in compiling), Counter[str]())
    eager = {
        (site, outcome): None
        for other in compiling
        for site, outcome in other.compiles.by_outcome
        if outcome in ("eager_fallback", "recompile_limit")
    }
    breaks = sum(len(found.compiles) for found in log.breaks.values())
    return {
        "rank": process.rank,
        "count": sum(tally.count for (_, outcome), tally in log.by_outcome.items() if outcome != "recompile_limit"),
        "seconds": log.seconds_since(0),
        "recompiles": sum(group.count for group in log.recompiles.values()),
        "recompiles_after_warmup": sum(group.since(process.warm_since)[0] for group in log.recompiles.values()),
        "graph_breaks": breaks or int(sum(count for _, count in process.series(names.GRAPH_BREAKS))),
        "restart_seconds": sum(log.restart_seconds.values()),
        "cache": dict(cache),
        "cache_hit_rate": cache["hit"] / cache.total() if cache else None,
        "eager_functions": [site._asdict() | {"outcome": outcome} for site, outcome in eager],
    }
