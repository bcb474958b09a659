"""The phrases of a verdict."""

import os
from collections.abc import Sequence
from itertools import groupby

from otel_torch._stall.state import Issued, LeaseState, RankState, Waiting

MAX_RANGES = 8


def ranks(numbers: Sequence[int], singular: str = "", plural: str = "") -> str:
    """`ranks 0, 2-7 wait`, with the verb that fits."""
    spans = [
        [rank for _, rank in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    ]
    text = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in spans[:MAX_RANGES])
    if more := sum(map(len, spans[MAX_RANGES:])):
        text += f" and {more} more"
    return (f"rank {text} {singular}" if len(numbers) == 1 else f"ranks {text} {plural}").rstrip()


def seconds(value: float) -> str:
    return f"{value:.0f} s" if value >= 10 else f"{value:.1f}".removesuffix(".0") + " s"


def place(state: RankState) -> str:
    return f"{os.path.basename(state.file)}:{state.line}" if state.file else ""


def doing(state: RankState) -> str:
    """What follows "it is"."""
    if state.activity == "compile" and state.lease:
        what = f"compiling {state.lease.compile_id}".rstrip()
    elif state.activity == "dataloader":
        what = "in DataLoader"
    elif state.activity == "wait" and state.wait:
        what = f"waiting in {state.wait.name}"
    elif state.activity == "collective" and state.waiting:
        what = f"in {state.waiting.issued.op} on {group(state.waiting)}"
    else:
        what = "in torch.distributed" if state.activity == "collective" else "in Python"
    return f"{what} at {place(state)}" if state.file else what


def group(waiting: Waiting) -> str:
    return f"group {waiting.label}" if waiting.label == waiting.group else waiting.label


def operation(issued: Issued) -> str:
    return f"{issued.op} {issued.shape}".rstrip()


def collective(state: RankState) -> str:
    """`all_reduce #431 on default_pg (float32[4, 5], train.py:66)`."""
    assert state.waiting is not None
    issued = state.waiting.issued
    details = ", ".join(filter(None, (issued.shape, place(state))))
    return f"{issued.op} #{issued.seq} on {group(state.waiting)}" + (f" ({details})" if details else "")


def lease_name(lease: LeaseState) -> str:
    return "compile lease" if lease.compile_id is not None else f'lease "{lease.reason}"'


def shares(lease: LeaseState) -> str:
    total = sum(spent for _, spent in lease.shares)
    parts = [f"{name or 'no id'} took {seconds(spent)} ({spent / total:.0%})" for name, spent in lease.shares if total]
    return "; compile " + ", ".join(parts) if parts else ""
