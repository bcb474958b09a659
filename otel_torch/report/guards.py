"""Reads torch's text for a failed guard: what changed, and what the user can do about it."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from otel_torch.report import wording


class Change(NamedTuple):
    kind: str
    subject: str = ""  # The user's expression, such as `input_ids` or `self.step`.
    dimension: int | None = None

    @property
    def noun(self) -> str:
        return _KINDS[self.kind][0]

    @property
    def advice(self) -> str:
        if self.kind == "state" and self.subject.startswith("grad_mode"):
            return "One recompile is normal when evaluation starts under no_grad. Warm up both modes before timing."
        dimension = "DIM" if self.dimension is None else self.dimension
        return _KINDS[self.kind][1].format(
            subject=self.subject,
            dimension=dimension,
            which="the dimension that varies" if self.dimension is None else f"dimension {dimension}",
        )


_KINDS = {
    "shape": (
        "shape change",
        "Mark {which} dynamic with torch._dynamo.mark_dynamic({subject}, {dimension}) before the first call "
        "(and do not pass dynamic=False), or pad `{subject}` to a few fixed sizes.",
    ),
    "size_range": (
        "size change",
        "The graph holds only for some sizes of `{subject}`: the code branches on the size, or the size was 0 or 1. "
        "Pad it, drop the last short batch, or remove the branch.",
    ),
    "rank": ("dimension-count change", "Give `{subject}` the same number of dimensions on every call."),
    "stride": ("layout change", "Pass `{subject}.contiguous()`, or keep one memory format."),
    "dtype": ("dtype change", "Convert `{subject}` to one dtype before the compiled call."),
    "requires_grad": ("requires_grad change", "Give `{subject}` the same requires_grad on every call, the first too."),
    "device": ("device change", "Keep `{subject}` on one device, and in one autograd or inference mode."),
    "state": ("change", "Call the compiled function under the same `{subject}` setting each time."),
    "length": ("length change", "Keep the length of `{subject}` fixed, or stack its items into one tensor."),
    "identity": (
        "replacement",
        "`{subject}` is a different object between calls. Create it once, outside the loop, and reuse it.",
    ),
    "type": ("type change", "Pass the same type for `{subject}` on every call, and no None in place of a value."),
    "value": (
        "value change",
        "The value of `{subject}` is compiled into the graph. Pass it as a tensor, or use it outside the compiled "
        "function.",
    ),
    "closure": (
        "captured-value change",
        "`{subject}` is a closure, and the values it captures are compiled into the graph. Create it once, and pass "
        "what varies as a tensor.",
    ),
    "other": ("failure", 'Run with TORCH_LOGS="recompiles" to see every guard that failed.'),
    "redacted": ("failed guard", "Run once without OTEL_TORCH_REDACT to see which guard failed."),
}

_TENSOR = r"tensor '(?P<subject>.+?)' "
_PATTERNS = [
    (kind, re.compile(pattern))
    for kind, pattern in (
        ("shape", _TENSOR + r"size mismatch at index (?P<dimension>\d{1,4})\. expected \S+ actual (?P<now>\d+)"),
        ("rank", _TENSOR + "rank mismatch"),
        ("stride", _TENSOR + "stride mismatch"),
        ("dtype", _TENSOR + "dtype mismatch"),
        ("requires_grad", _TENSOR + "requires_grad mismatch"),
        ("device", _TENSOR + "(dispatch key set|Tensor device index|device) mismatch"),
        ("state", r"GLOBAL_STATE changed: (?P<subject>.+)"),
        ("size_range", r"(?:.*?[ (])??(?P<subject>[\w.\[\]']+)\.size\(\)\[(?P<dimension>\d{1,4})\]"),
        ("length", r"(?:not )?len\((?P<subject>.+)\) [=!]= \d+"),
        ("identity", r"___check_obj_id\((?P<subject>.+?), \d+\)"),
        ("type", r"___check_type_id\((?P<subject>.+?), \d+\)"),
        ("type", r"expected type of '(?P<subject>.+?)' to be"),
        ("type", r"(?P<subject>\S+) is (not )?None"),
        ("closure", r"(?P<subject>\S+?)\.__closure__\S+ (==|is) "),
        ("value", r"(?P<subject>\S+) (==|is) "),
    )
]
_FRAME_PREFIX = re.compile(r"^!?[\d/_-]+: ")
_SCOPE = re.compile(r"\b[LG]\['(\w+)'\]")
_CHILD = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")


@lru_cache(maxsize=4096)
def parse(reason: str) -> tuple[Change, str, str]:
    """The change, the new size if it is a change of shape, and the guard without torch's comments."""
    guard = _FRAME_PREFIX.sub("", wording.first_line(reason, 400)).partition("  #")[0].strip()
    if guard == "[redacted]":
        return Change("redacted"), "", guard
    readable = _CHILD.sub(r".\1", _SCOPE.sub(r"\1", guard)) if "['" in guard else guard
    for kind, pattern in _PATTERNS:
        if match := pattern.match(readable):
            parts = match.groupdict()
            dimension = int(parts["dimension"]) if "dimension" in parts else None
            return Change(kind, parts["subject"], dimension), parts.get("now", ""), guard
    # Numbers are masked, so that failures of one guard fall into one group.
    return Change("other", re.sub(r"\b\d+\b", "N", wording.first_line(readable, 100))), "", guard
