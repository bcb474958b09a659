"""`otel-torch retry`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from otel_torch._base.wording import plain_line
from otel_torch._commands import FAILED
from otel_torch._commands.report import read
from otel_torch._diagnosis.rules import crashes
from otel_torch._report.show import tables, terminal

UNKNOWN = 3


def retry(paths: Sequence[Path], job_id: str | None) -> int:
    """Call it when the job has ended. It judges the last attempt, and gives its fault on stderr.

    The exit code is 0 if starting again can help, 1 if it cannot or the job finished, 2 if the files cannot be read,
    and 3 if it is not known. The hosts go to stdout, with commas between them.
    """
    job = max(read(paths, job_id).jobs, key=lambda job: job.end)
    # The caller has seen the job end. A process that was killed on another host would look alive for half a minute.
    for process in job.processes:
        process.is_alive = False
    job = replace(job)
    crash = next(crashes.find(job), None)
    if crash is None:
        finished = job.outcome == "finished"
        terminal.say("the job finished" if finished else "the files do not say how the job ended")
        return FAILED if finished else UNKNOWN
    terminal.say(f"{crash.summary} {tables.blame(crash)}")
    if crash.hosts:
        print(plain_line(",".join(crash.hosts)))
    return UNKNOWN if crash.retry is None else 0 if crash.retry else FAILED
