"""Time spent waiting for a DataLoader's next batch."""

import threading
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

from otel_torch import _names as names
from otel_torch._patch import Function
from otel_torch._signals.hub import Probe
from otel_torch._signals.metrics import Mailbox
from otel_torch._signals.timeline import VISIBLE, Leaf
from otel_torch._torch import frames, training
from otel_torch._torch.invisible import hide

WORTH_A_LINE = 10 * VISIBLE  # Walking the stack takes some microseconds.


class DataLoaderProbe(Probe):
    name = "dataloader"
    cost = "waits for input are not shown"

    def attach(self) -> None:
        self._waits: Mailbox[tuple[int, int, frames.Line | None]] = Mailbox(self.hub.metrics, "dataloader_queue_full")
        self._first = True
        activity, guard, put = self.hub.activity, self.guard, self._waits.put
        loading = activity.loading
        wake = hide(self._wake)

        @hide
        def fetched(start: int) -> None:
            activity.progress = time.monotonic()
            end = time.time_ns()
            put((start, end, frames.callers_line() if end - start >= WORTH_A_LINE else None))

        def wrap(original: Function) -> Function:
            def _next_data(*args: Any, **kwargs: Any) -> Any:
                # A dataset may read from a loader of its own. Only the outer wait counts.
                if not guard.ok or (thread := threading.get_ident()) in loading:
                    return original(*args, **kwargs)
                if self._first:
                    wake()
                try:
                    start = loading[thread] = time.time_ns()
                    batch = original(*args, **kwargs)
                    fetched(start)
                    return batch
                finally:
                    loading.pop(thread, None)

            return _next_data

        training.wrap_next_batch(self.patches, guard, wrap)

    def drain(self, thorough: bool) -> Iterable[Leaf]:
        waits = list(self._waits.take())
        self.hub.metrics.observe(names.DATALOADER_DURATION, [(end - start) / 1e9 for start, end, _ in waits])
        return [
            Leaf(start, end, "dataloader", partial(frames.attributes, line))
            for start, end, line in waits
            if end - start >= VISIBLE
        ]

    def _wake(self) -> None:
        self._first = False
        with self.guard:
            if not training.in_loader_worker():
                self.hub.wake()
