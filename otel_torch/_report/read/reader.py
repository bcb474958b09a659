"""Reads requests into processes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec import Raw

from otel_torch._base import wording
from otel_torch._diagnosis.model.intake import Intake, hand_out
from otel_torch._diagnosis.model.limits import Limits
from otel_torch._diagnosis.model.process import Process, category
from otel_torch._diagnosis.model.telemetry import Attributes, Span
from otel_torch._report.read import files, otlp
from otel_torch._report.read.errors import InputError
from otel_torch._report.read.files import Request
from otel_torch._schema import names

# Of spans that only the sample needs: the metrics have their totals.
_LEAF_NAMES = frozenset({names.DATALOADER_SPAN.name, names.GC_SPAN.name, *names.Op.meanings})


class Reader:
    def __init__(
        self, warn: Callable[[str], None], limits: Limits, jobs_apart: bool = False, job_id: str | None = None
    ) -> None:
        """With `jobs_apart`, each job has the limits to itself. With a `job_id`, other jobs' ranks are passed over."""
        self.job_ids: set[str] = set()  # Of those too.
        self._warn = warn
        self._limits = limits
        self._jobs_apart = jobs_apart
        self._job_id = job_id
        self._processes: dict[object, Process] = {}
        self._intakes: dict[object, Intake] = defaultdict(lambda: Intake(limits))
        self._touched: set[Process] = set()
        self._notes: dict[Path, tuple[Process, list[Span]]] = {}
        self._malformed: dict[Path, tuple[int, str]] = {}
        self._malformed_count: Counter[Path] = Counter()

    def read(self, requests: Iterable[Request]) -> None:
        for request in requests:
            try:
                self._add(request)
            except otlp.MALFORMED as error:
                self._skip(request, error)
            except MemoryError:
                raise InputError(f"{request.path}: there is not enough memory to read line {request.line}.") from None
        for path, (line, why) in self._malformed.items():
            skipped = wording.counted(self._malformed_count[path], "malformed item")
            self._warn(f"{path}: skipped {skipped}, the first on line {line} ({why}).")
        self._malformed, self._malformed_count = {}, Counter()

    def processes(self) -> list[Process]:
        hand_out(self._intakes.values(), self._processes.values())
        return [process for process in self._processes.values() if process.start <= process.end]

    def take_touched(self) -> set[Process]:
        """The processes that something was read of since the last call."""
        touched, self._touched = self._touched, set()
        return touched

    def drop_notes(self, keep: set[Path]) -> None:
        """What a status file said holds only while it is there."""
        for path in self._notes.keys() - keep:
            process, spans = self._notes.pop(path)
            process.take_back(spans)

    def forget(self, processes: Iterable[Process]) -> None:
        gone = set(processes)
        self._processes = {key: process for key, process in self._processes.items() if process not in gone}
        self._notes = {path: note for path, note in self._notes.items() if note[0] not in gone}
        for key in self._intakes.keys() - set(map(self._intake_key, self._processes.values())):
            del self._intakes[key]

    def _add(self, request: Request) -> None:
        for key, add in (("resourceSpans", self._add_spans), ("resourceMetrics", self._add_metrics)):
            for resource, items in otlp.resources(request.body.get(key)):
                if self._is_wanted(resource):
                    add(request, self._process_of(resource), items)

    def _is_wanted(self, resource: Attributes) -> bool:
        role, job_id = resource.get(names.PROCESS_ROLE), resource.get(names.JOB_ID)
        if self._job_id is None or job_id is None or role != names.Role.RANK:
            return role != names.Role.WATCH
        self.job_ids.add(job_id)
        return self._job_id.startswith(job_id)  # An id gets its last part when the ranks have met.

    def _process_of(self, resource: Attributes) -> Process:
        # A caller's own provider may set no instance id.
        key = resource.get(names.INSTANCE_ID) or tuple(
            resource.get(name) for name in (names.SERVICE_NAME, names.HOST_NAME, names.PID, names.JOB_ID, names.RANK)
        )
        process = self._processes.get(key) or self._processes.setdefault(key, Process(self._limits))
        process.describe(resource)
        self._touched.add(process)
        return process

    def _intake_key(self, process: Process) -> object:
        return process.identity.get(names.JOB_ID) if self._jobs_apart else None

    def _add_spans(self, request: Request, process: Process, spans: list[Raw]) -> None:
        messages = []
        for raw in spans:
            try:
                messages.append(otlp.decode_span(raw))
            except otlp.MALFORMED as error:
                self._skip(request, error)
        if self._jobs_apart and files.is_a_note(request.path):
            self._replace_note(request.path, process, list(map(otlp.span, messages)))
            return
        # Steps go first, so that the children of those outside the sample can be passed over.
        intake, passed_over = self._intakes[self._intake_key(process)], set()
        for message in _steps_first(messages):
            try:
                if message.name in _LEAF_NAMES and message.parent_span_id in passed_over:
                    process.span_count += 1
                elif not intake.add(process, span := otlp.span(message)):
                    passed_over.add(span.span_id)
            except otlp.MALFORMED as error:
                self._skip(request, error)

    def _replace_note(self, path: Path, process: Process, spans: list[Span]) -> None:
        if path in self._notes:
            self._notes[path][0].take_back(self._notes[path][1])
        self._notes[path] = process, [span for span in spans if process.add_span(span, category(span))]

    def _add_metrics(self, request: Request, process: Process, metrics: list[Raw]) -> None:
        for raw in metrics:
            try:
                for point in otlp.points(raw):
                    process.add_point(point)
            except otlp.MALFORMED as error:
                self._skip(request, error)

    def _skip(self, request: Request, error: Exception) -> None:
        self._malformed.setdefault(request.path, (request.line, wording.first_line(str(error), 100)))
        self._malformed_count[request.path] += 1


def _steps_first(messages: list[otlp.SpanMessage]) -> list[otlp.SpanMessage]:
    steps = {name for name in {message.name for message in messages} if name.startswith(names.STEP_SPAN.name)}
    return [each for each in messages if each.name in steps] + [each for each in messages if each.name not in steps]
