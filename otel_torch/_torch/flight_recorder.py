"""Reads torch's flight recorders. A full dump holds the GIL for tens of milliseconds, so take few."""

import math
import os
import pickle
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from otel_torch._native.backend import Muted
from otel_torch._signals.activity import Operation
from otel_torch._torch.operations import operation_name, recorded_dtype

_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_DEFAULT_SIZE = 2000
_PEER = re.compile(r"(?:->|<-)(\d+)")


class Entry(NamedTuple):
    group: str
    operation: Operation
    retired: bool
    device_seconds: float | None


def buffer_size() -> int:
    given = next((os.environ[name].strip() for name in _SIZE_VARIABLES if os.environ.get(name)), "")
    return int(given) if given.isdigit() else _DEFAULT_SIZE


def switch_on() -> None:
    """Torch 2.8 records nothing by default. The first use fixes the size, so the variable need not stay."""
    if (
        any(name in os.environ for name in _SIZE_VARIABLES)
        or torch.torch_version.TorchVersion(torch.__version__) >= "2.9"
    ):
        return
    os.environ[_SIZE_VARIABLES[0]] = str(_DEFAULT_SIZE)
    try:
        for recorder in ("gloo", "nccl"):
            dump(recorder, entries=False)
    finally:
        del os.environ[_SIZE_VARIABLES[0]]


def device_timing() -> bool:
    """We never set this for the user: it raises the risk of NCCL watchdog hangs."""
    return os.environ.get("TORCH_NCCL_ENABLE_TIMING", "").lower() in ("1", "y", "yes", "t", "true")


def recorders(backends: Iterable[str]) -> list[str]:
    """Each backend has a buffer of its own."""
    return sorted({name for backend in backends for name in backend.split(",")})


def dump(recorder: str, entries: bool = True) -> dict[str, Any]:
    """Never with stack traces: the first such dump imports inductor, which takes seconds."""
    c10d = torch._C._distributed_c10d
    with Muted():
        if recorder == "gloo":
            data = c10d._dump_fr_trace(entries, False, False)
        elif recorder == "nccl" and hasattr(c10d, "_dump_nccl_trace"):
            data = c10d._dump_nccl_trace(entries, False, False)
        elif "backend" in c10d._dump_fr_trace.__doc__:
            data = c10d._dump_fr_trace(entries, False, False, recorder)
        else:
            return {}
    return dict(pickle.loads(data))


def status(recorder: str) -> dict[str, tuple[int, int]]:
    """The latest operation enqueued and completed, by a key that means nothing on other ranks. It is cheap."""
    groups = dump(recorder, entries=False).get("pg_status", {})
    return {
        key: (int(each["last_enqueued_collective"]), int(each["last_completed_collective"]))
        for key, each in groups.items()
    }


def read_entry(raw: Mapping[str, Any]) -> Entry | None:
    op = operation_name(raw["profiling_name"])
    if op is None:
        return None
    side = "input" if raw["input_sizes"] else "output"
    shapes = [] if op == "barrier" else raw[f"{side}_sizes"]
    dtypes = [recorded_dtype(dtype) for dtype in raw[f"{side}_dtypes"][: len(shapes)]]
    peer = _PEER.search(raw["profiling_name"]) if raw["is_p2p"] else None
    operation = Operation(
        op,
        raw["p2p_seq_id"] if raw["is_p2p"] else raw["collective_seq_id"],
        raw["time_created_ns"],
        dtypes[0][0] if dtypes else None,
        shapes[0] if shapes else (),
        sum(math.prod(shape) * itemsize for shape, (_, itemsize) in zip(shapes, dtypes, strict=False)),
        int(peer[1]) if peer else None,
    )
    milliseconds = raw.get("duration_ms")
    retired = raw["retired"] or raw["state"] == "completed"
    return Entry(raw["process_group"][0], operation, retired, None if milliseconds is None else milliseconds / 1e3)


def for_torchfrtrace(recorder: str, groups: Mapping[str, tuple[str, list[int]]]) -> bytes:
    """A dump as torch's analyzer reads it. `groups` gives each group's description and ranks."""
    data = dump(recorder)
    # Older gloo leaves the groups out, and calls an operation that has finished "scheduled".
    known = {name: config for name, config in data.get("pg_config", {}).items() if name}
    ours = {name: {"name": name, "desc": desc, "ranks": str(ranks)} for name, (desc, ranks) in groups.items()}
    data["pg_config"] = {**ours, **known}
    for entry in data.get("entries", ()):
        entry.setdefault("frames", [])
        if recorder == "gloo" and entry["retired"] and entry["state"] == "scheduled":
            entry["state"] = "completed"
    return pickle.dumps(data)
