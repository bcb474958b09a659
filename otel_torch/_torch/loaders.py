"""Hooks on data loaders."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from otel_torch._base.guard import Guard
from otel_torch._base.patch import Function, Patches
from otel_torch._schema.names import WorkersPhase
from otel_torch._torch import frames
from otel_torch._torch.invisible import hide

MakeWrapper = Callable[[Function], Function]

BATCHES_GIVEN = "_num_yielded"  # An iterator's attribute.


def wrap_next_batch(patches: Patches, guard: Guard, make_wrapper: MakeWrapper) -> None:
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


def wrap_worker_start(patches: Patches, make_wrapper: MakeWrapper) -> None:
    iterator = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    patches.wrap(iterator, "__init__", lambda original: hide(make_wrapper(original), callees=False))


def when_worker_is_ready(patches: Patches, ready: Callable[[], object]) -> None:
    """Calls `ready()` in each worker, once it has done its imports and `worker_init_fn`."""
    called = False

    @hide
    def once() -> None:
        nonlocal called
        if not called and in_worker():
            called = True
            ready()

    def wrap(original: Function) -> Function:
        def __init__(*args: Any, **kwargs: Any) -> None:
            once()
            original(*args, **kwargs)

        return hide(__init__, callees=False)

    # A worker's loop makes one of these just before its fetcher. Unlike the fetcher's, this class is not used
    # in the job's own process, where Dynamo might trace it.
    patches.wrap(torch.utils.data._utils.worker.ManagerWatchdog, "__init__", wrap)


def has_passing_workers(iterator: Any, phase: str) -> bool:
    """Whether the iterator has just started workers, or has just stopped them."""
    persistent = getattr(iterator, "_persistent_workers", False)
    return bool(getattr(iterator, "_num_workers", 0)) and (phase == WorkersPhase.START or not persistent)


def below_fetch(stack: Sequence[frames.Line]) -> Sequence[frames.Line]:
    """The dataset's part of a worker's stack. Above it, a forked worker still has its parent's frames."""
    fetch = frames.TORCH + "utils/data/_utils/fetch.py"
    return next((stack[index + 1 :] for index, line in enumerate(stack) if line.file == fetch), ())


def in_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None


def dataset_id(iterator: Any) -> int:
    return id(vars(iterator).get("_dataset"))
