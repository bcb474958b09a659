"""Finds out from one of the job's tensors where c10 keeps a tensor's sizes, type and data, so that C can read them.

Torch's own accessors take microseconds with cold caches. Each place is compared with what they say. On a torch where
any differs, there is no layout, and Python goes on asking them.
"""

import ctypes
import struct
from typing import Any

import torch

from otel_torch._base.interruptions import suppress
from otel_torch._native.interpreter import offset_of
from otel_torch._native.routine import Layout, Routine
from otel_torch._torch import values

MAX_TRIES = 64  # Each takes longer than Python's own reading would.
# As `tensor_end` in routine.c: dimensions, five sizes, five strides, storage offset, items, type, and dispatch keys.
_END = struct.Struct("Q5q5qqqH6xQ")
_TYPES = {torch.uint8: 0, torch.int32: 3, torch.int64: 4, torch.float16: 5, torch.float32: 6, torch.float64: 7}
_TYPES[torch.bfloat16] = 15
# As `hook_arguments` there, and then the root and the id.
_ARGUMENTS, _VALUE_AT = struct.Struct("B?QQ8xQQ8xqq"), 16
_WORDS_OF_AN_OBJECT, _WORDS_OF_AN_IMPL, _WORDS_OF_A_STORAGE = 5, 26, 6


def learn(routine: Routine, tensor: Any) -> bool:
    """Says whether C knows the layout now."""
    if not routine.tensor_class and type(tensor) is torch.Tensor and routine.tries < MAX_TRIES:
        with values.unobserved(), suppress(AttributeError, RuntimeError):
            if tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested:
                routine.tries += 1
                if found := _of(tensor):
                    routine.use(found)
    return bool(routine.tensor_class)


def learn_hook_arguments(routine: Routine, given: Any) -> None:
    """From those of a collective. No pointer is followed before all that lies around it has been found right."""
    inputs, outputs = given.input_tensors, given.output_tensors
    if routine.arguments_class or not inputs or not learn(routine, inputs[0]) or routine.tries >= MAX_TRIES:
        return
    routine.tries += 1
    is_pybind11s = type(type(given)).__name__ == "pybind11_type" and type(given).__basicsize__ > _VALUE_AT
    if not is_pybind11s or not (start := ctypes.c_uint64.from_address(id(given) + _VALUE_AT).value):
        return
    operation, is_async, first, last, begin, end, *rest = _ARGUMENTS.unpack(ctypes.string_at(start, _ARGUMENTS.size))
    found = (operation, is_async, last - first, end - begin, *rest)
    expected = (given.name.value, given.async_op, 8 * len(inputs), 8 * len(outputs), given.root, given.op_id)
    with values.unobserved():
        if found == expected and ctypes.c_uint64.from_address(first).value == inputs[0]._cdata:
            routine.arguments_class = id(type(given))


def dispatch_keys(tensor: Any) -> int:
    """Tensors with the same keys are on the same kind of device, and have the same kind of storage."""
    with values.unobserved():
        return int(torch._C._dispatch_keys(tensor).raw_repr())


def _of(tensor: Any) -> Layout | None:
    impl, storage, shape, keys = tensor._cdata, tensor.untyped_storage(), tuple(tensor.shape), dispatch_keys(tensor)
    layout = Layout(
        tensor_class=id(torch.Tensor),
        impl_at=offset_of(impl, id(tensor), _WORDS_OF_AN_OBJECT),
        end_at=offset_of(keys, impl, _WORDS_OF_AN_IMPL) + 8 - _END.size,
        storage_at=offset_of(storage._cdata, impl, _WORDS_OF_AN_IMPL),
        data_at=offset_of(storage.data_ptr(), storage._cdata, _WORDS_OF_A_STORAGE) if storage.data_ptr() else 0,
    )
    if min(layout) <= 0 or offset_of(id(torch.Tensor), id(tensor), 2) != 8:
        return None
    dimensions, *fields = _END.unpack(ctypes.string_at(impl + layout.end_at, _END.size))
    found = (dimensions, tuple(fields[:dimensions]), *fields[-4:-1])
    expected = (len(shape), shape, tensor.storage_offset(), tensor.numel(), _TYPES.get(tensor.dtype))
    return layout if found == expected else None
