"""Writes down how a command ended, as a launcher would, so that this and any later report know the signal."""

from __future__ import annotations

import json
import os
import socket
import time
from pathlib import Path
from typing import Any

from otel_torch._base.storage import append_privately
from otel_torch._schema import names


def write(folder: Path, pid: int, code: int, out_of_memory: bool) -> Path:
    """Without the SDK, so that `run` works where that is broken."""
    now, token = str(time.time_ns()), os.urandom(16).hex()
    resource = {
        names.INSTANCE_ID: token,
        names.HOST_NAME: socket.gethostname(),
        names.PROCESS_ROLE: names.Role.LAUNCHER,
    }
    seen = {names.CHILD_PID: pid, names.EXIT_CODE: code} | ({names.EXIT_OUT_OF_MEMORY: True} if out_of_memory else {})
    span = {
        "traceId": token,
        "spanId": token[:16],
        "name": names.CHILD_EXIT_SPAN.name,
        "startTimeUnixNano": now,
        "endTimeUnixNano": now,
        "attributes": _pairs(seen),
    }
    scope = {"scope": {"name": names.SCOPE}, "spans": [span]}
    request = {"resourceSpans": [{"resource": {"attributes": _pairs(resource)}, "scopeSpans": [scope]}]}
    path = folder / f"otel-torch-{pid}-{token[:8]}{names.EXIT_SUFFIX}"
    append_privately(str(path.absolute()), json.dumps(request).encode() + b"\n")
    return path


def _pairs(attributes: dict[str, Any]) -> list[dict[str, Any]]:
    kinds = {bool: "boolValue", int: "intValue", str: "stringValue"}
    return [{"key": key, "value": {kinds[type(value)]: value}} for key, value in attributes.items()]
