"""The SDK's console exporters as destinations."""

from typing import Any

from opentelemetry.sdk.metrics import export as sdk
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import ConsoleSpanExporter
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otel_torch import __version__
from otel_torch._export.producer import Buckets, Export, Family, Point
from otel_torch._export.resource import ResourceSource, with_resource
from otel_torch._export.sender import Destination, Outage
from otel_torch._schema.names import BUCKET_BOUNDS, SCHEMA_URL, SCOPE


class SpanConsole(Destination[ReadableSpan]):
    def __init__(self, resource: ResourceSource, outage: Outage) -> None:
        self.outage = outage
        self._resource = resource
        self._exporter = ConsoleSpanExporter()

    def write(self, items: list[ReadableSpan]) -> None:
        self._exporter.export(with_resource(items, self._resource()))


class MetricConsole(Destination[Export]):
    def __init__(self, resource: ResourceSource, outage: Outage) -> None:
        self.outage = outage
        self._resource = resource
        self._exporter = sdk.ConsoleMetricExporter()

    def write(self, items: list[Export]) -> None:
        for export in items:
            metrics = [_metric(family) for family in export.families]
            scope = sdk.ScopeMetrics(InstrumentationScope(SCOPE, __version__, SCHEMA_URL), metrics, SCHEMA_URL)
            self._exporter.export(sdk.MetricsData([sdk.ResourceMetrics(self._resource(), [scope], SCHEMA_URL)]))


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
