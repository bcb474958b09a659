"""`otel-torch run` is transparent to the command, and reports however that ends. These jobs need no torch."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import PROGRAM, environment, execute

RECORD = f"""
import os, pathlib, signal, sys, time
sys.path.insert(0, {str(Path(__file__).parent)!r})
import synthetic
synthetic.data_parallel(pathlib.Path(os.environ["OTEL_TORCH_DIR"]), 2, 9, lambda rank, step: {{"gc": rank / 10}})
"""
VERDICT = "1 finding: Rank 1 spends"


def python(code):
    return ["--", sys.executable, "-c", code]


def test_input_output_arguments_and_the_exit_code_pass_through(tmp_path):
    code = RECORD + "print(input(), sys.argv[1:], os.environ['OTEL_TORCH_ENABLED']); sys.stderr.write('oh'); exit(3)"
    command = [*PROGRAM, "run", *python(code), "--dir", "a b", "--"]
    result = subprocess.run(
        command, cwd=tmp_path, env=environment(), input="typed", capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 3
    assert result.stdout.startswith(f"typed ['--dir', 'a b', '--'] 1\n\n{VERDICT}")
    assert "The command exited with code 3." in result.stdout
    (folder,) = (tmp_path / "otel-torch-runs").iterdir()
    assert result.stderr.startswith("oh")
    assert f"otel-torch report otel-torch-runs/{folder.name}" in result.stderr


def test_a_killed_command_is_still_reported(tmp_path):
    page = tmp_path / "page.html"
    result = execute("run", "--dir", tmp_path, "--html", page, *python(RECORD + "os.kill(os.getpid(), 9)"))
    assert (result.returncode, VERDICT in result.stdout, page.exists()) == (137, True, True)


def test_the_gate_trips_only_if_the_command_itself_succeeded(tmp_path):
    for code, expected in ((0, 1), (5, 5)):
        gated = execute("run", "--dir", tmp_path / str(code), "--fail-on", "any", *python(f"{RECORD}exit({code})"))
        assert gated.returncode == expected


def test_earlier_runs_in_the_folder_are_not_reported_and_no_telemetry_fails_a_gate(tmp_path):
    assert VERDICT in execute("run", *python(RECORD), cwd=tmp_path, OTEL_TORCH_DIR="kept").stdout
    for gate, expected in (([], 0), (["--fail-on", "stall"], 2)):
        result = execute("run", "--dir", tmp_path / "kept", *gate, *python("pass"))
        assert (result.returncode, result.stdout) == (expected, "")
        assert "wrote no telemetry" in result.stderr


def test_a_command_that_cannot_start_is_explained(tmp_path):
    (tmp_path / "train.py").write_text("")
    for arguments, status, message in [
        (["--", "no-such-program"], 127, "cannot run no-such-program"),
        (["./train.py"], 126, "did you mean `python ./train.py`"),
        ([], 2, "give the command"),
        (["--dir", "train.py/x", "true"], 2, "cannot write to"),
    ]:
        result = execute("run", *arguments, cwd=tmp_path)
        assert (result.returncode, message in result.stderr) == (status, True), result.stderr
    assert list((tmp_path / "otel-torch-runs").iterdir()) == []


def signalled(tmp_path, code, send, number):
    command = [*PROGRAM, "run", "--dir", tmp_path, *python(RECORD + code)]
    with subprocess.Popen(
        command,
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # A shell ignores SIGINT in a background job.
    ) as process:
        assert process.stdout.readline() == "ready\n"
        send(process.pid, number)
        return process.communicate(timeout=60)[0], process.returncode


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to otel-torch", "to the group"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_the_command_gets_each_signal_once(tmp_path, send, number):
    code = f"""
signal.pthread_sigmask(signal.SIG_BLOCK, [{int(number)}])
print("ready", flush=True)
print([signal.sigtimedwait([{int(number)}], seconds) is not None for seconds in (30, 0.5)])
"""
    shown, status = signalled(tmp_path, code, send, number)
    assert shown.startswith(f"[True, False]\n\n{VERDICT}")
    assert status == 0


def test_ctrl_c_gives_the_report_and_then_ends_as_ctrl_c_does(tmp_path):
    shown, status = signalled(tmp_path, "print('ready', flush=True); time.sleep(30)", os.killpg, signal.SIGINT)
    assert (VERDICT in shown, status) == (True, -signal.SIGINT)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_command_starts_with_the_signal_state_it_would_have_had(tmp_path):
    probe = ["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"]
    states = [
        subprocess.run(["nohup", *prefix, *probe], env=environment(), capture_output=True, text=True, timeout=60).stdout
        for prefix in ([], [*PROGRAM, "run", "--dir", tmp_path, "--"])
    ]
    # The C library keeps the signals from 32 up for itself.
    direct, wrapped = ([int(line.split()[1], 16) % 2**31 for line in state.splitlines()] for state in states)
    assert wrapped == direct
    assert direct[1] & 1 << signal.SIGHUP - 1
