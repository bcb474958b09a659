"""Keeps a small file that says what the process is doing now.

`otel-torch status` reads it. A process that is killed leaves it behind, with its last step and line.
"""

import os
from collections import deque

from otel_torch._base import machine
from otel_torch._base.guard import debug
from otel_torch._base.interruptions import suppress
from otel_torch._base.storage import StatusFile
from otel_torch._base.threads import Worker
from otel_torch._base.unmocked import posix, time
from otel_torch._native import gil_monitor
from otel_torch._probes.status.line import StatusLine
from otel_torch._schema import names
from otel_torch._signals.hub import Probe
from otel_torch._signals.roles import Describer, Note, Sampler, StatusWriter
from otel_torch._torch import frames

PERIOD = 0.25
DESCRIBED_FOR = 2.0
RATE_OVER = 10.0


class StatusProbe(Probe, StatusWriter):
    def attach(self) -> None:
        self._started = self.hub.started
        self._file: StatusFile | None = None
        self._worker: Worker | None = None
        self._steps: deque[tuple[float, int]] = deque()
        self._line: StatusLine | None = None
        self._stale_at = 0.0
        self._written_steps = 0
        self._key = machine.process_key(posix.getpid())
        deadline = os.environ.get("SLURM_JOB_END_TIME", "")  # From Slurm 23.02.
        self._deadline = int(deadline) if deadline.isdecimal() else None

    def start(self) -> None:
        if self.hub.config.directory and self.hub.identity.role != names.Role.LAUNCHER:
            # On a thread of its own, because a network file system can block.
            self._worker = Worker(PERIOD, self._tick, self.guard)
            self._worker.wake()

    def close(self, delivered: bool) -> None:
        def tidy() -> None:
            if self._file is not None:
                self._file.close(remove=delivered)

        worker, self._worker = self._worker, None
        folder_answers = worker is None or worker.stop(self.hub.exit_deadline, last=tidy)
        if self.hub.closing == "exit" and self.hub.ended_well and folder_answers:
            self._leave_exit_code_to_c()

    def write_status(self) -> None:
        if self._worker is not None:
            self._worker.call(self._describe_and_write, time.monotonic() + 0.2)

    def _tick(self) -> None:
        """While the worker rests, little changes but the step, the line and the time."""
        hub, line = self.hub, self._line
        if line is None or hub.rests_since is None or hub.activity.leases or time.monotonic() > self._stale_at:
            self._describe_and_write()
        else:
            self._write(line)

    def _describe_and_write(self) -> None:
        hub, stem, now = self.hub, self.hub.runtime.stem, time.time()
        if stem is None or self._worker is None:
            return
        attributes = {
            names.STATUS_RATE: self._rate(),
            names.STATUS_PROCESS: self._key,
            names.STATUS_TIME_LEFT: self._deadline and round(self._deadline - now, 1),
            names.STATUS_TOTALS: [figure for metric in names.TOTALLED for figure in hub.metrics.total(metric)],
            **hub.describe_status(),
        }
        line = StatusLine(hub.runtime.encode, self._started, attributes, hub.roles.ask(Describer.describe_exit))
        is_short_of_memory = names.MEMORY_OWN in attributes
        self._line, self._stale_at = None if is_short_of_memory else line, time.monotonic() + DESCRIBED_FOR
        self._open(stem + names.STATUS_SUFFIX)
        self._write(line)

    def _rate(self) -> float | None:
        steps, times = self.hub.steps.latest()
        if steps and (not self._steps or self._steps[-1][1] != steps):
            self._steps.append((times[-1] / 1e9, steps))
        while len(self._steps) > 2 and self._steps[-1][0] - self._steps[1][0] > RATE_OVER:
            self._steps.popleft()
        seconds = self._steps[-1][0] - self._steps[0][0] if self._steps else 0.0
        return (steps - self._steps[0][1]) / seconds if seconds > 0 else None

    def _open(self, path: str) -> None:
        if self._file is not None and self._file.path != path:  # The pipeline has been replaced.
            self._file.close(remove=True)
            self._file = None
        self._file = self._file or StatusFile(path)

    def _write(self, line: StatusLine) -> None:
        hub, (steps, times), sample = self.hub, self.hub.steps.latest(), self.hub.samples.latest
        if steps == self._written_steps:  # Of steps that are shorter than our period, one line is as good as another.
            sample = next(iter(hub.roles.ask(Sampler.newest_sample)), sample)
        self._written_steps = steps
        doing = hub.activity.doing(hub.activity.progress.training_thread) or (sample and sample.doing)
        place = sample and (sample.stack.line or frames.users_line(sample.stack.frames))
        try:
            if self._file is not None:
                self._file.write(line.now(steps, times, doing, place))
        except OSError as error:  # The exporter writes to the same folder, and is the one to warn.
            debug(f"cannot write the status: {error}")

    def _leave_exit_code_to_c(self) -> None:
        """Python shows nobody the code of a plain `raise SystemExit(1)`. C learns it after Python has gone."""
        stem, now = self.hub.runtime.stem, time.time_ns()
        if stem is None or not self.hub.runtime.worth_keeping():
            return
        attributes = {
            names.EXIT_KIND: names.Exit.CODE,
            names.EXIT_CODE: gil_monitor.EXIT_CODE,
            names.STEP_NUMBER: self.hub.steps.made,
            names.ERROR_TYPE: SystemExit.__name__,
        }
        line = self.hub.runtime.encode([Note(names.EXIT_SPAN.name, now, now, attributes, SystemExit.__name__)])
        with suppress(OSError):  # Without the library, only a launcher knows that code.
            gil_monitor.load().write_if_exit_fails(stem + names.EXIT_SUFFIX, line)
