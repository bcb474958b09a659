"""Writes files that only their owner can read. Telemetry holds paths, source lines and stacks."""

import os
import re


def append_privately(path: str, data: bytes) -> None:
    """Append all of `data` or none of it. No descriptor stays open for a fork to inherit."""
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_CLOEXEC, 0o600)
    try:
        size = os.fstat(descriptor).st_size
        try:
            while data:
                data = data[os.write(descriptor, data) :]
        except OSError:
            # Half a line from a full disk would also spoil the next line.
            os.ftruncate(descriptor, size)
            raise
    finally:
        os.close(descriptor)


def file_name(text: object) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", str(text))[:64].lstrip(".")
