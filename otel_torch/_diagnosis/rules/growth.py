"""Memory, or something else that can run out, whose use keeps rising after warm-up."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

from otel_torch._base import wording
from otel_torch._diagnosis.finding import Finding, once_per_job
from otel_torch._diagnosis.model.job import Job
from otel_torch._diagnosis.model.process import WARMUP_STEPS, Process
from otel_torch._schema import names
from otel_torch._schema.names import Resource

MIN_READINGS = 10
MIN_BYTES = 100 * 10**6
MIN_SHARE = 0.05
WARM_UP = 0.2  # Of the run.
PARTS = 4
ALLOCATOR_WARM_UP = 600.0

# Whatever keeps checkpoints fills a disk. That matters if it is full before the job has run so many times as long.
HORIZON = 10

MEMORY = (Resource.HOST, Resource.DEVICE)
_KEEP_LESS = (
    "Keep only what you need: store `loss.item()` or `tensor.detach()` in place of a tensor with its graph, and "
    "empty or bound whatever collects a value in each step."
)
_CLONE = (
    "A tensor from a DataLoader's worker lies in shared memory and holds a file open, so `.clone()` whatever you keep"
)


class _Kind(NamedTuple):
    subject: str
    left: str  # The attribute that says how much is.
    advice: str
    least: int = MIN_BYTES


_KINDS = {
    Resource.HOST: _Kind("Memory", names.MEMORY_LEFT, _KEEP_LESS),
    Resource.DEVICE: _Kind("GPU memory", names.DEVICE_LEFT, _KEEP_LESS),
    Resource.DESCRIPTORS: _Kind(
        "The number of open files", names.DESCRIPTORS_LEFT, f"{_CLONE} of a batch. Close the files that you open.", 100
    ),
    Resource.SHARED_MEMORY: _Kind("Shared memory", names.SHARED_LEFT, f"{_CLONE} of a batch.", 10**7),
    Resource.DISK: _Kind(
        "What the checkpoints' disk holds",
        names.DISK_LEFT,
        "Keep only the latest checkpoints, or save elsewhere.",
        10**7,
    ),
}


class Growth(NamedTuple):
    amount: float
    seconds: float

    @property
    def rate(self) -> float:
        return self.amount / self.seconds


def find(job: Job) -> Iterator[Finding]:
    """Memory rises steadily after warm-up, on the `host` or, with `OTEL_TORCH_DEVICE=1`, on the `device`.

    The first fifth of the run is left out. Each quarter of the rest must have more memory than the one before, by a
    third of the mean rise or more, and it must rise by 100 MB and a twentieth in all. The line is where a variable of
    yours that grew meanwhile is added to. `figures` has `bytes_per_second` and `seconds_left`. The cost is the work at
    stake: the time of the growth, times the share of the free memory that it has used up. In the first 10 minutes,
    memory that was freed and that the allocator has kept does not count, unless a variable of yours grows.

    Open `descriptors`, `shared_memory` and the `disk` that checkpoints go to are watched in the same way, from 100
    files or 10 MB. They count only if they will run out before the job has run ten times as long. For descriptors,
    `figures` has `per_second`.

    A leak inside a library has no line.
    """
    return once_per_job(job, lambda process: of(process).items())


def steady_growth(readings: Sequence[tuple[int, int]]) -> Growth | None:
    """`readings` are times in nanoseconds, in order, each with what was used then."""
    if len(readings) < MIN_READINGS:
        return None
    # In whole numbers: a float cannot hold such a time, and its rounding could leave the last reading out.
    start, end = readings[0][0] + int(WARM_UP * (readings[-1][0] - readings[0][0])), readings[-1][0]
    edges = [start + (end - start) * part // PARTS for part in range(PARTS + 1)]
    parts = [[reading for reading in readings if low <= reading[0] <= high] for low, high in pairwise(edges)]
    if not all(parts) or end <= start:
        return None
    times, sizes = ([median(reading[column] for reading in part) for part in parts] for column in (0, 1))
    rises = [later - earlier for earlier, later in pairwise(sizes)]
    if times[-1] <= times[0] or min(rises) < sum(rises) / len(rises) / 3:
        return None
    return Growth(sum(rises) * (end - start) / (times[-1] - times[0]), (end - start) / 1e9) if sum(rises) > 0 else None


def of(process: Process) -> dict[str, Finding]:
    """By the resource that grows."""
    if 0 < process.steps < 2 * WARMUP_STEPS:
        return {}
    facts, found = process.profile.latest(), {}
    for resource, kind in _KINDS.items():
        used, left = readings(process, resource), facts.get(kind.left)
        growth = steady_growth(used)
        if growth is None or growth.amount < kind.least:
            continue
        if resource in MEMORY:
            matters = growth.amount >= MIN_SHARE * (used[-1][1] - growth.amount)
        else:
            matters = left is not None and left < HORIZON * growth.amount
        if resource == Resource.HOST:
            matters = matters and not _is_the_allocators(growth, facts)
            # The ranks of a host run the same code, and so are likely to use up its memory together.
            left = None if left is None else left // max(facts.get(names.CPU_SHARERS, 1), 1)
        if matters:
            found[resource] = _finding(growth, resource, left, process)
    return found


def readings(process: Process, resource: str) -> list[tuple[int, int]]:
    windows = process.profile.windows if process.steps else process.profile.early
    return [reading for window in windows for reading in window.readings[resource]]


def filling_line(process: Process) -> tuple[str | None, int | None]:
    """Where a variable of the user's that has grown is added to."""
    facts = process.profile.latest()
    return facts.get(names.GROWING_VARIABLE_FILE), facts.get(names.GROWING_VARIABLE_LINE)


