"""The colour, the name and the row of each kind of bar, and the colours of a job's uses of time.

A colour means the same wherever it is on the page, so a use of time has the colour of the spans that it is spent in.
"""

from __future__ import annotations

from typing import NamedTuple

from otel_torch._report.attempts import BETWEEN_ATTEMPTS, LOST_WORK
from otel_torch._report.show.timeline.bars import EXIT, SLOW_STEP, SOME_SLOW, SUMMED_STEPS, VICTIM


class Style(NamedTuple):
    colour: str  # Light enough for dark text, in both colour schemes.
    row: int  # Of a lane. Bars that overlap go in levels below it, and rows that a job does not use take no room.
    name: str = ""  # In the legend, if that is not the kind's own.


ERROR = Style("#f27a72", 0, "failed or stuck")
NOTICE = Style("#d9b38c", 0, "busy, while the job waits")
WAITING = Style("#b4cdf7", 0, "waits in a stall")

DEFAULT = Style("#cccccc", 2)
PHASES = 3  # The row below the compiles. It has as many levels as phases nest.
KINDS = {
    "startup": Style("#b9c2d0", 1),
    "step": Style("#6cc5a4", 1),
    SLOW_STEP: Style("#f4d03f", 1),
    SUMMED_STEPS: Style("#c5e6d9", 1, "steps without spans"),
    SOME_SLOW: Style("#f7e9a8", 1, "steps without spans, some slow"),
    "setup": Style("#dde2ea", 2, "imports and set-up"),
    "dataloader": Style("#66c2e8", 2, "input"),
    "workers": Style("#bfe6f5", 4, "loader's workers"),
    "compile": Style("#f5a04a", 2),
    "phase": Style("#f9d5ab", PHASES, "phase of a compile"),
    "graph_break": Style("#e56bb0", 4),
    "checkpoint": Style("#e8b3dc", 2),
    "device": Style("#a9d46f", 5, "step on the GPU"),
    "wait": Style("#d8c8f7", 4, "slow wait"),
    "collective": Style("#86a5f0", 4),
    "gc": Style("#c4bd8b", 4, "garbage collection"),
    "learning": Style("#f0a0b8", 5, "not learning"),
    "stall": ERROR,
    "recovered": Style("#b5d1cf", 5, "stalled, then recovered"),
    EXIT: Style("#8f9bb0", 6),
    VICTIM: Style("#f9c4c0", 6, "taken down by another rank"),
}

USES = {
    "productive": KINDS["step"].colour,
    "overhead": "#b08ef0",
    "startup": KINDS["startup"].colour,
    "compile": KINDS["compile"].colour,
    "input": KINDS["dataloader"].colour,
    "checkpoint": KINDS["checkpoint"].colour,
    "stall": ERROR.colour,
    "slow_steps": KINDS[SLOW_STEP].colour,
    "other": "#dcd5c8",
    LOST_WORK: "#b98f7d",
    BETWEEN_ATTEMPTS: "#9a93b3",
}


def of(kind: str, is_error: bool = False) -> Style:
    style = KINDS.get(kind, DEFAULT)
    if is_error and kind != VICTIM:
        return ERROR._replace(row=style.row)
    return style._replace(name=style.name or kind.replace("_", " "))


def of_use(use: str) -> str:
    return USES.get(use, DEFAULT.colour)
