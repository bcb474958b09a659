"""Reads the process's CPU, memory and other supplies for the metrics, and for each `profile` span."""

import os
import threading
from collections import defaultdict
from typing import NamedTuple

from otel_torch._base import machine, thread_ids, threads
from otel_torch._base.text import Attributes
from otel_torch._base.unmocked import posix, time
from otel_torch._probes.resources import growing_variables, supplies
from otel_torch._probes.resources.levels import Levels
from otel_torch._probes.resources.running_total import RunningTotal
from otel_torch._schema import names
from otel_torch._signals.hub import Probe
from otel_torch._signals.roles import Describer, MetricSource, Reading
from otel_torch._torch import frames

MEMORY_PERIOD = WAITS_PERIOD = 0.5
HEADROOM_PERIOD = 2.0
# The job's variables are looked at only after its memory has grown by this much since the last look.
SUSPICIOUS_GROWTH = 32 * 2**20
SUSPICIOUS_DESCRIPTORS = 64
SURVEY_PERIOD = 1.0
WORKERS_PERIOD = 5.0
EARLY_COUNTS = 50
# For each supply, the attributes of its readings and of what is left.
_DESCRIPTORS = (names.DESCRIPTOR_READINGS, names.DESCRIPTORS_LEFT)
_SHARED, _DISK = (names.SHARED_READINGS, names.SHARED_LEFT), (names.DISK_READINGS, names.DISK_LEFT)


class _Cpu(NamedTuple):
    used: float
    waited: float
    throttled: float


