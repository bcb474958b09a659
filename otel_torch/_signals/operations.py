"""How collective and p2p operations appear in telemetry, whichever source saw them."""

from functools import partial

from otel_torch._base.text import Attributes, clean
from otel_torch._schema import names
from otel_torch._signals.groups import Group, Operation
from otel_torch._signals.metrics import Metrics
from otel_torch._signals.step_log import Leaf


def count(metrics: Metrics, group: Group, op: str, operations: int, size: int) -> None:
    labels = ((names.COLLECTIVE_OP, op), (names.COLLECTIVE_GROUP, clean(group.label)))
    metrics.add(names.COLLECTIVE_OPERATIONS, operations, labels)
    metrics.add(names.COLLECTIVE_VOLUME, size, labels)


def observe(metrics: Metrics, group: Group, op: str, timing: str, durations: list[float]) -> None:
    labels = (
        (names.COLLECTIVE_OP, op),
        (names.COLLECTIVE_GROUP, clean(group.label)),
        (names.COLLECTIVE_TIMING, timing),
    )
    metrics.observe(names.COLLECTIVE_DURATION, durations, labels)


def leaf(group: Group, operation: Operation, end: int, timing: str) -> Leaf:
    return Leaf(operation.start, end, operation.op, partial(attributes, group, operation, timing))


def attributes(group: Group, operation: Operation, timing: str) -> Attributes:
    return {
        names.COLLECTIVE_OP: operation.op,
        names.COLLECTIVE_GROUP: group.label,
        names.COLLECTIVE_SEQ: operation.seq,
        names.COLLECTIVE_BYTES: operation.bytes,
        names.COLLECTIVE_DTYPE: operation.dtype_name,
        names.COLLECTIVE_BACKEND: group.backend,
        names.COLLECTIVE_TIMING: timing,
    }
