"""Writes files that only their owner can read. Telemetry holds paths, source lines and stacks.

Any of these calls may block for ever, as on a lost network mount. So none is made on a thread of the job's.
"""

import os
import re
from contextlib import suppress

from otel_torch._base import descriptors
from otel_torch._base.descriptors import Descriptor
from otel_torch._base.unmocked import posix, time


def append_privately(path: str, data: bytes) -> None:
    """Append all of `data` or none of it. No descriptor stays open for a fork to inherit."""

    def append(file: Descriptor) -> None:
        size, left = posix.fstat(file.number).st_size, data
        try:
            while left:
                left = left[posix.write(file.number, left) :]
        except OSError:
            # Half a line from a full disk would also spoil the next line.
            posix.ftruncate(file.number, size)
            raise

    _make_folder(os.path.dirname(path), 0o700)
    descriptors.with_file(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, append)


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        posix.unlink(path)


def _make_folder(folder: str, mode: int) -> None:
    """As `os.makedirs`, which the job's tests may have mocked, along with all that it calls."""
    if not posix.access(folder, os.F_OK):
        _make_folder(os.path.dirname(folder), 0o777)
        with suppress(FileExistsError):
            posix.mkdir(folder, mode)


class StatusFile:
    """A small file that is overwritten in place, several times a second."""

    # A network file system shows other hosts what was written only when the file is closed.
    REOPEN_AFTER = 2.0

    def __init__(self, path: str) -> None:
        self.path = path
        self._file: Descriptor | None = None
        self._opened = 0.0
        self._size = 0

    def write(self, line: bytes) -> None:
        number = self._number()
        # Spaces cover the end of a longer line before. The file is never empty, as it would be if it were cut first.
        self._size = max(self._size, len(line))
        if posix.pwrite(number, line.rstrip().ljust(self._size - 1) + b"\n", 0) < self._size:
            self.close(remove=True)  # The disk is full, and half a line is worse than none.

    def _number(self) -> int:
        if self._file is not None and time.monotonic() - self._opened <= self.REOPEN_AFTER:
            with suppress(OSError):  # The job may have closed it.
                return self._file.number
        self.close(remove=False)
        _make_folder(os.path.dirname(self.path), 0o700)
        self._file, self._opened = descriptors.open_file(self.path, os.O_WRONLY | os.O_CREAT), time.monotonic()
        return self._file.number

    def close(self, remove: bool) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()
        if remove:
            with suppress(OSError):
                posix.unlink(self.path)


def file_name(text: object) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", str(text))[:64].lstrip(".")
