"""What is known about the compiles that are open on a thread, and about those that came before."""

import threading
import weakref
from collections import OrderedDict
from contextvars import Token
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opentelemetry.trace import INVALID_SPAN, Span, SpanContext

from otel_torch._base.text import Attributes
from otel_torch._probes.compile.bursts import Burst
from otel_torch._signals.activity import Lease
from otel_torch._torch.compile_facts import DynamoFrame, GraphBreak, Subject
from otel_torch._torch.compile_inputs import Difference

MAX_FORWARDS = 4096


@dataclass(eq=False)
class Compile:
    trigger: str
    compile_id: str | None
    start: int
    subject: Subject | None = None
    span: Span = INVALID_SPAN
    lease: Lease | None = None
    token: Token[Any] | None = None
    nested: bool = False  # Suppressed by an enclosing compile, on whose span it is counted.
    ended: bool = False
    guarded: bool = False  # Whether Dynamo built guards, as it does for any code that it keeps.
    event: str | None = None  # The timed event that stands in for a callback.
    burst: Burst | None = None
    kernel: str | None = None
    users_kernel: bool = False  # Each of its tunings has a span, with its own line and key.
    attributes: Attributes = field(default_factory=dict)
    suppressed: list[None] = field(default_factory=list)  # Other threads append too.
    phases: list[tuple[str, Span]] = field(default_factory=list)
    children: int = 0
    attempts: list[int] = field(default_factory=list)
    cache_events: set[tuple[str, str]] = field(default_factory=set)
    bypass: Attributes = field(default_factory=dict)  # Why a cache could not be used.
    difference: Difference | None = None
    breaks: set[tuple[tuple[str, int], ...]] = field(default_factory=set)


@dataclass
class OpenRecord:
    """Torch's MetricsContext. It opens before the callback and closes after it, with the compile's record."""

    start: int
    frame: DynamoFrame | None
    compile: Compile | None = None


class PerThread(threading.local):
    def __init__(self) -> None:
        self.records: list[OpenRecord] = []
        self.compiles: list[Compile] = []
        self._last_break: tuple[tuple[str, int], ...] = ()

    def is_new(self, compile: Compile, graph_break: GraphBreak) -> bool:
        """Torch meets a break in an inlined function again in each function on the way down to it.

        The stack is then a shorter tail of the one before. The same stack in a new compile is a recompile.
        """
        stack = tuple((line.file, line.number) for line in graph_break.stack)
        if stack in compile.breaks:
            return False
        compile.breaks.add(stack)
        before, self._last_break = self._last_break, stack
        return not (0 < len(stack) < len(before) and before[-len(stack) :] == stack)


class Forward(NamedTuple):
    subject: Subject | None
    context: SpanContext


class Forwards:
    """Forward compiles, for the backward compiles, autotuning and recordings that follow them."""

    def __init__(self) -> None:
        self._by_key: weakref.WeakKeyDictionary[Any, Forward] = weakref.WeakKeyDictionary()
        self._by_id: OrderedDict[str | None, Forward] = OrderedDict()

    def add(self, key: object, compile_id: str, forward: Forward) -> None:
        if key is not None:
            self._by_key[key] = forward
        self._by_id[compile_id] = forward
        if len(self._by_id) > MAX_FORWARDS:
            self._by_id.popitem(last=False)

    def find(self, key: object, compile_id: str | None) -> Forward | None:
        # Ids start again after reset(), so they are only the second choice.
        return (self._by_key.get(key) if key is not None else None) or self._by_id.get(compile_id)
