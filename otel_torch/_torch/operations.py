"""One name for each collective and dtype, however a hook, a backend or a torch version spells it."""

import functools
import re

import torch

P2P = ("send", "recv")

# Longer names first: "reduce" is in several.
_OPERATIONS = (
    *("reduce_scatter", "all_reduce", "all_gather", "all_to_all", "broadcast", "barrier"),
    *("scatter", "gather", "reduce", "send", "recv"),
)
_DTYPES = {"Byte": "uint8", "Char": "int8", "ComplexFloat": "complex64", "ComplexDouble": "complex128"}


@functools.lru_cache(maxsize=4096)
def operation_name(spelling: str) -> str | None:
    """From `ALLGATHER_BASE` or `gloo:send 0->1`. None for what is not an operation, such as `SPLIT`."""
    letters = re.sub("[^a-z]", "", spelling.rpartition(":")[2].lower())
    return next((name for name in _OPERATIONS if name.replace("_", "") in letters), None)


@functools.lru_cache(maxsize=64)
def recorded_dtype(spelling: str) -> tuple[str, int]:
    """The name and size in bytes of a flight recorder's dtype, such as `Float`."""
    dtype = getattr(torch, _DTYPES.get(spelling, spelling.lower()), None)
    return (str(dtype), dtype.itemsize) if isinstance(dtype, torch.dtype) else (spelling.lower(), 0)