class ResourceProbe(Probe, Describer, MetricSource):
    def attach(self) -> None:
        self._readings: dict[str, Levels] = defaultdict(Levels)
        self._left: Attributes = {}
        self._workers_memory, self._workers_read_at = 0, 0.0
        self._read_at = self._waits_read_at = self._headroom_at = self._surveyed_at = 0.0
        self._headroom: machine.Headroom | None = None
        self._waited_by_task: dict[str, float] = {}
        self._waited = 0.0
        self._lock = threading.RLock()
        self._cpu_before = _Cpu(0.0, 0.0, 0.0)
        self._trainers_waits = RunningTotal(self.hub.started)
        self._survey: dict[int, growing_variables.Variable] = {}
        self._at_survey: tuple[int, int] | None = None  # Memory and descriptors.
        self._surveys = self._early_counts = 0
        self._kept_free = 0
        self._growing: tuple[str, frames.Line] | None = None

    def poll(self) -> None:
        # The usual limit on descriptors can be reached within seconds, so at first they are counted in each round.
        if self._early_counts < EARLY_COUNTS and self.hub.steps.made and (opened := supplies.of_descriptors()):
            self._early_counts += 1
            self._note(names.DESCRIPTOR_READINGS, opened.used)
        now = time.monotonic()
        if now - self._waits_read_at >= WAITS_PERIOD:
            self._read_trainers_waits()
        if now - self._read_at >= MEMORY_PERIOD and (self.hub.steps.made or self.hub.samples.saw_model):
            self._read_at, own, opened = now, machine.memory().own, supplies.of_descriptors()
            self._note(names.MEMORY_READINGS, own)
            disk = supplies.of_disk(self.hub.activity.checkpoint_folder)
            for (used, left), level in ((_DESCRIPTORS, opened), (_SHARED, supplies.of_shared_memory()), (_DISK, disk)):
                if level is not None:
                    self._note(used, level.used)
                    self._left[left] = level.left
            self._look_for_growth(own + self.hub.activity.device_memory, opened.used if opened else 0, now)

    def _note(self, key: str, reading: int) -> None:
        self._readings[key].note(time.time_ns(), reading)

    def _look_for_growth(self, own: int, opened: int, now: float) -> None:
        own_before, opened_before = self._at_survey = self._at_survey or (own, opened)
        has_grown = own - own_before >= SUSPICIOUS_GROWTH or opened - opened_before >= SUSPICIOUS_DESCRIPTORS
        # Ever more rarely, since a survey keeps the GIL for some milliseconds.
        if has_grown and now - self._surveyed_at >= SURVEY_PERIOD * self._surveys:
            self._kept_free = max(self._kept_free, machine.free_in_heap())
            before = self._survey
            self._survey = growing_variables.survey(self.hub.activity.progress.training_thread)
            self._growing = growing_variables.culprit(before, self._survey) or self._growing
            self._at_survey, self._surveyed_at, self._surveys = (own, opened), now, self._surveys + 1

    def _cpu(self) -> _Cpu:
        """Totals so far. A thread that ends takes its own count with it, so the increases are added up."""
        ours = set(map(str, thread_ids.ours.copy().values()))
        waited = {task: machine.schedule(task).waited for task in machine.tasks() if task not in ours}
        with self._lock:
            self._waited += sum(max(now - self._waited_by_task.get(task, 0.0), 0.0) for task, now in waited.items())
            self._waited_by_task = waited
        limit = machine.cpu_limit()
        return _Cpu(time.process_time(), self._waited, limit.throttled if limit else 0.0)

    def _read_trainers_waits(self) -> None:
        self._waits_read_at = time.monotonic()
        if task := threads.task_of(self.hub.activity.progress.training_thread):
            self._trainers_waits.note(time.time_ns(), machine.schedule(task).waited)

    def describe_window(self, end: int) -> Attributes:
        before, now = self._cpu_before, self._cpu()
        self._cpu_before = now
        self._read_trainers_waits()
        used, waited, throttled = (round(max(a - b, 0.0), 3) for a, b in zip(now, before, strict=True))
        # A script that binds itself to some cores binds only the calling thread, and those that it starts later.
        allowed, limit = machine.cores(threads.task_of(self.hub.activity.progress.training_thread)), machine.cpu_limit()
        ranks_here = os.environ.get("LOCAL_WORLD_SIZE", "")
        name, line = self._growing or (None, None)
        torch_threads = self.hub.activity.torch_threads  # Not known before the first step.
        return {
            **{key: levels.take(end) or None for key, levels in self._readings.items()},
            **self._left,
            names.GROWING_VARIABLE: None if self.hub.config.redact else name,
            names.GROWING_VARIABLE_FILE: line and frames.shown(line.file),
            names.GROWING_VARIABLE_LINE: line and line.number,
            names.MEMORY_KEPT_FREE: self._kept_free or None,
            **self.describe_status(),
            names.CPU_CORES: float(min(allowed, limit.cores) if limit else allowed),
            names.CPU_SHARERS: int(ranks_here) if ranks_here.isdigit() else 1,
            names.CPU_THREADS: torch_threads,
            names.CPU_THREADS_SET_IN_CODE: (torch_threads and _is_set_in_code(torch_threads)) or None,
            names.CPU_USED: used,
            names.CPU_WAITED: waited,
            names.CPU_TRAINER_WAITED: round(self._trainers_waits.take_until(end), 3),
            names.CPU_THROTTLED: throttled or None,
        }

    def describe_status(self) -> Attributes:
        known = self._headroom
        nearly_full = known is not None and known.left < known.limit / 4
        if nearly_full or time.monotonic() - self._headroom_at >= HEADROOM_PERIOD:
            self._headroom = known = machine.headroom()
            self._headroom_at = time.monotonic()
        facts: Attributes = {names.MEMORY_LEFT: known.left, names.MEMORY_LIMIT: known.limit} if known else {}
        return facts | self._holders() if nearly_full else facts

    def _holders(self) -> Attributes:
        if time.monotonic() - self._workers_read_at >= WORKERS_PERIOD and (workers := threads.daemon_children()):
            self._workers_read_at = time.monotonic()
            self._workers_memory = machine.unshared_memory(workers[0]) * len(workers)
        return {names.MEMORY_OWN: machine.memory().own, names.MEMORY_OF_WORKERS: self._workers_memory or None}

    def readings(self) -> list[Reading]:
        if not self.hub.steps.made:
            return []
        cpu, times, left = self._cpu(), posix.times(), self.describe_status().get(names.MEMORY_LEFT)
        series: list[Reading] = [
            (names.CPU_TIME, ((names.CPU_MODE, names.CpuMode.USER),), times.user),
            (names.CPU_TIME, ((names.CPU_MODE, names.CpuMode.SYSTEM),), times.system),
            (names.CPU_WAIT_TIME, (), round(cpu.waited, 3)),
            (names.CPU_THROTTLED_TIME, (), round(cpu.throttled, 3)),
            (names.MEMORY_USAGE, (), machine.memory().resident),
            (names.THREAD_COUNT, (), len(machine.tasks())),
        ]
        return series if left is None else [*series, (names.MEMORY_FREE, (), left)]


def _is_set_in_code(threads: int) -> bool:
    """Left to itself, torch takes OMP_NUM_THREADS, or one thread for each physical or logical core of the host."""
    given, cores = os.environ.get("OMP_NUM_THREADS", "").strip(), posix.cpu_count() or 1
    natural = {min(int(given), cores), int(given)} if given.isdigit() else {cores, cores // 2, machine.cores(None)}
    return threads not in natural
