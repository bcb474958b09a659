"""`otel-torch run`."""

from __future__ import annotations

import os
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from otel_torch._base import machine
from otel_torch._commands import CANNOT_START, CommandError, exit_note
from otel_torch._commands.child import run_to_end
from otel_torch._commands.report import Output, report
from otel_torch._report.read.errors import InputError
from otel_torch._report.read.files import telemetry_under
from otel_torch._report.show.terminal import say
from otel_torch._settings import config as _config

RUNS_FOLDER = "otel-torch-runs"


def run(command: Sequence[str], folder: Path | None, output: Output) -> int:
    """It sets `OTEL_TORCH_ENABLED` and `OTEL_TORCH_DIR`, and reports on the files that appear, also after a crash.

    The command keeps your stdin, stdout and stderr. It gets SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1 and SIGUSR2
    once each, whether they were sent to `otel-torch` or to the process group. Its exit code is passed on (128 + N
    after signal N), and comes before that of `--fail-on`. A gated run that wrote no telemetry exits with 2.
    """
    if not command or not command[0]:
        raise CommandError("give the command to run, as in: otel-torch run -- python train.py")
    output.check()
    folder, is_new = _prepare(folder)
    earlier = set(telemetry_under(folder))
    environment = {**os.environ, "OTEL_TORCH_ENABLED": "1", "OTEL_TORCH_DIR": str(folder.absolute())}
    try:
        oom_kills = machine.oom_kills()
        pid, code = run_to_end(command, environment)
    except OSError as error:
        hint = f"; did you mean `python {command[0]}`?" if command[0].endswith(".py") else ""
        status = 127 if isinstance(error, FileNotFoundError) else 126
        raise CommandError(f"cannot run {command[0]}: {error.strerror}{hint}", status) from None
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # Only if nothing was written.

    if code and set(telemetry_under(folder)) - earlier:
        with suppress(OSError):  # The report's warning still gives the code.
            exit_note.write(folder, pid, code, code == -signal.SIGKILL and machine.oom_kills() > oom_kills)
    status = 0
    # Nothing that goes wrong with the report may hide how the command ended.
    try:
        status = _report(folder, earlier, code, output)
    except (InputError, CommandError) as error:
        say(str(error), style="bold red")
        status = CANNOT_START if output.fail_on or isinstance(error, CommandError) else 0
    except (OSError, KeyboardInterrupt):  # The terminal or pipe has closed, or the user will not wait.
        if code == 0:
            raise
    if code == -signal.SIGINT:
        # A shell stops its loop or script only if its child died of the Ctrl-C.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return 128 - code if code < 0 else code or status


def _prepare(folder: Path | None) -> tuple[Path, bool]:
    given = folder or _config.load(os.environ).directory
    parent = Path(given or RUNS_FOLDER).expanduser()
    try:
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not given:
            return parent / Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent)).name, True
        tempfile.TemporaryFile(dir=parent).close()
    except OSError as error:
        raise CommandError(f"cannot write to {parent}: {error.strerror}. Choose another folder with --dir.") from None
    return parent, False


def _report(folder: Path, earlier: set[Path], code: int, output: Output) -> int:
    written = sorted(set(telemetry_under(folder)) - earlier)
    if not written:
        raise InputError(
            "the command wrote no telemetry. It has to use torch, in a Python environment where otel-torch is "
            "installed. Run `otel-torch doctor` there to check."
        )
    ended = f"was ended by a signal ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
    print()
    status = report(written, output, [f"The command {ended}."] if code else [])
    sys.stdout.flush()
    if output.html is None:
        say(f"for a page with the timeline: otel-torch report {shlex.quote(str(folder))} --html report.html")
    return status
