"""Hooks on optimizers, and facts about the training."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import torch

from otel_torch._base.guard import Guard
from otel_torch._base.patch import Patches
from otel_torch._native import interpreter, variables
from otel_torch._native.interpreter import Finalizer
from otel_torch._torch import frames
from otel_torch._torch.invisible import hide, inline_instead

# Called with the optimizer, and the arguments of its `step`.
Hook = Callable[[Any, object, object], None]

# Every optimizer causes this import, and it takes as long as torch's own.
COMPILER = "torch._dynamo"


def hook_optimizers(patches: Patches, guard: Guard, before: Hook, after: Hook) -> None:
    """Calls the two around each update, also a compiled one. They must be plain functions that raise nothing."""
    # Imported here, so that only the steps probe depends on them.
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    def both(optimizer: Any, args: object, kwargs: object) -> None:
        try:
            if not (fires_twice(optimizer) and _is_in_step(optimizer)):
                before(optimizer, args, kwargs)
                after(optimizer, args, kwargs)
        except RecursionError:
            return
        except Exception as error:
            if not guard.contains(error):
                raise

    # There Dynamo misreads the bytecode that calls a pre-hook, any pre-hook, and stops compiling torch's wrapper.
    # Without one, startup holds the first update, and step 1 has no length.
    if sys.version_info >= (3, 13) and torch.__version__ < (2, 16):
        patches.hooked("the end of Optimizer.step", register_optimizer_step_post_hook(_hook(both)).remove)
    else:
        patches.hooked("the start of Optimizer.step", register_optimizer_step_pre_hook(_hook(before)).remove)
        patches.hooked("the end of Optimizer.step", register_optimizer_step_post_hook(_hook(after)).remove)


def _hook(hook: Hook) -> Hook:
    """In a compiled step Dynamo inlines a hook, which then never runs.

    Calling ours there would break the graph, and reading any state would add a guard that fails. But Dynamo repeats a
    plain assignment after each run of the graph, with neither, and that frees the tripwire.
    """
    slot: Any = None
    tripwire = Finalizer  # This module's names may be gone when the last one is freed.

    @hide
    def tripped() -> None:
        nonlocal slot
        if type(slot) is not tripwire:  # It still is when the hook itself is being collected.
            optimizer, slot = slot, tripwire(tripped)
            hook(optimizer, (), {})

    def in_a_graph(optimizer: Any, args: object, kwargs: object) -> None:
        nonlocal slot
        slot = optimizer

    slot = tripwire(tripped)
    return inline_instead(hide(hook), hide(in_a_graph))


class Update(NamedTuple):
    """One call of an optimizer. It holds ids, and so keeps nothing of the job's."""

    optimizer: int
    first_weight: int
    operations: int  # How many autograd has recorded on this thread.
    backward_passes: int  # 0 if they are not counted.

    def continues(self, earlier: "Update") -> bool:
        """It is for other weights, with no pass between. DeepSpeed's ZeRO makes a call for each group.

        Its third stage makes views between the calls, which autograd records as it does a forward pass.
        """
        same_pass = self.operations == earlier.operations or 0 < self.backward_passes == earlier.backward_passes
        return same_pass and self.optimizer == earlier.optimizer and self.first_weight != earlier.first_weight


def update_of(optimizer: Any, backward_passes: int) -> Update:
    return Update(id(optimizer), id(next(weights_of(optimizer), None)), operations_so_far(), backward_passes)


def operations_so_far() -> int:
    """How many autograd has recorded on this thread."""
    return int(torch.autograd._get_sequence_nr())


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def version_of(weight: Any) -> int:
    """It moves when an operation changes the weight in place, but not through `.data`."""
    return int(weight._version)


def has_a_learning_rate(optimizer: Any) -> bool:
    """False only if it is zero in every group."""
    return not all(type(rate) in (int, float) and rate == 0 for rate in _rates(optimizer))


def learning_rate(optimizer: Any) -> float:
    """The highest of its groups' that are plain numbers."""
    return max((rate for rate in _rates(optimizer) if type(rate) in (int, float)), default=0.0)


def _rates(optimizer: Any) -> list[Any]:
    groups = vars(optimizer).get("param_groups")
    return [group.get("lr") if type(group) is dict else None for group in (groups if type(groups) is list else [None])]


def weights_of(optimizer: Any) -> Iterator[Any]:
    groups = vars(optimizer).get("param_groups")
    for group in groups if type(groups) is list else ():
        if type(group) is dict and type(weights := group.get("params")) is list:
            yield from weights


def fires_twice(optimizer: Any) -> bool:
    """Whether the optimizer can call a `super().step()` that has hooks of its own."""
    return sum(hasattr(vars(kind).get("step"), "hooked") for kind in type(optimizer).__mro__) > 1


def has_one_step(optimizer: object) -> bool:
    """Whether its `step` overrides only torch's abstract one, so that it will never fire twice."""
    return _has_one_step(cast(type, type(optimizer)))


@functools.lru_cache(maxsize=64)
def _has_one_step(kind: type) -> bool:
    return len(set(_steps_of(kind)) - {torch.optim.Optimizer.step}) == 1


def _steps_of(kind: type) -> list[Any]:
    return [inspect.unwrap(vars(each)["step"]) for each in kind.__mro__ if "step" in vars(each)]


def _is_in_step(optimizer: Any) -> bool:
    """Whether a `step` of its classes is still running. Dynamo's copy of a function has the same file and line."""
    steps = _steps_of(type(optimizer))
    places = {(step.__code__.co_filename, step.__code__.co_firstlineno) for step in steps if hasattr(step, "__code__")}
    return any((f.f_code.co_filename, f.f_code.co_firstlineno) in places for f in frames.walk(sys._getframe()))


def holds_a_model(thread: int | None) -> bool:
    """Whether a variable of the user's, in a call that this thread is in, is a module."""
    own = (each for each in interpreter.frames_of(thread) if frames.origin(each.f_code.co_filename) == "user")
    values = (value for each in own for value in (*variables.of(each).values(), *list(dict.values(each.f_globals))))
    return any(issubclass(type(value), torch.nn.Module) for value in values)


def threads() -> int:
    """Call it on the training thread: the number is each thread's own."""
    return int(torch.get_num_threads())


def bytes_held_by(value: Any) -> int | None:
    """Of a plain tensor. One with a graph behind it holds far more than its own elements."""
    if type(value) is not torch.Tensor:
        return None
    return int(value.numel() * value.itemsize + (0 if value.grad_fn is None else 10**6))


def operations_behind(value: Any) -> int | None:
    """For a plain tensor with a graph behind it, a number that grows with each operation of the job."""
    return int(value.grad_fn._sequence_nr()) if type(value) is torch.Tensor and value.grad_fn is not None else None


def version() -> str:
    return str(torch.__version__)
