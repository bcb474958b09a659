"""A thread and a bounded queue per destination, so that a slow one delays neither the job nor the others."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from opentelemetry import context

from otel_torch._guard import say
from otel_torch._signals.metrics import Mailbox, Metrics
from otel_torch._text import describe_error
from otel_torch._worker import start_thread

T = TypeVar("T")

SAME_OUTAGE = 60.0


class Outage:
    """One warning from the first failure until every sender that shares the destination works again."""

    def __init__(self, what: str, advice: str, explain: Callable[[str], str] = str) -> None:
        self._what = what
        self._advice = advice
        self._explain = explain
        self._failing: set[object] = set()
        self._last_failure = -SAME_OUTAGE
        self._lock = threading.Lock()

    def failed(self, sender: object, cause: str) -> None:
        with self._lock:
            # A request that began before the destination came back may still fail after another has worked.
            first = not self._failing and time.monotonic() - self._last_failure > SAME_OUTAGE
            self._failing.add(sender)
            self._last_failure = time.monotonic()
        if first:
            say(f"cannot {self._what} ({self._explain(cause)}); telemetry is dropped until it works; {self._advice}")

    def worked(self, sender: object) -> None:
        self._failing.discard(sender)


class Sender(Generic[T]):
    def __init__(
        self,
        send: Callable[[list[T]], object],
        outage: Outage,
        metrics: Metrics,
        *,
        capacity: int,
        batch: int,
        delay: float | None,
        close: Callable[[], object] = lambda: None,
    ) -> None:
        """`delay` is how long an item may wait for others. With None it is sent at once."""
        self._send = send
        self._outage = outage
        self._metrics = metrics
        self._queue: Mailbox[T] = Mailbox(metrics, "export_queue_full", capacity)
        self._batch = batch
        self._delay = delay
        self._close = close
        self._wake = threading.Event()
        self._flushes: deque[threading.Event] = deque()
        self._stopping = False
        # Started now, because some Python versions refuse new threads at exit.
        start_thread("export", self._run)

    def put(self, item: T) -> None:
        self._queue.put(item)
        if self._delay is None or len(self._queue) >= self._batch:
            self._wake.set()

    def flush(self) -> threading.Event:
        done = threading.Event()
        self._flushes.append(done)
        self._wake.set()
        return done

    def stop(self, delivered: bool) -> None:
        if not delivered:
            self._outage.failed(self, "it did not take the data in the time allowed at exit")
        self._stopping = True
        self._wake.set()

    def _run(self) -> None:
        # HTTP and gRPC instrumentations must not trace our own requests.
        context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
        while not self._stopping:
            self._wake.wait(self._delay and min(self._delay, threading.TIMEOUT_MAX))
            self._wake.clear()
            flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
            while not self._stopping and (items := list(self._queue.take(self._batch))):
                self._deliver(items)
            for done in flushes:
                done.set()
        try:
            self._close()
        except Exception as error:
            self._outage.failed(self, describe_error(error))

    def _deliver(self, items: list[T]) -> None:
        try:
            self._send(items)
        except Exception as error:
            self._metrics.drop("export_failed", len(items))
            self._outage.failed(self, describe_error(error))
        else:
            self._outage.worked(self)


def flush_all(senders: "list[Sender[T]]", deadline: float) -> list[bool]:
    """Flush side by side against one `time.monotonic()` deadline. Says which senders finished."""
    pending = [sender.flush() for sender in senders]
    return [done.wait(max(deadline - time.monotonic(), 0)) for done in pending]
