"""The list of rules. The findings, `--fail-on`, the healthy sentence and the docs all follow it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum

from otel_torch.report.findings import (
    autotuning,
    compile_cache,
    compiles,
    contention,
    crashes,
    cuda_graphs,
    memory,
    restarts,
    slow_steps,
    slowdowns,
    stalls,
    stragglers,
    waits,
)
from otel_torch.report.findings.finding import Finding
from otel_torch.report.recording import Job


class Severity(IntEnum):
    """Findings are ranked by this first, and by their cost second."""

    FATAL = 0  # It ended the job.
    COSTLY = 1  # It cost the job time.


@dataclass(frozen=True)
class Rule:
    kind: str
    severity: Severity
    probes: tuple[str, ...]  # Without one of these, a job can have the trouble and get no finding.
    plural: str  # As in "no recompiles".
    find: Callable[[Job], Iterable[Finding]]  # Its docstring is the rule's entry in docs/findings.md.


# Where two findings cost the same, as when one compile is both a stall and a recompile, the earlier rule's goes first.
RULES = (
    Rule("crash", Severity.FATAL, ("endings",), "crashes", crashes.find),
    Rule("restart", Severity.COSTLY, ("endings", "steps"), "restarts", restarts.find),
    Rule("stall", Severity.COSTLY, ("stall",), "stalls", stalls.find),
    Rule("recompile_limit", Severity.COSTLY, ("compile",), "recompiles", compiles.find_limits),
    Rule("straggler", Severity.COSTLY, ("steps", "collectives"), "stragglers", stragglers.find),
    Rule("recompile", Severity.COSTLY, ("compile",), "recompiles", compiles.find_recompiles),
    Rule("slow_wait", Severity.COSTLY, ("wait_counters", "dataloader"), "slow waits", waits.find),
    Rule("graph_break", Severity.COSTLY, ("compile",), "graph breaks", compiles.find_graph_breaks),
    Rule("eager_fallback", Severity.COSTLY, ("compile",), "graph breaks", compiles.find_fallbacks),
    Rule("cache_bypass", Severity.COSTLY, ("compile",), "cache bypasses", compile_cache.find),
    Rule("autotuning", Severity.COSTLY, ("compile",), "late kernel tuning", autotuning.find),
    Rule("cuda_graphs", Severity.COSTLY, ("compile",), "CUDA graph troubles", cuda_graphs.find),
    Rule("slow_steps", Severity.COSTLY, ("ledger", "sampler", "checkpoints"), "slow steps", slow_steps.find),
    Rule("slowdown", Severity.COSTLY, ("ledger",), "slowdowns", slowdowns.find),
    Rule("memory_growth", Severity.COSTLY, ("resources",), "memory growth", memory.find),
    Rule("cpu_contention", Severity.COSTLY, ("resources",), "CPU contention", contention.find),
)

KINDS = tuple(rule.kind for rule in RULES)


def rank_of(finding: Finding) -> tuple[Severity, float, int]:
    position = KINDS.index(finding.kind)
    return RULES[position].severity, -round(finding.seconds, 6), position
