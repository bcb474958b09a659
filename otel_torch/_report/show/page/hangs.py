"""Each stall as the page draws it: who waits, for whom, and from when to when."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from otel_torch._base import wording
from otel_torch._diagnosis.model.stalls import Stall
from otel_torch._report.show import tables
from otel_torch._report.show.page import palette
from otel_torch._report.show.timeline.attempt import Attempt
from otel_torch._report.show.timeline.marks import stall_extent
from otel_torch._schema import names


def hang(attempt: Attempt, stall: Stall) -> dict[str, Any]:
    start, end = stall_extent(attempt, stall)
    waiters = _only_waiting(stall)
    return {
        "start": start,
        "end": end,
        "recovered": stall.recovered,
        "notice": not stall.span.error,
        "waiters": _waiters(stall, waiters) if waiters else None,
        "culprits": _culprits(stall, waiters) if stall.culprits or not waiters else None,
    }


def styles(stall: Stall) -> Iterator[palette.Style]:
    """Those of its bars."""
    if waiters := _only_waiting(stall):
        yield palette.WAITING
    if stall.culprits or not waiters:
        yield _style_of_culprits(stall)


def _only_waiting(stall: Stall) -> list[int]:
    return sorted(set(stall.waiters).difference(stall.culprits))


def _style_of_culprits(stall: Stall) -> palette.Style:
    return palette.ERROR if stall.span.error else palette.NOTICE


def _waiters(stall: Stall, waiters: list[int]) -> dict[str, Any]:
    get = stall.span.attributes.get
    inside = get(names.COLLECTIVE_OP) or names.short_wait_name(get(names.WAIT_NAME, ""))
    where = [f"in {inside}" if inside else "", _at(get(names.STALL_WAITING_AT), None)]
    return {
        "ranks": waiters,
        "who": wording.ranks(waiters),
        "verb": ("waits" if len(waiters) == 1 else "wait") + (" for" if stall.culprits else ""),
        "where": " ".join(filter(None, where)),
        "label": f"waits for {wording.ranks(stall.culprits)}" if stall.culprits else f"waits {where[0]}".strip(),
        "colour": palette.WAITING.colour,
    }


def _culprits(stall: Stall, waiters: list[int]) -> dict[str, Any]:
    """With no ranks, this is the process that reported the stall."""
    get = stall.span.attributes.get
    if stall.culprits and stall.culprits[0] in get(names.STALL_SILENT_RANKS, ()):
        where = "silent"
    else:
        activity = get(names.STALL_ACTIVITY, "")
        doing = "" if activity == names.Doing.PYTHON else names.Doing.meanings.get(activity, activity)
        where = " ".join(filter(None, (doing, _at(get(names.CODE_FILE), get(names.CODE_LINE)))))
    state = "stuck" if stall.span.error else "busy"
    return {
        "ranks": stall.culprits,
        "who": wording.ranks(stall.culprits) if stall.culprits else "the process",
        "verb": "" if waiters else f"{'are' if len(stall.culprits) > 1 else 'is'} {state}",
        # The span has the place of the first culprit only.
        "where": f"rank {stall.culprits[0]} is {where}" if where and len(stall.culprits) > 1 else where,
        "label": f"holds up {wording.ranks(waiters)}" if waiters else state,
        "colour": _style_of_culprits(stall).colour,
    }


def _at(file: str | None, line: int | None) -> str:
    return f"at {tables.place(file, line)}" if file else ""
