"""The binding of scheduler.c."""

import ctypes
from collections.abc import Callable

from otel_torch._base import library
from otel_torch._base.unmocked import time

WOKEN, BLOCKED = 1, 2
_FOR_EVER = 10**9


class _Times(ctypes.Structure):
    _fields_ = (("ran", ctypes.c_ulonglong), ("queued", ctypes.c_ulonglong))


class ThreadStates:
    """Without the library, or where the kernel hides it, a thread always seems to run."""

    def __init__(self) -> None:
        self._times = _Times()
        self._pointer = ctypes.byref(self._times)

    def read(self, task: int) -> tuple[bool, float]:
        """Whether the thread is blocked now, and for what share of the time since the last call it had no core."""
        times = self._times
        ran, queued = times.ran, times.queued
        blocked = library.without_gil is not None and library.without_gil.otel_torch_thread_state(task, self._pointer)
        ran, queued = max(times.ran - ran, 0), max(times.queued - queued, 0)
        return bool(blocked), queued / (ran + queued or 1)


class Alarm:
    """A `threads.Flag` whose waiter can learn the state of another thread as it goes to sleep. It needs the library."""

    def __init__(self) -> None:
        word = bytearray(4)
        self.set: Callable[[], object] = library.builtin("wake", word)
        # Takes a moment, and the kernel's id for that thread or 0. Gives WOKEN and BLOCKED.
        self.sleep_until: Callable[[float, int], int] = library.builtin("sleep_until", word)

    def wait(self, seconds: float | None) -> bool:
        until = time.monotonic() + (_FOR_EVER if seconds is None else max(seconds, 0))
        return bool(self.sleep_until(until, 0) & WOKEN)
