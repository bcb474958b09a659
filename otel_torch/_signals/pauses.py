"""Stretches in which the training thread did something other than train. Times are nanoseconds since the epoch."""

from collections.abc import Iterable
from itertools import repeat
from typing import NamedTuple

from otel_torch._base.unmocked import time
from otel_torch._schema import names
from otel_torch._signals.metrics import Mailbox, Metrics


class Pause(NamedTuple):
    start: int
    end: int
    use: str

    @classmethod
    def many(cls, starts: Iterable[int], ends: Iterable[int], use: str) -> list["Pause"]:
        """Without a call of Python code for each."""
        return list(map(tuple.__new__, repeat(cls), zip(starts, ends, repeat(use))))


class Pauses:
    """Probes report here, and the ledger takes."""

    def __init__(self, metrics: Metrics) -> None:
        self.wanted = False  # Set by the ledger. Without one, nothing would empty the queue.
        self._over: Mailbox[list[Pause]] = Mailbox(metrics, names.Drop.LEDGER_QUEUE)
        self._open: dict[object, tuple[int, str]] = {}

    def add(self, pauses: list[Pause]) -> None:
        if self.wanted and pauses:
            self._over.put(pauses)

    def begin(self, key: object, use: str, start: int) -> None:
        self._open[key] = (start, use)

    def end(self, key: object, end: int) -> None:
        if (began := self._open.get(key)) is not None:
            self.add([Pause(began[0], end, began[1])])
            self._open.pop(key, None)

    def open(self) -> list[Pause]:
        """Those that have not ended, up to now."""
        now = time.time_ns()
        return [Pause(start, now, use) for start, use in self._open.copy().values()]

    def take(self) -> list[Pause]:
        return [pause for batch in self._over.take() for pause in batch]
