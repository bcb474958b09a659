"""Feeds a caller's MeterProvider, which takes histograms only one value at a time."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation

from otel_torch import __version__
from otel_torch._base.guard import Guard
from otel_torch._base.text import Attributes
from otel_torch._base.unmocked import time
from otel_torch._schema import names
from otel_torch._signals import sdk
from otel_torch._signals.metrics import Distribution, Series, Snapshot
from otel_torch._torch.invisible import hide_all

MAX_REPLAY_SECONDS = 5.0
_NO_EXEMPLAR = sdk.no_exemplar()


class Replay:
    """Records each bucket's mean as often as the bucket was hit, which keeps counts and sum exact.

    It runs inside the provider's own collection, so readers need no flush. What does not fit in the
    time allowed stays in the totals for the next collection.
    """

    def __init__(self, provider: MeterProvider) -> None:
        meter = provider.get_meter(names.SCOPE, __version__, names.SCHEMA_URL)
        self._guard = Guard("feeding the meter provider", "it gets no metrics")
        self._source: tuple[Callable[[], Snapshot], Callable[[], Attributes]] | None = None
        self._snapshot: Snapshot = {}
        self._extra: Attributes = {}
        self._replayed: dict[Series, Distribution] = {}
        self._added: dict[Series, float] = {}
        self._histograms = {}
        self._counters = {}
        hide_all(Replay._observe)
        first = True
        for metric in names.METRICS:
            described = (metric.unit, metric.description)
            if metric.kind == "histogram":
                self._histograms[metric] = sdk.create_histogram(
                    provider, meter, metric.name, *described, names.BUCKET_BOUNDS
                )
            elif metric.kind == "counter":
                self._counters[metric] = meter.create_counter(metric.name, *described)
            else:
                create: Callable[..., object] = meter.create_observable_up_down_counter
                if metric.kind == "gauge":
                    create = meter.create_observable_gauge
                # The SDK runs callbacks in the order of their creation, and before it reads any histogram.
                create(metric.name, [partial(self._observe, metric, first)], *described)
                first = False

    def connect(self, snapshot: Callable[[], Snapshot], extra: Callable[[], Attributes]) -> None:
        self._source, self._snapshot, self._replayed, self._added = (snapshot, extra), {}, {}, {}

    def disconnect(self, final: Snapshot) -> None:
        """Stop asking. What `final` holds is still delivered at the next collection."""
        totals = {series: value for series, value in final.items() if series[0].kind in ("histogram", "counter")}
        if self._source is not None:
            self._source = (lambda: totals, self._source[1]().copy)

    def _observe(self, metric: names.Metric, refresh: bool, options: CallbackOptions) -> Iterable[Observation]:
        if refresh:
            self._guard(self.catch_up)(min(options.timeout_millis / 2000, MAX_REPLAY_SECONDS))
        return [
            Observation(value, {**dict(labels), **self._extra}, **_NO_EXEMPLAR)
            for (name, labels), value in self._snapshot.items()
            if name == metric and not isinstance(value, Distribution)
        ]

    def catch_up(self, seconds: float) -> None:
        if self._source is None:
            return
        deadline = time.monotonic() + seconds
        self._snapshot, self._extra = self._source[0](), self._source[1]()
        # Rare events first, so that one busy counter cannot starve them.
        for series, value in sorted(self._snapshot.items(), key=lambda item: sum(getattr(item[1], "counts", ()))):
            attributes = {**dict(series[1]), **self._extra}
            if isinstance(value, Distribution):
                self._replay(series, value, attributes, deadline)
            elif series[0].kind == "counter" and value != self._added.get(series):
                self._counters[series[0]].add(value - self._added.get(series, 0), attributes, **_NO_EXEMPLAR)
                self._added[series] = value

    def _replay(self, series: Series, total: Distribution, attributes: Attributes, deadline: float) -> None:
        record = self._histograms[series[0]].record
        done = self._replayed.setdefault(series, Distribution())
        bounds = (0.0, *names.BUCKET_BOUNDS, float("inf"))
        for bucket in reversed(range(len(total.counts))):
            missing = total.counts[bucket] - done.counts[bucket]
            if missing <= 0:
                continue
            # Rounding must not push the mean over the bucket's edge.
            mean = min(max((total.sums[bucket] - done.sums[bucket]) / missing, bounds[bucket]), bounds[bucket + 1])
            for _ in range(missing):
                if time.monotonic() > deadline:
                    return
                record(mean, attributes, **_NO_EXEMPLAR)
                done.counts[bucket] += 1
                done.sums[bucket] += mean


_replays: dict[int, Replay] = {}  # By the provider's id, since logfire's cannot be hashed.


def replay_for(provider: MeterProvider) -> Replay:
    """One per provider: the SDK cannot remove a callback, and ignores a second one on the same instrument."""
    key = id(provider)
    if key not in _replays:
        _replays[key] = Replay(provider)
        weakref.finalize(provider, _replays.pop, key).atexit = False
    else:
        _replays[key].catch_up(1.0)
    return _replays[key]
