"""One attempt on its job's axis of time."""

from __future__ import annotations

from functools import cached_property

from otel_torch._diagnosis.finding import Finding
from otel_torch._diagnosis.model.job import Job
from otel_torch._diagnosis.model.process import Process
from otel_torch._diagnosis.model.step_times import StepTimes
from otel_torch._diagnosis.model.telemetry import Span
from otel_torch._report.attempts import Attempts
from otel_torch._report.result import Diagnosis
from otel_torch._report.show.timeline import bars
from otel_torch._report.show.timeline.bars import Bar
from otel_torch._report.show.timeline.span_finder import SpanFinder

# Of the slow steps that have no spans, so many get a bar: on all ranks together, and on each rank that stands out.
MAX_SLOW_STEPS, MAX_SLOW_STEPS_OF_ONE = 10_000, 2000

Extent = tuple[int, int]  # From and to, in microseconds since the job began.


class Attempt:
    def __init__(self, job: Job, origin: int, findings: dict[int, Finding], previous: Attempt | None) -> None:
        """`origin` is when the job began, by this attempt's clock. `findings` go by their place in the report."""
        self.job = job
        self.findings = findings
        self.previous = previous
        self._origin = origin
        self.steps = {process: StepTimes(process) for process in job.processes}
        self._known = {process: bars.known_spans(process, job.stalls) for process in job.processes}
        finder = SpanFinder(self._known)
        self.span_of = {place: finder.span_of(finding) for place, finding in findings.items()}

    def micros(self, process: Process, nanos: float) -> int:
        """A time by a process's own clock, as microseconds since the job began."""
        return (int(nanos) - process.clock_offset - self._origin) // 1000

    def extent(self, process: Process, start: float, end: float) -> Extent:
        return self.micros(process, start), self.micros(process, max(start, end))

    @cached_property
    def whole(self) -> Extent:
        return (int(self.job.start) - self._origin) // 1000, (int(self.job.end) - self._origin) // 1000

    @cached_property
    def leader(self) -> Process:
        """The process that speaks for the job's steps: the first of those that got furthest."""
        return max(self.job.processes, key=lambda process: (process.steps, bool(process.profile.windows)))

    @cached_property
    def training(self) -> Extent:
        """From the first step to the end of the last. Without steps, the time after the first forward pass."""
        process, steps = self.leader, self.steps[self.leader]
        if steps.numbers:
            return self.extent(process, steps.end_of(0), steps.end_of(steps.numbers[-1]))
        start = process.end - process.run_seconds * 1e9 if process.run_seconds else process.start
        return self.extent(process, max(start, process.start), process.end)

    @cached_property
    def by_lane(self) -> dict[tuple[bool, int], Process]:
        """By a key that stays from attempt to attempt: (False, its rank), or (True, its place among the others)."""
        without_rank = (process for process in self.job.processes if process.rank is None)
        ranks = {(False, process.rank): process for process in self.job.processes if process.rank is not None}
        return ranks | {(True, place): process for place, process in enumerate(without_rank, 1)}

    def owner_of(self, span: Span) -> Process:
        return next(process for process, spans in self._known.items() if spans.get(span.span_id) is span)

    @cached_property
    def bars(self) -> dict[Process, list[Bar]]:
        wanted = {span.span_id for span in self.span_of.values() if span}
        victims = {rank for finding in self.findings.values() for rank in finding.victims or ()}
        standing_out = {self.leader.rank, *(finding.rank for finding in self.findings.values())}
        share = MAX_SLOW_STEPS // len(self.job.processes)
        drawn = {}
        for ending in self.job.endings:
            process, steps = ending.process, self.steps[ending.process]
            most_slow = max(share, MAX_SLOW_STEPS_OF_ONE) if process.rank in standing_out else share
            drawn[process] = [
                *bars.of_spans(process, self._known[process], steps, wanted, process.rank in victims),
                *bars.of_steps_without_spans(process, steps, most_slow),
                *bars.of_a_silent_ending(ending, process.rank in victims),
            ]
        return drawn


def placed(attempts: Attempts, diagnosis: Diagnosis) -> list[Attempt]:
    result: list[Attempt] = []
    for job, index, origin in zip(attempts.jobs, attempts.indexes, attempts.origins, strict=True):
        is_last = index == len(diagnosis.jobs) - 1
        findings = {
            place: finding
            for place, finding in enumerate(diagnosis.findings)
            if finding.job_index == index or (finding.job_index is None and is_last)
        }
        result.append(Attempt(job, origin, findings, result[-1] if result else None))
    return result
