"""Keeps our hooks out of Dynamo's sight, so that graphs and counts are the same with the plugin on and off.

A hook needs both: `hide`, for when it runs after a graph break, and, if Dynamo can inline it, `inline_instead`
or a first line that asks `is_being_traced()`. `torch.compiler.disable` would raise under fullgraph.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from otel_torch._base.guard import Guard

F = TypeVar("F", bound=Callable[..., Any])

_HIDING = Guard("hiding from Dynamo", "torch.compile may also compile the plugin's hooks after a graph break")


def is_being_traced() -> bool:
    """True while Dynamo inlines the caller, and False when the caller really runs.

    `torch.compiler.is_dynamo_compiling()` would also make Dynamo compile, and later recompile, frames
    that it skips without us. A function marked as constant is simply called by Dynamo, once.
    """
    return bool(sys._getframe(1).f_globals["__name__"].startswith("torch."))


# What torch.compiler.assume_constant_result does, without importing Dynamo.
is_being_traced._dynamo_marked_constant = True  # type: ignore[attr-defined]


def inline_instead(function: F, stand_in: F) -> F:
    """Where Dynamo would inline `function`, it inlines `stand_in`. Unlike `is_being_traced()`, this costs no call."""
    function._torchdynamo_inline = stand_in  # type: ignore[attr-defined]
    return function


def hide(function: F, callees: bool = True) -> F:
    """Never compile `function`, nor what it calls. This imports no Dynamo, and survives `reset()`.

    A hook works unhidden too, so on a torch that has dropped these names there is one warning and no probe stops.
    """
    with _HIDING:
        eval_frame = torch._C._dynamo.eval_frame
        action = eval_frame._FrameAction
        strategy = eval_frame._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
        eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def hide_all(*functions: Callable[..., Any], callees: bool = True) -> None:
    for function in functions:
        hide(function, callees)


hide_all(hide, hide_all)  # Hooks are made while the job runs, as when it imports a module after a graph break.
