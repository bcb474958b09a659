"""Writes files that only their owner can read. Telemetry holds paths, source lines and stacks."""

import contextlib
import os
import re
import time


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


class Slate:
    """A small file that is overwritten in place, several times a second."""

    # A network file system shows other hosts what was written only when the file is closed.
    REOPEN_AFTER = 2.0

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._opened = 0.0
        self._size = 0

    def write(self, line: bytes) -> None:
        if time.monotonic() - self._opened > self.REOPEN_AFTER:
            self.close(remove=False)
        if self._descriptor is None:
            os.makedirs(os.path.dirname(self.path), mode=0o700, exist_ok=True)
            self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_CLOEXEC, 0o600)
            self._opened = time.monotonic()
        # Spaces cover the end of a longer line before. The file is never empty, as it would be if it were cut first.
        self._size = max(self._size, len(line))
        if os.pwrite(self._descriptor, line.rstrip().ljust(self._size - 1) + b"\n", 0) < self._size:
            self.close(remove=True)  # The disk is full, and half a line is worse than none.

    def close(self, remove: bool) -> None:
        descriptor, self._descriptor = self._descriptor, None
        with contextlib.suppress(OSError):
            if descriptor is not None:
                os.close(descriptor)
            if remove:
                os.unlink(self.path)


def file_name(text: object) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", str(text))[:64].lstrip(".")
