"""`otel-torch doctor`, on a sound installation and on broken ones."""

import json
import os
import shutil
import subprocess
import sysconfig
import venv
from importlib.metadata import version
from pathlib import Path

import pytest
from command_line import call, environment
from harness import free_port

import otel_torch
from otel_torch._settings import config as _config


@pytest.fixture
def without_torch(tmp_path):
    """A folder for PYTHONPATH. It also spares the tests of other checks the time that torch takes to import."""
    (tmp_path / "shadow").mkdir()
    (tmp_path / "shadow" / "torch.py").write_text("raise ImportError('libcudart.so is missing')")
    return tmp_path / "shadow"


def failures(result):
    return {check["name"]: check for check in json.loads(result.stdout)["checks"] if check["status"] == "fail"}


def test_a_sound_installation_passes_and_shows_no_secret(receiver):
    result = call(
        "doctor",
        OTEL_TORCH_ENABLED=1,
        OTEL_TORCH_DEVICE=1,
        OTEL_TORCH_STALL_TIMEOUT="5m",
        OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url,
        OTEL_EXPORTER_OTLP_HEADERS="api-key=s3cret",
    )
    assert result.returncode == 0, result.stdout
    for expected in (
        f"ok   torch: {version('torch')}",
        "ok   .pth file",
        "ok   C library",
        *(f"ok   probe {probe}: on" for probe in _config.PROBES),
        f"ok   metrics endpoint: {receiver.url}/v1/metrics",
        "api-key=***",
        "OTEL_TORCH_STALL_TIMEOUT    300 s",
        "OTEL_TORCH_BUSY_TIMEOUTS    10",
        "OTEL_TORCH_DEVICE           on",
        "OTEL_TORCH_DEBUG            off",
    ):
        assert expected in result.stdout
    assert "s3cret" not in result.stdout + result.stderr
    assert [span.name for span in receiver.telemetry.spans] == ["doctor"]  # The trial run sent nothing.


def test_each_fault_in_the_settings_gets_its_fix(without_torch):
    result = call(
        "doctor",
        "--json",
        "--endpoint",
        f"http://me:pa55word@127.0.0.1:{free_port()}",
        PYTHONPATH=without_torch,
        OTEL_TORCH_ENABLED="enabled",
        OTEL_TORCH_DETIAL="full",
        OTEL_TORCH_DIR=without_torch / "torch.py" / "below-a-file",
    )
    failed = failures(result)
    assert set(failed) == {"torch", "settings", "switch", "folder", "traces endpoint", "metrics endpoint"}
    assert all(check["fix"] for check in failed.values())
    assert "libcudart.so is missing" in failed["torch"]["detail"]
    assert "did you mean OTEL_TORCH_DETAIL" in failed["settings"]["detail"]
    assert "refused" in failed["traces endpoint"]["detail"]
    assert (result.returncode, "pa55word" in result.stdout) == (1, False)


def test_a_copy_on_pythonpath_lacks_the_pth_file_and_the_library(tmp_path, without_torch):
    venv.create(tmp_path / "bare", symlinks=True)
    shutil.copytree(
        Path(otel_torch.__file__).parent, without_torch / "otel_torch", ignore=shutil.ignore_patterns("*.so")
    )
    path = os.pathsep.join([str(without_torch), sysconfig.get_path("purelib")])
    result = subprocess.run(
        [tmp_path / "bare/bin/python", "-m", "otel_torch", "doctor", "--json"],
        cwd=tmp_path,
        env=environment(PYTHONPATH=path, OTEL_TORCH_DIR=tmp_path),
        capture_output=True,
        timeout=120,
    )
    assert set(failures(result)) == {".pth file", "C library", "torch"}


@pytest.mark.stack
@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_the_collectors_right_port_passes_and_its_other_port_fails(stack, without_torch, protocol):
    right, wrong = (stack.otlp_grpc, stack.otlp_http) if protocol == "grpc" else (stack.otlp_http, stack.otlp_grpc)
    for url, expected in ((right, {"torch"}), (wrong, {"torch", "traces endpoint", "metrics endpoint"})):
        result = call("doctor", "--json", "--endpoint", url, "--protocol", protocol, PYTHONPATH=without_torch)
        assert set(failures(result)) == expected
