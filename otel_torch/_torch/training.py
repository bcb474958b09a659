"""Hooks on optimizers and data loaders."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from otel_torch._patch import Function, Patches
from otel_torch._torch.invisible import hide


def hook_optimizers(patches: Patches, before: Function, after: Function) -> None:
    patches.on_undo(register_optimizer_step_pre_hook(hide(before)).remove)
    patches.on_undo(register_optimizer_step_post_hook(hide(after)).remove)


def wrap_next_batch(patches: Patches, make_wrapper: Callable[[Function], Function]) -> None:
    iterator: Any = torch.utils.data.dataloader._BaseDataLoaderIter
    # The dataset's code runs below the wrapper, and Dynamo must treat it as it would without us.
    patches.wrap(iterator, "__next__", lambda original: hide(make_wrapper(original), callees=False))


def in_loader_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None


def version() -> str:
    return str(torch.__version__)
