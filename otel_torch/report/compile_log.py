"""One process's compiles, summed up as they stream past."""

from __future__ import annotations

import re
from array import array
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from otel_torch import _names as names
from otel_torch.report import guards, wording
from otel_torch.report.otlp import Span

_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+")
# The frames that one change invalidates are compiled one after another, with only a little of the model run between.
_SAME_CHANGE_NANOS = 5 * 10**9


class Site(NamedTuple):
    function: str
    file: str | None
    line: int | None

    @classmethod
    def of(cls, span: Span) -> Site:
        get = span.attributes.get
        function = get(names.CODE_FUNCTION) or span.name.partition(" ")[2] or span.name
        if resumed := _RESUMED.fullmatch(function[:300]):
            function = resumed[1]
        if module := get(names.COMPILE_MODULE):
            function = module if function in ("inner", module) else f"{module}.{function}"
        return cls(function, get(names.CODE_FILE), get(names.CODE_LINE))


@dataclass
class Tally:
    """Some compiles: the first as an example, and when each began."""

    example: Span
    starts: array[int] = field(default_factory=lambda: array("Q"))
    durations: array[float] = field(default_factory=lambda: array("d"))

    def add(self, span: Span) -> None:
        self.starts.append(span.start)
        self.durations.append(span.seconds)

    @property
    def count(self) -> int:
        return len(self.starts)

    @property
    def seconds(self) -> float:
        return sum(self.durations)

    def since(self, time: float) -> tuple[int, float]:
        late = [seconds for start, seconds in zip(self.starts, self.durations, strict=True) if start >= time]
        return len(late), sum(late)


@dataclass
class Recompiles(Tally):
    """The recompiles that share a root cause."""

    changes: int = 0
    backward_seconds: float = 0.0

    @property
    def seconds(self) -> float:
        return sum(self.durations) + self.backward_seconds


@dataclass
class _Cascade:
    """The frames recompiled so far for one change."""

    root: Recompiles
    kind: str
    new_size: str
    parent_id: str
    end: int = 0
    frames: set[str] = field(default_factory=set)


@dataclass
class Break:
    example: Span
    compiles: list[str] = field(default_factory=list)  # The span id of the compile, for each time it was met.


class CompileLog:
    def __init__(self) -> None:
        self.by_outcome: dict[tuple[Site, str], Tally] = {}
        self.first_compiles: Tally | None = None
        self.recompiles: dict[tuple[guards.Change, Site], Recompiles] = {}
        self.recompile_seconds_by_frame: dict[str, float] = {}
        self.breaks: dict[tuple[str | None, int | None, str], Break] = {}
        self.restart_seconds: dict[str, float] = {}  # By the span id of the compile.
        self.cache: Counter[str] = Counter()
        self._cascade: _Cascade | None = None
        self._awaiting_backward: dict[str, tuple[str, Recompiles]] = {}

    def add_compile(self, span: Span) -> None:
        get = span.attributes.get
        site, outcome = Site.of(span), get(names.COMPILE_OUTCOME, "compiled")
        if (tally := self.by_outcome.get((site, outcome))) is None:
            tally = self.by_outcome[site, outcome] = Tally(span)
        tally.add(span)
        if cache := get(names.COMPILE_CACHE):
            self.cache[cache] += 1
        # On a frame that did not compile, torch books the whole attempt as time before a restart.
        if outcome == "compiled" and (lost := get(names.COMPILE_TIME_BEFORE_RESTART)):
            self.restart_seconds[span.span_id] = lost
        compile_id, frame = get(names.COMPILE_ID, ""), frame_of(span)
        forward_id, forward = self._awaiting_backward.get(frame, ("", None))
        if get(names.COMPILE_TRIGGER) == "LAZY_BACKWARD" and forward is not None and forward_id == compile_id:
            forward.backward_seconds += span.seconds
        elif get(names.COMPILE_RECOMPILE_REASON) and outcome != "recompile_limit":
            self._awaiting_backward[frame] = compile_id, self._add_recompile(span, site, frame)
        else:
            self.first_compiles = self.first_compiles or Tally(span)
            self.first_compiles.add(span)
            return
        self.recompile_seconds_by_frame[frame] = self.recompile_seconds_by_frame.get(frame, 0.0) + span.seconds

    def add_break(self, span: Span) -> None:
        get = span.attributes.get
        what = get(names.BREAK_TYPE) or wording.first_line(get(names.BREAK_REASON, "")) or "no reason recorded"
        key = get(names.CODE_FILE), get(names.CODE_LINE), what
        self.breaks.setdefault(key, Break(span)).compiles.append(span.parent_id)

    def _add_recompile(self, span: Span, site: Site, frame: str) -> Recompiles:
        change, new_size, _ = guards.parse(span.attributes[names.COMPILE_RECOMPILE_REASON])
        resumed = span.attributes.get(names.CODE_FUNCTION, "").startswith("torch_dynamo_resume_in_")
        cascade = self._cascade
        # A new shape or mode reaches every frame downstream of the first, where it goes by other names.
        if not (
            cascade is not None
            and frame not in cascade.frames
            and (change.kind, span.parent_id) == (cascade.kind, cascade.parent_id)
            and abs(span.start - cascade.end) < _SAME_CHANGE_NANOS
            and (resumed or change.kind == "state" or (new_size and new_size == cascade.new_size))
        ):
            if (root := self.recompiles.get((change, site))) is None:
                root = self.recompiles[change, site] = Recompiles(span)
            root.changes += 1
            cascade = self._cascade = _Cascade(root, change.kind, new_size, span.parent_id)
        cascade.root.add(span)
        cascade.frames.add(frame)
        cascade.end = span.end
        return cascade.root

    @property
    def count(self) -> int:
        return sum(tally.count for tally in self.by_outcome.values())

    def seconds_since(self, time: float) -> float:
        return sum(tally.since(time)[1] for tally in self.by_outcome.values())


def frame_of(span: Span) -> str:
    """The part of the compile id that all compiles of one frame share."""
    return str(span.attributes.get(names.COMPILE_ID, span.name)).rsplit("/", 1)[0]
