"""Whether torch's wait counters reach our backend."""

import uuid

import torch

from otel_torch._native.backend import Backend

_connected: bool | None = None


def is_connected(backend: Backend) -> bool:
    """Whether torch calls our backend. It looks for one only once, at the process's first counter."""
    global _connected
    if _connected is None:
        torch._C._monitor._WaitCounter(f"otel_torch.check.{uuid.uuid4().hex}")
        _connected = backend.keys_seen() > 0
    return _connected
