"""Every descriptor that the plugin opens inside the job.

A job may close all descriptors, as a daemon does, and its next files then get the lowest free numbers. So ours are
moved to the top of the range at once, and each use first checks that the number still means the same file.
"""

import ctypes
import errno
import fcntl
import os
import resource
import socket
import sys
from collections.abc import Callable
from typing import TypeVar

from otel_torch._base import library
from otel_torch._base.interruptions import is_the_jobs, suppress
from otel_torch._base.unmocked import posix

T = TypeVar("T")

_HIGHEST = 4096  # As in descriptors.c. The kernel's table is as long as the highest number, and a fork copies it.
_TRIES = 3
_MFD_CLOEXEC = 1
_NAME_IN_DIRENT = 19
_Page = ctypes.c_char * 4096

_libc = ctypes.PyDLL(None, use_errno=True)  # With the GIL kept, no Python code of the job's comes between two calls.
_libc.fdopendir.restype = _libc.readdir.restype = ctypes.c_void_p


class Descriptor:
    def __init__(self, number: int) -> None:
        self._number = number
        self._identity: tuple[int, int] | None = _identity(number)

    @property
    def is_ours(self) -> bool:
        with suppress(OSError):
            return self._identity is not None and _identity(self._number) == self._identity
        return False

    @property
    def number(self) -> int:
        """Raises OSError if it has been closed, by us or by the job."""
        if not self.is_ours:
            raise OSError(errno.EBADF, "the job has closed our descriptor")
        return self._number

    def close(self) -> None:
        was_ours, self._identity = self.is_ours, None
        if was_ours:
            with suppress(OSError):
                posix.close(self._number)

    def forget(self) -> None:
        """Something else has closed it for us. Another of our threads may get the number for the same file."""
        self._identity = None


class Spares:
    """Held until the exit. A job that has used up its descriptors could not otherwise be told why it failed."""

    COUNT = 4

    def __init__(self) -> None:
        self._held: list[Descriptor] = []
        self._limit: int | None = None
        self._is_over = False

    def keep(self) -> None:
        """Only numbers below the limit are of use, and the job may lower that."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if limit != self._limit and not self._is_over:
            self._close()
            self._limit = limit
            with suppress(OSError):
                self._held += (new_memory_file("otel_torch-spare") for _ in range(self.COUNT))

    def give_up(self) -> None:
        self._is_over = True
        self._close()

    def _close(self) -> None:
        held, self._held = self._held, []
        for each in held:
            each.close()


def _identity(number: int) -> tuple[int, int]:
    status = posix.fstat(number)
    return status.st_dev, status.st_ino


def open_file(path: str, flags: int) -> Descriptor:
    """A file that this creates can be read by its owner alone."""
    if library.without_gil is None:
        return _moved_up(posix.open(path, flags | os.O_NONBLOCK, 0o600))
    sys.audit("open", path, None, flags)
    number = library.without_gil.otel_torch_open(os.fsencode(path), flags)
    if number < 0:
        raise OSError(-number, os.strerror(-number), path)
    return Descriptor(number)


def new_socket(family: int) -> Descriptor:
    return _moved_up(_libc.socket(family, socket.SOCK_STREAM | socket.SOCK_CLOEXEC, 0))


def new_memory_file(name: str) -> Descriptor:
    return _moved_up(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))  # conda builds Python without its own.


def _moved_up(low: int) -> Descriptor:
    high = -1
    if low >= 0:
        top = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _HIGHEST)
        high = _libc.fcntl(low, fcntl.F_DUPFD_CLOEXEC, top - top // 16)
    failure = ctypes.get_errno() if high < 0 else 0
    if low >= 0 and failure != errno.EBADF:
        _libc.close(low)
    if high < 0:
        raise OSError(failure, os.strerror(failure))
    return Descriptor(high)


def with_file(path: str, flags: int, use: Callable[[Descriptor], T]) -> T:
    """Opens the file for `use`, and again if the job closes it meanwhile."""
    tries = 0
    while True:
        try:
            file = open_file(path, flags)
            try:
                return use(file)
            finally:
                file.close()
        except OSError as error:
            tries += 1
            if error.errno != errno.EBADF or tries == _TRIES or is_the_jobs(error):
                raise


def read(path: str) -> bytes:
    def to_its_end(file: Descriptor) -> bytes:
        number, parts = file.number, []
        while part := posix.read(number, 2**16):
            parts.append(part)
        return b"".join(parts)

    return with_file(path, os.O_RDONLY, to_its_end)


def read_in_proc(path: str) -> bytes:
    """Quicker for a small file. In Python, the job would have to hand over the GIL again after each system call."""
    if library.without_gil is not None:
        text = _Page()
        length = library.without_gil.otel_torch_read_file(os.fsencode(path), text, len(text))
        if 0 <= length < len(text):
            return text.raw[:length]
    return read(path)


def names_in_proc(folder: str) -> list[str]:
    """As `os.listdir`, which would use a low number. It keeps the GIL, so it is only for folders that cannot block."""

    def list_all(file: Descriptor) -> list[str]:
        stream, found = ctypes.c_void_p(_libc.fdopendir(file.number)), []
        while stream and (entry := _libc.readdir(stream)):
            found.append(os.fsdecode(ctypes.string_at(entry + _NAME_IN_DIRENT)))
        if stream and file.is_ours:
            _libc.closedir(stream)
            file.forget()
        return [name for name in found if name not in (".", "..")]

    return with_file(folder, os.O_RDONLY | os.O_DIRECTORY, list_all)
