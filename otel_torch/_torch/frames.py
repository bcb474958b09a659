"""Tells the user's lines from torch's, the standard library's and ours."""

import functools
import gc
import linecache
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, Literal

import torch

from otel_torch._base.text import MAX_STACK, Attributes, clean
from otel_torch._base.threads import ident
from otel_torch._schema import names
from otel_torch._signals.samples import Line as Line

TORCH = os.path.dirname(torch.__file__) + os.sep
STDLIB = sysconfig.get_path("stdlib") + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep

Origin = Literal["user", "library", "torch", "python", "ours"]
_DISTANCE: dict[Origin, int] = {"user": 0, "library": 1, "torch": 2, "python": 2, "ours": 2}


def attributes(line: Line | None) -> Attributes:
    if line is None:
        return {}
    return {
        names.CODE_FUNCTION: line.function,
        names.CODE_FILE: shown(line.file) or None,
        names.CODE_LINE: line.number or None,
    }


def shown(file: str) -> str:
    """A notebook's cell by its number, as in `Cell In[3]`: its file is a temporary name that nobody knows."""
    ipython = sys.modules.get("IPython")
    compiler = getattr(getattr(ipython, "get_ipython", tuple)(), "compile", None)
    cell = compiler.format_code_name(file) if compiler and hasattr(compiler, "format_code_name") else None
    return " ".join(cell) if cell else file


@functools.lru_cache(maxsize=4096)
def origin(file: str) -> Origin:
    if is_ours(file):
        return "ours"
    if is_torch(file) or file.startswith("<eval_with_key") or "torchinductor_" in file:
        return "torch"
    if "site-packages" in file or "dist-packages" in file:
        return "library"
    # Code that the standard library generates, as for dataclasses, and the scripts that pip installs.
    generated = file.startswith("<frozen") or (file == "<string>" and sys.argv[:1] != ["-c"])
    return "python" if generated or file.startswith((STDLIB, sysconfig.get_path("scripts") + os.sep)) else "user"


def is_torch(file: str) -> bool:
    return file.startswith(TORCH)


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def of_other_threads() -> dict[int, FrameType]:
    """Each thread's innermost frame. Do not keep one: it holds the job's tensors."""
    return _by_thread(sys._current_frames)


def being_handled(thread: int | None) -> BaseException | None:
    """The exception in whose `except` or `finally` a thread is."""
    found = _by_thread(sys._current_exceptions).get(thread or 0)
    return found[1] if isinstance(found, tuple) else found


def _by_thread(snapshot: Callable[[], dict[int, Any]]) -> dict[int, Any]:
    # Early Python 3.11 can deadlock if these calls start a garbage collection.
    pause = (3, 11) <= sys.version_info < (3, 11, 9) and gc.isenabled()
    if pause:
        gc.disable()
    try:
        current = snapshot()
    finally:
        if pause:
            gc.enable()
    # Our own frame is in there too, and would keep all of them alive in a cycle.
    current.pop(ident(), None)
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
    return min(reversed(stack), key=lambda line: _DISTANCE[origin(line.file)], default=None)


def callers_line() -> Line | None:
    return users_line(stack_of(sys._getframe()))


def source(line: Line) -> str:
    return linecache.getline(line.file, line.number).strip()


def as_traceback(stack: Sequence[Line], redact: bool) -> str:
    entries = []
    for line in stack:
        text = "" if redact else source(line)
        entry = f'  File "{shown(line.file)}", line {line.number}, in {line.function}\n'
        entries.append(clean(entry, 600) + (f"    {clean(text, 200)}\n" if text else ""))
    # The outermost frames hold the user's line and the innermost the cause, so the middle goes.
    while sum(map(len, entries)) > MAX_STACK - 100:
        del entries[len(entries) // 2]
    return "Traceback (most recent call last):\n" + "".join(entries)


def is_module_call(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_call_impl" and is_torch(frame.f_code.co_filename)


def is_in_distributed(line: Line) -> bool:
    return line.file.startswith(TORCH + "distributed")
