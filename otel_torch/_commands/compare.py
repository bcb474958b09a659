"""`otel-torch compare`."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from otel_torch._commands import FAILED, CommandError
from otel_torch._commands.report import check_output, read, write_page
from otel_torch._report.compare import Json, Run
from otel_torch._report.compare import compare as comparison_of
from otel_torch._report.show import comparison, terminal


def compare(before: Path, after: Path, as_json: bool, page: Path | None, max_slowdown: float | None) -> int:
    check_output(page, "--html")
    result = comparison_of(Run.of(read([before])), Run.of(read([after])))
    result = {"verdict": comparison.verdict(result), **result}
    try:
        if as_json:
            print(json.dumps(result, indent=2, allow_nan=False))
        else:
            comparison.show(result, terminal.console(sys.stdout))
    finally:
        if page is not None:
            write_page(page, comparison.page(result))
    return 0 if max_slowdown is None else _gate(result, max_slowdown)


def _gate(result: Json, limit: float) -> int:
    slowdown, noise = result["slowdown"], result["noise"]
    if comparison.crashed(result):
        terminal.say("--max-slowdown fails, because the second run did not finish", style="bold red")
        return FAILED
    if slowdown is None:
        raise CommandError("--max-slowdown cannot be checked: each run needs at least two steps")
    if slowdown <= limit:
        return 0
    if slowdown <= noise:
        terminal.say(
            f"{slowdown:.1%} is past --max-slowdown, but within the noise of {noise:.1%}. Run longer for less."
        )
        return 0
    terminal.say(f"--max-slowdown is {limit * 100:g}%, and a step takes {slowdown:.1%} longer", style="bold red")
    return FAILED
