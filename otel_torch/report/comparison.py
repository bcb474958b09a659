"""What changed between two runs, as data."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean, stdev
from typing import Any

from otel_torch._schema import names
from otel_torch._schema.names import Use
from otel_torch.report import profile
from otel_torch.report.diagnosis import diagnose
from otel_torch.report.findings.finding import Finding
from otel_torch.report.histogram import merged
from otel_torch.report.job import Job
from otel_torch.report.recording import Recording

Json = dict[str, Any]
MAX_LINES = 8
# A line's change is shown from this share of a step, and from this many standard errors of the sampling.
LINE_SHARE = 0.02
SIGMAS = 3
SAMPLE_SECONDS = 0.1
# With too few stretches of training to show the noise, this much of a change is taken to be noise.
ASSUMED_NOISE = 0.1


@dataclass(frozen=True)
class Run:
    """The latest job in some files."""

    job: Job
    figures: Json
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...]

    @classmethod
    def of(cls, recording: Recording) -> Run:
        job = max(recording.jobs, key=lambda job: (job.steps > 1, job.start))
        diagnosis = diagnose(Recording((job,), recording.warnings))
        chosen = [f"It holds {len(recording.jobs)} jobs; the latest that trained is compared."] * (
            len(recording.jobs) > 1
        )
        return cls(job, diagnosis.jobs[0], diagnosis.findings, (*chosen, *diagnosis.warnings))

    @property
    def windows(self) -> list[profile.Window]:
        return max(self.job.processes, key=lambda process: process.steps).profile.windows

    @property
    def mean_step(self) -> float | None:
        """With the slow steps, and without step 1, which is only the first update."""
        if self.windows:
            return sum(window.seconds for window in self.windows) / sum(window.steps for window in self.windows)
        steps = max(
            (process.histogram(names.STEP_DURATION) for process in self.job.processes), key=lambda each: each.count
        )
        return steps.total / (steps.count - 1) if steps.count > 1 else None

    @property
    def noise(self) -> float:
        """How far `mean_step` may be off, as a share: by its spread between stretches, or by waits for a core."""
        means = [window.seconds / window.steps for window in self.windows if window.steps > 1]
        seconds = sum(window.seconds for window in self.windows)
        if not seconds:
            return ASSUMED_NOISE
        waited = sum(window.facts.get(names.CPU_TRAINER_WAITED, 0.0) for window in self.windows) / seconds
        if len(means) < 3:
            return float(max(ASSUMED_NOISE, waited))
        return float(max(2 * stdev(means) / len(means) ** 0.5 / (fmean(means) or 1.0), waited))

    def measures(self) -> dict[str, float | None]:
        steps = merged(process.histogram(names.STEP_DURATION) for process in self.job.processes)
        startup = self.figures["startup"]
        return {
            "first_step": startup["seconds"] if startup and self.job.steps else None,
            "usual_step": self.figures["usual_step"] or (steps.quantile(0.5) if steps.count else None),
            "mean_step": self.mean_step,
            "p99_step": steps.quantile(0.99) if steps.count else None,
            "longest_step": steps.longest if steps.count else None,
            "goodput": self.figures["goodput"],
            "memory": self.figures["memory"],
        }


def compare(before: Run, after: Run) -> Json:
    then, now = before.measures(), after.measures()
    slowdown = now["mean_step"] / then["mean_step"] - 1 if now["mean_step"] and then["mean_step"] else None
    return {
        "before": _identity(before),
        "after": _identity(after),
        "slowdown": slowdown,
        "noise": (before.noise**2 + after.noise**2) ** 0.5,
        "measures": {name: {"before": then[name], "after": now[name]} for name in then},
        "time": {
            use: {"before": before.figures["time"][use], "after": after.figures["time"][use]} for use in Use.meanings
        },
        "findings": {"came": _only_in(after, before), "went": _only_in(before, after)},
        "lines": _lines(before, after),
        "warnings": [
            f"{side}: {text}" for side, run in (("before", before), ("after", after)) for text in run.warnings
        ],
    }


def _identity(run: Run) -> Json:
    return {
        key: run.figures[key]
        for key in ("id", "attempt", "service", "started", "seconds", "steps", "world_size", "outcome")
    }


def _only_in(run: Run, other: Run) -> list[Json]:
    """Line numbers move when a file is edited, and folders differ from run to run, so neither counts."""

    def key(finding: Finding) -> object:
        return finding.kind, finding.cause, finding.function, os.path.basename(finding.file or "")

    theirs = Counter(map(key, other.findings))
    found = []
    for finding in run.findings:
        theirs[key(finding)] -= 1
        if theirs[key(finding)] < 0:
            found.append(finding.as_json())
    return found


def _per_step(run: Run) -> dict[profile.Frame, float]:
    """Each line's seconds in the mean step of the mean rank: its part of the usual step, and of the slow ones."""
    processes = [process for process in run.job.processes if process.profile.windows]
    seconds: dict[profile.Frame, float] = defaultdict(float)
    for process in processes:
        steps = sum(window.steps for window in process.profile.windows)
        slow = profile.by_line((step.stack, step.excess / steps) for step in process.profile.slow_steps)
        for line, each in (*profile.lines_of_a_step(process.profile.windows).items(), *slow.items()):
            seconds[line] += each / len(processes)
    return seconds


def _lines(before: Run, after: Run) -> list[Json]:
    then, now = _per_step(before), _per_step(after)
    if not then or not now:
        return []
    rows = []
    for old, new in _paired(then, now):
        was, has = then[old] if old else 0.0, now[new] if new else 0.0
        error = (_variance(was, before) + _variance(has, after)) ** 0.5
        line = new or old
        if line and abs(has - was) > max(SIGMAS * error, LINE_SHARE * sum(now.values())):
            rows.append({"file": line.file, "line": line.line, "function": line.function, "before": was, "after": has})
    return sorted(rows, key=lambda row: -abs(row["after"] - row["before"]))[:MAX_LINES]  # type: ignore[operator]


def _variance(seconds: float, run: Run) -> float:
    """Of a line's time a step, given how few samples it rests on."""
    windows = [window for process in run.job.processes for window in process.profile.windows]
    samples = max(sum(sum(window.stacks.values()) for window in windows) / SAMPLE_SECONDS, 1.0)
    step = profile.usual_step(windows) or 0.0
    share = min(seconds / step, 1.0) if step else 0.0
    return step**2 * share * (1 - share) / samples


Pair = tuple[profile.Frame | None, profile.Frame | None]


def _paired(then: dict[profile.Frame, float], now: dict[profile.Frame, float]) -> list[Pair]:
    """An added line moves those below it. So lines are paired within each function, by their text if it is known."""
    functions: dict[object, tuple[list[profile.Frame], list[profile.Frame]]] = defaultdict(lambda: ([], []))
    for side, lines in enumerate((then, now)):
        for line in sorted(lines):
            functions[os.path.basename(line.file), line.function, line.digest or line.line][side].append(line)
    return [pair for olds, news in functions.values() for pair in zip_longest(olds, news)]