def trend(process: Process, resource: str) -> str:
    """A sentence on how fast its use grows, or nothing."""
    growth = steady_growth(readings(process, resource))
    return _in_words(growth, resource) if growth else ""


def _in_words(growth: Growth, resource: str) -> str:
    rate, amount = (
        f"{float(f'{each:.2g}'):,g}" if resource == Resource.DESCRIPTORS else wording.size(each)
        for each in (growth.rate, growth.amount)
    )
    return f"{_KINDS[resource].subject} grows by {rate} a second, {amount} since warm-up."


def _finding(growth: Growth, resource: str, left: int | None, process: Process) -> Finding:
    kind, is_a_count = _KINDS[resource], resource == Resource.DESCRIPTORS
    summary = _in_words(growth, resource)
    figures, at_stake = {"per_second" if is_a_count else "bytes_per_second": growth.rate}, 0.0
    if left is not None:
        figures["seconds_left"] = seconds_left = max(left, 0) / growth.rate
        summary += f" At that rate it reaches the limit in {wording.duration(seconds_left)}."
        at_stake = growth.seconds * growth.amount / (growth.amount + max(left, 0))
    finding = Finding("memory_growth", summary, at_stake, kind.advice, cause=resource, figures=figures)
    if resource == Resource.DISK:
        saved = process.saves[-1].attributes if process.saves else {}
        return replace(finding, file=saved.get(names.CODE_FILE), line=saved.get(names.CODE_LINE))
    (file, line), variable = filling_line(process), process.profile.latest().get(names.GROWING_VARIABLE)
    unknown = "No list, dict or tensor of yours was seen to grow, so look in the libraries and the dataset"
    evidence = f"`{variable}` grows with it" if variable else None if file else unknown
    return replace(finding, file=file, line=line, evidence=evidence)


def _is_the_allocators(growth: Growth, facts: dict[str, Any]) -> bool:
    """It keeps what the job frees, until it has room for every mix of sizes."""
    kept_free = facts.get(names.MEMORY_KEPT_FREE, 0) >= growth.amount / 2
    return kept_free and growth.seconds < ALLOCATOR_WARM_UP and names.GROWING_VARIABLE_FILE not in facts
