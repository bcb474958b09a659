"""The hook before a backward pass, and what its graph and its caller's variables show. Nothing of them is kept."""

import dis
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from otel_torch._base.patch import Function, Patches, drop_own_frame
from otel_torch._native import variables
from otel_torch._native.routine import Noter, never
from otel_torch._torch import frames, values
from otel_torch._torch.frames import Line
from otel_torch._torch.invisible import hide

MAX_NODES = 100_000
NEAR_THE_LOSS = 64
VALUES_READ = 4096
LOOP_SOUGHT_IN, FEWEST_ITEMS = 2000, 64
_OF_ONE_ITEM = ("SelectBackward0", "CopySlices", "IndexBackward0", "IndexPutBackward0")
MEAN = 1  # Among the reductions of a loss.
# Operations that make a NaN or an infinity of finite numbers: what each has saved, and which value of that does it.
_RISKY: dict[str, tuple[str, Callable[[float], bool]]] = {
    "DivBackward0": ("other", lambda x: x == 0),
    "LogBackward0": ("self", lambda x: x <= 0),
    "SqrtBackward0": ("result", math.isnan),
    "RsqrtBackward0": ("result", lambda x: not math.isfinite(x)),
    "ExpBackward0": ("result", math.isinf),
    "AcosBackward0": ("self", lambda x: abs(x) > 1),
    "NllLossBackward0": ("total_weight", lambda x: x == 0),
    "NllLoss2DBackward0": ("total_weight", lambda x: x == 0),
}


class Origin(NamedTuple):
    """Of a loss that is not finite."""

    line: Line | None
    operation: str | None = None
    input: str | None = None  # The variable, if a NaN came in with the data.


def before_each(patches: Patches, look: Callable[[Any], object], note: Noter = never) -> None:
    """`note` gets the first tensor of each `backward`, and then `look` does, unless that has given a true value.

    `autograd.grad` goes the same way, and does not count.
    """

    def wrap(original: Function) -> Function:
        def _engine_run_backward(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("accumulate_grad") and args and args[0] and not note(args[0][0]):
                look(args[0][0])
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                drop_own_frame(error)
                raise

        return hide(_engine_run_backward, callees=False)

    patches.wrap(torch.autograd, "_engine_run_backward", wrap)


def leaves(loss: Any) -> list[Any]:
    """The weights that this backward pass gives gradients to."""
    return [each for each in _starts(loss, MAX_NODES) if type(each) is torch.nn.Parameter]


def cut(loss: Any) -> Line | None:
    """For a loss that reaches no weights: where its graph begins, as after a `detach`."""
    return line_that_assigns(*_starts(loss, NEAR_THE_LOSS), loss)


def items_picked(loss: Any) -> int | None:
    """How often the forward pass took or set one row or item, if that is much of what it did: a loop over a tensor."""
    kinds = [type(node).__name__ for node in _nodes(loss.grad_fn, LOOP_SOUGHT_IN)]
    picked = sum(kind in _OF_ONE_ITEM for kind in kinds)
    return picked if picked >= max(FEWEST_ITEMS, len(kinds) / 5) else None


def origin(loss: Any, value: float) -> Origin:
    """The earliest of the user's variables that is as bad as the loss has the line. The graph has the operation."""
    is_bad = math.isnan if math.isnan(value) else math.isinf  # A mask rightly holds infinities.
    bad = [
        (frame, name, tensor)
        for frame in users_frames()
        for name, tensor in named_values(frame)
        if type(tensor) is torch.Tensor and any(map(is_bad, values.floats(tensor, VALUES_READ)))
    ]
    if inputs := [each for each in bad if each[2].grad_fn is None and each[2].dim() and math.isnan(value)]:
        frame, name, _ = inputs[0]
        return Origin(_assignment(frame, name), input=name)
    nodes = {id(node): node for node in _nodes(loss.grad_fn, MAX_NODES)}
    computed = [each for each in bad if id(each[2].grad_fn) in nodes]
    first = min(computed, key=lambda each: each[2].grad_fn._sequence_nr(), default=None)
    top = first[2].grad_fn if first else loss.grad_fn
    guilty = [
        node for node in _nodes(top, NEAR_THE_LOSS) if _has_gone_wrong(node, is_top=first is not None and node is top)
    ]
    line = _assignment(*first[:2]) if first else frames.callers_line()
    return Origin(line, type(guilty[-1]).__name__ if guilty else None)


def line_that_reads(attribute: str) -> Line | None:
    """The user's latest line before this call that reads such an attribute."""
    found = (_last(frame, ("LOAD_ATTR", "LOAD_METHOD"), attribute) for frame in users_frames())
    return next(filter(None, found), None)


def line_that_assigns(*objects: object) -> Line | None:
    """The first of them that a variable in the user's running calls holds. Or else the user's line that is running."""
    named = [(frame, name, value) for frame in users_frames() for name, value in named_values(frame)]
    held = ((frame, name) for each in objects for frame, name, value in named if value is each)
    return next((_assignment(frame, name) for frame, name in held), None) or frames.callers_line()


def saved_by(node: Any, name: str) -> Any:
    """A plain tensor that a node has saved, or None. Older torch does not let us look.

    Unpacking it could run the job's hooks, and with checkpointing its model.
    """
    saved = getattr(node, f"_raw_saved_{name}", None)
    if saved is None or getattr(saved, "unpack_hook", True) is not None:
        return None
    return saved.data if type(saved.data) in values.PLAIN else None


def users_frames() -> list[FrameType]:
    return [each for each in frames.walk(sys._getframe()) if frames.origin(each.f_code.co_filename) == "user"]


def named_values(frame: FrameType) -> list[tuple[str, Any]]:
    is_a_module = frame.f_code.co_name == "<module>"
    return list(dict.items(frame.f_globals) if is_a_module else variables.of(frame).items())


def _starts(loss: Any, limit: int) -> Iterator[Any]:
    """The tensors at which its graph begins."""
    return (node.variable for node in _nodes(loss.grad_fn, limit) if type(node).__name__ == "AccumulateGrad")


def _nodes(root: Any, limit: int) -> Iterator[Any]:
    """Breadth first. Each is held until the end, so that its id stays its own."""
    seen, queue = {id(root): root}, deque(filter(None, [root]))
    while queue:
        yield (node := queue.popleft())
        for following, _ in node.next_functions:
            if following is not None and id(following) not in seen and len(seen) < limit:
                seen[id(following)] = following
                queue.append(following)


def _has_gone_wrong(node: Any, is_top: bool) -> bool:
    if (risk := _RISKY.get(type(node).__name__)) is None:
        return False
    if getattr(node, "_saved_reduction", MEAN) != MEAN:
        return False
    if (saved := saved_by(node, risk[0])) is None:
        return is_top
    if saved.is_floating_point():
        return any(map(risk[1], values.floats(saved, VALUES_READ)))
    data = values.raw(saved, 1) if saved.numel() == 1 else b""
    return bool(data) and not any(data) and risk[1](0)


def _assignment(frame: FrameType, name: str) -> Line:
    return _last(frame, ("STORE_",), name) or Line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def _last(frame: FrameType, operations: tuple[str, ...], name: str) -> Line | None:
    code, found, line = frame.f_code, None, None
    starts = dict(dis.findlinestarts(code))
    for each in dis.get_instructions(code):
        line = starts.get(each.offset) or line
        names = each.argval if type(each.argval) is tuple else (each.argval,)
        if each.offset <= frame.f_lasti and each.opname.startswith(operations) and name in names:
            found = line
    return Line(code.co_filename, found, code.co_name) if found else None
