"""A job's figures, as they appear under `jobs` in the JSON report."""

from __future__ import annotations

from collections import Counter
from datetime import datetime, timezone
from typing import Any

from otel_torch._schema import names
from otel_torch.report import ledger, profile
from otel_torch.report.findings import stalls
from otel_torch.report.histogram import Histogram, merged
from otel_torch.report.process import SETUP_SPANS, Process
from otel_torch.report.recording import Job

MAX_LINES = 20


def overview(job: Job) -> dict[str, Any]:
    time = ledger.time_by_use(job)
    return {
        "id": job.id,
        "attempt": job.attempt,
        "service": job.service,
        "torch_version": job.processes[0].identity.get(names.TORCH_VERSION),
        "started": datetime.fromtimestamp(job.start / 1e9, timezone.utc).isoformat(timespec="seconds"),
        "seconds": job.seconds,
        "outcome": job.outcome,
        "time": time,
        "goodput": time[names.Use.PRODUCTIVE] / job.seconds if job.seconds else 0.0,
        "usual_step": profile.usual_step(window for process in job.processes for window in process.profile.windows),
        "lines": _lines(job),
        "memory": _peak_memory(job),
        "device": _device(job),
        "world_size": job.world_size,
        "missing_ranks": job.missing_ranks,
        "steps": job.steps,
        "spans": sum(process.span_count for process in job.processes),
        "probes": job.probes,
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


def _lines(job: Job) -> list[dict[str, Any]]:
    """Where the usual step goes, by the user's lines, on the average rank."""
    windows = [window for process in job.processes for window in process.profile.windows]
    usual, shares = profile.usual_step(windows) or 0.0, profile.shares(windows)
    longest = sorted(profile.by_line(shares.items()).items(), key=lambda pair: (-pair[1], pair[0]))[:MAX_LINES]
    return [
        {
            "file": line.file,
            "line": line.line,
            "function": line.function,
            "seconds": share * usual,
            "share": share,
            "inside": str(place) if (place := profile.deeper_place(line, shares.items())) else None,
        }
        for line, share in longest
    ]


def _device(job: Job) -> dict[str, Any] | None:
    by_bound = _by(job, names.DEVICE_STEP_DURATION, names.DEVICE_BOUND)
    steps = merged(by_bound.values())
    if not steps.count:
        return None
    share = by_bound.get(names.Bound.DEVICE, Histogram()).count / steps.count

    def total(metric: names.Metric) -> int:
        return int(sum(count for process in job.processes for _, count in process.series(metric)))

    memory = [process.by(names.DEVICE_MEMORY, names.DEVICE_MEMORY_STATE) for process in job.processes]
    return {
        "step_mean": steps.mean,
        "bound": names.Bound.DEVICE if share >= 0.5 else names.Bound.HOST,
        "device_bound_share": share,
        "peak_memory": max(each.get(names.MemoryState.PEAK, 0) for each in memory),
        "allocation_retries": total(names.DEVICE_RETRIES),
        "out_of_memory_errors": total(names.DEVICE_OOMS),
    }


def _peak_memory(job: Job) -> int | None:
    """Of the process that held most, without mapped files."""
    windows = (window for process in job.processes for window in process.profile.windows)
    return max((size for window in windows for _, size in window.memory), default=None)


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
            ("step on the device", names.DEVICE_STEP_DURATION),
            ("checkpoint", names.CHECKPOINT_DURATION),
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
    return sorted(used, key=lambda pair: (not names.is_a_wait(pair[0]), -pair[1].total))


def _rank(process: Process) -> dict[str, Any]:
    waited = process.by(names.COLLECTIVE_DURATION, names.COLLECTIVE_TIMING)
    timed = merged(histogram for timing, histogram in waited.items() if timing != names.Timing.ENQUEUE)
    return {
        "rank": process.rank,
        "host": process.identity.get(names.HOST_NAME),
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
    parts = dict.fromkeys((*SETUP_SPANS, "compile", names.DATALOADER_SPAN.name), 0.0)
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
        if outcome in (names.CompileOutcome.EAGER_FALLBACK, names.CompileOutcome.RECOMPILE_LIMIT)
    }
    breaks = sum(len(found.compiles) for found in log.breaks.values())
    return {
        "rank": process.rank,
        "count": sum(
            tally.count
            for (_, outcome), tally in log.by_outcome.items()
            if outcome != names.CompileOutcome.RECOMPILE_LIMIT
        ),
        "seconds": log.seconds_since(0),
        "recompiles": sum(group.count for group in log.recompiles.values()),
        "recompiles_after_warmup": sum(group.since(process.warm_since)[0] for group in log.recompiles.values()),
        "graph_breaks": breaks or int(sum(count for _, count in process.series(names.GRAPH_BREAKS))),
        "restart_seconds": sum(log.restart_seconds.values()),
        "cache": dict(cache),
        "cache_hit_rate": cache[names.Cache.HIT] / cache.total() if cache else None,
        "eager_functions": [site._asdict() | {"outcome": outcome} for site, outcome in eager],
    }
