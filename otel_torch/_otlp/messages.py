"""OTLP's protobuf messages: counting what a request holds, splitting it, and reading the reply."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2

# Below the 4 MiB that a gRPC server takes by default.
MAX_REQUEST_BYTES = 3 * 2**20

NOUNS = {"traces": "span", "metrics": "metric point"}
REQUESTS: dict[str, Any] = {
    "traces": trace_service_pb2.ExportTraceServiceRequest,
    "metrics": metrics_service_pb2.ExportMetricsServiceRequest,
}
_RESPONSES: dict[str, Any] = {
    "traces": trace_service_pb2.ExportTraceServiceResponse,
    "metrics": metrics_service_pb2.ExportMetricsServiceResponse,
}


def groups(signal: str, request: Any) -> Iterator[Any]:
    """Each scope's list of spans or metrics."""
    items = "spans" if signal == "traces" else "metrics"
    for resource in getattr(request, f"resource_{items}"):
        for scope in getattr(resource, f"scope_{items}"):
            yield getattr(scope, items)


def count(signal: str, request: Any) -> int:
    """How many spans or metric points the request holds."""
    if signal == "traces":
        return sum(map(len, groups(signal, request)))
    metrics = (metric for group in groups(signal, request) for metric in group)
    return sum(len(getattr(metric, kind).data_points) for metric in metrics if (kind := metric.WhichOneof("data")))


def pieces(signal: str, request: Any) -> Iterator[Any]:
    """The request, in halves until each is small enough or holds one item."""
    items = sum(map(len, groups(signal, request)))
    if items < 2 or request.ByteSize() <= MAX_REQUEST_BYTES:
        if items:
            yield request
        return
    second = REQUESTS[signal].FromString(request.SerializeToString())
    left = items // 2
    for head, tail in zip(groups(signal, request), groups(signal, second), strict=True):
        cut = min(left, len(head))
        del head[cut:], tail[:cut]
        left -= cut
    yield from pieces(signal, request)
    yield from pieces(signal, second)


def rejection(signal: str, reply: bytes) -> tuple[int, str]:
    """What a reply of success says was left out after all, and why."""
    with suppress(DecodeError):  # Some servers answer with a word, such as OK.
        partial = _RESPONSES[signal].FromString(reply).partial_success
        return partial.rejected_spans if signal == "traces" else partial.rejected_data_points, partial.error_message
    return 0, ""
