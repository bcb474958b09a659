"""A process's `profile` spans: stretches of training, each with its usual step, its slow steps and its stacks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from otel_torch._schema import names
from otel_torch.report.otlp import Attributes, Span

MAX_WINDOWS = 64
MAX_SLOW_STEPS = 20_000
_ADDED_UP = (names.CPU_USED, names.CPU_WAITED, names.CPU_TRAINER_WAITED, names.CPU_THROTTLED)


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    own: bool  # Whether it is the user's code.
    digest: str = ""  # Of the line's text.

    def __str__(self) -> str:
        return f"{self.function} ({self.file}:{self.line})"


Stack = tuple[Frame, ...]  # Outermost first.


class SlowStep(NamedTuple):
    number: int
    excess: float
    stack: Stack  # Empty if no sample shows what took the time.


@dataclass
class Window:
    start: int
    end: int
    steps: int
    usual: float | None
    stacks: dict[Stack, float]
    memory: list[tuple[int, int]]  # When, and how many bytes.
    device_memory: list[tuple[int, int]]
    facts: Attributes  # The rest of the span's attributes.

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / 1e9

    def __add__(self, later: Window) -> Window:
        stacks = {
            stack: self.stacks.get(stack, 0.0) + later.stacks.get(stack, 0.0) for stack in self.stacks | later.stacks
        }
        sums = {key: self.facts.get(key, 0.0) + later.facts.get(key, 0.0) for key in _ADDED_UP}
        return Window(
            start=self.start,
            end=later.end,
            steps=self.steps + later.steps,
            usual=usual_step([self, later]),
            stacks=stacks,
            memory=(self.memory + later.memory)[1::2],
            device_memory=(self.device_memory + later.device_memory)[1::2],
            facts=self.facts | later.facts | sums,
        )


class Profile:
    def __init__(self) -> None:
        self._windows: list[Window] = []
        self.slow_steps: list[SlowStep] = []

    @property
    def windows(self) -> list[Window]:
        self._windows.sort(key=lambda window: window.start)
        return self._windows

    def add(self, span: Span) -> None:
        facts = dict(span.attributes)
        stacks = _stacks(facts.pop(names.PROFILE_FRAMES, ""), facts.pop(names.PROFILE_STACKS, ""))
        slow = (
            facts.pop(key, ())
            for key in (names.PROFILE_SLOW_STEPS, names.PROFILE_SLOW_EXCESS, names.PROFILE_SLOW_STACKS)
        )
        for number, excess, index in zip(*slow, strict=False):
            self.slow_steps.append(
                SlowStep(number, max(excess, 0.0), stacks[index] if 0 <= index < len(stacks) else ())
            )
        if len(self.slow_steps) > 2 * MAX_SLOW_STEPS:
            self.slow_steps = sorted(self.slow_steps, key=lambda step: -step.excess)[:MAX_SLOW_STEPS]
        seconds: dict[Stack, float] = defaultdict(float)
        for stack, each in zip(stacks, facts.pop(names.PROFILE_SECONDS, ()), strict=False):
            seconds[stack] += each
        memory, on_device = (
            _spread(span, facts.pop(key, ())) for key in (names.MEMORY_READINGS, names.DEVICE_READINGS)
        )
        steps, usual = max(facts.pop(names.PROFILE_STEPS, 1), 1), facts.pop(names.PROFILE_USUAL_STEP, None)
        sampled = {stack: each for stack, each in seconds.items() if each > 0}
        self._windows.append(Window(span.start, span.end, steps, usual, sampled, memory, on_device, facts))
        if len(self._windows) > 2 * MAX_WINDOWS:  # An even number are paired, and the newest is left.
            windows = self.windows
            self._windows = [a + b for a, b in zip(windows[:-1:2], windows[1::2], strict=True)] + windows[-1:]

    def total(self, key: str) -> float:
        return sum(window.facts.get(key, 0.0) for window in self._windows)

    def latest(self) -> Attributes:
        """Each fact as the last window that has it gives it."""
        return {key: value for window in self.windows for key, value in window.facts.items()}

    @property
    def seconds(self) -> float:
        return sum(window.seconds for window in self._windows)


def usual_step(windows: Iterable[Window]) -> float | None:
    return weighted_median([(window.usual, window.steps) for window in windows if window.usual])


def weighted_median(pairs: Sequence[tuple[float, float]]) -> float | None:
    left = sum(weight for _, weight in pairs) / 2
    for value, weight in sorted(pairs):
        left -= weight
        if left <= 0:
            return value
    return None


def users_line(stack: Stack) -> Frame | None:
    return next((frame for frame in reversed(stack) if frame.own), None)


def shares(windows: Iterable[Window]) -> dict[Stack, float]:
    """Each stack's share of the samples of the steps that were not slow."""
    seconds: dict[Stack, float] = defaultdict(float)
    for window in windows:
        for stack, each in window.stacks.items():
            seconds[stack] += each
    total = sum(seconds.values())
    return {stack: each / total for stack, each in seconds.items()}


def by_line(weights: Iterable[tuple[Stack, float]]) -> dict[Frame, float]:
    totals: dict[Frame, float] = defaultdict(float)
    for stack, weight in weights:
        if line := users_line(stack):
            totals[line] += weight
    return dict(totals)


def lines_of_a_step(windows: Sequence[Window]) -> dict[Frame, float]:
    """The seconds of the usual step that each of the user's lines takes."""
    usual = usual_step(windows) or 0.0
    return {line: share * usual for line, share in by_line(shares(windows).items()).items()}


def deeper_place(line: Frame, weights: Iterable[tuple[Stack, float]]) -> Frame | None:
    """Where in a library the time of a line lies, if a third of it or more lies in one place."""
    places: dict[Frame, float] = defaultdict(float)
    for stack, weight in weights:
        if users_line(stack) == line:
            places[stack[-1]] += weight
    top = max(places, key=lambda place: places[place], default=line)
    return top if top != line and places[top] >= sum(places.values()) / 3 else None


def folded(label: str | None, profile: Profile) -> Iterator[tuple[str, float]]:
    """Stacks as speedscope and flamegraph.pl read them, each with its seconds."""
    usual = ((stack, seconds, "usual steps") for window in profile.windows for stack, seconds in window.stacks.items())
    slow = ((step.stack, step.excess, "slow steps") for step in profile.slow_steps)
    for stack, seconds, root in (*usual, *slow):
        yield ";".join(str(part).replace(";", ",") for part in (label, root, *stack) if part), seconds


def _spread(span: Span, readings: Sequence[int]) -> list[tuple[int, int]]:
    return [(span.start + (span.end - span.start) * n // len(readings), size) for n, size in enumerate(readings, 1)]


@lru_cache(maxsize=256)
def _stacks(frame_rows: str, stack_rows: str) -> tuple[Stack, ...]:
    frames = [_frame(row) for row in frame_rows.split("\n") if row]
    return tuple(tuple(frames[int(number)] for number in row.split(";")) for row in stack_rows.split("\n") if row)


@lru_cache(maxsize=65536)
def _frame(row: str) -> Frame:
    whose, line, digest, function, file = row.split("\t")
    return Frame(file, int(line), function, whose == "user", digest)
