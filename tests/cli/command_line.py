"""Calls the `otel-torch` command, in this process where that is enough and as a program where it is not."""

import contextlib
import io
import json
import os
import subprocess
import sys
from typing import NamedTuple
from unittest import mock

import harness

from otel_torch.cli import main

PROGRAM = [sys.executable, "-m", "otel_torch"]


class Result(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


def environment(**variables):
    """Also without the developer's settings for colour and width."""
    unset = dict.fromkeys(("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE", "COLUMNS"))
    return harness.environment(**{**unset, **variables})


def call(*arguments, **variables):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.dict(os.environ, environment(**variables), clear=True),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as refusal:
            status = refusal.code
    return Result(status, out.getvalue(), err.getvalue())


def execute(*arguments, cwd=None, **variables):
    command = [*PROGRAM, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=240)


def diagnosis(*paths):
    result = call("report", *paths, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def findings(folder, kind=None):
    return [finding for finding in diagnosis(folder)["findings"] if kind in (None, finding["kind"])]
