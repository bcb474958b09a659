"""`otel-torch report`."""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from otel_torch._commands import FAILED, CommandError
from otel_torch.report import files, html, recording, terminal
from otel_torch.report.diagnosis import diagnose


@dataclass(frozen=True)
class Output:
    json: bool
    html: Path | None
    everything: bool
    fail_on: frozenset[str]

    def check(self) -> None:
        """Refuses now what would otherwise fail after a long run or read."""
        if self.html is not None and (self.html.is_dir() or self.html.name.endswith((".jsonl", ".gz"))):
            raise CommandError(f"--html needs the name of the page to write, such as report.html, not {self.html}")


def report(paths: Sequence[Path], output: Output, warnings: Sequence[str] = ()) -> int:
    output.check()
    found = files.find_files(paths)
    with terminal.progress("Reading", files.total_bytes(found)) as advance:
        recorded = recording.read(found, advance)
    diagnosis = diagnose(replace(recorded, warnings=(*warnings, *recorded.warnings)))
    try:
        if output.json:
            print(json.dumps(diagnosis.as_json(), indent=2, allow_nan=False))
            for warning in diagnosis.warnings:
                terminal.say(warning, "warning:", "yellow")
        else:
            terminal.show(diagnosis, terminal.console(sys.stdout), output.everything)
    finally:  # A closed pipe does not cost the page.
        if output.html is not None:
            _write(output.html, html.render(recorded, diagnosis))
    gated = Counter(finding.kind for finding in diagnosis.findings if finding.kind in output.fail_on)
    if gated:
        terminal.say(f"--fail-on found {', '.join(f'{kind} ({n})' for kind, n in gated.items())}", style="bold red")
    return FAILED if gated else 0


def _write(path: Path, page: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
    terminal.say(f"wrote {path}")
