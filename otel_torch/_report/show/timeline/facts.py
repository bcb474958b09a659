"""A span's attributes in plain words."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from otel_torch._base import wording
from otel_torch._diagnosis.model.telemetry import Attributes
from otel_torch._report.show import tables
from otel_torch._schema import names

_RANK_LISTS = (names.STALL_CULPRIT_RANKS, names.STALL_WAITING_RANKS, names.STALL_SILENT_RANKS)
# Lists of numbers, with the name of each number, or the attribute that has those names.
_NAMED_BY: dict[str, Sequence[str]] = {
    names.TIME_BY_USE: [use.replace("_", " ") for use in names.USES],
    names.MEMORY_OF_MODEL: ("weights", "gradients", "optimizer state"),
}
_NAMED_IN = {names.STEP_LINE_SECONDS: names.STEP_LINES, names.STALL_COMPILE_SECONDS: names.STALL_COMPILE_IDS}
# Where the last parts of the key do not say enough.
_LABELS = {
    names.CODE_FILE: "line",
    names.CODE_FUNCTION: "function",
    names.CODE_STACKTRACE: "stack",
    names.ERROR_TYPE: "error",
    names.EXIT_CODE: "exit code",
    names.EXIT_KIND: "ended by",
    names.EXIT_SECONDARY: "caused by another rank",
    names.EXIT_PENDING: "still cleaning up",
    names.STEP_NUMBER: "step",
    names.STEP_LINE_SECONDS: "slowest lines",
    names.STALL_COMPILE_SECONDS: "compiles",
    names.COLLECTIVE_OP: "operation",
    names.COLLECTIVE_SEQ: "number in its group",
    names.COLLECTIVE_BYTES: "size",
    names.CHECKPOINT_BYTES: "size",
    names.TIME_BY_USE: "its time went into",
    names.MEMORY_OWN: "memory",
    names.MEMORY_OF_MODEL: "memory of the model",
    names.PROBES_ON: "probes on",
    names.PROBES_OFF: "probes off",
    names.STATUS_ACTIVITY: "doing",
    names.STALL_ACTIVITY: "doing",
    names.WAIT_NAME: "wait counter",
}


def facts(attributes: Attributes) -> Iterator[tuple[str, str]]:
    """The key and the text of each. A line goes with its file, and a list of names with its numbers."""
    for key, value in attributes.items():
        if key == names.CODE_FILE:
            yield key, tables.place(value, attributes.get(names.CODE_LINE))
        elif key in _NAMED_BY or _NAMED_IN.get(key) in attributes:
            pairs = zip(_NAMED_BY.get(key) or attributes[_NAMED_IN[key]], value, strict=False)
            yield key, "\n".join(f"{name}: {_text(key, number)}" for name, number in pairs if number)
        elif value != () and not _is_told_with_another(key, attributes):
            yield key, _text(key, value)


def _is_told_with_another(key: str, attributes: Attributes) -> bool:
    if key == names.CODE_LINE:
        return names.CODE_FILE in attributes
    return any(key == named_in and numbers in attributes for numbers, named_in in _NAMED_IN.items())


@cache
def label(key: str) -> str:
    """`recompile reason` for `pytorch.compile.recompile_reason`. A key that is not ours stays as it is."""
    if key not in names.ATTRIBUTES:
        return key
    parts = key.split(".")
    return _LABELS.get(key) or " ".join(parts[2:] or parts[-1:]).replace("_", " ")


def _text(key: str, value: Any) -> str:
    if isinstance(value, tuple):
        if key in _RANK_LISTS and value:
            return wording.ranks(value, limit=len(value))
        return "\n".join(_text(key, item) for item in value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    declared = names.ATTRIBUTES.get(key)
    if declared is None:
        return str(value)
    if declared.unit == "s":
        return wording.duration(value)
    if declared.unit == "By":
        return f"{wording.size(value)} ({value:,} bytes)" if value >= 1000 else f"{value} bytes"
    if key == names.PROBES_ON:
        return str(value).replace(",", ", ").replace("_", " ")
    if key in (names.STEP_KEPT_BECAUSE, names.STATUS_ACTIVITY, names.STALL_ACTIVITY) and declared.values:
        return declared.values.meanings.get(value, str(value)).replace("`", "")
    # An operation, such as all_reduce, goes by torch's name.
    is_our_word = declared.values is not None and key != names.COLLECTIVE_OP
    return str(value).replace("_", " ") if is_our_word or key == names.EXIT_TROUBLE else str(value)
