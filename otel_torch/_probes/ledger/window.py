"""One stretch of training, summed up as the attributes of a `profile` span."""

import statistics
import zlib
from collections.abc import Sequence

from otel_torch._base.text import MAX_NUMBER_ITEMS, MAX_STACK, Attributes, clean
from otel_torch._probes.ledger.slow import Weighted
from otel_torch._schema import names
from otel_torch._signals.samples import Line, Stack, bounded, longest
from otel_torch._torch import frames

SHORTEST = 2 * 10**9
LONGEST = 300 * 10**9
MAX_STACKS = 48
MAX_DURATIONS = 512


class Window:
    def __init__(self, start: int, training_since: int) -> None:
        self.start = self.end = start
        # Short at first, so that a short run shows a trend too, and a job that is killed loses little.
        self._length = min(max((start - training_since) // 4, SHORTEST), LONGEST)
        self.steps = self._last_step = 0
        self._durations: list[int] = []
        self._stacks: dict[Stack, float] = {}
        self._slow: list[tuple[int, float, Stack | None]] = []

    @property
    def is_empty(self) -> bool:
        return not self.steps and not self._slow

    @property
    def is_full(self) -> bool:
        return self.end - self.start >= self._length or len(self._slow) >= MAX_NUMBER_ITEMS

    def add_steps(self, count: int, last: int, end: int) -> None:
        self.steps, self._last_step, self.end = self.steps + count, last, end

    def add_ordinary(self, durations: Sequence[int], samples: Weighted) -> None:
        self._durations += durations
        if len(self._durations) > MAX_DURATIONS:
            self._durations = sorted(self._durations)[1::2]
        for sample, seconds in samples:
            if sample.doing not in (names.Doing.COMPILE, names.Doing.CHECKPOINT):
                self._stacks[sample.stack] = self._stacks.get(sample.stack, 0.0) + seconds
        self._stacks = bounded(self._stacks, 8 * MAX_STACKS)

    def add_slow(self, number: int, excess: float, stack: Stack | None) -> None:
        self._slow.append((number, excess, stack))

    def attributes(self, redact: bool) -> Attributes:
        guilty: dict[Stack, float] = {}
        for _, excess, stack in self._slow:
            if stack is not None:
                guilty[stack] = guilty.get(stack, 0.0) + excess
        usual = _within(self._stacks, MAX_STACKS)
        table = _Table([stack for stack, _ in (*longest(guilty, MAX_STACKS // 2), *longest(usual, MAX_STACKS))], redact)
        return {
            names.STEP_NUMBER: self._last_step,
            names.PROFILE_STEPS: self.steps,
            names.PROFILE_USUAL_STEP: statistics.median(self._durations) / 1e9 if self._durations else None,
            names.PROFILE_FRAMES: "\n".join(table.frame_rows) or None,
            names.PROFILE_STACKS: "\n".join(table.stack_rows) or None,
            names.PROFILE_SECONDS: [round(usual.get(stack, 0.0), 3) for stack in table.index] or None,
            names.PROFILE_SLOW_STEPS: [number for number, _, _ in self._slow] or None,
            names.PROFILE_SLOW_EXCESS: [round(excess, 3) for _, excess, _ in self._slow] or None,
            names.PROFILE_SLOW_STACKS: [table.index.get(stack, -1) if stack else -1 for _, _, stack in self._slow]
            or None,
        }


def _within(stacks: dict[Stack, float], count: int) -> dict[Stack, float]:
    """The rarer stacks lose what lies below the user's line, so that the line still gets their time."""
    kept = dict(longest(stacks, count // 2))
    for stack, seconds in stacks.items():
        if stack not in kept:
            depth = max((index + 1 for index, own in enumerate(stack.own) if own), default=1)
            short = Stack(stack.frames[:depth], stack.own[:depth], "python", in_torch=False)
            kept[short] = kept.get(short, 0.0) + seconds
    return kept


class _Table:
    """Stacks and their frames as rows of text, for as many of them as fit in an attribute."""

    def __init__(self, stacks: list[Stack], redact: bool) -> None:
        self.index: dict[Stack, int] = {}
        self.stack_rows: list[str] = []
        self.frame_rows: dict[str, int] = {}
        room = MAX_STACK
        for stack in dict.fromkeys(stacks):
            rows = [_row(line, own, redact) for line, own in zip(stack.frames, stack.own, strict=True)]
            needed = sum(len(row) + 1 for row in set(rows) if row not in self.frame_rows)
            if rows and needed <= room:
                room -= needed
                self.index[stack] = len(self.stack_rows)
                numbers = (self.frame_rows.setdefault(row, len(self.frame_rows)) for row in rows)
                self.stack_rows.append(";".join(map(str, numbers)))


def _row(line: Line, own: bool, redact: bool) -> str:
    text = frames.source(line) if own and not redact else ""
    digest = f"{zlib.crc32(text.encode(errors='replace')) % 2**16:04x}" if text else ""
    function, file = (
        clean(text, 400).replace("\t", " ").replace("\n", " ") for text in (line.function, frames.shown(line.file))
    )
    return f"{'user' if own else 'library'}\t{line.number}\t{digest}\t{function}\t{file}"
