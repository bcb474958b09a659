"""A job from its first start to its last ending, with every restart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from otel_torch._diagnosis.finding import Finding
from otel_torch._diagnosis.model import ledger
from otel_torch._diagnosis.model.job import Job
from otel_torch._schema.names import Use

# The uses of time that no single attempt knows.
LOST_WORK, BETWEEN_ATTEMPTS = "lost_work", "between_attempts"


@dataclass(frozen=True)
class Attempts:
    jobs: tuple[Job, ...]  # Oldest first.
    indexes: tuple[int, ...]  # Of each among the recording's jobs.

    @property
    def gaps(self) -> list[float]:
        """The nanoseconds before each restart in which no process was alive."""
        return [max(later.start - earlier.end, 0) for earlier, later in pairwise(self.jobs)]

    @property
    def origins(self) -> list[int]:
        """When the job began, by each attempt's clock. No attempt then begins before the one before it has ended."""
        overlaps = (max(earlier.end - later.start, 0) for earlier, later in pairwise(self.jobs))
        return [int(self.jobs[0].start) - int(behind) for behind in accumulate(overlaps, initial=0)]

    def figures(self, of_each_job: Sequence[dict[str, Any]], findings: Sequence[Finding]) -> dict[str, Any]:
        """Of all attempts together. Steps that had to be made again were not productive."""
        time = {use: sum(of_each_job[index]["time"][use] for index in self.indexes) for use in ledger.USES}
        time[LOST_WORK] = 0.0
        for before, after in pairwise(self.indexes):
            restarts = (each for each in findings if each.job_index == after and each.kind == "restart")
            lost_steps = sum((each.figures or {}).get("lost_steps", 0) for each in restarts)
            figures = of_each_job[before]
            time[LOST_WORK] += figures["time"][Use.PRODUCTIVE] * lost_steps / max(figures["steps"], 1)
        time[Use.PRODUCTIVE] -= time[LOST_WORK]
        time[BETWEEN_ATTEMPTS] = sum(self.gaps) / 1e9
        seconds = sum(time.values())
        return {
            "attempts": len(self.jobs),
            "seconds": seconds,
            "time": time,
            "goodput": time[Use.PRODUCTIVE] / seconds if seconds else 0.0,
        }


def grouped(jobs: Sequence[Job]) -> list[Attempts]:
    """In the order of their first starts."""
    groups: list[list[int]] = []
    ending_in: dict[int, list[int]] = {}  # By the identity of a group's latest attempt.
    for index, job in enumerate(jobs):
        group = ending_in.pop(id(job.previous), [])
        if not group:
            groups.append(group)
        group.append(index)
        ending_in[id(job)] = group
    return [Attempts(tuple(jobs[index] for index in group), tuple(group)) for group in groups]
