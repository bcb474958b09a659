"""The one way we change other people's objects. Every change records its undo."""

import functools
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

from otel_torch._base.as_builtin import as_builtin, imported_as
from otel_torch._base.guard import Guard, debug
from otel_torch._imports import when_imported

Function = Callable[..., Any]


def drop_own_frame(error: BaseException) -> None:
    """For a wrapper to call before a bare `raise`, so that the job's traceback reads as it would without us."""
    if sys.version_info >= (3, 11) and error.__traceback__ is not None:  # Before, `raise` would put the frame back.
        BaseException.with_traceback(error, error.__traceback__.tb_next)


def preceded_by(observer: Function, original: Function) -> Function:
    """A wrapper that first shows the call's arguments to `observer`."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        observer(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            raise

    return wrapper


class Patches:
    def __init__(self, who: str) -> None:
        self._who = who
        self._undo: list[Callable[[], object]] = []

    def wrap(self, owner: Any, name: str, make_wrapper: Callable[[Function], Function]) -> None:
        """Replace `owner.name` by `make_wrapper(original)`. Raises AttributeError if it is missing."""
        original = getattr(owner, name)
        if isinstance(original, BuiltinFunctionType):
            builtin = as_builtin(make_wrapper(original), original)
            for holder, alias in ((owner, name), *imported_as(original, name)):
                if getattr(holder, alias, None) is original:
                    self.replace(holder, alias, builtin)
            return
        wrapper = functools.wraps(original)(make_wrapper(original))
        if isinstance(owner, ModuleType):
            # Pickle finds a function by these, and refuses one that is not what it finds there.
            wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
        self.replace(owner, name, wrapper)

    def replace(self, owner: Any, name: str, value: object) -> None:
        was_inherited = name not in vars(owner)
        original = getattr(owner, name) if was_inherited else vars(owner)[name]  # A method's entry, and not its value.
        setattr(owner, name, value)
        debug(f"{self._who} replaces {getattr(owner, '__name__', type(owner).__name__)}.{name}")

        def restore() -> None:
            # If another library has wrapped our wrapper, removing ours would remove theirs. It stays
            # in place and passes calls on, because a stopped probe's guard is off.
            if vars(owner).get(name) is not value:
                return
            if was_inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        self._undo.append(restore)

    def after_import(self, module: str, guard: Guard, attach: Callable[[Any], None]) -> None:
        self._undo.append(when_imported(module, guard(attach)))

    def hooked(self, what: str, undo: Callable[[], object]) -> None:
        """For a hook that was registered through its owner's own interface."""
        debug(f"{self._who} hooks {what}")
        self._undo.append(undo)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            with Guard("undoing a hook", "it stays in place"):
                self._undo.pop()()
