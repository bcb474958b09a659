"""Hooks on optimizers and data loaders."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from otel_torch._guard import Guard
from otel_torch._patch import Function, Patches
from otel_torch._torch import frames
from otel_torch._torch.invisible import hide, is_being_traced

Observer = Callable[[Any], object]


class _Tripwire:
    def __init__(self, tripped: Callable[[], None]) -> None:
        self._tripped = tripped

    def __del__(self) -> None:
        self._tripped()


def hook_optimizers(patches: Patches, guard: Guard, before: Observer, after: Observer) -> None:
    """Calls `before(optimizer)` and `after(optimizer)` for each update, also a compiled one."""
    hide(_Tripwire.__del__)

    def both(optimizer: Any) -> None:
        if not (fires_twice(optimizer) and _is_in_step(optimizer)):
            before(optimizer)
            after(optimizer)

    # There Dynamo misreads the bytecode that calls a pre-hook, any pre-hook, and stops compiling torch's wrapper.
    if sys.version_info >= (3, 13) and torch.__version__ < (2, 16):
        patches.on_undo(register_optimizer_step_post_hook(_hook(guard(both))).remove)
    else:
        patches.on_undo(register_optimizer_step_pre_hook(_hook(before)).remove)
        patches.on_undo(register_optimizer_step_post_hook(_hook(after)).remove)


def _hook(observer: Observer) -> Function:
    slot: Any = None

    def tripped() -> None:
        nonlocal slot
        if type(slot) is not _Tripwire:  # It still is when the hook itself is being collected.
            optimizer, slot = slot, _Tripwire(tripped)
            observer(optimizer)

    def hook(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        # In a compiled step Dynamo inlines the hook, which then never runs. Calling the observer would
        # break the graph, and reading any state would add a guard that fails. But Dynamo repeats a
        # plain assignment after each run of the graph, with neither, and that frees the tripwire.
        nonlocal slot
        if is_being_traced():
            slot = optimizer
        else:
            observer(optimizer)

    slot = _Tripwire(tripped)
    return hide(hook)


def fires_twice(optimizer: Any) -> bool:
    """Whether the optimizer can call a `super().step()` that has hooks of its own."""
    return sum(hasattr(vars(kind).get("step"), "hooked") for kind in type(optimizer).__mro__) > 1


def _is_in_step(optimizer: Any) -> bool:
    """Whether a `step` of its classes is still running. Dynamo's copy of a function has the same file and line."""
    steps = [inspect.unwrap(vars(kind)["step"]) for kind in type(optimizer).__mro__ if "step" in vars(kind)]
    places = {(step.__code__.co_filename, step.__code__.co_firstlineno) for step in steps if hasattr(step, "__code__")}
    return any((f.f_code.co_filename, f.f_code.co_firstlineno) in places for f in frames.walk(sys._getframe()))


def wrap_next_batch(patches: Patches, guard: Guard, make_wrapper: Callable[[Function], Function]) -> None:
    """Wraps `_next_data`. Dynamo would inline a wrapper of `__next__`, and so break the graph differently."""
    base = torch.utils.data.dataloader._BaseDataLoaderIter
    wrapped: set[type] = set()

    def wrap_below(parent: Any) -> None:
        for iterator in parent.__subclasses__():
            if "_next_data" in vars(iterator) and iterator not in wrapped:
                wrapped.add(iterator)
                # The dataset's code runs below the wrapper, and Dynamo must treat it as it would without us.
                patches.wrap(iterator, "_next_data", lambda original: hide(make_wrapper(original), callees=False))
            wrap_below(iterator)

    wrap_below(base)
    if not wrapped:
        raise AttributeError("no DataLoader iterator has a _next_data method")
    patches.after_import("torchdata.stateful_dataloader", guard, lambda module: wrap_below(base))


def in_loader_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None


def version() -> str:
    return str(torch.__version__)
