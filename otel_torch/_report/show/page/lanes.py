"""A job's timeline as data: a lane of bars for each rank, with its attempts one after another."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from otel_torch._base import wording
from otel_torch._diagnosis.model.process import STEP, Process
from otel_torch._diagnosis.model.telemetry import Attributes, Span
from otel_torch._report.show.page import palette
from otel_torch._report.show.page.palette import Style
from otel_torch._report.show.timeline.attempt import Attempt, Extent
from otel_torch._report.show.timeline.bars import SLOW_STEP, Bar
from otel_torch._report.show.timeline.facts import facts
from otel_torch._schema import names

# Dozens of collectives can be under way at once. Only phases, which nest, get any number of levels.
MAX_LEVELS = 4
_STEP_ROW = palette.KINDS[STEP].row


class Strings(dict[str, int]):
    """Each text is in the page once, and spans refer to it by its number."""

    def __init__(self) -> None:
        self._of_attributes: dict[tuple[Any, ...], list[int]] = {}

    def of_attributes(self, attributes: Attributes) -> list[int]:
        """Each key and its text. The ranks of a job mostly have the same attributes, which are put into words once."""
        if (key := tuple(attributes.items())) not in self._of_attributes:
            self._of_attributes[key] = [self[text] for fact in facts(attributes) for text in fact]
        return self._of_attributes[key]

    def __missing__(self, text: str) -> int:
        self[text] = len(self)
        return self[text]


class _Placed(NamedTuple):
    extent: Extent
    bar: Bar
    style: Style


@dataclass
class _Lane:
    label: str
    rank: int | None
    hosts: dict[int, str | None] = field(default_factory=dict)  # By the index of the attempt.
    bars: list[_Placed] = field(default_factory=list)


class Lanes:
    """Each rank that a stall names gets a lane, even if it wrote no files."""

    def __init__(self, attempts: Sequence[Attempt]) -> None:
        self._attempts = attempts
        self._styles: dict[tuple[str, bool], Style] = {}
        lanes: dict[tuple[bool, int], _Lane] = {}
        for index, attempt in enumerate(attempts):
            for key, process in attempt.by_lane.items():
                bars = attempt.bars[process]
                lane = lanes.setdefault(key, _Lane(self._label(process, key[1]), process.rank))
                lane.hosts[index] = process.identity.get(names.HOST_NAME)
                lane.bars += (
                    _Placed(attempt.extent(process, bar.span.start, bar.span.end), bar, self._style(bar))
                    for bar in bars
                )
            for rank in {rank for stall in attempt.job.stalls for rank in (*stall.culprits, *stall.waiters)}:
                lanes.setdefault((False, rank), _Lane(f"rank {rank}", rank))
        self._lanes = [lane for _, lane in sorted(lanes.items())]
        for lane in self._lanes:  # Short ones are drawn on top.
            lane.bars.sort(key=lambda each: each.extent[0] - each.extent[1])

    def _label(self, process: Process, place: int) -> str:
        if process.rank is not None:
            return f"rank {process.rank}"
        return f"process {place}" if self._attempts[1:] else f"pid {process.identity.get(names.PID, '?')}"

    def _style(self, bar: Bar) -> Style:
        if (key := (bar.kind, bar.span.error)) not in self._styles:
            self._styles[key] = palette.of(*key)
        return self._styles[key]

    def places(self, spans: Iterable[Span]) -> dict[int, tuple[int, int]]:
        """The lane of each span and its place there, by the span's `id()`. A stand-in has no id of its own."""
        wanted = set(map(id, spans))
        return {
            id(each.bar.span): (index, at)
            for index, lane in enumerate(self._lanes)
            for at, each in enumerate(lane.bars)
            if id(each.bar.span) in wanted
        }

    def as_json(self, strings: Strings, styles_of_stalls: Iterable[Style]) -> dict[str, Any]:
        order = {kind: index for index, kind in enumerate(palette.KINDS)}
        keys = sorted(self._styles, key=lambda key: (key[1], order.get(key[0], len(order)), key[0]))
        # The span of a stall is drawn as the bars of the ranks that it names.
        drawn = (self._styles[key] for key in keys if key[0] != names.STALL_SPAN.category)
        return {
            "lanes": [
                {"label": lane.label, "rank": lane.rank, "hosts": lane.hosts, "spans": list(_packed(lane, strings))}
                for lane in self._lanes
            ],
            "steps": [step for attempt in self._attempts for step in self._steps(attempt)],
            "phaseRow": palette.PHASES,
            "endingRow": palette.KINDS[names.EXIT_SPAN.category].row,
            "legend": list({style.name: style.colour for style in (*drawn, *styles_of_stalls)}.items()),
            "note": " ".join(self._notes()),
            "whyEmpty": None if self._styles else self._why_empty(),
        }

    def _steps(self, attempt: Attempt) -> list[tuple[int, int, str]]:
        """The start, end and name of each step that has a bar of its own, over all ranks."""
        extents: dict[str, Extent] = {}
        for process, bars in attempt.bars.items():
            for bar in (bar for bar in bars if bar.kind in (STEP, SLOW_STEP)):
                start, end = attempt.extent(process, bar.span.start, bar.span.end)
                earliest, latest = extents.get(bar.label, (start, end))
                extents[bar.label] = min(start, earliest), max(end, latest)
        which = f" of attempt {attempt.job.attempt}" if self._attempts[1:] else ""
        return sorted((start, end, name + which) for name, (start, end) in extents.items())

    @property
    def _processes(self) -> list[Process]:
        return [process for attempt in self._attempts for process in attempt.job.processes]

    @property
    def _recorded(self) -> int:
        return sum(process.span_count for process in self._processes)

    def _notes(self) -> Iterator[str]:
        drawn = sum(not each.bar.is_stand_in for lane in self._lanes for each in lane.bars)
        if drawn < self._recorded:
            yield f"Showing {drawn:,} of {self._recorded:,} spans: the longest, the last steps, and a sample of others."
        if offset := max(abs(process.clock_offset) for process in self._processes):
            yield f"The lanes were aligned: their hosts' clocks were off by up to {wording.duration(offset / 1e9)}."
        elif len({process.identity.get(names.HOST_NAME) for process in self._processes}) > 1:
            yield "Each lane is drawn by its own host's clock."

    def _why_empty(self) -> str:
        if self._recorded > 0:
            return (
                f"This job recorded {wording.counted(self._recorded, 'span')}, but none is in the sample that the "
                "report keeps of all its input. Report on this job's files alone to see its timeline."
            )
        return (
            "This job has no timeline, because its files hold metrics but no spans of its work. Steps have no spans "
            "under `OTEL_TORCH_DETAIL=basic`, and a sampler can drop them. Otherwise the job was killed before it "
            "wrote any, or its `*.traces.jsonl` files were not copied here."
        )


def _packed(lane: _Lane, strings: Strings) -> Iterator[list[int]]:
    """[start µs, length µs, row, level, error, colour, name, label, key, text, key, text...], with text by number."""
    for ((start, end), bar, style), level in zip(lane.bars, _levels(lane.bars), strict=True):
        span = bar.span
        texts = strings[style.colour], strings[span.name], strings[bar.label], *strings.of_attributes(span.attributes)
        yield [start, end - start, style.row, level, int(span.error), *texts]


def _levels(bars: Sequence[_Placed]) -> list[int]:
    """Each bar takes the first level of its row that is free. So one that lies inside another goes below it."""
    levels = [0] * len(bars)
    taken_until: dict[int, list[int]] = defaultdict(list)
    for index in sorted(range(len(bars)), key=lambda index: bars[index].extent[0]):
        (start, end), _, style = bars[index]
        if style.row == _STEP_ROW:  # Steps follow each other, and the unfinished one may hold a stand-in.
            continue
        ends, level = taken_until[style.row], 0
        while level < len(ends) and ends[level] > start and (level < MAX_LEVELS - 1 or style.row == palette.PHASES):
            level += 1
        if level == len(ends):
            ends.append(end)
        levels[index], ends[level] = level, max(ends[level], end)
    return levels
