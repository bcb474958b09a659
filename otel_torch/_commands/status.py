"""`otel-torch status`."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rich.text import Text

from otel_torch._base import wording
from otel_torch._report.read import status as statuses
from otel_torch._report.show import tables, terminal
from otel_torch._schema.names import Doing

WATCH_PERIOD = 1.0
MAX_GROUPS = 20
_ACTIVITIES = {
    Doing.COMPILE: "compiling",
    Doing.DATALOADER: "waiting for input",
    Doing.CHECKPOINT: "in a checkpoint",
    Doing.COLLECTIVE: "in a collective",
    Doing.IDLE: "idle",
    Doing.PYTHON: "running",
    "gil": "in one call that keeps the GIL",
}


def status(folder: Path, as_json: bool, watch: bool) -> int:
    """It reads only the status files. Ranks that are alike share a line, and the odd ones come first.

    From another host, a network file system can add some seconds. With both flags, it prints one line of JSON each
    second.
    """
    out = terminal.console(sys.stdout)
    while True:
        jobs = statuses.of_folder(folder)
        if as_json:  # When watching, one line each time, for a program that reads as they come.
            print(json.dumps({"jobs": jobs}, indent=None if watch else 2), flush=True)
        else:
            if watch:
                out.clear()
            for line in _lines(folder, jobs):
                out.print(line, soft_wrap=True)
        if not watch:
            return 0
        time.sleep(WATCH_PERIOD)


def _lines(folder: Path, jobs: list[statuses.Json]) -> Iterator[Text]:
    if not jobs:
        yield Text(
            wording.plain_line(f"No job is running in {folder}. For one that has ended, use `otel-torch report`.")
        )
    for job in jobs:
        heading = [
            job["service"],
            f"job {job['id']}" if job["id"] else "",
            f"attempt {job['attempt']}" * bool(job["attempt"]),
        ]
        yield Text(wording.plain_line(", ".join(filter(None, heading))), "bold")
        for group in job["groups"][:MAX_GROUPS]:
            yield Text(
                wording.plain_line(f"   {_describe(group)}"),
                "" if group["state"] == "running" and not group["error"] else "red",
            )
        if rest := [rank for group in job["groups"][MAX_GROUPS:] for rank in group["ranks"]]:
            yield Text(f"   {wording.ranks(rest)}: elsewhere (--json has them all)", "dim")
        if job["missing_ranks"]:
            yield Text(
                f"   {wording.ranks(job['missing_ranks'])}: not started, ended, or on another file system", "yellow"
            )


def _describe(group: statuses.Json) -> str:
    low, high = group["steps"]
    parts = [f"step {low:,}" + f"-{high:,}" * (high > low) if high else "starting"]
    if group["state"] == "running" and group["since_step"] is not None:
        moving = group["rate"] and group["since_step"] < max(3 / group["rate"], 2.0)
        parts.append(_rate(group["rate"]) if moving else f"last step {wording.duration(group['since_step'])} ago")
    doing = (
        _ACTIVITIES.get(group["activity"], "running") if group["state"] == "running" else f"{group['state']}, last seen"
    )
    place = f" at {tables.place(group['file'], group['line'])}" if group["file"] else ""
    parts.append(doing + place + (f" in {group['function']}" if group["function"] else ""))
    parts += [f"after {group['error']}"] if group["error"] else []
    return f"{wording.ranks(group['ranks']) if group['ranks'] else 'the process'}: {', '.join(parts)}"


def _rate(per_second: float) -> str:
    return (
        f"{per_second:.3g} steps a second" if 1 <= per_second < 1000 else f"{wording.duration(1 / per_second)} a step"
    )
