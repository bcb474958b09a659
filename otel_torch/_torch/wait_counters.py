"""What torch's wait counters mean."""

import re
import uuid

import torch

from otel_torch._native.backend import Backend

# These stay open by design, or only repeat a compile span.
_NOT_A_WAIT = re.compile(
    r"pytorch\.filelock\.region"
    r"|pytorch\.wait_counter\.(subproc_pool\..*|Scheduler\..*|triton_autotuner"
    r"|compile_(aot_autograd|inductor|triton|runtime_overheads)|dynamo_compile"
    r"|entire_(forward|backward)_compile|(actual|fx)_codegen_and_compile)"
)
_connected: bool | None = None


def is_connected(backend: Backend) -> bool:
    """Whether torch calls our backend. It looks for one only once, at the process's first counter."""
    global _connected
    if _connected is None:
        torch._C._monitor._WaitCounter(f"otel_torch.check.{uuid.uuid4().hex}")
        _connected = backend.keys_seen() > 0
    return _connected


def is_a_wait(key: str) -> bool:
    return not _NOT_A_WAIT.fullmatch(key)


def is_store_wait(key: str) -> bool:
    """Whether the wait is for another rank."""
    return "TCPStore__" in key or ".c10d." in key


def short_name(key: str) -> str:
    return key.removeprefix("pytorch.").removeprefix("wait_counter.")
