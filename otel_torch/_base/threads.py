"""The threads that do what the hot paths leave undone, out of the job's sight.

They are not `threading.Thread`s. A script that joins all of `threading.enumerate()` would wait for them for ever,
and gevent's monkey-patching would turn them into greenlets.
"""

import _thread
import multiprocessing.process
import signal
import threading
from collections import deque
from collections.abc import Callable
from typing import Protocol

from otel_torch._base import library
from otel_torch._base.guard import Guard
from otel_torch._base.interruptions import suppress
from otel_torch._base.thread_ids import ident, ours, unpatched
from otel_torch._base.unmocked import posix, time

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
NAME = "otel_torch"  # Of each, for the kernel. By this the watchdog knows them in a child process too.
_PR_SET_NAME = 15
MAX_REQUESTS = 1024  # Only a thread that is stuck collects so many.

_allocate_lock = unpatched("_thread", "allocate_lock")
_start_new_thread = unpatched("_thread", "start_new_thread")

_workers: set["Worker"] = set()
# Set by the runtime. After a call that has kept the GIL, only one thread gets it before the job moves on.
on_waking: Callable[[], object] | None = None


class Foreign(Protocol):
    """A thread of ours that is not Python's."""

    def pause(self) -> int:
        """Ends it, and returns the kernel's id for it."""

    def resume(self) -> None: ...


foreign: set[Foreign] = set()


class Wakeable(Protocol):
    def set(self) -> object: ...

    def wait(self, seconds: float | None) -> bool: ...


class Flag:
    """Wakes one waiter. Being waited for clears it."""

    def __init__(self) -> None:
        self._lock = _allocate_lock()
        self._lock.acquire()

    def set(self) -> None:
        if self._lock.locked():
            with suppress(RuntimeError):  # Another thread has just set it.
                self._lock.release()

    def wait(self, seconds: float | None) -> bool:
        timeout = -1 if seconds is None else min(max(seconds, 0), threading.TIMEOUT_MAX)
        return bool(self._lock.acquire(timeout=timeout))


def start_thread(target: Callable[[], object]) -> None:
    """A daemon thread that takes no signals: one that the job has blocked would otherwise kill it through us."""

    def run() -> None:
        ours[ident()] = _thread.get_native_id()
        library.process.prctl(_PR_SET_NAME, NAME.encode(), 0, 0, 0)
        try:
            target()
        finally:
            stay_unlisted()
            del ours[ident()]

    previous = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)  # The thread inherits this.
        _start_new_thread(run, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def task_of(thread: int | None) -> int | None:
    """The kernel's id for one of the job's threads."""
    if thread == threading.main_thread().ident:
        return posix.getpid()  # After a fork, some versions of Python still have the parent's.
    return next((each.native_id for each in threading.enumerate() if each.ident == thread), None)


def of_python() -> list[threading.Thread]:
    """The job's threads, without those that C++ has started, such as autograd's."""
    return [each for each in threading.enumerate() if not isinstance(each, threading._DummyThread)]


def daemon_children() -> list[int]:
    """The processes that Python would end at a normal exit, such as a loader's workers. This reaps none of them."""
    children = multiprocessing.process._children.copy()  # type: ignore[attr-defined]
    return sorted(
        child._popen.pid for child in children if child.daemon and child._popen and child._popen.returncode is None
    )


def stay_unlisted() -> None:
    """`threading.current_thread()`, which every log record calls, enters the caller in `threading.enumerate()`."""
    if ident() in ours:
        threading._active.pop(threading.get_ident(), None)  # type: ignore[attr-defined]


class Worker:
    """Calls `tick` every `period` seconds and whenever it is woken. With no period, only then."""

    def __init__(
        self, period: float | None, tick: Callable[[], object], guard: Guard, sleeps_on: Wakeable | None = None
    ) -> None:
        self.period = period
        self._tick = guard(tick)
        self._guard = guard
        self._wake = sleeps_on or Flag()
        self._requests: deque[tuple[Callable[[], object], Flag]] = deque(maxlen=MAX_REQUESTS)
        self._last: Callable[[], object] | None = None
        self._stopping = self._pausing = False
        self._thread: int | None = None
        self._start()
        _workers.add(self)

    def wake(self) -> None:
        self._wake.set()

    def submit(self, function: Callable[[], object]) -> Flag:
        """Run `function` on the thread. The flag is set when it has returned."""
        done = Flag()
        self._requests.append((function, done))
        self._wake.set()
        return done

    def call(self, function: Callable[[], object], deadline: float) -> None:
        """Run `function` on the thread, and wait for it until the `time.monotonic()` deadline."""
        self.submit(function).wait(deadline - time.monotonic())

    def stop(self, deadline: float, last: Callable[[], object] | None = None) -> bool:
        """Says whether the thread ended in time. One inside torch when the interpreter finalizes aborts the process."""
        _workers.discard(self)
        self._last, self._stopping = last, True
        return self._join(deadline)

    def _join(self, deadline: float) -> bool:
        self._wake.set()
        ended = self._thread != ident() and self._ended.wait(deadline - time.monotonic())
        if ended:
            self._ended.set()  # For the next caller.
        return ended

    def _start(self) -> None:
        self._ended = Flag()
        start_thread(self._run)

    def _run(self) -> None:
        self._thread, ended = ident(), self._ended
        try:
            while True:
                self._wake.wait(self.period)
                if self._stopping or self._pausing:
                    break
                if (first := on_waking) is not None:
                    first()
                while self._requests:
                    function, done = self._requests.popleft()
                    with self._guard:
                        function()
                    done.set()
                self._tick()
                stay_unlisted()
            if self._last is not None:
                with self._guard:
                    self._last()
        finally:
            self._thread = None
            ended.set()


def forget_after_fork() -> None:
    """A forked child has none of its parent's threads."""
    ours.clear()
    _workers.clear()
    foreign.clear()


class Paused:
    """Inside this context none of our workers has a thread, unless one was too busy to leave in time."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def __enter__(self) -> None:
        deadline, tasks = time.monotonic() + self._seconds, list(ours.values())
        self._paused, self._foreign = list(_workers), list(foreign)
        tasks += [each.pause() for each in self._foreign]
        for worker in self._paused:
            worker._pausing = True
            worker._join(deadline)
        # Python is done with a thread a moment before the kernel is.
        while time.monotonic() < deadline and any(
            posix.access(f"/proc/self/task/{task}", posix.F_OK) for task in tasks
        ):
            time.sleep(0.001)

    def __exit__(self, *exc_info: object) -> None:
        # After `unshare(CLONE_NEWPID)` the kernel allows no new thread.
        with Guard("restarting the plugin's threads", "this process has no more telemetry", "its children still have"):
            for worker in self._paused:
                worker._pausing = False
                if worker._join(time.monotonic()):
                    worker._start()
            for each in self._foreign:
                each.resume()
