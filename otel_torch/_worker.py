"""The threads that do what the hot paths leave undone."""

import signal
import threading
import time
from collections import deque
from collections.abc import Callable

from otel_torch._guard import Guard

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """A daemon thread that takes no signals: one that the job has blocked would otherwise kill it through us."""
    thread = threading.Thread(target=target, name=f"otel_torch-{name}", daemon=True)
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)  # The thread inherits this.
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
    return thread


class Worker:
    def __init__(self, name: str, period: float, tick: Callable[[], object], guard: Guard) -> None:
        self._period = period
        self._tick = guard(tick)
        self._guard = guard
        self._wake = threading.Event()
        self._requests: deque[tuple[Callable[[], object], threading.Event]] = deque()
        self._stopping = False
        self._thread: threading.Thread | None = None  # The first tick may come before this is set.
        self._thread = start_thread(name, self._run)

    def wake(self) -> None:
        self._wake.set()

    def call(self, function: Callable[[], object], deadline: float) -> None:
        """Run `function` on the thread, and wait for it until the `time.monotonic()` deadline."""
        done = threading.Event()
        self._requests.append((function, done))
        self._wake.set()
        done.wait(max(deadline - time.monotonic(), 0))

    def stop(self, deadline: float) -> None:
        """Waits for the thread: one that is inside torch when the interpreter finalizes aborts the process."""
        self._stopping = True
        self._wake.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(max(deadline - time.monotonic(), 0))

    def _run(self) -> None:
        while True:
            if self._wake.wait(self._period):
                self._wake.clear()
            if self._stopping:
                return
            while self._requests:
                function, done = self._requests.popleft()
                with self._guard:
                    function()
                done.set()
            self._tick()
