"""Keeps our faults out of the user's job: one line on stderr, never an exception."""

import functools
import os
import sys
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

from otel_torch._base.text import MAX_STACK, clean, describe_error

P = ParamSpec("P")
R = TypeVar("R")

_warned: set[str] = set()
_debugging = False


def say(message: str) -> None:
    """Write one line to stderr. `logging` and `warnings` belong to the user, who may make them raise."""
    _write(f"otel_torch: {' '.join(clean(message).split())}\n")


def set_debugging(on: bool) -> None:
    global _debugging
    _debugging = on


def debug(message: str) -> None:
    if _debugging:
        _write(f"otel_torch debug: {clean(message, MAX_STACK)}\n")


def _write(line: str) -> None:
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
        self.on_fault: list[Callable[[], object]] = []  # What must not outlive the part.
        self._consequence = f"{cost}, and the job goes on; {advice}"

    def fail(self, error: Exception) -> None:
        self.ok = False
        while self.on_fault:
            self.on_fault.pop()()
        self.fault = self.fault or describe_error(error)
        warn_once(self.part, f"{self.part} failed ({self.fault}); {self._consequence}")
        if _debugging:
            debug(f"{self.part} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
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
