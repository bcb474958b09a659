"""One name for each collective and dtype, however a hook, a backend or a torch version spells it."""

import functools
import re

import torch

from otel_torch._schema import names

_DTYPES = {"Byte": "uint8", "Char": "int8", "ComplexFloat": "complex64", "ComplexDouble": "complex128"}


@functools.lru_cache(maxsize=4096)
def operation_name(spelling: str) -> str | None:
    """From `ALLGATHER_BASE` or `gloo:send 0->1`. None for what is not an operation, such as `SPLIT`."""
    letters = re.sub("[^a-z]", "", spelling.rpartition(":")[2].lower())
    if names.Op.BARRIER in letters:  # NCCL makes it of an all_reduce, and records `all_reduce_barrier`.
        return names.Op.BARRIER
    return next((name for name in names.Op.meanings if name.replace("_", "") in letters), None)


@functools.lru_cache(maxsize=64)
def recorded_dtype(spelling: str) -> tuple[str, int]:
    """The name and size in bytes of a flight recorder's dtype, such as `Float`."""
    dtype = getattr(torch, _DTYPES.get(spelling, spelling.lower()), None)
    return (str(dtype), dtype.itemsize) if isinstance(dtype, torch.dtype) else (spelling.lower(), 0)
