"""From the facts of a compile to its outcome and attributes: pure functions."""

import re

from otel_torch import _names as names
from otel_torch._text import Attributes
from otel_torch._torch import compile_facts as facts
from otel_torch._torch import frames

REDACTED = "[redacted]"


def outcome(error: BaseException | None, frame: facts.DynamoFrame | None, guarded: bool, broke: bool) -> str:
    if error is not None:
        return "eager_fallback" if frame is not None and frame.falls_back(error) else "failed"
    # Torch's record says `has_guarded_code` even for a frame that it skipped.
    if frame is not None and not guarded:
        return "eager_fallback" if broke else "skipped"
    return "compiled"


def cache_state(events: set[tuple[str, str]]) -> str | None:
    """A compile that had to generate any code is a miss, whatever else it found."""
    for layer, state in (("fx_graph", "miss"), ("autograd", "hit"), ("fx_graph", "hit"), ("fx_graph", "bypass")):
        if (layer, state) in events:
            return state
    return next((state for state in ("miss", "bypass") if ("autograd", state) in events), None)


def subject_attributes(subject: facts.Subject | None) -> Attributes:
    return {**frames.attributes(subject.line), names.COMPILE_MODULE: subject.module} if subject else {}


def record_attributes(record: facts.Record, redact: bool) -> Attributes:
    reasons = [_break_reason(reason, redact) for reason in record.restart_reasons]
    return {
        names.COMPILE_RECOMPILE_REASON: REDACTED if redact and record.recompile_reason else record.recompile_reason,
        names.COMPILE_RESTART_REASONS: reasons or None,
        names.COMPILE_GRAPH_OPS: record.graph_ops,
        names.COMPILE_GUARD_COUNT: record.guard_count,
    }


def break_attributes(graph_break: facts.GraphBreak, redact: bool) -> Attributes:
    line = frames.users_line(graph_break.stack)
    origin = graph_break.stack[-1] if graph_break.stack else None
    return {
        names.BREAK_REASON: _break_reason(graph_break.reason, redact),
        # Older breaks have no type, and their first sentence may quote the user's code.
        names.BREAK_TYPE: graph_break.type or (REDACTED if redact else re.split(r"\. |\n", graph_break.reason)[0]),
        names.BREAK_URL: graph_break.url,
        names.BREAK_ORIGIN: f"{origin.file}:{origin.number}" if origin and origin != line else None,
        **frames.attributes(line),
    }


def _break_reason(reason: str, redact: bool) -> str:
    return (facts.break_type(reason) or REDACTED) if redact else reason
