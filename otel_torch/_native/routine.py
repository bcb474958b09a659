"""The binding of routine.c. The probes keep their counts here too, so that both sides see the same."""

import ctypes
import sys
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

Noter = Callable[[Any], object]  # Gives 0 if this is for Python to look at.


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
        *((name, _i64) for name in ("impl_at", "end_at", "storage_at", "data_at")),
        ("arguments_class", _address),
        ("moves", _i64),
        ("optimizer", _address),
        ("trainer", _u64),
        *((name, _i64) for name in ("updates_from", "updates_until")),
        ("last_step", ctypes.c_double),
        ("step_ends", _object),
        *((name, _i64) for name in ("passes", "passes_left")),
        ("loss_keys", _u64),
        ("loss_count", _i64),
        ("losses", ctypes.c_double * LOSSES),
        *((name, _address) for name in ("run_backward", "look_at_pass", "counts_if", "true_object")),
        ("iterator", _address),
        ("thread", _u64),
        *((name, _i64) for name in ("batches_until", "must_train", "moves_at_batch", "asked", "longest_wait")),
        *((name, _i64) for name in ("batch_size", "untrained", "trained")),
        *((name, _object) for name in ("thread_key", "loading", "waits", "count_name")),
        *((name, _object) for name in ("list_class", "tuple_class", "dict_class")),
    )
    _memory: bytes
    tries = 0  # At finding a layout.
    lasts = SHORTEST  # The runtime lengthens it as the job gets older.

    @classmethod
    def new(cls) -> "Routine":
        memory = bytes(ctypes.sizeof(cls))
        routine = cls.from_address(id(memory) + _CONTENT_AT)
        routine._memory = memory
        routine.list_class, routine.tuple_class, routine.dict_class = list, tuple, dict
        return routine

    def noter(self, what: str) -> Noter:
        """`what` is update, pass, request, batch or kind. Whoever keeps it must keep this object too."""
        return library.builtin(f"note_{what}", self._memory) if _C_CAN_NOTE else never

    def stand_in(self, run_backward: Any, counts_if: str, look: Callable[[Any], object]) -> Any:
        """A builtin that notes the loss, or else calls `look`, and then runs the pass. None if there can be none.

        It may outlive this object, so `stop_looking` must be called first.
        """
        if not _C_CAN_NOTE or not hasattr(library.process, "PyObject_Vectorcall"):
            return None
        self._look, counts_if = look, sys.intern(counts_if)
        library.keep_for_ever((run_backward, counts_if))
        self.run_backward, self.look_at_pass = id(run_backward), id(look)
        self.counts_if, self.true_object = id(counts_if), id(True)
        return library.builtin_like(run_backward, "run_backward", self._memory)

    def stop_looking(self) -> None:
        self.look_at_pass = 0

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
