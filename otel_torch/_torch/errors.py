"""Reads an exception into a Failure: whose line it is, and whether it only follows from another rank's."""

import re
import time
import traceback

from otel_torch._base.text import error_message
from otel_torch._signals.failure import Failure
from otel_torch._torch import frames
from otel_torch._torch.frames import Line

MAX_MESSAGE = 1024
MAX_CHAIN = 16

# What a rank gets when a peer has died or does not come.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|Socket (unexpectedly )?closed|Read error \["
    r"|Timed out waiting \d+ms|Application timeout caused pair closure|Connection refused|connectFullMesh"
    r"|remote process exited|ncclRemoteError|NCCL communicator was aborted|collective operation timeout"
    r"|monitoredBarrier"
)
_BACKENDS = re.compile(r"gloo|nccl|monitoredBarrier|by (remote )?peer|pair closure", re.IGNORECASE)
_STORE_ERRORS = ("DistNetworkError", "DistStoreError")
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|Cannot allocate memory|std::bad_alloc", re.IGNORECASE)
_ASKED = re.compile(r"Tried to allocate (\d+(?:\.\d+)?) ([KMG]iB|bytes)")
_FREE = re.compile(r"of which (\d+(?:\.\d+)?) ([KMG]iB|bytes) is free")
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
# Torch passes on another process's exception as text: a DataLoader worker's, or that of a child of mp.spawn.
_PASSED_ON = re.compile(r"\nOriginal Traceback \(most recent call last\):|terminated with the following error:")
_ENTRY = re.compile(r'^ +File "(.+)", line (\d+), in (.+)$', re.MULTILINE)


def describe(error: BaseException, steps: int, redact: bool, thread: str | None = None) -> Failure:
    error = _root(error)
    text = error_message(error, 10**6)
    entries = traceback.walk_tb(error.__traceback__)
    stack = [Line(frame.f_code.co_filename, number, frame.f_code.co_name) for frame, number in entries]
    if passed_on := _PASSED_ON.search(text):
        text = text[passed_on.end() :].rpartition("Traceback (most recent call last):")[2]
        stack += [Line(file, int(number), function) for file, number, function in _ENTRY.findall(text)]
        last_words = next((line for line in text.splitlines() if line[:1].strip()), "")
        text = last_words.removeprefix(f"{type(error).__name__}: ")
    stack = [line for line in stack if not frames.is_ours(line.file)]
    return Failure(
        type=type(error).__qualname__,
        message="" if redact else text[:MAX_MESSAGE],
        line=frames.users_line(stack),
        stack=frames.as_traceback(stack, redact),
        noticed=time.time_ns(),
        steps=steps,
        secondary=_is_secondary(error),
        out_of_memory=isinstance(error, MemoryError) or bool(_NO_MEMORY.search(text)),
        asked=_bytes(_ASKED, text),
        free=_bytes(_FREE, text),
        thread=thread,
        child=child_of(error),
    )


def _bytes(pattern: re.Pattern[str], text: str) -> int | None:
    match = pattern.search(text)
    return int(float(match[1]) * _UNITS[match[2]]) if match else None


def _root(error: BaseException) -> BaseException:
    """Clean-up that needs the other ranks fails in turn, and so does `except: sys.exit(1)`. Neither is the cause."""
    for _ in range(MAX_CHAIN):
        before = error.__cause__ or error.__context__
        if before is None or not (_is_secondary(error) or isinstance(error, SystemExit) or _is_secondary(before)):
            break
        error = before
    return error


def _is_secondary(error: BaseException) -> bool:
    text = error_message(error)
    from_backend = type(error).__name__.startswith("Dist") or _BACKENDS.search(text)
    lost_peer = isinstance(error, RuntimeError) and from_backend and _LOST_PEER.search(text)
    return bool(lost_peer) or (type(error).__name__ in _STORE_ERRORS and "address already in use" not in text.lower())


def child_of(error: BaseException) -> int | None:
    """The process id in an error of `mp.spawn`."""
    if type(error).__module__ != "torch.multiprocessing.spawn":
        return None
    return getattr(error, "pid", None) or getattr(error, "error_pid", None)
