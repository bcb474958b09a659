"""Looks at other threads without harm to them. This is the ctypes binding of interpreter.c.

`sys._current_frames()` and `frame.f_back` can crash Python 3.11 when they are used on a thread that runs on, and
`sys._current_exceptions()` can deadlock it and 3.10. So nothing else in the plugin uses them on another thread.
"""

import ctypes
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FrameType
from typing import Any

from otel_torch._base import library
from otel_torch._base.thread_ids import ident

Call = tuple[CodeType, int]  # A frame's code and line.

_THREAD_STATE_WORDS = 26


def address_from(function: str) -> int:
    """What one of Python's C functions without arguments returns."""
    return int(ctypes.PYFUNCTYPE(ctypes.c_void_p)((function, library.process))())


def offset_of(value: int, start: int, words: int, kind: Any = ctypes.c_uint64) -> int:
    """Where a C structure first holds this value, or 0."""
    offsets = range(0, 8 * words, ctypes.sizeof(kind))
    return next((offset for offset in offsets if kind.from_address(start + offset).value == value), 0)


# Where a thread's state holds its id. 0 if C cannot read other threads: without the GIL they do not stand still for it.
THREAD_ID_AT = (
    0
    if library.with_gil is None or sysconfig.get_config_var("Py_GIL_DISABLED") or sys.maxsize < 2**32
    else offset_of(ident(), address_from("PyThreadState_Get"), _THREAD_STATE_WORDS)
)

# The quickest way to another thread's stack: the code and the line of each frame in turn. It needs THREAD_ID_AT.
codes_and_lines = library.builtin("codes_and_lines", THREAD_ID_AT)


def _ask_c(function: str, *arguments: object) -> list[Any]:
    found: list[Any] = []
    getattr(library.with_gil, function)(ctypes.c_size_t(THREAD_ID_AT), *arguments, ctypes.py_object(found))
    return found


def threads() -> set[int]:
    return set(_ask_c("otel_torch_threads") if THREAD_ID_AT else _innermost_frames())


def calls_of(thread: int | None) -> list[Call]:
    """Another thread's stack, from the innermost. It holds no frame, and so none of the job's variables."""
    if not THREAD_ID_AT or thread in (None, ident()):
        return [(frame.f_code, frame.f_lineno or 0) for frame in frames_of(thread)]
    return as_calls(codes_and_lines(thread))


def as_calls(flat: list[Any]) -> list[Call]:
    return [(code, max(line, 0)) for code, line in zip(flat[::2], flat[1::2], strict=True)]


def frames_of(thread: int | None) -> list[FrameType]:
    """From the innermost. Do not follow their `f_back`, and do not keep them: they hold the job's tensors."""
    if thread is None or thread == ident():
        return []
    if THREAD_ID_AT:
        return _ask_c("otel_torch_frames", ctypes.c_ulong(thread))
    return list(walk(_innermost_frames().get(thread)))


def walk(frame: FrameType | None) -> Iterator[FrameType]:
    """For a frame of the running thread."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def _innermost_frames() -> dict[int, FrameType]:
    found = {} if sys.version_info[:2] == (3, 11) else sys._current_frames()
    found.pop(ident(), None)  # Our own frame would keep all of them alive in a cycle.
    return found


def being_handled(thread: int | None) -> BaseException | None:
    """The exception in whose `except` or `finally` another thread is."""
    found: object = None
    if sys.version_info >= (3, 12):
        found = sys._current_exceptions().get(thread or 0)
    elif THREAD_ID_AT:
        word = int(sys.version_info < (3, 11))  # There, the exception's class comes first.
        found = next(iter(_ask_c("otel_torch_handled", ctypes.c_ulong(thread or 0), word)), None)
    return found if isinstance(found, BaseException) and thread != ident() else None


def losing_nothing(function: Callable[[], object]) -> Callable[[], object]:
    """For a place where Python only prints an exception. One that interrupts `function` reaches the job all the same.

    `function` must raise nothing itself, and must bear being called twice.
    """
    if library.with_gil is None:
        return function
    return partial(library.with_gil.otel_torch_call_losing_nothing, ctypes.py_object(function))


class Finalizer:
    """Calls a function when it is freed, as `losing_nothing` does."""

    __slots__ = ("__del__",)  # So each has its own, and no Python code runs around it.

    def __init__(self, function: Callable[[], object]) -> None:
        self.__del__ = losing_nothing(function)
