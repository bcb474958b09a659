"""Keeps our faults out of the user's job: one line on stderr, never an exception."""

import functools
import os
import sys
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

from otel_torch._text import clean, describe_error

P = ParamSpec("P")
R = TypeVar("R")

_warned: set[str] = set()


def say(message: str) -> None:
    """Write one line to stderr. `logging` and `warnings` belong to the user, who may make them raise."""
    line = f"otel_torch: {' '.join(clean(message).split())}\n"
    try:
        if sys.__stderr__ and sys.stderr is sys.__stderr__:
            # Unbuffered: a hung thread may hold the stream's lock.
            os.write(sys.__stderr__.fileno(), line.encode())
        else:
            sys.stderr.write(line)
    except Exception:
        return  # There is nowhere left to report a closed stderr.


def warn_once(cause: str, message: str) -> None:
    if cause not in _warned:
        _warned.add(cause)
        say(message)


class Guard:
    """Catches `Exception` for one part of the plugin, warns once, and switches that part off.

    As a decorator it skips the function once the part is off. As a context manager it always runs
    the block, for clean-up that must happen anyway. Hot paths call `fail` themselves.
    """

    def __init__(self, part: str, cost: str, advice: str = "run `otel-torch doctor`") -> None:
        self.part = part
        self.ok = True
        self.fault: str | None = None
        self._consequence = f"{cost}, and the job goes on; {advice}"

    def fail(self, error: Exception) -> None:
        self.ok = False
        self.fault = self.fault or describe_error(error)
        warn_once(self.part, f"{self.part} failed ({self.fault}); {self._consequence}")

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if isinstance(error, Exception):
            self.fail(error)
            return True
        return False

    def __call__(self, function: Callable[P, R]) -> Callable[P, R | None]:
        @functools.wraps(function)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> R | None:
            if self.ok:
                with self:
                    return function(*args, **kwargs)
            return None

        return guarded
