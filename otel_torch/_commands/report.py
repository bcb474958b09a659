"""`otel-torch report`."""

from __future__ import annotations

import gc
import json
import os
import stat
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from otel_torch._commands import FAILED, CommandError
from otel_torch._report import accepted, gate
from otel_torch._report.read import files, recording
from otel_torch._report.result import Diagnosis, diagnose
from otel_torch._report.show import html, perfetto, stacks, terminal
from otel_torch._schema import names

_TELEMETRY = (".jsonl", ".gz", names.STATUS_SUFFIX, names.HELD_SUFFIX, names.EXIT_SUFFIX)
_EXAMPLES = {"--html": "report.html", "--stacks": "stacks.txt", "--perfetto": "trace.json"}


@dataclass(frozen=True)
class Output:
    json: bool
    html: Path | None
    everything: bool
    fail_on: frozenset[str]  # Kinds, or "any".
    accept: Path | None = None
    stacks: Path | None = None
    perfetto: Path | None = None

    def check(self) -> None:
        """Refuses now what would otherwise fail after a long run or read."""
        flags: dict[Path, str] = {}
        for flag, path in (("--html", self.html), ("--stacks", self.stacks), ("--perfetto", self.perfetto)):
            check_output(path, flag)
            if path is not None and flags.setdefault(path.absolute(), flag) != flag:
                raise CommandError(f"{flags[path.absolute()]} and {flag} cannot both write {path}")
        if self.accept is not None:
            accepted.read(self.accept)


def check_output(path: Path | None, flag: str) -> None:
    if path is not None and (path.is_dir() or path.name.endswith(_TELEMETRY)):
        raise CommandError(f"{flag} needs the name of the file to write, such as {_EXAMPLES[flag]}, not {path}")


def read(paths: Sequence[Path], job_id: str | None = None) -> recording.Recording:
    found = files.find_files(paths)
    # Parsing makes millions of containers and no cycles, and collections would double its time. Only a command may
    # switch them off: `show()` reads files inside the job.
    gc.disable()
    try:
        with terminal.progress("Reading", files.total_bytes(found)) as advance:
            return recording.read(found, advance, job_id)
    finally:
        gc.freeze()  # Or the first collections would walk all that was read, once for each generation.
        gc.enable()


def report(paths: Sequence[Path], output: Output, warnings: Sequence[str] = (), job_id: str | None = None) -> int:
    output.check()
    recorded = read(paths, job_id)
    diagnosis = diagnose(replace(recorded, warnings=(*warnings, *recorded.warnings)))
    if output.accept is not None:
        diagnosis = accepted.marked(diagnosis, accepted.read(output.accept))
    try:
        if output.json:
            print(json.dumps(diagnosis.as_json(), indent=2, allow_nan=False))
            for warning in diagnosis.warnings:
                terminal.say(warning, "warning:", "yellow")
        else:
            terminal.show(diagnosis, terminal.console(sys.stdout), output.everything)
    finally:  # A closed pipe does not cost the files.
        if output.html is not None:
            write_page(output.html, html.render(recorded, diagnosis))
        if output.perfetto is not None:
            _write(output.perfetto, perfetto.trace(recorded, diagnosis))
            terminal.say(f"wrote {output.perfetto}, which opens in Perfetto (https://ui.perfetto.dev)")
        if output.stacks is not None:
            _write_stacks(output.stacks, recorded)
    return _gate(diagnosis, output, gate.lost_events(recorded))


def _gate(diagnosis: Diagnosis, output: Output, lost: str | None) -> int:
    for spot in diagnosis.blind_spots:
        if spot.rule.kind in output.fail_on:
            raise CommandError(
                f"--fail-on {spot.rule.kind} cannot be checked: {spot.reason}. "
                "Run the job again with that probe on, or leave the kind out."
            )
    gated = gate.failing(diagnosis, output.fail_on)
    if not gated:
        if output.fail_on and lost:
            raise CommandError(f"--fail-on found nothing, but cannot vouch for the whole run: {lost}")
        return 0
    counts = Counter(finding.kind for finding in gated)
    terminal.say(f"--fail-on found {', '.join(f'{kind} ({n})' for kind, n in counts.items())}", style="bold red")
    lines = "".join(f"\n    {line}" for line in list(dict.fromkeys(map(accepted.line_for, gated)))[:20])
    terminal.say(
        f"to accept what you know of, put its line in {output.accept or 'a file and give --accept FILE'}:{lines}"
    )
    return FAILED


def write_page(path: Path, page: str) -> None:
    _write(path, page)
    terminal.say(f"wrote {path.absolute().as_uri()}")


def _write_stacks(path: Path, recorded: recording.Recording) -> None:
    if not (text := stacks.folded(recorded)):
        raise CommandError("--stacks found no sampled stacks: the job was too short, or its sampler probe was off")
    _write(path, text)
    terminal.say(f"wrote {path}, which opens in speedscope. Its numbers are milliseconds")


def _write(path: Path, text: str) -> None:
    """For its owner alone, as the telemetry is. That goes for a file that an earlier report left, too."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "w", encoding="utf-8", opener=partial(os.open, mode=0o600)) as file:
            mode = os.fstat(file.fileno()).st_mode
            if stat.S_ISREG(mode) and mode & 0o077:
                with suppress(PermissionError):  # Some mounts, as of a bucket, have no modes to change.
                    os.fchmod(file.fileno(), 0o600)
            file.write(text)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
