"""Reads requests into processes, and groups the processes into jobs."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from otel_torch import _names as names
from otel_torch.report import otlp, wording
from otel_torch.report.files import HOW_TO_RECORD, InputError, Request, read_requests
from otel_torch.report.process import Process, category
from otel_torch.report.sample import Largest, TraceSample

SAMPLED_SPANS = 60_000
LANDMARK_SPANS = 10_000
_MAX_WORLD_SIZE = 2**20


@dataclass(frozen=True)
class Job:
    """One attempt of one job."""

    id: str | None
    attempt: int
    processes: tuple[Process, ...]  # In rank order.

    @property
    def service(self) -> str:
        return str(self.processes[0].identity.get("service.name", "unknown"))

    @cached_property
    def ranks(self) -> tuple[Process, ...]:
        return tuple(process for process in self.processes if process.rank is not None)

    @property
    def world_size(self) -> int:
        return max(len(self.ranks), *(int(p.identity.get(names.WORLD_SIZE, 1)) for p in self.processes))

    @property
    def missing_ranks(self) -> list[int]:
        present = {process.rank for process in self.ranks}
        return [rank for rank in range(min(self.world_size, _MAX_WORLD_SIZE)) if present and rank not in present]

    @property
    def start(self) -> float:
        return min(process.start for process in self.processes)

    @property
    def seconds(self) -> float:
        """The longest process, since clocks of different hosts cannot be compared."""
        return max(process.end - process.start for process in self.processes) / 1e9

    @property
    def steps(self) -> int:
        return max(process.steps for process in self.processes)


@dataclass(frozen=True)
class Recording:
    jobs: tuple[Job, ...]
    warnings: tuple[str, ...]


def read(files: Sequence[Path], advance: Callable[[int], None] = lambda size: None) -> Recording:
    warnings: list[str] = []
    collecting = gc.isenabled()
    gc.disable()  # Parsing makes millions of containers and no cycles; collections would double its time.
    try:
        processes = _Reader(warnings.append).read(read_requests(files, warnings.append, advance))
    finally:
        if collecting:
            gc.enable()
    if not processes:
        where = files[0] if len(files) == 1 else wording.counted(len(files), "file")
        raise InputError(
            "\n".join([f"found no spans or metrics of otel_torch in {where}. {HOW_TO_RECORD}", *warnings[:5]])
        )
    return Recording(tuple(sorted(_jobs(processes), key=lambda job: job.start)), tuple(warnings))


class _Reader:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._processes: dict[object, Process] = {}
        self._sample = TraceSample[Process](SAMPLED_SPANS)
        self._landmarks = Largest[tuple[Process, otlp.Span]](LANDMARK_SPANS, lambda item: item[1].seconds)
        self._passed_over: set[str] = set()
        self._leaf_names = {"dataloader", "gc"}  # Of spans that only the sample needs: the metrics have their totals.
        self._malformed: dict[Path, tuple[int, str]] = {}
        self._malformed_count: Counter[Path] = Counter()

    def read(self, requests: Iterable[Request]) -> list[Process]:
        for request in requests:
            try:
                self._add(request, "Spans", self._add_span)
                self._add(request, "Metrics", self._add_metric)
            except otlp.MALFORMED as error:
                self._skip(request, error)
        for path, (line, why) in self._malformed.items():
            skipped = wording.counted(self._malformed_count[path], "malformed item")
            self._warn(f"{path}: skipped {skipped}, the first on line {line} ({why}).")
        for process, trace in self._sample.finish():
            process.traces.append(trace)
        for process, span in self._landmarks:
            process.landmarks.append(span)
        return [process for process in self._processes.values() if process.start <= process.end]

    def _add(self, request: Request, signal: str, add: Callable[[Process, Any], None]) -> None:
        for resource, items in otlp.resources(request.body, signal):
            # A caller's own provider may set no instance id.
            key = resource.get("service.instance.id") or tuple(
                resource.get(name) for name in ("service.name", "host.name", "process.pid", names.JOB_ID, names.RANK)
            )
            process = self._processes.get(key) or self._processes.setdefault(key, Process())
            process.identity.update(resource)
            # Steps go first, so that the children of those outside the sample can be passed over.
            self._passed_over.clear()
            for item in sorted(items, key=lambda item: not _is_step(item)):
                try:
                    add(process, item)
                except otlp.MALFORMED as error:
                    self._skip(request, error)

    def _add_span(self, process: Process, raw: Any) -> None:
        if raw["name"] in self._leaf_names and raw.get("parentSpanId") in self._passed_over:
            process.span_count += 1
            return
        span = otlp.span(raw)
        kind = category(span)
        if not process.add_span(span, kind):
            return
        if not self._sample.add(process, span) and kind == "step":
            self._passed_over.add(span.span_id)
        if kind == "collective" and len(self._leaf_names) < 100:
            self._leaf_names.add(span.name)
        routine = kind in ("collective", "dataloader", "gc", "step")
        if not routine or span.attributes.get(names.STEP_KEPT_BECAUSE) in ("slow", "compile"):
            self._landmarks.add((process, span))

    def _add_metric(self, process: Process, raw: Any) -> None:
        for point in otlp.points(raw):
            process.add_point(point)

    def _skip(self, request: Request, error: Exception) -> None:
        why = f"it has no {error}" if isinstance(error, KeyError) else wording.first_line(str(error), 100)
        self._malformed.setdefault(request.path, (request.line, why))
        self._malformed_count[request.path] += 1


def _is_step(raw: Any) -> bool:
    return isinstance(raw, dict) and str(raw.get("name")).startswith("step")


def _jobs(processes: list[Process]) -> Iterator[Job]:
    groups: dict[tuple[Any, int, int], list[Process]] = {}
    repeats: Counter[tuple[Any, int, int | None]] = Counter()
    for process in sorted(_without_bystanders(processes), key=lambda process: process.start):
        job_id, attempt = process.identity.get(names.JOB_ID), process.identity.get(names.JOB_ATTEMPT, 0)
        # A fixed OTEL_TORCH_JOB_ID repeats from run to run: a rank's second process belongs to the second run.
        run = repeats[job_id, attempt, process.rank]
        if process.identity.get(names.PROCESS_ROLE) == "worker":
            run = max(0, max(repeats[job_id, attempt, None], repeats[job_id, attempt, 0]) - 1)
        else:
            repeats[job_id, attempt, process.rank] += 1
        groups.setdefault((job_id, attempt, run), []).append(process)
    for (job_id, attempt, _), members in groups.items():
        yield Job(job_id, attempt, tuple(sorted(members, key=lambda process: (process.rank is None, process.rank))))


def _without_bystanders(processes: list[Process]) -> list[Process]:
    """Leaves out launchers, idle workers and the parent of mp.spawn, unless there is nothing else."""

    def takes_part(process: Process) -> bool:
        role = process.identity.get(names.PROCESS_ROLE)
        if role == "worker":
            return bool(process.steps or process.compiles.count or process.stalls)
        return role != "launcher" and (process.rank is not None or process.did_work or any(process.waits))

    mains = [p for p in processes if p.identity.get(names.PROCESS_ROLE) not in ("launcher", "worker")]
    kept = [process for process in processes if takes_part(process)] or mains
    if not kept:
        raise InputError(
            "found only the telemetry of a launcher or of worker processes. Either the ranks ended before they "
            "imported torch, or they wrote to a folder on another host: copy their files here too."
        )
    return kept
