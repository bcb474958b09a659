"""The bounded sets of whole spans that are kept from an input of any size."""

from __future__ import annotations

import heapq
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from otel_torch._diagnosis.model.telemetry import Span
from otel_torch._schema import names

T = TypeVar("T")
LAST_STEPS = 5
_GOLDEN_RATIO = 0.6180339887498949


class Largest(Generic[T]):
    """The `limit` items with the largest key."""

    def __init__(self, limit: int, key: Callable[[T], float]) -> None:
        self._limit = limit
        self._key = key
        self._items: list[T] = []

    def add(self, item: T) -> None:
        self._items.append(item)
        if len(self._items) > 2 * self._limit:
            self._items = list(self)

    def __iter__(self) -> Iterator[T]:
        return iter(heapq.nlargest(self._limit, self._items, key=self._key))


@dataclass(slots=True)
class Trace:
    """One process's part of one trace."""

    ticket: float
    step: Span | None = None
    spans: dict[str, Span] = field(default_factory=dict)


class TraceSample(Generic[T]):
    """Whole traces, up to `limit` spans. When some must go, every rank loses the same steps, evenly spread.

    The last steps of each owner are held besides, since they lead up to its ending.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._size = 0
        self._cut = 1.0
        self._traces: dict[tuple[T, str], Trace] = {}
        self._last: dict[T, list[tuple[int, int, Trace]]] = defaultdict(list)  # Heaps, by the step's start.

    def add(self, owner: T, span: Span) -> bool:
        """False for a step that is not in the sample, whose children then need not be added."""
        key, number = (owner, span.trace_id), span.attributes.get(names.STEP_NUMBER)
        trace = self._traces.get(key) or Trace(zlib.crc32(span.trace_id.encode(errors="replace")) / 2**32)
        if number is not None and names.STEP_KEPT_BECAUSE in span.attributes:
            # Trace ids differ between groups of ranks, and step numbers do not. Startup, the largest, goes first.
            trace.step, trace.ticket = span, (number % 2**32 * _GOLDEN_RATIO % 1 if number else 0.999)
            last = self._last[owner]
            (heapq.heappush if len(last) < LAST_STEPS else heapq.heappushpop)(last, (span.start, id(trace), trace))
            # Any step may turn out to be among the last. Only those that say so are worth reading the children of.
            if trace.ticket >= self._cut and span.attributes[names.STEP_KEPT_BECAUSE] != names.Kept.LAST:
                return False
        self._traces[key] = trace
        trace.spans[span.span_id] = span
        self._size += 1
        if self._size > 2 * self._limit:
            self._thin()
        return True

    def finish(self) -> Iterator[tuple[T, Trace]]:
        self._thin()
        return ((owner, trace) for (owner, _), trace in self._traces.items() if trace.ticket < self._cut)

    def of_last_steps(self) -> Iterator[tuple[T, Span]]:
        """The spans of those that the sample has lost."""
        for owner, last in self._last.items():
            for _, _, trace in last:
                if trace.step is not None and trace.ticket >= self._cut:
                    yield from ((owner, span) for span in (trace.spans | {trace.step.span_id: trace.step}).values())

    def _thin(self) -> None:
        size = 0
        for trace in sorted(self._traces.values(), key=lambda trace: trace.ticket):
            size += len(trace.spans)
            if size > self._limit:
                self._cut = min(self._cut, trace.ticket)
                break
        last = {id(trace): trace for heap in self._last.values() for _, _, trace in heap if trace.ticket >= self._cut}
        for trace in last.values():
            if len(trace.spans) * len(last) > self._limit:  # With very many ranks, only the steps themselves stay.
                trace.spans.clear()
        self._traces = {key: each for key, each in self._traces.items() if each.ticket < self._cut or id(each) in last}
        self._size = sum(len(trace.spans) for trace in self._traces.values() if trace.ticket < self._cut)
