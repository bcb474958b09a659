"""The binding of routine.c. The probes keep their counts here too, so that both sides see the same."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

from otel_torch._base import library
from otel_torch._native.interpreter import THREAD_ID_AT

# For at least so long after Python has looked at an update or a batch, C notes the next ones.
SHORTEST = 10**8
LONGEST = 10**9
LOSSES = 16
_CONTENT_AT = bytes.__basicsize__ - 1
_C_CAN_NOTE = bool(THREAD_ID_AT) and _CONTENT_AT == 32

_i64, _u64, _address, _object = ctypes.c_int64, ctypes.c_uint64, ctypes.c_void_p, ctypes.py_object

Noter = Callable[[Any], int]  # Gives 0 if this is for Python to look at.


class Layout(NamedTuple):
    """Where things are in a tensor."""

    tensor_class: int
    impl_at: int
    end_at: int
    storage_at: int
    data_at: int


class Routine(ctypes.Structure):
    _fields_ = (
        ("tensor_class", _address),
        *((name, _i64) for name in ("impl_at", "end_at", "storage_at", "data_at", "moves")),
        ("optimizer", _address),
        ("trainer", _u64),
        *((name, _i64) for name in ("updates_from", "updates_until")),
        ("last_step", ctypes.c_double),
        ("step_ends", _object),
        *((name, _i64) for name in ("passes", "passes_left")),
        ("loss_keys", _u64),
        ("loss_count", _i64),
        ("losses", ctypes.c_double * LOSSES),
        ("iterator", _address),
        ("thread", _u64),
        *((name, _i64) for name in ("batches_until", "must_train", "moves_at_batch", "asked", "longest_wait")),
        *((name, _i64) for name in ("batch_size", "untrained", "trained")),
        *((name, _object) for name in ("thread_key", "loading", "waits", "count_name")),
        *((name, _object) for name in ("list_class", "tuple_class", "dict_class")),
    )
    _memory: bytes
    lasts = SHORTEST  # The runtime lengthens it as the job gets older.

    @classmethod
    def new(cls) -> "Routine":
        memory = bytes(ctypes.sizeof(cls))
        routine = cls.from_address(id(memory) + _CONTENT_AT)
        routine._memory = memory
        routine.list_class, routine.tuple_class, routine.dict_class = list, tuple, dict
        return routine

    def noter(self, what: str) -> Noter:
        """Of an "update", a "pass", a "request" or a "batch". Whoever keeps it must keep this object too."""
        return library.builtin(f"note_{what}", self._memory) if _C_CAN_NOTE else never

    def use(self, layout: Layout) -> None:
        self.tensor_class, self.impl_at, self.end_at, self.storage_at, self.data_at = layout

    def add_loss(self, value: float) -> None:
        self.losses[self.loss_count % LOSSES] = value
        self.loss_count += 1

    def latest_losses(self) -> list[float]:
        """The oldest first."""
        count, losses = self.loss_count, self.losses[:]
        return [losses[number % LOSSES] for number in range(max(count - LOSSES, 0), count)]


# It gives False for anything, and has no frame that Dynamo could be offered.
never: Noter = ().__contains__
