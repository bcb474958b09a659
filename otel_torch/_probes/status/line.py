"""The status file's line. Most of it is encoded once for many writes, since that is most of what a write would cost."""

import functools
from collections.abc import Callable, Sequence
from itertools import pairwise

from otel_torch._base.text import Attributes, clean_attributes
from otel_torch._base.unmocked import time
from otel_torch._otlp import build
from otel_torch._schema import names
from otel_torch._signals.roles import Note
from otel_torch._signals.samples import Line
from otel_torch._torch import frames

# These stand where each write puts its time, and the attributes that have changed.
_END = 7_000_000_000_000_000_011
_CHANGING = {names.STEP_NUMBER: _END}

_STEPS = f'{{"key":"{names.STEP_NUMBER}","value":{{"intValue":"%d"}}}}'
_AGE = f',{{"key":"{names.STATUS_LAST_STEP_AGE}","value":{{"doubleValue":%.6f}}}}'
_DURATIONS = f',{{"key":"{names.STATUS_LAST_STEPS}","value":{{"arrayValue":{{"values":[%s]}}}}}}'
_DURATION = '{"doubleValue":%.6f}'


class StatusLine:
    def __init__(
        self, encode: Callable[[Sequence[Note]], bytes], started: int, lasting: Attributes, others: Sequence[Note]
    ) -> None:
        text = encode([Note(names.STATUS_SPAN.name, started, _END, _CHANGING | lasting), *others]).decode()
        before, _, self._tail = text.partition(build.attributes_text(_CHANGING))
        self._head, _, self._middle = before.rpartition(str(_END))

    def now(self, steps: int, times: Sequence[int], doing: str | None, place: Line | None) -> bytes:
        """`times` are the bounds of the last steps."""
        now, changing = time.time_ns(), _STEPS % steps
        if steps:
            durations = ",".join([_DURATION % (max(end - start, 0) / 1e9) for start, end in pairwise(times)])
            changing += _AGE % (max(now - times[-1], 0) / 1e9) + _DURATIONS % durations
        return f"{self._head}{now}{self._middle}{changing}{_whereabouts(doing, place)}{self._tail}".encode()


@functools.lru_cache(maxsize=256)
def _whereabouts(doing: str | None, place: Line | None) -> str:
    attributes = clean_attributes({names.STATUS_ACTIVITY: doing, **frames.attributes(place)})
    return f",{build.attributes_text(attributes)}" if attributes else ""
