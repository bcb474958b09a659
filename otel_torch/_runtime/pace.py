"""Decides when the worker empties the probes' queues, which is called a round, and lets it rest in between.

Most of what a round costs is running its code with cold caches, so fewer rounds cost less. While the job moves at its
usual pace, nothing in the queues is urgent. As soon as it does not, there is a round with each sample.
"""

from otel_torch._base.threads import Flag
from otel_torch._base.unmocked import time
from otel_torch._native import interpreter, routine
from otel_torch._native.scheduler import Alarm
from otel_torch._schema.names import SAMPLE_PERIOD
from otel_torch._signals.hub import Hub
from otel_torch._signals.roles import Pacer, Sampler
from otel_torch._signals.samples import Schedule

# A rest grows with the time that the job has worked: what a killed job loses should be a small share of it.
LONGEST_REST, SHARE_OF_AGE = 5.0, 1 / 30
# The job is out of its pace when no step has ended for so many usual ones, and for so long.
USUAL_STEPS, SHORTEST_HALT = 3, 3 * SAMPLE_PERIOD
# A slow wait gets its line from a round while it lasts. One that is shorter than this could be over before a check.
SHORTEST_SLOW_WAIT = 0.5


class Pace:
    """The worker sleeps on this, as on a `Flag`."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._progress = hub.activity.progress
        self._alarm = Alarm() if interpreter.THREAD_ID_AT else None
        self._flag = self._alarm or Flag()
        self._working_since: float | None = None
        self._round_ended = self._rest_until = self._halt = self._next_check = self._hurry_until = 0.0
        self._check_period = hub.config.slow_wait / 4
        self.schedule = Schedule(time.monotonic())

    def set(self) -> None:
        self._flag.set()

    def wait(self, seconds: float | None) -> bool:
        hub, now = self._hub, time.monotonic()
        if self._alarm is not None and self.may_rest(now):
            hub.rests_since = self._round_ended
            was_woken = hub.roles.ask(Sampler.sample_at_rest, self.schedule, self._alarm, self.may_rest)
            hub.rests_since = None
            if was_woken:  # It is empty if there is no sampler.
                return was_woken[0]
        return self._flag.wait(seconds)

    def round_ended(self, next_export: float) -> None:
        hub, config, now = self._hub, self._hub.config, time.monotonic()
        self._round_ended = now
        if self._working_since is None and (self._progress.expected or self._progress.begun):
            self._working_since = now
        # The device's events can run out too fast.
        if self._working_since is None or config.device or config.slow_wait < SHORTEST_SLOW_WAIT:
            return
        rest = min(LONGEST_REST, SHARE_OF_AGE * (now - self._working_since), *hub.roles.ask(Pacer.longest_rest))
        self._rest_until = min(now + rest, next_export) if rest > SAMPLE_PERIOD else 0.0
        hub.routine.lasts = min(max(int(rest / 2 * 1e9), routine.SHORTEST), routine.LONGEST)
        self._halt = max(USUAL_STEPS * hub.timeline.usual_step / 1e9, SHORTEST_HALT)

    def may_rest(self, now: float) -> bool:
        """Asked with each sample."""
        quiet = now - (self._progress.last_step or self._progress.last_batch)
        if now >= self._rest_until or quiet > self._halt or self._hub.activity.leases:
            return False
        if quiet >= self._check_period and now >= self._next_check:
            self._look_for_a_long_wait(now)
        return now >= self._hurry_until and not self._hub.metrics.backlog.is_large()

    def _look_for_a_long_wait(self, now: float) -> None:
        """The rounds go on a little after it, so that it finds its step still open."""
        if any(age >= self._check_period for _, age in self._hub.activity.open_waits()):
            self._hurry_until = now + 3 * SAMPLE_PERIOD
        else:
            self._next_check = now + self._check_period
