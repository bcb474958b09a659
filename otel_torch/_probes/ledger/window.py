"""Builds one window of the table of time, as the attributes of a `profile` span."""

import math
import statistics
import zlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from otel_torch._base.text import MAX_NUMBER_ITEMS, MAX_STACK, Attributes, clean
from otel_torch._diagnosis.advice.calls import known_call
from otel_torch._diagnosis.model.spent import Spent, add_to
from otel_torch._probes.ledger.slow import Excess, is_meant
from otel_torch._schema import names
from otel_torch._schema.names import Part, Stage
from otel_torch._signals.samples import EVALUATED, Line, Sample, SampledStack, Taken, longest
from otel_torch._torch import device, frames, stacks

SHORTEST = 2 * 10**9
LONGEST = 300 * 10**9
MAX_ROWS = 48
MAX_DURATIONS = 512
DURATION_STEP = 0.02  # Steps whose durations differ by less than this share are counted together.


class _Key(NamedTuple):
    stack: SampledStack
    stage: str
    part: str


class WindowBuilder:
    def __init__(self, start: int, first_start: int) -> None:
        self.start = self.end = start
        # Short at first, so that a short run shows a trend too, and a job that is killed loses little.
        self._length = min(max((start - first_start) // 4, SHORTEST), LONGEST)
        self._steps = self._last_step = 0
        self.evaluating = 0
        self._ordinary: list[int] = []
        self._durations: Counter[int] = Counter()
        self._rows: dict[_Key, Spent] = {}
        self._slow: list[tuple[int, Excess]] = []

    @property
    def is_empty(self) -> bool:
        return not self._steps and not self._slow and not self._rows

    @property
    def is_full(self) -> bool:
        return self.end - self.start >= self._length or len(self._slow) >= MAX_NUMBER_ITEMS // 2

    def add_steps(self, durations: Sequence[int], last: int, end: int) -> None:
        self._steps, self._last_step, self.end = self._steps + len(durations), last, end
        ascending = sorted(durations)
        begin = bisect_right(ascending, 0)
        while begin < len(ascending):  # Thousands of steps have only some dozens of sizes.
            size = round(math.log(ascending[begin]) / DURATION_STEP)
            after = bisect_right(ascending, math.exp((size + 0.5) * DURATION_STEP), begin + 1)
            self._durations[size] += after - begin
            begin = after

    def add_ordinary(self, durations: Sequence[int]) -> None:
        self._ordinary += durations
        if len(self._ordinary) > MAX_DURATIONS:
            self._ordinary = sorted(self._ordinary)[1::2]

    def add_samples(self, samples: Taken, stage: str) -> None:
        for sample, spent in samples:
            add_to(self._rows, _Key(sample.stack, _stage_of(sample, stage), sample.part), spent)
        if len(self._rows) > 16 * MAX_ROWS:
            self._rows = _fewer(self._rows, 8 * MAX_ROWS)

    def add_slow(self, number: int, trouble: Iterable[Excess]) -> None:
        self._slow += ((number, excess) for excess in trouble)

    def attributes(self, redact: bool) -> Attributes:
        guilty: dict[SampledStack, float] = {}
        for _, (seconds, stack) in self._slow:
            if stack is not None:
                guilty[stack] = guilty.get(stack, 0.0) + seconds
        rows = _fewer(_at_the_switch(self._rows), MAX_ROWS)
        table = _Stacks([*dict(longest(guilty, MAX_ROWS // 2)), *(key.stack for key in rows)], redact)
        in_steps = dict.fromkeys(table.index, 0.0)
        for (stack, stage, part), spent in rows.items():
            if stack in in_steps and stage == Stage.TRAINING and part not in (Part.COMPILE, Part.CHECKPOINT):
                in_steps[stack] += spent.seconds
        durations = (f"{math.exp(size * DURATION_STEP) / 1e9:.3g}:{n}" for size, n in sorted(self._durations.items()))
        return {
            names.STEP_NUMBER: self._last_step,
            names.PROFILE_STEPS: self._steps,
            names.PROFILE_USUAL_STEP: statistics.median(self._ordinary) / 1e9 if self._ordinary else None,
            names.PROFILE_DURATIONS: " ".join(durations) or None,
            names.PROFILE_FRAMES: "\n".join(table.frame_rows) or None,
            names.PROFILE_STACKS: "\n".join(table.stack_rows) or None,
            names.PROFILE_ROWS: "\n".join(_row(*row, table, redact) for row in rows.items()) or None,
            names.PROFILE_SECONDS: [round(seconds, 3) for seconds in in_steps.values()] or None,
            names.PROFILE_SLOW_STEPS: [number for number, _ in self._slow] or None,
            names.PROFILE_SLOW_EXCESS: [round(excess.seconds, 3) for _, excess in self._slow] or None,
            names.PROFILE_SLOW_STACKS: [table.index.get(excess.stack, -1) for _, excess in self._slow] or None,
            names.PROFILE_EVALUATION: self.evaluating / 1e9 or None,
            names.PROFILE_ON_GPU: device.in_use() or None,
        }


def _stage_of(sample: Sample, of_its_step: str) -> str:
    if of_its_step not in (Stage.TRAINING, Stage.EVALUATION):
        return of_its_step
    return Stage.PAUSED if is_meant(sample) else Stage.EVALUATION if sample.batch == EVALUATED else of_its_step


def _at_the_switch(rows: dict[_Key, Spent]) -> dict[_Key, Spent]:
    """A debug mode takes its time on every line. The one to change is the one that switches it on."""
    moved: dict[_Key, Spent] = {}
    for key, spent in rows.items():
        if key.part == Part.DEBUG and (line := stacks.anomaly_switch(key.stack)):
            key = key._replace(stack=SampledStack((line,), (True,), 1))
        add_to(moved, key, spent)
    return moved


def _fewer(rows: dict[_Key, Spent], count: int) -> dict[_Key, Spent]:
    """Longest first. Rare rows lose what lies below the user's line, and the rarest all frames, but none its time."""
    for keep, shorten in ((count // 2, _down_to_the_users_line), (count, lambda stack: SampledStack())):
        ordered, rows = sorted(rows.items(), key=lambda row: row[1], reverse=True), {}
        for index, (key, spent) in enumerate(ordered):
            add_to(rows, key if index < keep else key._replace(stack=shorten(key.stack)), spent)
    return rows


def _down_to_the_users_line(stack: SampledStack) -> SampledStack:
    """With the frame by which it enters a library, which says whose time this is."""
    length = max((index + 2 for index, own in enumerate(stack.own) if own), default=1)
    return SampledStack(stack.frames[:length], stack.own[:length], min(stack.depth, length))


class _Stacks:
    """Stacks and their frames as rows of text, for as many of them as fit in an attribute."""

    def __init__(self, stacks: list[SampledStack], redact: bool) -> None:
        self.index: dict[SampledStack | None, int] = {}
        self.stack_rows: list[str] = []
        self.frame_rows: dict[str, int] = {}
        room = MAX_STACK
        for stack in dict.fromkeys(stacks):
            rows = [_frame(line, own, redact) for line, own in zip(stack.frames, stack.own, strict=True)]
            needed = sum(len(row) + 1 for row in set(rows) if row not in self.frame_rows)
            if rows and needed <= room:
                room -= needed
                self.index[stack] = len(self.stack_rows)
                numbers = (self.frame_rows.setdefault(row, len(self.frame_rows)) for row in rows)
                self.stack_rows.append(";".join(map(str, numbers)))


def _row(key: _Key, spent: Spent, table: _Stacks, redact: bool) -> str:
    is_on_own_line = key.stack.own[-1:] == (True,) and key.part not in names.MODEL_PARTS
    call = known_call(frames.source(key.stack.frames[-1])) if is_on_own_line and not redact else ""
    times = (f"{round(seconds, 3):g}" for seconds in spent[:3])
    fields = (table.index.get(key.stack, -1), key.stack.depth, key.stage, key.part, *times, spent.visits, call)
    return "\t".join(map(str, fields))


def _frame(line: Line, own: bool, redact: bool) -> str:
    text = frames.source(line) if own and not redact else ""
    digest = f"{zlib.crc32(text.encode(errors='replace')) % 2**16:04x}" if text else ""
    function, file = (
        clean(text, 400).replace("\t", " ").replace("\n", " ") for text in (line.function, frames.shown(line.file))
    )
    return f"{'user' if own else 'library'}\t{line.number}\t{digest}\t{function}\t{file}"
