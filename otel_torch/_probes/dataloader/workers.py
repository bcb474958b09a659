"""A loader's workers tell their parent when they were ready, and on which line of the dataset they spend their time.

They export nothing themselves: a job may start thousands. Each writes to its slot in a file in the parent's memory,
which it opens through /proc, however it was started.
"""

import contextlib
import ctypes
import json
import multiprocessing
import os
import time
from typing import NamedTuple

from otel_torch._base.guard import Guard
from otel_torch._base.threads import Worker, ident
from otel_torch._signals.samples import Line, bounded, longest
from otel_torch._torch import frames, loaders

_NAME = "otel_torch-loader"
_CLOSE_ON_EXEC = 1
_SLOTS = 256
_SLOT_BYTES = 1024
_PERIOD = 0.1


class Post(NamedTuple):
    ready: int  # Nanoseconds since the epoch.
    seconds: float = 0.0  # On its busiest line.
    line: Line | None = None


class Board:
    """The parent's side."""

    def __init__(self) -> None:
        self._descriptor: int | None = None

    def open(self) -> None:
        if self._descriptor is None:
            # conda builds Python without `os.memfd_create`. Every C library that torch runs on has it.
            descriptor = ctypes.CDLL(None).memfd_create(_NAME.encode(), _CLOSE_ON_EXEC)
            if descriptor >= 0:  # A sandbox may refuse. The workers then have nowhere to post.
                self._descriptor = descriptor

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def read(self) -> list[Post]:
        data = b"" if self._descriptor is None else os.pread(self._descriptor, _SLOTS * _SLOT_BYTES, 0)
        posts = []
        for slot in filter(None, (data[at : at + _SLOT_BYTES].strip(b"\0") for at in range(0, len(data), _SLOT_BYTES))):
            with contextlib.suppress(ValueError):  # It is being written just now.
                ready, seconds, line = json.loads(slot)
                posts.append(Post(ready, seconds, line and Line(*line)))
        return posts

    def busiest_line(self) -> Line | None:
        by_line: dict[Line, float] = {}
        for post in self.read():
            if post.line is not None:
                by_line[post.line] = by_line.get(post.line, 0.0) + post.seconds
        return next((line for line, _ in longest(by_line, 1)), None)


class _DatasetSampler:
    def __init__(self, path: str, guard: Guard) -> None:
        self._path = path
        self._thread = ident()
        self._ready = time.time_ns()
        self._by_line: dict[Line, float] = {}
        self._post(Post(self._ready))
        Worker(_PERIOD, self._tick, guard)

    def _tick(self) -> None:
        stack = loaders.below_fetch(frames.stack_of(frames.of_other_threads().get(self._thread)))
        if line := frames.users_line(stack):
            self._by_line[line] = self._by_line.get(line, 0.0) + _PERIOD
            self._by_line = bounded(self._by_line, 64)
            ((busiest, seconds),) = longest(self._by_line, 1)
            self._post(Post(self._ready, round(seconds, 1), busiest))

    def _post(self, post: Post) -> None:
        data = json.dumps(post).encode()
        with contextlib.suppress(OSError), open(self._path, "r+b", buffering=0) as board:  # The parent may be gone.
            if len(data) <= _SLOT_BYTES and _NAME in os.readlink(f"/proc/self/fd/{board.fileno()}"):
                os.pwrite(board.fileno(), data.ljust(_SLOT_BYTES, b"\0"), os.getpid() % _SLOTS * _SLOT_BYTES)


def watch_dataset(guard: Guard) -> None:
    """In a worker that is about to load its first batch."""
    parent = multiprocessing.parent_process()
    folder = f"/proc/{parent and parent.pid}/fd"
    with contextlib.suppress(OSError):  # Another user's, or hidden.
        for name in os.listdir(folder):
            with contextlib.suppress(FileNotFoundError):  # Closed since the listing.
                if _NAME in os.readlink(f"{folder}/{name}"):
                    _DatasetSampler(f"{folder}/{name}", guard)
                    return
