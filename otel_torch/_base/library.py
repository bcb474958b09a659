"""The C code that the plugin calls through ctypes: its own library, and the process's."""

import ctypes
import functools
import os
from typing import Any

PATH = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_native", "libotel_torch_process.so")

# Python's functions and libc's. A call keeps the GIL. This is not `ctypes.pythonapi`, whose types the job may rely on.
process = ctypes.PyDLL(None)

# Ours, twice. Both are None in a package that was built without a C compiler, of which the wait_counters probe warns.
with_gil: ctypes.PyDLL | None
without_gil: ctypes.CDLL | None
try:
    with_gil, without_gil = ctypes.PyDLL(PATH), ctypes.CDLL(PATH)
except OSError:
    with_gil = without_gil = None


def keep_for_ever(value: object) -> None:
    """Not even Python's finalization frees it."""
    process.Py_IncRef(ctypes.py_object(value))


class _Definition(ctypes.Structure):
    """Python's PyMethodDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


TAKES_ANY_ARGUMENTS = 0x0001 | 0x0002  # METH_VARARGS | METH_KEYWORDS
_TAKES_POSITIONAL_ARGUMENTS = 0x0080  # METH_FASTCALL

# Takes the address of a definition, the object that the function is bound to, its module's name, and None.
new_builtin = process.PyCMethod_New
new_builtin.restype = ctypes.py_object
new_builtin.argtypes = (ctypes.c_void_p, ctypes.py_object, ctypes.py_object, ctypes.c_void_p)


@functools.cache
def define(name: str, function: int, flags: int, doc: str = "") -> int:
    definition = _Definition(name.encode(), function, flags, doc.encode())
    keep_for_ever(definition)  # The job may still call the builtin while Python finalizes.
    return ctypes.addressof(definition)


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def builtin(name: str, bound: object) -> Any:
    """One of our library's functions, which Python then calls without ctypes. None if there is no library.

    With cold caches, ctypes takes longer than such a function does. Nothing checks the arguments.
    """
    if with_gil is None:
        return None
    function = address_of(getattr(with_gil, f"otel_torch_{name}"))
    return new_builtin(define(name, function, _TAKES_POSITIONAL_ARGUMENTS), bound, "otel_torch", None)
