"""A usual step that grows as the run goes on."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from otel_torch._base.wording import duration
from otel_torch._schema import names
from otel_torch.report import profile
from otel_torch.report.findings.finding import Finding
from otel_torch.report.job import Job
from otel_torch.report.process import Process
from otel_torch.report.profile import Frame, Window

MIN_WINDOWS = 3
MIN_STEPS = 30
MIN_GROWTH = 0.005
MIN_SECONDS = 1.0
MIN_SHARE = 0.1
FACTOR_WITH_A_LINE = 1.5
FACTOR_WITHOUT = 2.5
# How much of the step a line must have gained, to stand out from a machine that has become slower as a whole.
SHARE_GAINED = 0.15
_WAITS_FOR_OTHERS = re.compile(r"/torch/(distributed/|autograd/|_tensor\.py)")

_ADVICE = (
    "Look for something that this line works on and that grows with each step, such as a list or a metric that is "
    "never reset. Reset it, or bound it."
)
_EVERYTHING = (
    "The whole step grew alike. Check whether the inputs grow, and whether the machine is throttled or shared."
)


class _Slowdown(NamedTuple):
    finding: Finding
    waits: bool  # Whether what grew may only be the wait for another rank.


def find(job: Job) -> Iterator[Finding]:
    """The usual step gets slower as the run goes on.

    The last quarter of the run is compared with the first quarter of its steps, without the time spent waiting for a
    core. The step must have grown 1.5 times, with one line that stands out, or else 2.5 times. The cost is the time
    beyond the early speed, and must be 1 s and a tenth of the training. `figures` has the step `before` and `after`.
    """
    found = {process: slowdown for process in job.processes if (slowdown := _of(process))}
    own = {process: slowdown for process, slowdown in found.items() if not slowdown.waits}
    if len(job.ranks) < 2 or (not own and len(found) == len(job.processes)):
        own = found
    if own:
        worst = max(own, key=lambda process: own[process].finding.seconds)
        ranks = tuple(process.rank for process in own if process.rank is not None)
        finding = replace(own[worst].finding, ranks=ranks or None)
        if 0 < len(ranks) < len(job.ranks):
            finding = replace(finding, summary=f"On rank {worst.rank}: {finding.summary}", rank=worst.rank)
        yield finding


def _of(process: Process) -> _Slowdown | None:
    windows = [_without_waits_for_a_core(window) for window in process.profile.windows if window.usual]
    if len(windows) < MIN_WINDOWS or sum(window.steps for window in windows) < MIN_STEPS:
        return None
    early = _quarter(windows, [window.steps for window in windows])
    late = _quarter(windows[::-1], [window.seconds for window in windows[::-1]])
    before, after = profile.usual_step(early) or 0.0, profile.usual_step(late) or 0.0
    seconds = sum(max((window.usual or 0.0) - before, 0.0) * window.steps for window in windows)
    if after - before < MIN_GROWTH or seconds < max(MIN_SECONDS, MIN_SHARE * process.profile.seconds):
        return None
    then, now = profile.lines_of_a_step(early), profile.lines_of_a_step(late)
    line = max(now, key=lambda line: now[line] - then.get(line, 0.0), default=None)
    if line is not None and now[line] - then.get(line, 0.0) < (after - before) / 2:
        line = None
    place = line and profile.deeper_place(line, profile.shares(late).items())
    stands_out = line is not None and max(_gained(line, early, late), _gained(place, early, late)) >= SHARE_GAINED
    if after < before * (FACTOR_WITH_A_LINE if stands_out else FACTOR_WITHOUT):
        return None
    summary = f"The usual step grew from {duration(before)} to {duration(after)}, which cost {duration(seconds)}."
    finding = Finding("slowdown", summary, seconds, _EVERYTHING, figures={"before": before, "after": after})
    if line is not None:
        evidence = (
            f"This line took {duration(then.get(line, 0.0))} a step at first, and {duration(now[line])} at the end"
        )
        evidence += f"\nThe time lies in {place}" if place else ""
        finding = replace(
            finding, advice=_ADVICE, function=line.function, file=line.file, line=line.line, evidence=evidence
        )
    return _Slowdown(finding, line is None or bool(place and _WAITS_FOR_OTHERS.search(place.file)))


def _without_waits_for_a_core(window: Window) -> Window:
    waited = window.facts.get(names.CPU_TRAINER_WAITED, 0.0) / (window.seconds or 1.0)
    return replace(window, usual=(window.usual or 0.0) * (1 - min(max(waited, 0.0), 0.9)))


def _quarter(windows: Sequence[Window], weights: Sequence[float]) -> Sequence[Window]:
    """The first windows, up to a quarter of the weight."""
    count = next(count for count in range(1, len(windows) + 1) if sum(weights[:count]) >= sum(weights) / 4)
    return windows[:count]


def _gained(frame: Frame | None, early: Sequence[Window], late: Sequence[Window]) -> float:
    def share(windows: Sequence[Window]) -> float:
        stacks = profile.shares(windows).items()
        return sum(each for stack, each in stacks if frame in (stack[-1], profile.users_line(stack)))

    return share(late) - share(early) if frame else 0.0
