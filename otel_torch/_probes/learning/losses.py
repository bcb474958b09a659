"""The loss of each backward pass: its curve, and whether it has stopped being finite."""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from otel_torch._base.unmocked import time
from otel_torch._native.routine import Routine
from otel_torch._probes.learning.seen import Report, Seen
from otel_torch._schema.names import Sign
from otel_torch._torch import backward, frames, layout, values
from otel_torch._torch.frames import Line

# A GradScaler skips the updates of a few such passes, and makes no step for them.
LASTING_STEPS, LASTING_PASSES = 5, 50
MAX_SEARCHES = 8
POINTS_APART = 0.02  # Of the run so far.
_OF_NO_TENSOR = 2**64 - 1  # Dispatch keys.


class Losses:
    """On the job's thread, but for `mean` and `points`."""

    def __init__(
        self, routine: Routine, reader: values.Reader, report: Report, spoilt_at: Callable[[], Line | None]
    ) -> None:
        """`spoilt_at` gives the line of the update, if the weights are not finite."""
        self._reader, self._report, self._spoilt_at = reader, report, spoilt_at
        self._routine = routine  # It has the latest values.
        self._next_point = self._last_point = self._passes = self._searches = 0
        self._first_bad: Seen | None = None
        self.points: deque[tuple[int, float]] = deque(maxlen=1024)
        self.curve: list[tuple[int, float]] = []  # All of the points. They lie further and further apart.
        self.is_unread = self.is_lastingly_bad = False
        self.finite_again: int | None = None

    def mean(self) -> float | None:
        latest = self._routine.latest_losses()
        return mean if latest and math.isfinite(mean := sum(latest) / len(latest)) else None

    def note_if_routine(self, loss: Any) -> bool:
        """False, with nothing done, unless it is a finite number after another, or is not being read at all."""
        if self.is_unread or type(loss) is not values.PLAIN[0]:
            return True
        value = values.scalar(loss)
        if value is None or self._first_bad is not None or not math.isfinite(value):
            return False
        self._routine.add_loss(value)
        return True

    def routine_passes(self, step: int, loss: Any) -> int:
        """How many more need only their loss noted. It tells C what such a loss is like."""
        if self.is_unread or type(loss) is not values.PLAIN[0]:
            self._routine.loss_keys = 0
            return 99 if self.is_unread else self._next_point - step - 1
        if self._first_bad is not None:
            return 0
        is_readable = values.scalar(loss) is not None and layout.learn(self._routine, loss)
        self._routine.loss_keys = layout.dispatch_keys(loss) if is_readable else _OF_NO_TENSOR
        return self._next_point - step - 1

    def note(self, loss: Any, step: int) -> None:
        if type(loss) is not values.PLAIN[0]:
            return
        if (value := values.scalar(loss)) is not None:
            self.is_unread = False
            self._take(value, step, loss)
            return
        with values.unobserved():
            is_a_number, on_host = loss.numel() == 1 and loss.is_floating_point(), values.on_host(loss)
        if is_a_number:
            self.is_unread = not self._reader.read([loss], 1, partial(self._arrived, step, loss if on_host else None))

    def _arrived(self, step: int, loss: Any, read: values.Values) -> None:
        for value in read[0]:
            self._take(value, step, loss)

    def _take(self, value: float, step: int, loss: Any) -> None:
        """`loss` is None if its value has come from a device, when its graph is long gone."""
        if not math.isfinite(value):
            self._take_bad(value, step, loss)
            return
        if self._first_bad is not None:
            self.finite_again = step if self.is_lastingly_bad else self.finite_again
            self._first_bad, self.is_lastingly_bad = None, False
        self._routine.add_loss(value)
        if step >= self._next_point:
            recent = self._routine.latest_losses()[-max(step - self._last_point, 1) :]
            self.curve.append((step, sum(recent) / len(recent)))
            self.points.append(self.curve[-1])
            self._last_point, self._next_point = step, step + max(int(step * POINTS_APART), 1)

    def _take_bad(self, value: float, step: int, loss: Any) -> None:
        if self._first_bad is None:
            self._first_bad, self._passes = self._describe(value, step, loss), 0
        self._passes += 1
        is_lasting = step - self._first_bad.step >= LASTING_STEPS or self._passes >= LASTING_PASSES
        if is_lasting and not self.is_lastingly_bad:
            self.is_lastingly_bad, self.finite_again = True, None
            self._routine.loss_count = 0
            self._report(self._first_bad)

    def report_any_bad(self) -> None:
        """For a job that has failed before its NaN could last."""
        if self._first_bad is not None:
            self._report(self._first_bad)

    def _describe(self, value: float, step: int, loss: Any) -> Seen:
        seen = Seen(Sign.LOSS, step, time.time_ns(), frames.callers_line())
        with values.unobserved():
            update = None if loss is None else self._spoilt_at()
        if loss is None or update:  # With such weights, every operation makes a NaN.
            return seen._replace(line=update or seen.line)
        self._searches += 1
        if self._searches > MAX_SEARCHES:
            return seen._replace(is_origin=True)
        with values.unobserved():
            line, operation, name = backward.origin(loss, value)
        return seen._replace(line=line, operation=operation, names=[name] if name else (), is_origin=True)
