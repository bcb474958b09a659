"""The report in a terminal, in a pipe and as a gate."""

import os
import pty
import subprocess
import sys

import pytest
from command_line import PROGRAM, call, environment
from synthetic import Writer, data_parallel

from otel_torch._diagnosis.advice import lost_time
from otel_torch._schema import names


@pytest.fixture
def straggling(tmp_path):
    data_parallel(tmp_path, 2, 20, lambda rank, step: {"input": 0.1 * rank})
    return tmp_path


def on_a_terminal(*arguments, **variables):
    ours, theirs = pty.openpty()
    env = environment(TERM="xterm-256color", COLUMNS="100", **variables)
    with subprocess.Popen([*PROGRAM, *map(str, arguments)], stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        shown = b""
        try:
            while piece := os.read(ours, 65536):
                shown += piece
        except OSError:  # How Linux says that the other end has closed.
            os.close(ours)
        assert process.wait(timeout=60) == 0
    return shown.decode()


def test_a_pipe_gets_the_verdict_first_whole_sentences_and_no_escape_codes(straggling):
    result = call("report", straggling)
    assert result.stdout.startswith("1 finding: Rank 1 waits 100 ms a step for input; the others 0.2 ms.\n")
    assert "\x1b" not in result.stdout
    (fix,) = [line for line in result.stdout.splitlines() if "Fix: " in line]
    assert fix.endswith(lost_time.INPUT)
    assert max(map(len, result.stdout.splitlines())) == len(fix)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_terminal_gets_colour_unless_no_color_is_set(straggling):
    assert "31m" in on_a_terminal("report", straggling)
    assert "31m" not in on_a_terminal("report", straggling, NO_COLOR="1")


def test_a_long_read_shows_progress_on_a_terminal_only(tmp_path):
    data_parallel(tmp_path, 2, 2000)
    assert "Reading" in on_a_terminal("report", tmp_path)
    assert call("report", tmp_path).stderr == ""


def test_text_from_the_job_is_neither_markup_nor_a_control_code(tmp_path):
    hostile = "[red]x[/blue] :smile: \x1b]0;title\x07\x1b[2J\r\x9b\u202e\ud800"
    with Writer(tmp_path, job=hostile) as writer:
        writer.compile(hostile, "0/1", 0, 1, f"0/0: {hostile}", "eager_fallback", {names.CODE_FILE: hostile})
        writer.wait(hostile, 0, 2)
        writer.span("stall", 0, 9, {names.STALL_SUMMARY: hostile, names.CODE_STACKTRACE: hostile})
    shown = call("report", tmp_path).stdout
    assert shown.count(r"[red]x[/blue] :smile: \x1b]0;title\x07\x1b[2J\r\x9b\u202e\ud800") >= 8
    assert shown.replace("\n", "").isprintable()


def test_an_ascii_terminal_and_a_closed_pipe_cause_no_traceback(tmp_path):
    with Writer(tmp_path) as writer:
        writer.compile("größe", "0/1", 0, 1, "0/0: n == 1")
    command = [*PROGRAM, "report", str(tmp_path)]
    result = subprocess.run(command, env=environment(PYTHONIOENCODING="ascii"), capture_output=True, timeout=60)
    assert (result.returncode, rb"gr\xf6\xdfe" in result.stdout) == (0, True)
    for extra in ([], ["--json"]):
        read, write = os.pipe()
        os.close(read)
        result = subprocess.run(command + extra, env=environment(), stdout=write, stderr=subprocess.PIPE, timeout=60)
        os.close(write)
        assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("kinds", "status"), [("straggler", 1), ("recompile, Straggler", 1), ("any", 1), ("stall,recompile-limit", 0)]
)
def test_fail_on_gates_only_the_kinds_it_names(straggling, kinds, status):
    result = call("report", straggling, "--fail-on", kinds)
    assert result.returncode == status
    assert ("--fail-on found straggler (1)" in result.stderr) == bool(status)


@pytest.mark.parametrize("kinds", ["stragler", ""])
def test_a_misspelt_gate_is_refused(straggling, kinds):
    result = call("report", straggling, "--fail-on", kinds)
    assert (result.returncode, "straggler, imbalance" in result.stderr) == (2, True)


def test_long_lists_are_cut_with_the_straggler_kept_until_all_is_given(tmp_path):
    data_parallel(tmp_path, 40, 10, lambda rank, step: {"compute": 0.1} if rank == 37 else {})
    short, full = call("report", tmp_path).stdout, call("report", tmp_path, "--all").stdout
    assert "37 on host-4" in short
    assert "and 24 more rows" in short
    assert all(f" {rank} on host-" in full for rank in range(40))


def test_the_page_cannot_replace_telemetry_or_a_folder(straggling):
    victim = next(straggling.glob("*.jsonl"))
    before = victim.read_bytes()
    assert [call("report", straggling, "--html", path).returncode for path in (victim, straggling)] == [2, 2]
    assert victim.read_bytes() == before
    assert "cannot write" in call("report", straggling, "--html", victim / "page.html").stderr


def test_the_report_needs_neither_torch_nor_opentelemetry(straggling):
    blocked = "import sys; sys.modules.update(torch=None, opentelemetry=None, google=None)"
    code = f"{blocked}; from otel_torch.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "report", straggling, "--html", straggling / "page.html"]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    assert result.stdout.startswith("1 finding"), result.stderr
    assert (straggling / "page.html").read_text().startswith("<!doctype html>")


def test_a_status_whose_count_of_steps_is_no_whole_number_is_read(tmp_path):
    with Writer(tmp_path) as writer:
        writer.span(names.STATUS_SPAN.name, 0, 5, {names.STATUS_TOTALS: [0.5, 1.0]})
    assert call("report", tmp_path).returncode == 0
