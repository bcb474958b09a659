"""The one way we change other people's objects. Every change records its undo."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from otel_torch._base.guard import Guard, debug
from otel_torch._imports import when_imported

Function = Callable[..., Any]


class Patches:
    def __init__(self, who: str) -> None:
        self._who = who
        self._undo: list[Callable[[], object]] = []

    def wrap(self, owner: Any, name: str, make_wrapper: Callable[[Function], Function]) -> None:
        """Replace `owner.name` by `make_wrapper(original)`. Raises AttributeError if it is missing."""
        original = getattr(owner, name)
        wrapper = functools.wraps(original)(make_wrapper(original))
        if isinstance(owner, ModuleType):
            # Pickle finds a function by these, and refuses one that is not what it finds there.
            wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
        self.replace(owner, name, wrapper)

    def replace(self, owner: Any, name: str, value: object) -> None:
        original = getattr(owner, name)
        setattr(owner, name, value)
        debug(f"{self._who} replaces {getattr(owner, '__name__', type(owner).__name__)}.{name}")

        def restore() -> None:
            # If another library has wrapped our wrapper, removing ours would remove theirs. It stays
            # in place and passes calls on, because a stopped probe's guard is off.
            if getattr(owner, name) is value:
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
