"""The thread that does what the hot paths leave undone."""

import threading
import time
from collections import deque
from collections.abc import Callable

from otel_torch._guard import Guard


class Worker:
    def __init__(self, name: str, period: float, tick: Callable[[], object], guard: Guard) -> None:
        self._period = period
        self._tick = guard(tick)
        self._guard = guard
        self._wake = threading.Event()
        self._requests: deque[tuple[Callable[[], object], threading.Event]] = deque()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name=f"otel_torch-{name}", daemon=True)
        self._thread.start()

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
        if self._thread is not threading.current_thread():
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
