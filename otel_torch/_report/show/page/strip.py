"""The strip that shows a whole job, as data. Times are microseconds since the job began."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from otel_torch._base import wording
from otel_torch._report.attempts import BETWEEN_ATTEMPTS
from otel_torch._report.show import tables
from otel_torch._report.show.page import palette
from otel_torch._report.show.timeline import series
from otel_torch._report.show.timeline.attempt import Attempt, Extent
from otel_torch._report.show.timeline.bars import SLOW_STEP

T = TypeVar("T")
MAX_POINTS = 1000  # About one for each pixel.


def strip(attempts: Sequence[Attempt]) -> dict[str, Any]:
    length = attempts[-1].whole[1]
    slow = [(attempt, step) for attempt in attempts for step in series.slow_steps(attempt)]
    drawn = _longest_in_each_place(slow, lambda pair: pair[1].extent, length)
    uses = [column for attempt in attempts for column in _uses(attempt)]
    return {
        "stretches": [
            [[*each.extent, each.first, each.last, each.usual, each.longest] for each in _stretches(attempt, length)]
            for attempt in attempts
        ],
        "slowSteps": [[*step.extent, _in_words(attempt, step)] for attempt, step in drawn],
        "slowStepCount": len(slow),
        "slowStepColour": palette.of(SLOW_STEP).colour,
        "uses": uses if any(attempt.leader.profile.latest() for attempt in attempts) else [],
        "curves": [
            curve for curve in (*_memory(attempts), _loss(attempts)) if any(each[1:] for each in curve["lines"])
        ],
    }


def thinned(extents: Sequence[Extent], length: int) -> list[Extent]:
    return _longest_in_each_place(extents, lambda extent: extent, length)


def _longest_in_each_place(items: Sequence[T], extent_of: Callable[[T], Extent], length: int) -> list[T]:
    """Where there are more than the strip has room for."""
    if len(items) <= MAX_POINTS:
        return list(items)
    by_length = sorted(items, key=lambda item: extent_of(item)[1] - extent_of(item)[0])
    places = {extent_of(item)[0] * MAX_POINTS // max(length, 1): item for item in by_length}
    return [item for _, item in sorted(places.items())]


def _stretches(attempt: Attempt, length: int) -> list[series.Stretch]:
    return _longest_in_each_place(list(series.stretches(attempt)), lambda each: each.extent, length)


def _in_words(attempt: Attempt, step: series.SlowStep) -> str:
    seconds = wording.duration((step.extent[1] - step.extent[0]) / 1e6)
    text = (
        f"step {step.number:,} took {seconds}" if step.number <= attempt.job.steps else f"{seconds} after the last step"
    )
    if step.line is None:
        return text
    rank = f" on rank {step.process.rank}" if attempt.job.ranks[1:] else ""
    return f"{text}, at {tables.place(step.line.file, step.line.line)}{rank}"


def _uses(attempt: Attempt) -> list[list[Any]]:
    columns = series.uses(attempt)
    if attempt.previous is not None:
        columns.insert(0, series.Column((attempt.previous.whole[1], attempt.whole[0]), {BETWEEN_ATTEMPTS: 1.0}))
    return [
        [*extent, [[use, round(share, 4), palette.of_use(use)] for use, share in shares.items()]]
        for extent, shares in columns
    ]


def _memory(attempts: Sequence[Attempt]) -> list[dict[str, Any]]:
    """A curve has a line for each attempt, of [time, value, the value in words]."""
    curves = []
    for resource, title in series.MEMORY.items():
        lines = [series.memory(attempt, resource) for attempt in attempts]
        peak = max((size for line in lines for _, size in line), default=0)
        whose = ", on the rank that held most" if attempts[-1].job.ranks[1:] else ""
        curves.append(
            {
                "title": title[0].upper() + title[1:],
                "summary": f"{wording.size(peak)} at its peak{whose}",
                "bottom": [0, "0"],
                "top": [peak, wording.size(peak)],
                "lines": [[[time, size, wording.size(size)] for time, size in line] for line in lines],
            }
        )
    return curves


def _loss(attempts: Sequence[Attempt]) -> dict[str, Any]:
    lines = [
        [(time, value, f"{value:.4g} at step {number:,}") for time, value, number in series.loss(attempt)]
        for attempt in attempts
    ]
    points = [point for line in lines for point in line]
    values = [value for _, value, _ in points] or [0.0]
    return {
        "title": "Loss",
        "summary": f"from {points[0][2]} to {points[-1][2]}" if points else "",
        "bottom": [min(values), f"{min(values):.3g}"],
        "top": [max(values), f"{max(values):.3g}"],
        "lines": lines,
    }
