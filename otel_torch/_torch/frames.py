"""Tells the user's lines from torch's, the standard library's and ours."""

import gc
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

import torch

from otel_torch import _names as names
from otel_torch._text import Attributes

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep


class Line(NamedTuple):
    file: str
    number: int
    function: str


def attributes(line: Line | None) -> Attributes:
    if line is None:
        return {}
    return {
        names.CODE_FUNCTION: line.function,
        names.CODE_FILE: line.file or None,
        names.CODE_LINE: line.number or None,
    }


def is_torch(file: str) -> bool:
    return file.startswith(_TORCH)


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def of_other_threads() -> dict[int, FrameType]:
    """Each thread's innermost frame. Do not keep one: it holds the job's tensors."""
    # Early Python 3.11 can deadlock if this call starts a garbage collection.
    pause = (3, 11) <= sys.version_info < (3, 11, 9) and gc.isenabled()
    if pause:
        gc.disable()
    try:
        current = sys._current_frames()
    finally:
        if pause:
            gc.enable()
    # Our own frame is in there too, and would keep all of them alive in a cycle.
    current.pop(threading.get_ident(), None)
    return current


def walk(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def stack_of(frame: FrameType | None) -> list[Line]:
    """Outermost first, as in a traceback."""
    lines = [Line(f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in walk(frame)]
    return [line for line in reversed(lines) if not is_ours(line.file)]


def users_line(stack: Sequence[Line]) -> Line | None:
    """The innermost line of the user's own code, else of a library other than torch, else of anything."""
    return min(reversed(stack), key=lambda line: _distance(line.file), default=None)


def callers_line() -> Line | None:
    return users_line(stack_of(sys._getframe()))


def _distance(file: str) -> int:
    if is_torch(file) or is_ours(file) or file.startswith(("<frozen", "<eval_with_key")) or "torchinductor_" in file:
        return 2
    if "site-packages" in file or "dist-packages" in file:
        return 1
    return 2 if file.startswith(_STDLIB) else 0


def is_module_call(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_call_impl" and is_torch(frame.f_code.co_filename)


def is_in_distributed(line: Line) -> bool:
    return line.file.startswith(_TORCH + "distributed")
