"""Tells the user's lines from torch's, the standard library's and ours."""

import os
import re
import sys
import sysconfig
from collections.abc import Sequence
from types import FrameType
from typing import Literal

import torch

from otel_torch._base import sources
from otel_torch._base.masking import masked_path
from otel_torch._base.text import MAX_STACK, Attributes, clean, users_text
from otel_torch._native import interpreter
from otel_torch._native.interpreter import walk as walk
from otel_torch._schema import names
from otel_torch._signals.samples import Line as Line
from otel_torch._torch import packages

TORCH = os.path.dirname(torch.__file__) + os.sep
STDLIB = sysconfig.get_path("stdlib") + os.sep
QUEUES = tuple(STDLIB + name for name in ("queue.py", "multiprocessing/queues.py", "multiprocessing/connection.py"))
_SCRIPTS = sysconfig.get_path("scripts") + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep

Origin = Literal["user", "library", "torch", "python", "ours"]
_DISTANCE: dict[Origin, int] = {"user": 0, "library": 1, "torch": 2, "python": 2, "ours": 2}
MAX_FILES = 4096
_origins: dict[str, Origin] = {}
# Inductor names a module by its hash, wherever its cache is.
_GENERATED = re.compile(r"/(\w\w)/c\1[a-z2-7]{49}\.py$")


def attributes(line: Line | None) -> Attributes:
    if line is None:
        return {}
    return {
        names.CODE_FUNCTION: line.function,
        names.CODE_FILE: shown(line.file) or None,
        names.CODE_LINE: line.number or None,
    }


def shown(file: str) -> str:
    """A file as telemetry names it. A notebook's cell goes by its number, as in `Cell In[3]`."""
    ipython = sys.modules.get("IPython")
    compiler = getattr(getattr(ipython, "get_ipython", tuple)(), "compile", None)
    cell = compiler.format_code_name(file) if compiler and hasattr(compiler, "format_code_name") else None
    return " ".join(cell) if cell else masked_path(file)


def origin(file: str) -> Origin:
    if known := _origins.get(file):
        return known
    if (found := _find_origin(file)) is None:
        return "library"
    if len(_origins) >= MAX_FILES:
        _origins.clear()
    _origins[file] = found
    return found


def _find_origin(file: str) -> Origin | None:
    if is_ours(file):
        return "ours"
    if is_torch(file) or file.startswith("<eval_with_key") or "torchinductor_" in file or _GENERATED.search(file):
        return "torch"
    if "site-packages" in file or "dist-packages" in file:
        is_the_users = packages.is_the_users(file)
        return None if is_the_users is None else "user" if is_the_users else "library"
    # Code that the standard library generates, as for dataclasses, and the scripts that pip installs.
    generated = file.startswith("<frozen") or (file == "<string>" and sys.argv[:1] != ["-c"])
    return "python" if generated or file.startswith((STDLIB, _SCRIPTS)) else "user"


def is_torch(file: str) -> bool:
    return file.startswith(TORCH)


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def stack_of(frame: FrameType | None) -> list[Line]:
    """For a frame of the running thread. Outermost first, as in a traceback."""
    return _lines([(each.f_code, each.f_lineno or 0) for each in walk(frame)])


def stack_in(thread: int | None) -> list[Line]:
    """The same of another thread. Empty if that has ended."""
    return _lines(interpreter.calls_of(thread))


def _lines(calls: list[interpreter.Call]) -> list[Line]:
    lines = (Line(code.co_filename, number, code.co_name) for code, number in reversed(calls))
    return [line for line in lines if not is_ours(line.file)]


def users_line(stack: Sequence[Line]) -> Line | None:
    """The innermost line of the user's own code, else of a library other than torch, else of anything."""
    return min(reversed(stack), key=lambda line: _DISTANCE[origin(line.file)], default=None)


def callers_line() -> Line | None:
    return users_line(stack_of(sys._getframe()))


def source(line: Line) -> str:
    return sources.line(line.file, line.number).strip()


def as_traceback(stack: Sequence[Line], redact: bool) -> str:
    entries = []
    for line in stack:
        text = "" if redact else source(line)
        entry = f'  File "{shown(line.file)}", line {line.number}, in {line.function}\n'
        entries.append(clean(entry, 600) + (f"    {users_text(text, 200)}\n" if text else ""))
    # The outermost frames hold the user's line and the innermost the cause, so the middle goes.
    while sum(map(len, entries)) > MAX_STACK - 100:
        del entries[len(entries) // 2]
    return "Traceback (most recent call last):\n" + "".join(entries)


def is_module_call(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_call_impl" and is_torch(frame.f_code.co_filename)


def is_in_torchs_wait(stack: Sequence[Line]) -> bool:
    """For a batch or for other ranks. Torch polls meanwhile, which is no sign of life."""
    innermost = next((line for line in reversed(stack) if origin(line.file) != "python"), None)
    return innermost is not None and innermost.file.startswith((TORCH + "distributed", TORCH + "utils/data/dataloader"))


def is_in_a_collective(line: Line) -> bool:
    return line.file.startswith(TORCH + "distributed/distributed_c10d")


def is_in_distributed(line: Line) -> bool:
    return line.file.startswith(TORCH + "distributed")
