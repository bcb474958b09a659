"""The binding of work.c, which times a blocking collective where the job waits for it.

A callback for its end would run on gloo's thread, and cost more than all the rest of the plugin's work for it. The
stand-in is a builtin with the original's names, so it adds no frame, and Dynamo treats it as it does the original.
"""

import ctypes
import functools
from types import BuiltinFunctionType
from typing import Any

from otel_torch._base import library

# What is known of an operation. Any other state is the time of its end, in nanoseconds since the epoch.
NOT_AWAITED_YET, UNDER_WAY, FAILED = -2, -1, 0

# By thread, the states of the operation that it is about to wait for. C takes the list, and appends to it.
awaited: dict[int, list[int]] = {}


def timed_wait(method: Any) -> Any:
    """For the entry of pybind11's class. None if that has been replaced, or without the library."""
    function = getattr(method, "__func__", None)
    is_the_original = type(method).__name__ == "instancemethod" and isinstance(function, BuiltinFunctionType)
    return _stand_in_for(function) if is_the_original and library.with_gil is not None else None


@functools.cache
def _stand_in_for(function: BuiltinFunctionType) -> Any:
    assert library.with_gil is not None
    if _stand_in_for.cache_info().currsize:  # C has room for one, and this may be a wrapper of it.
        return None
    library.keep_for_ever((function, awaited))
    library.with_gil.otel_torch_set_wait(ctypes.py_object(function), ctypes.py_object(awaited))
    address = library.address_of(library.with_gil.otel_torch_wait)
    definition = library.define(function.__name__, address, library.TAKES_ANY_ARGUMENTS, function.__doc__ or "")
    as_method = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("PyInstanceMethod_New", library.process))
    return as_method(library.new_builtin(definition, function.__self__, function.__module__, None))
