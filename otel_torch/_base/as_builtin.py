"""Makes a real builtin of a wrapper.

Unlike a Python function, a builtin does not bind when it is a class's attribute. It also prints in its own way, and
Dynamo does not trace into it.
"""

import functools
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

from otel_torch._base import library


def as_builtin(wrapper: Callable[..., Any], original: BuiltinFunctionType) -> Any:
    """It has the original's name, module, signature and text, and calls `wrapper` from now on."""
    builtin = _stand_in_for(original)
    type(builtin.__self__).__call__ = staticmethod(wrapper)
    return builtin


@functools.cache
def imported_as(original: BuiltinFunctionType, name: str) -> list[tuple[ModuleType, str]]:
    """The modules that hold it, as after `from sys import exit`. Pickle would refuse one that they still held.

    It looks only once. In a forked child, that would copy a page of the parent's memory for each module.
    """
    found = []
    # One that belongs to no module, as most of torch's, is not pickled by its name.
    for module in sys.modules.copy().values() if isinstance(original.__self__, ModuleType) else ():
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")  # A lazy module must not load for this.
            found += [
                (module, each) for each in {name, f"__{name}__", original.__name__} if namespace.get(each) is original
            ]
    return found


@functools.cache
def _stand_in_for(original: BuiltinFunctionType) -> Any:
    """One for good, so that a module which has imported it still has the right one after a fork."""
    signature = original.__text_signature__  # type: ignore[attr-defined]
    doc = (f"{original.__name__}{signature}\n--\n\n" if signature else "") + (original.__doc__ or "")
    # Python calls a builtin's C function with the builtin's module and the arguments. So with PyObject_Call for that
    # function, it calls the module, which is one of our own making.
    call = library.address_of(library.process.PyObject_Call)
    module = type("module", (ModuleType,), {})(original.__module__ or "")
    definition = library.define(original.__name__, call, library.TAKES_ANY_ARGUMENTS, doc)
    return library.new_builtin(definition, module, original.__module__, None)
