"""Our own copies of Python's clocks and system calls.

A test in the job may mock `time.time`, `time.sleep` or `os.stat`, and count the calls, or freeze the clock. It must
neither see our calls nor steer them. These are second instances of the built-in modules, which `sys.modules` does not
list, so they are real also if the plugin starts under a mock. A library that replaces the clock in C, as time-machine
does, still moves the times of spans.
"""

import importlib.util
from importlib.machinery import BuiltinImporter
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["posix", "time"]


def _second_instance(name: str) -> ModuleType:
    spec = BuiltinImporter.find_spec(name)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    BuiltinImporter.exec_module(module)
    return module


if TYPE_CHECKING:
    import os as posix
    import time
else:
    posix, time = _second_instance("posix"), _second_instance("time")
