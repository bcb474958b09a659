"""Lets `os.unshare` and `os.setns` work: the kernel refuses a new user namespace to a process with several threads."""

import os
from typing import Any

from otel_torch._base.patch import Function, Patches
from otel_torch._base.threads import Paused
from otel_torch._torch.invisible import hide

PATIENCE = 2.0


def make_way(patches: Patches) -> None:
    def wrap(original: Function) -> Function:
        def without_our_threads(*args: Any, **kwargs: Any) -> Any:
            with Paused(PATIENCE):
                return original(*args, **kwargs)

        return hide(without_our_threads)

    for name in ("unshare", "setns"):
        if hasattr(os, name):  # From Python 3.12.
            patches.wrap(os, name, wrap)
