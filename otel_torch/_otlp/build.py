"""Builds OTLP's messages, as plain dicts. It needs neither the SDK nor protobuf.

The SDK's encoders come in packages that pin the SDK's version. Protobuf's JSON printer gets ids wrong, is slow under
the GIL, and would make the file exporter depend on the job's protobuf version.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from json import JSONEncoder
from typing import Any, NamedTuple

from otel_torch import __version__
from otel_torch._base.unmocked import posix
from otel_torch._schema.names import BUCKET_BOUNDS, SCHEMA_URL, SCOPE, Metric

Message = dict[str, Any]
Attributes = Mapping[str, Any] | None

INTERNAL = 1  # A kind of span.
_STATUS_ERROR = 2
_PARENT_IS_LOCAL, _PARENT_IS_REMOTE = 0x100, 0x300
_BOUNDS = [int(bound) if bound >= 1 else bound for bound in BUCKET_BOUNDS]


class Ids(NamedTuple):
    trace_id: int
    span_id: int
    trace_state: str = ""

    @classmethod
    def new(cls) -> "Ids":
        return cls(int.from_bytes(posix.urandom(16), "big"), int.from_bytes(posix.urandom(8), "big"))


class _CamelCase(dict[str, str]):
    def __missing__(self, name: str) -> str:
        self[name] = re.sub(r"_(\w)", lambda match: match[1].upper(), name)
        return self[name]


class _AsItIs(dict[str, str]):
    def __missing__(self, name: str) -> str:
        self[name] = name
        return name


class Builder:
    """For protobuf, its results are the arguments of a request's class.

    For JSON they follow the specification: hex ids, integer enums, and 64-bit integers and NaN as strings. Files are
    kept small, so there a metric has no description and a span no flags.
    """

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._names = _CamelCase() if as_json else _AsItIs()
        self._integer: Callable[[int], Any] = str if as_json else int
        self._resource: tuple[Attributes, Message] = (None, {"attributes": []})  # The latest, which seldom changes.

    def request(self, items: str, resource: Attributes, messages: Iterable[Message]) -> Message:
        """`items` is "spans" or "metrics"."""
        scope = {"name": SCOPE, "version": __version__}
        scoped = self._message(scope=scope, schema_url=SCHEMA_URL, **{items: list(messages)})
        known, described = self._resource
        if resource != known:
            described = {"attributes": self.attributes(resource)}
            self._resource = (dict(resource or {}), described)
        entry = self._message(resource=described, schema_url=SCHEMA_URL, **{f"scope_{items}": [scoped]})
        return self._message(**{f"resource_{items}": [entry]})

    def span(
        self,
        name: str,
        ids: Ids,
        start: int,
        end: int,
        attributes: Attributes,
        error: str | None = None,
        kind: int = INTERNAL,
        parent: int | None = None,
        parent_is_remote: bool = False,
        links: Sequence[Ids] = (),
        events: Sequence[tuple[str, int, Attributes]] = (),
    ) -> Message:
        key, integer, span = self._names, self._integer, self._ids(ids)
        span |= {"name": name, "kind": kind}
        span[key["start_time_unix_nano"]], span[key["end_time_unix_nano"]] = integer(start), integer(end)
        span["attributes"] = self.attributes(attributes)
        if parent is not None:
            span[key["parent_span_id"]] = self._id(parent, 8)
        if not self._as_json:
            span["flags"] = _PARENT_IS_REMOTE if parent_is_remote else _PARENT_IS_LOCAL
        if links:
            span["links"] = [self._ids(link) for link in links]
        if events:
            span["events"] = [self._event(*event) for event in events]
        if error is not None:
            span["status"] = {"code": _STATUS_ERROR, "message": error}
        return span

    def metric(self, metric: Metric, form: str, temporality: int, points: Iterable[Message]) -> Message:
        data = self._message(
            data_points=list(points),
            aggregation_temporality=None if form == "gauge" else temporality,
            is_monotonic=metric.kind == "counter" if form == "sum" else None,
        )
        description = None if self._as_json else metric.description
        return self._message(name=metric.name, description=description, unit=metric.unit, **{form: data})

    def point(self, attributes: Attributes, start: int, time: int, value: Any) -> Message:
        """`value` is a number, or a histogram's counts, sum, least and greatest value."""
        if isinstance(value, tuple):
            counts, total, low, high = value
            fields = {"count": self._integer(sum(counts)), "bucket_counts": list(map(self._integer, counts))}
            fields |= {"sum": self._double(total), "explicit_bounds": _BOUNDS}
            fields |= {} if low is None or high is None else {"min": self._double(low), "max": self._double(high)}
        else:
            fields = {"as_int": self._integer(value)} if isinstance(value, int) else {"as_double": self._double(value)}
        times = {"start_time_unix_nano": self._integer(start), "time_unix_nano": self._integer(time)}
        return self._message(**times, attributes=self.attributes(attributes) or None, **fields)

    def _event(self, name: str, time: int, attributes: Attributes) -> Message:
        return self._message(time_unix_nano=self._integer(time), name=name, attributes=self.attributes(attributes))

    def _ids(self, ids: Ids) -> Message:
        key = self._names
        message = {key["trace_id"]: self._id(ids.trace_id, 16), key["span_id"]: self._id(ids.span_id, 8)}
        return message | {key["trace_state"]: ids.trace_state} if ids.trace_state else message

    def attributes(self, attributes: Attributes) -> list[Message]:
        return [{"key": key, "value": self._value(value)} for key, value in (attributes or {}).items()]

    def _value(self, value: object) -> Message:
        encoded: object
        if type(value) is str:
            name, encoded = "string_value", value
        elif isinstance(value, bool):
            name, encoded = "bool_value", value
        elif isinstance(value, int) and -(2**63) <= value < 2**63:
            name, encoded = "int_value", self._integer(value)
        elif isinstance(value, float):
            name, encoded = "double_value", self._double(value)
        elif isinstance(value, (list, tuple)):
            name, encoded = "array_value", {"values": [self._value(item) for item in value]}
        else:
            name, encoded = "string_value", str(value)
        return {self._names[name]: encoded}

    def _message(self, **fields: Any) -> Message:
        return {self._names[name]: value for name, value in fields.items() if value is not None}

    def _id(self, number: int, size: int) -> str | bytes:
        return number.to_bytes(size, "big").hex() if self._as_json else number.to_bytes(size, "big")

    def _double(self, number: float) -> float | str:
        if not self._as_json or math.isfinite(number):
            return number
        return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


JSON, PROTOBUF = Builder(as_json=True), Builder(as_json=False)
_compact = JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
NO_SPANS = b'{"resourceSpans":[]}\n'


def line(request: Message) -> bytes:
    """Of a JSON Lines file."""
    return _compact(request).encode() + b"\n"


def attributes_text(attributes: Attributes) -> str:
    """As they stand in such a line, with commas between them."""
    return _compact(JSON.attributes(attributes))[1:-1]
