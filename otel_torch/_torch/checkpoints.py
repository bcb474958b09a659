"""Where checkpoints are written and read: in torch, and in the libraries that most jobs leave that to.

`torch.save` and `torch.load` stay as they are. Wrapping what they open their files with also sees callers that
imported them early, and is nothing that Dynamo could inline.
"""

import io
from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple, Protocol

import torch

from otel_torch._base.guard import Guard
from otel_torch._base.patch import Function, Patches
from otel_torch._schema.names import CheckpointOperation
from otel_torch._torch.invisible import hide, hide_all

SAVE, LOAD = CheckpointOperation.SAVE, CheckpointOperation.LOAD
Ended = Callable[[], object]


class Listener(Protocol):
    def began(self, operation: str, api: str, target: object) -> Ended | None:
        """`target` is a path or an open file, where there is one."""


class Entry(NamedTuple):
    module: str
    owner: str | None  # A class in that module.
    function: str
    operation: str
    api: str
    path_argument: int | None = None


_DCP = "torch.distributed.checkpoint"
# These belong to optional parts, so one that is missing is passed over.
ENTRIES = (
    Entry(f"{_DCP}.state_dict_saver", None, "_save_state_dict", SAVE, f"{_DCP}.save"),
    Entry(f"{_DCP}.state_dict_loader", None, "_load_state_dict", LOAD, f"{_DCP}.load"),
    # In both modules, because `safetensors.torch` takes it from the package, before or after we are switched on.
    Entry("safetensors", None, "serialize_file", SAVE, "safetensors", path_argument=1),
    Entry("safetensors.torch", None, "serialize_file", SAVE, "safetensors", path_argument=1),
    Entry("safetensors.torch", None, "load_file", LOAD, "safetensors", path_argument=0),
    # Lightning has torch save to memory, and writes the file itself.
    Entry("lightning.pytorch.trainer.trainer", "Trainer", "save_checkpoint", SAVE, "lightning", path_argument=1),
    Entry("pytorch_lightning.trainer.trainer", "Trainer", "save_checkpoint", SAVE, "lightning", path_argument=1),
    Entry("lightning.fabric.fabric", "Fabric", "save", SAVE, "lightning", path_argument=1),
    Entry("transformers.trainer", "Trainer", "_save_checkpoint", SAVE, "transformers"),
)


def attach_to_torch(patches: Patches, guard: Guard, listener: Listener) -> None:
    began = hide(guard(listener.began))
    hide_all(_Opened.__init__, _Opened.__enter__, _Opened.__exit__, callees=False)

    def observed(original: Function, operation: str, target: object, *args: Any, **kwargs: Any) -> Any:
        ended = began(operation, f"torch.{operation}", target)
        try:
            return _Opened(original(target, *args, **kwargs), ended) if ended else original(target, *args, **kwargs)
        except BaseException:
            if ended:
                ended()
            raise

    def wrap_writer(original: Function) -> Function:
        return hide(lambda *args, **kwargs: observed(original, SAVE, *args, **kwargs), callees=False)

    def wrap_file(original: Function) -> Function:
        def open_file(target: object, mode: str, *args: Any, **kwargs: Any) -> Any:
            if isinstance(target, io.BytesIO):  # This is how every tensor is pickled.
                return original(target, mode, *args, **kwargs)
            return observed(original, SAVE if "w" in mode else LOAD, target, mode, *args, **kwargs)

        return hide(open_file, callees=False)

    hide(observed, callees=False)
    patches.wrap(torch.serialization, "_open_zipfile_writer", wrap_writer)
    patches.wrap(torch.serialization, "_open_file_like", wrap_file)


def attach_to(entry: Entry, module: Any, patches: Patches, guard: Guard, listener: Listener) -> None:
    began = hide(guard(listener.began))

    def wrap(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            index = entry.path_argument
            ended = began(entry.operation, entry.api, args[index] if index is not None and index < len(args) else None)
            try:
                return original(*args, **kwargs)
            finally:
                if ended:
                    ended()

        return hide(wrapper, callees=False)

    owner = getattr(module, entry.owner, None) if entry.owner else module
    if hasattr(owner, entry.function):
        patches.wrap(owner, entry.function, wrap)


class _Opened:
    """Stands around the context manager that torch keeps a file open with."""

    def __init__(self, inner: Any, ended: Ended) -> None:
        self._inner = inner
        self._ended = ended

    def __enter__(self) -> Any:
        return self._inner.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> Any:
        try:
            return self._inner.__exit__(kind, error, traceback)
        finally:
            self._ended()
