"""An OTLP endpoint as a destination."""

from typing import TypeVar

from otel_torch._base.guard import warn_once
from otel_torch._base.wording import counted, plain
from otel_torch._export import encode
from otel_torch._export.encode import Ended
from otel_torch._export.producer import Export, worth_sending
from otel_torch._export.resource import ResourceSource
from otel_torch._export.sender import Destination, Outage
from otel_torch._otlp import build, messages
from otel_torch._otlp.client import RETRY_SECONDS, Client
from otel_torch._schema import names
from otel_torch._settings.endpoint import Otlp
from otel_torch._signals.hub import Hub

T = TypeVar("T")


class _Endpoint(Destination[T]):
    def __init__(self, otlp: Otlp, hub: Hub, resource: ResourceSource, outage: Outage) -> None:
        self.outage = outage
        self._hub = hub
        self._resource = resource
        self._client = Client(otlp, RETRY_SECONDS, unattended=True)

    def explain(self, cause: str) -> tuple[str, str | None]:
        trouble = self._client.trouble
        return (plain(trouble), trouble.fix) if trouble else (self._client.otlp.without_secrets(cause), None)

    def cancel(self) -> None:
        self._client.cancel()

    def close(self) -> None:
        self._client.close()

    def _send(self, request: build.Message) -> None:
        otlp = self._client.otlp
        for piece in messages.pieces(otlp.signal, messages.REQUESTS[otlp.signal](**request)):
            _, rejected, reason = self._client.export(piece)
            if rejected:
                self._hub.metrics.drop(names.Drop.EXPORT_REJECTED, rejected)
                warn_once(
                    f"rejected by {otlp.address}",
                    f"{otlp.shown} rejected {counted(rejected, messages.NOUNS[otlp.signal])} "
                    f"({plain(reason) or 'it gave no reason'}); what it rejects is lost, and counted in "
                    f"{names.DROPPED.name}; see that server's limits and its log",
                )
            elif reason:
                warn_once(f"advised by {otlp.address}", f"{otlp.shown} took everything, and says: {plain(reason)}")


class SpanEndpoint(_Endpoint[Ended]):
    def write(self, items: list[Ended]) -> None:
        self._send(encode.spans(build.PROTOBUF, self._resource(), items))


class MetricEndpoint(_Endpoint[Export]):
    def write(self, items: list[Export]) -> None:
        for export in worth_sending(items, self._hub.config.delta):
            self._send(encode.metrics(build.PROTOBUF, self._resource(), export.families))
