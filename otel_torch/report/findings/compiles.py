"""Recompiles by root cause, the recompile limit, graph breaks, and functions that did not compile."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterator

from otel_torch import _names as names
from otel_torch.report import guards
from otel_torch.report.compile_log import Site, Tally, frame_of
from otel_torch.report.findings.finding import NO_SPANS, Finding, once_per_job
from otel_torch.report.histogram import Histogram
from otel_torch.report.process import WARMUP_STEPS, Process
from otel_torch.report.recording import Job
from otel_torch.report.wording import counted, duration, first_line

_Keyed = Iterator[tuple[Hashable, Finding]]

_BREAK_ADVICE = [
    (re.compile(pattern, re.IGNORECASE), advice)
    for pattern, advice in (
        (
            r"logg(er|ing)|\bprint\b",
            "Move the logging out of the compiled function, or guard it with `if not torch.compiler.is_compiling()`.",
        ),
        (
            r"\bitem\b|tolist",
            "Keep the value as a tensor until after the compiled function, or set "
            "torch._dynamo.config.capture_scalar_outputs = True.",
        ),
        (
            r"data.dependent (branch|jump)",
            "The code branches on a tensor's value. Use torch.where or torch.cond, or decide outside the function.",
        ),
        (
            r"dynamic shape operator",
            "The result's shape depends on data. Use a mask of fixed shape, or set "
            "torch._dynamo.config.capture_dynamic_output_shape_ops = True.",
        ),
        (
            r"graph_break\(\)|compiler\.disable|_dynamo\.disable",
            "The code asks for this break. Remove the request if it is no longer needed.",
        ),
    )
]
_OTHER_BREAK = "Move this line out of the compiled function, or rewrite it with operations that Dynamo can trace."
_NOT_COMPILED = {
    "eager_fallback": (
        "fell back to eager mode",
        'Run with TORCH_LOGS="graph_breaks" to see what Dynamo could not trace. A graph break inside a loop or a '
        "`try` block makes it give up on the whole function.",
    ),
    "failed": (
        "failed to compile",
        "The error was raised to the caller: see the job's output. Under fullgraph=True any graph break is an error.",
    ),
}
# Torch breaks the graph around every optimizer step on purpose, in `_use_grad`. No user can remove that.
_OPTIMIZER_BREAK = re.compile(r"torch/optim/optimizer\.py.*graph_break\(\)")
_TORCH_FILE = re.compile(r"-packages/torch/")


def find(job: Job) -> Iterator[Finding]:
    for family in (_recompiles, _recompiles_from_metrics, _gave_up, _graph_breaks):
        yield from once_per_job(job, family)


def _recompiles(process: Process) -> _Keyed:
    for (change, site), group in process.compiles.recompiles.items():
        late, _ = group.since(process.warm_since)
        what = counted(group.changes, change.noun) + (f" of `{change.subject}`" if change.subject else "")
        summary = f"{what} in `{site.function}` caused {counted(group.count, 'recompile')}, {duration(group.seconds)}"
        if late:
            summary += f"; {late:,} came after the first {WARMUP_STEPS} steps"
        yield (
            (change, site),
            Finding(
                "recompile",
                summary + ".",
                group.seconds,
                change.advice,
                function=site.function,
                file=site.file,
                line=site.line,
                count=group.count,
                after_warmup=late if process.steps else None,
                evidence=guards.parse(group.example.attributes[names.COMPILE_RECOMPILE_REASON])[2],
            ),
        )


def _recompiles_from_metrics(process: Process) -> _Keyed:
    """A job whose traces were sampled away, or not exported, must not pass as healthy."""
    if process.compiles.count:
        return
    by_outcome = process.by(names.COMPILE_DURATION, names.COMPILE_OUTCOME)
    each, total = by_outcome.get("compiled", Histogram()).mean, 0.0
    for function, count in process.by(names.RECOMPILES, names.CODE_FUNCTION).items():
        if count >= 1:
            total += each * count
            summary = f"`{function}` had {counted(int(count), 'recompile')}, about {duration(each * count)}."
            yield function, Finding("recompile", summary, each * count, NO_SPANS, function=function, count=int(count))
    if hits := by_outcome.get("recompile_limit", Histogram()).count:
        summary = f"The recompile limit was hit {counted(hits, 'time')}."
        yield None, Finding("recompile_limit", summary, total, NO_SPANS, count=hits)


def _gave_up(process: Process) -> _Keyed:
    for (site, outcome), tally in process.compiles.by_outcome.items():
        if outcome == "recompile_limit":
            yield (site, outcome), _limit(process, site, tally)
        elif outcome == "failed" or (outcome == "eager_fallback" and not _TORCH_FILE.search(site.file or "")):
            yield (site, outcome), _not_compiled(site, outcome, tally)


def _limit(process: Process, site: Site, tally: Tally) -> Finding:
    attributes = tally.example.attributes
    change, _, guard = guards.parse(attributes.get(names.COMPILE_RECOMPILE_REASON, ""))
    seconds = process.compiles.recompile_seconds_by_frame.get(frame_of(tally.example), 0.0) + tally.seconds
    because = f", because `{change.subject}` kept changing" if change.subject and change.kind != "other" else ""
    return Finding(
        "recompile_limit",
        f"`{site.function}` hit the recompile limit after {duration(seconds)} of recompiling{because}. "
        "Calls that fit none of its graphs are no longer compiled.",
        seconds,
        f"{change.advice} Raise torch._dynamo.config.recompile_limit only if the variants are few.",
        function=site.function,
        file=site.file,
        line=site.line,
        count=tally.count,
        evidence=guard or None,
    )


def _not_compiled(site: Site, outcome: str, tally: Tally) -> Finding:
    attributes = tally.example.attributes
    error = attributes.get(names.ERROR_TYPE)
    what, advice = _NOT_COMPILED[outcome]
    return Finding(
        "eager_fallback",
        f"`{site.function}` {what}{f' ({error})' if error else ''}, after {duration(tally.seconds)} of trying.",
        tally.seconds,
        advice,
        function=site.function,
        file=site.file,
        line=site.line,
        count=tally.count,
        evidence="\n".join(map(first_line, attributes.get(names.COMPILE_RESTART_REASONS, ()))) or None,
    )


def _graph_breaks(process: Process) -> _Keyed:
    log = process.compiles
    if not log.breaks:
        yield from _graph_breaks_from_metrics(process)
    breaks_in = Counter(parent for found in log.breaks.values() for parent in found.compiles)
    for (file, line, what), found in log.breaks.items():
        get = found.example.attributes.get
        if _OPTIMIZER_BREAK.search(f"{get(names.BREAK_ORIGIN) or file} {what}"):
            continue
        # Torch times a compile's restarts together, so its breaks share that time.
        seconds = sum(log.restart_seconds.get(parent, 0.0) / breaks_in[parent] for parent in found.compiles)
        reason, url = get(names.BREAK_REASON, ""), get(names.BREAK_URL)
        explained = "\n".join(reason.splitlines()[:2])
        advice = next((text for pattern, text in _BREAK_ADVICE if pattern.search(f"{what} {explained}")), _OTHER_BREAK)
        function = Site.of(found.example).function if get(names.CODE_FUNCTION) else None
        yield (
            (file, line, what),
            Finding(
                "graph_break",
                f"A graph break{f' in `{function}`' if function else ''} ({first_line(what, 100)}) split "
                f"{counted(len(found.compiles), 'compile')} and cost {duration(seconds)} in restarts.",
                seconds,
                f"{advice} See {url}" if url else advice,
                function=function,
                file=file,
                line=line,
                count=len(found.compiles),
                evidence=explained or None,
            ),
        )


def _graph_breaks_from_metrics(process: Process) -> _Keyed:
    lost = process.by(names.RESTART_TIME, names.CODE_FUNCTION)
    for function, count in process.by(names.GRAPH_BREAKS, names.CODE_FUNCTION).items():
        if count >= 1 and function != "_use_grad":
            seconds = lost.get(function, 0.0)
            summary = f"{counted(int(count), 'graph break')} in `{function}` cost {duration(seconds)} in restarts."
            yield function, Finding("graph_break", summary, seconds, NO_SPANS, function=function, count=int(count))
