"""Each rank beside a typical other one."""

from __future__ import annotations

from dataclasses import dataclass

from otel_torch.report.process import Process

# A rank must cost the job this much, and this share of its steps, to be a straggler.
MIN_SECONDS = 0.25
MIN_SHARE = 0.1


@dataclass(frozen=True)
class Lag:
    """One rank's seconds, and those of a typical other rank."""

    own: float
    others: float

    @property
    def excess(self) -> float:
        return self.own - self.others


def against_others(values: dict[Process, float]) -> dict[Process, Lag]:
    """Each value beside the low median of the rest."""
    if len(values) < 2:
        return {}
    ordered = sorted(values, key=lambda process: values[process])
    middle = (len(ordered) - 2) // 2
    return {
        process: Lag(values[process], values[ordered[middle + (index <= middle)]])
        for index, process in enumerate(ordered)
    }
