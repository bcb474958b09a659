"""What one part of the plugin asks of the probes, or tells them, apart from their life cycle.

A probe takes on a role by inheriting from it. Callers go through `Roles`, which calls each probe under its own guard.
"""

from collections.abc import Callable, Iterable
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from otel_torch._base.guard import Guard
from otel_torch._base.text import Attributes
from otel_torch._native.scheduler import Alarm
from otel_torch._schema.names import Metric
from otel_torch._signals.groups import Group
from otel_torch._signals.metrics import Labels, Value
from otel_torch._signals.samples import Line, Sample, Schedule, Tick
from otel_torch._signals.step_log import Step

P = ParamSpec("P")
R = TypeVar("R")

Reading = tuple[Metric, Labels, Value]


class Note(NamedTuple):
    """A span that is not, or not yet, for the pipeline."""

    name: str
    start: int
    end: int
    attributes: Attributes
    error: str | None = None


class Role:
    pass


class MetricSource(Role):
    def readings(self) -> list[Reading]:
        """At each export, the values of the metrics that it keeps itself."""
        raise NotImplementedError


class Sampler(Role):
    def look(self, due: float) -> None:
        """On whichever of our threads is the first to run once a sample is due."""

    def sample(self, tick: Tick) -> None:
        """About ten times a second, on the worker."""

    def sample_at_rest(self, schedule: Schedule, alarm: Alarm, may_rest: Callable[[float], bool]) -> bool | None:
        """Sleep, and take the samples that come due, until the rest is over. Says whether the alarm has ended it."""

    def catch_up(self) -> None:
        """Before a round: make sense of the samples that were taken at rest."""

    def newest_sample(self) -> Sample | None:
        """Of those. On any of our threads."""


class Pacer(Role):
    def longest_rest(self) -> float | None:
        """How soon it needs the next round, in seconds."""


class Summarizer(Role):
    def sum_up(self, final: bool) -> None:
        """Emit what it holds back, for a report on the running process, or before the `final` export. On the worker."""


class Describer(Role):
    def describe_window(self, end: int) -> Attributes | None:
        """More attributes for the `profile` span that is being closed. Its `end` may lie some seconds back."""

    def describe_open_window(self) -> Note | None:
        """That span as far as it has got."""

    def describe_slow_step(self, step: Step) -> Attributes | None:
        """More attributes for that step's span."""

    def describe_status(self) -> Attributes | None:
        """More attributes for the status file."""

    def describe_exit(self) -> Note | None:
        """How the process would have ended if it were killed now."""


class StatusWriter(Role):
    def write_status(self) -> None:
        """Bring the status file up to date at once."""


class GroupSource(Role):
    def adopt_groups(self) -> None:
        """Announce the groups that the job has made already. Every listener is attached by now."""


class GroupListener(Role):
    def group_created(self, group: Group, process_group: Any) -> None:
        """It must not keep torch's object."""

    def group_destroyed(self, group: Group) -> None:
        pass

    def refresh_groups(self) -> None:
        """Bring the traffic of the groups that it follows up to date."""


class StepListener(Role):
    """Called on the job's threads."""

    def step_ended(self, step: Step) -> None:
        pass

    def input_wait_begins(self) -> None:
        pass

    def input_wait_was_hidden(self, nanos: int) -> bool | None:
        """Whether the device had work throughout the wait that has just ended."""


class TrainingListener(Role):
    """Called on the job's threads. It must keep none of the job's objects."""

    def updated(self, optimizer: Any) -> None:
        """After an update. Of a fast job's, only about ten a second, and later one."""


class WaitSource(Role):
    def open_waits(self) -> list[tuple[str, float]]:
        """The name and the age of each."""
        raise NotImplementedError


class LoaderSource(Role):
    def workers_line(self) -> Line | None:
        """The line of the dataset that a loader's worker is on now."""

    def input_sampled(self, sample: Sample) -> None:
        """A sample has found the training thread in a loader."""


class GarbageSource(Role):
    def was_collecting(self, moment: int) -> bool:
        """For a moment ago, in nanoseconds since the epoch."""
        raise NotImplementedError


class Watchdog(Role):
    def show_life(self) -> None:
        """Python still runs. Under a run of calls that keep the GIL, the watchdog's own threads may get no turn."""

    def activity_changed(self) -> None:
        """On the job's thread: a lease has begun or ended, or progress has begun or ceased to be expected."""

    def store_changed(self, store: Any) -> None:
        """With the job's store, or None when the job lets go of it."""

    def claim(self, key: str) -> bool | None:
        """Whether this is the first rank to ask for that key. None if the ranks cannot compare notes."""

    def post(self, key: str, value: str) -> None:
        """Leave something for the other ranks to `fetch`, if the ranks can compare notes."""

    def fetch(self, key: str) -> str | None:
        pass

    def before_exit(self) -> None:
        """The last telemetry has left, and the process exits next."""


class Roles:
    def __init__(self) -> None:
        self._calls: dict[object, tuple[Callable[..., Any], ...]] = {}

    def add(self, probe: object, guard: Guard) -> None:
        for role in (each for each in type(probe).__mro__ if Role in each.__bases__):
            for name, method in vars(role).items():
                if callable(method) and getattr(type(probe), name) is not method:
                    self._calls[method] = (*self._calls.get(method, ()), guard(getattr(probe, name)))

    def is_taken(self, method: Callable[..., Any]) -> bool:
        return method in self._calls

    def ask(self, method: Callable[Concatenate[Any, P], R | None], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        """Calls that method of each probe that has it, and gives the answers that are not None."""
        answers = []
        for call in self._calls.get(method, ()):
            if (answer := call(*args, **kwargs)) is not None:
                answers.append(answer)
        return answers


def merged(answers: Iterable[Attributes]) -> Attributes:
    return {key: value for answer in answers for key, value in answer.items()}
