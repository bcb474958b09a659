"""The report in a terminal or a pipe. Text from the job is never read as markup or as control codes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from otel_torch._base.wording import duration, plain
from otel_torch._diagnosis.finding import Finding
from otel_torch._diagnosis.model.ledger import OVERHEAD
from otel_torch._report.attempts import BETWEEN_ATTEMPTS, LOST_WORK
from otel_torch._report.result import Diagnosis
from otel_torch._report.show import tables
from otel_torch._schema.names import Use

MAX_FINDINGS = 10
MAX_ROWS = 16
MAX_JOBS = 5
_EVIDENCE_LINES = 7
_PROGRESS_FROM_BYTES = 8 * 2**20
_BAR_CELLS = 60
_USES = {
    Use.PRODUCTIVE: ("#", "green"),
    OVERHEAD: ("o", "bright_magenta"),
    Use.STARTUP: ("s", "blue"),
    Use.COMPILE: ("c", "yellow"),
    Use.INPUT: ("i", "cyan"),
    Use.CHECKPOINT: ("k", "magenta"),
    Use.STALL: ("!", "red"),
    Use.SLOW_STEPS: ("~", "bright_red"),
    Use.OTHER: (".", "dim"),
    LOST_WORK: ("x", "bright_yellow"),
    BETWEEN_ATTEMPTS: ("r", "bright_blue"),
}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with 1, which means that a gate has tripped.


def console(file: IO[str], is_terminal: bool | None = None) -> Console:
    result = _Console(
        file=file, force_terminal=is_terminal, force_jupyter=False, markup=False, emoji=False, highlight=False
    )
    if not result.is_terminal:
        result.width = 10_000  # In a pipe a sentence stays on one line, for grep.
    return result


def say(message: str, label: str = "otel-torch:", style: str = "bold") -> None:
    """A message for the user that is not the command's result."""
    console(sys.stderr).print(Text.assemble((label, style), " ", plain(message)), soft_wrap=True)


@contextmanager
def progress(verb: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    errors = console(sys.stderr)
    if not errors.is_terminal or total_bytes < _PROGRESS_FROM_BYTES:
        yield lambda size: None
        return
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn  # Slow to import.

    columns = (TextColumn(verb), BarColumn(), DownloadColumn(), TimeRemainingColumn())
    with Progress(*columns, console=errors, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(verb, total=total_bytes)
        yield lambda size: bar.advance(task, size)


def show(diagnosis: Diagnosis, out: Console, everything: bool = False) -> None:
    style = "bold green" if diagnosis.healthy else "bold red" if diagnosis.findings else "bold yellow"
    out.print(Text(plain(diagnosis.verdict), style))
    warnings = diagnosis.warnings[: None if everything else MAX_ROWS]
    for warning in warnings:
        out.print(Text.assemble(("warning: ", "yellow"), plain(warning)))
    _left_out(out, len(diagnosis.warnings) - len(warnings), "warnings")

    findings = diagnosis.findings[: None if everything else MAX_FINDINGS]
    for number, finding in enumerate(findings, 1):
        _finding(out, number, finding, name_the_job=len(diagnosis.jobs) > 1)
    _left_out(out, len(diagnosis.findings) - len(findings), "findings")

    jobs = diagnosis.jobs if everything else diagnosis.jobs[-MAX_JOBS:]
    for job in jobs:
        out.print(Text("\n" + plain(tables.heading(job)), "bold underline"))
        _ledger(out, job)
        for table in tables.tables(job):
            show_table(out, table, None if everything else MAX_ROWS)
        if whole := job.get("all_attempts"):
            heading = f"job {job['id']}, all {whole['attempts']:,} attempts, {duration(whole['seconds'])}"
            out.print(Text("\n" + plain(f"{job['service']}, {heading}"), "bold underline"))
            _ledger(out, whole)
    _left_out(out, len(diagnosis.jobs) - len(jobs), "jobs, which began earlier")


def _ledger(out: Console, job: dict[str, Any]) -> None:
    """One bar. Each use has a letter as well as a colour, for pipes and for those who tell no colours apart."""
    if not job["seconds"]:
        return
    out.print(Text(f"\nGoodput {job['goodput']:.0%}: the share of the time that went into the model's work", "bold"))
    bar, legend, reached = Text("   "), Text("   "), 0.0
    for use, seconds in job["time"].items():
        letter, colour = _USES[use]
        cells = round((reached + seconds) / job["seconds"] * _BAR_CELLS) - round(reached / job["seconds"] * _BAR_CELLS)
        reached += seconds
        bar.append(letter * cells, colour)
        if seconds >= job["seconds"] / 1000:
            legend.append_text(Text.assemble((letter, colour), f" {use.replace('_', ' ')} {duration(seconds)}   "))
    legend.rstrip()
    out.print(bar, soft_wrap=True)
    out.print(legend)


def _finding(out: Console, number: int, finding: Finding, name_the_job: bool) -> None:
    job = f"  job {finding.job}, attempt {finding.attempt}" if name_the_job else ""
    job += "  (accepted)" if finding.accepted else ""
    out.print(
        Text.assemble(f"\n{number}. ", (finding.kind, "bold"), "  ", (duration(finding.seconds), "red"), plain(job))
    )
    _indented(out, finding.summary)
    if finding.file:
        out.print(Text(f"   at {plain(tables.place(finding.file, finding.line))}", "cyan"), soft_wrap=True)
    if blame := tables.blame(finding):
        _indented(out, blame, "bold")
    if finding.evidence:
        _indented(out, "\n".join(finding.evidence.split("\n")[-_EVIDENCE_LINES:]), "dim")
    _indented(out, f"Fix: {finding.advice}", "green")
    if finding.command:
        # On one line whatever its length, so that it can be pasted.
        out.print(Text(f"   {finding.command}", "bold green"), soft_wrap=True)


def _indented(out: Console, text: str, style: str = "") -> None:
    for line in Text(plain(text), style).wrap(out, max(out.width - 3, 10), overflow="fold"):
        line.rstrip()
        out.print(Text("   ") + line, soft_wrap=True)


def show_table(out: Console, table: tables.TextTable, limit: int | None) -> None:
    out.print(Text("\n" + plain(table.title), "bold"))
    rows = table.rows[:limit]
    if table.header:
        grid = RichTable(box=None, pad_edge=False, header_style="dim")
        for index, name in enumerate(table.header):
            grid.add_column(name, justify="right" if index else "left", no_wrap=bool(index), overflow="fold")
        for row in rows:
            grid.add_row(*(Text(plain(cell)) for cell in row))
        out.print(Padding(grid, (0, 0, 0, 3), expand=False))
    else:
        width = max((len(label) for label, _ in rows), default=0)
        for label, value in rows:
            _indented(out, f"{label:{width}}  {value}".rstrip())
    _left_out(out, len(table.rows) - len(rows), "rows")


def _left_out(out: Console, count: int, what: str) -> None:
    if count:
        out.print(Text(f"   and {count:,} more {what} (--all shows them)", "dim"))
