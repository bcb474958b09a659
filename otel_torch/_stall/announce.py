"""Makes a verdict known: on stderr, as a span, as a metric, and as a flight-recorder dump."""

import os
import time
from typing import NamedTuple

from opentelemetry.trace import SpanContext

from otel_torch import _names as names
from otel_torch._guard import Guard, say
from otel_torch._signals.hub import Hub
from otel_torch._stall import wording
from otel_torch._stall.state import Verdict
from otel_torch._stall.verdict import NOTICE
from otel_torch._storage import append_privately, file_name
from otel_torch._text import Attributes
from otel_torch._torch import flight_recorder, groups


class Announced(NamedTuple):
    kind: str
    start: int
    context: SpanContext


def announce(hub: Hub, verdict: Verdict, stack: str | None) -> Announced:
    is_notice = verdict.kind == NOTICE
    say(f"{'notice' if is_notice else 'stall'} after {wording.seconds(verdict.seconds)}: {verdict.summary}")
    hub.metrics.add(names.STALLS, 1, ((names.STALL_KIND, verdict.kind),))
    now = time.time_ns()
    start = now - int(verdict.seconds * 1e9)
    attributes = {**_attributes(verdict), names.CODE_STACKTRACE: stack}
    # A root with links, because under a parent that was not sampled it would be dropped.
    links = [hub.timeline.current.context, hub.root]
    context = hub.spans.emit("stall", None, start, now, attributes, links, error=None if is_notice else verdict.summary)
    return Announced(verdict.kind, start, context)


def announce_recovery(hub: Hub, stall: Announced) -> None:
    now = time.time_ns()
    say(f"recovered: the job makes progress again after {wording.seconds((now - stall.start) / 1e9)}")
    hub.spans.emit("recovered", None, stall.start, now, {}, [stall.context])


def save_flight_recorder(hub: Hub) -> None:
    known = hub.activity.groups.copy()
    if hub.config.directory is None or not known:
        return
    identity = hub.identity
    folder = os.path.join(hub.config.directory, "flight_recorder", f"{file_name(identity.job_id)}-{identity.attempt}")
    with Guard("saving the flight recorder", "there is no dump for torchfrtrace", "check OTEL_TORCH_DIR"):
        described = {name: (group.label, groups.members(name)) for name, group in known.items()}
        recorders = flight_recorder.recorders(group.backend for group in known.values())
        for recorder in recorders:
            path = os.path.join(folder, recorder if len(recorders) > 1 else "", f"rank_{identity.rank}")
            if os.path.exists(path):  # From an earlier stall.
                os.unlink(path)
            append_privately(path, flight_recorder.for_torchfrtrace(recorder, described))


def _attributes(verdict: Verdict) -> Attributes:
    attributes: Attributes = {
        names.STALL_KIND: verdict.kind,
        names.STALL_SUMMARY: verdict.summary,
        names.STALL_CULPRIT_RANKS: list(verdict.culprits),
        names.STALL_WAITING_RANKS: list(verdict.waiters),
        names.STALL_SILENT_RANKS: list(verdict.silent),
    }
    if culprit := verdict.culprit:
        attributes[names.STALL_ACTIVITY] = culprit.activity
        attributes[names.CODE_FILE], attributes[names.CODE_LINE] = culprit.file or None, culprit.line or None
        if lease := culprit.lease:
            attributes[names.LEASE_REASON], attributes[names.COMPILE_ID] = lease.reason, lease.compile_id or None
            attributes[names.STALL_COMPILE_IDS] = [name for name, _ in lease.shares] or None
            attributes[names.STALL_COMPILE_SECONDS] = [float(seconds) for _, seconds in lease.shares] or None
    wait = next((state.wait for state in (verdict.culprit, verdict.waiter) if state and state.wait), None)
    attributes[names.WAIT_NAME] = wait and wait.key
    if waiter := verdict.waiter:
        attributes[names.STALL_WAITING_AT] = f"{waiter.file}:{waiter.line}" if waiter.file else None
        if waiting := waiter.waiting:
            attributes[names.COLLECTIVE_OP] = waiting.issued.op
            attributes[names.COLLECTIVE_GROUP] = waiting.label
            attributes[names.COLLECTIVE_SEQ] = waiting.issued.seq
            attributes[names.COLLECTIVE_DTYPE] = waiting.issued.dtype
            attributes[names.COLLECTIVE_SIZES] = waiting.issued.sizes
            attributes[names.COLLECTIVE_BYTES] = waiting.bytes
            attributes[names.COLLECTIVE_BACKEND] = waiting.backend
    return attributes
