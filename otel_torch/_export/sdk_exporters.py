"""Exporters that are installed under the SDK's entry points, the console's among them, as destinations."""

from importlib.metadata import entry_points
from typing import Any, TypeVar

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics import export as sdk
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otel_torch import __version__
from otel_torch._export.producer import Buckets, Export, Family, Point, worth_sending
from otel_torch._export.replay import replay_for
from otel_torch._export.resource import ResourceSource
from otel_torch._export.sender import Destination, Outage
from otel_torch._schema.names import BUCKET_BOUNDS, SCHEMA_URL, SCOPE
from otel_torch._settings.config import exporters_group
from otel_torch._signals.hub import Hub

T = TypeVar("T")


class _Exporter(Destination[T]):
    """It is imported and made at its first use, on the sender's thread."""

    def __init__(self, signal: str, name: str, hub: Hub, resource: ResourceSource, outage: Outage) -> None:
        self.outage = outage
        self._group, self._name = exporters_group(signal), name
        self._hub = hub
        self._described = resource
        self._made: Any = None

    def _resource(self) -> Resource:
        return Resource(self._described(), SCHEMA_URL)

    @property
    def _exporter(self) -> Any:
        if self._made is None:
            point = next((each for each in entry_points(group=self._group) if each.name.lower() == self._name), None)
            if point is None:
                raise ModuleNotFoundError("it is not installed")
            self._made = point.load()()
        return self._made

    def _export(self, data: object) -> None:
        if getattr(self._exporter.export(data), "name", None) == "FAILURE":
            raise ConnectionError("the exporter says that it failed")

    def close(self) -> None:
        if self._made is not None:
            self._made.shutdown()


class SpanExporter(_Exporter[ReadableSpan]):
    def write(self, items: list[ReadableSpan]) -> None:
        resource = self._resource()
        self._export([_with_resource(span, resource) for span in items])


class MetricExporter(_Exporter[Export]):
    _provider: MeterProvider | None = None

    def write(self, items: list[Export]) -> None:
        if isinstance(self._exporter, sdk.MetricReader):  # It fetches the metrics itself, as Prometheus's does.
            if self._provider is None:
                self._provider = MeterProvider([self._exporter], self._resource(), shutdown_on_exit=False)
                replay_for(self._provider).connect(self._hub.metrics.snapshot, self._hub.identity.attributes)
            return
        for export in worth_sending(items, self._hub.config.delta):
            metrics = [_metric(family) for family in export.families]
            scope = sdk.ScopeMetrics(InstrumentationScope(SCOPE, __version__, SCHEMA_URL), metrics, SCHEMA_URL)
            self._export(sdk.MetricsData([sdk.ResourceMetrics(self._resource(), [scope], SCHEMA_URL)]))


def _with_resource(span: ReadableSpan, resource: Resource) -> ReadableSpan:
    return ReadableSpan(
        span.name,
        span.context,
        span.parent,
        resource,
        span.attributes,
        span.events,
        span.links,
        span.kind,
        status=span.status,
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )


def _metric(family: Family) -> sdk.Metric:
    metric, points = family.metric, [_point(point) for point in family.points]
    temporality = sdk.AggregationTemporality(family.temporality)
    data: Any = sdk.Gauge(points)
    if family.form == "histogram":
        data = sdk.Histogram(points, temporality)
    elif family.form == "sum":
        data = sdk.Sum(points, temporality, metric.kind == "counter")
    return sdk.Metric(metric.name, metric.description, metric.unit, data)


def _point(point: Point) -> Any:
    attributes, start, time, value = point
    if isinstance(value, Buckets):
        counts, total, low, high = value
        return sdk.HistogramDataPoint(attributes, start, time, sum(counts), total, counts, BUCKET_BOUNDS, low, high)
    return sdk.NumberDataPoint(attributes, start, time, value)
