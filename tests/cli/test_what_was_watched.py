"""The report says which probes were on, and vouches only for what they watch."""

import pytest
from command_line import call, diagnosis
from harness import ROOT
from harness import run as run_in

from otel_torch._schema import probes

RECOMPILES = """
import torch
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
double = torch.compile(lambda x: x * 2, backend="eager", dynamic=False)
for size in (1, 2, 3):
    double(torch.ones(size))
    optimizer.step()
"""
BREAK_THE_PROBE = """
import torch, otel_torch
from otel_torch._probes.compile.probe import CompileProbe
otel_torch.flush()
CompileProbe.record_opened = lambda self, frame: 1 / 0
"""


@pytest.fixture(scope="module")
def switched_off(tmp_path_factory):
    return run_in(tmp_path_factory.mktemp("off"), RECOMPILES, OTEL_TORCH_DISABLED_PROBES="compile", warm=True).directory


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    return run_in(
        tmp_path_factory.mktemp("failed"), BREAK_THE_PROBE + RECOMPILES, messages=1, OTEL_TORCH_DEBUG=1, warm=True
    )


def test_a_probe_that_was_switched_off_is_named_and_the_run_is_not_called_healthy(switched_off):
    report = diagnosis(switched_off)
    states = report["jobs"][0]["probes"]
    assert states.keys() == {probe.name for probe in probes.PROBES}
    assert (states["compile"], states["steps"]) == ("off by OTEL_TORCH_DISABLED_PROBES", "on")
    assert (report["healthy"], report["findings"], report["warnings"]) == (False, [], [])
    assert report["verdict"].startswith("No trouble found in what was watched. Not watched: recompiles")
    assert "(the compile probe was off by OTEL_TORCH_DISABLED_PROBES)" in report["verdict"]


def test_a_probe_that_failed_during_the_run_is_named_with_its_fault(failed):
    report = diagnosis(failed.directory)
    assert report["jobs"][0]["probes"]["compile"] == "failed: ZeroDivisionError: division by zero"
    assert "Not watched: recompiles" in report["verdict"]
    assert report["warnings"][0].startswith("The compile probe failed: ZeroDivisionError")
    assert [point.attributes for point in failed.telemetry.latest("pytorch.probe.failed")] == [
        {"pytorch.probe.name": "compile"}
    ]


def test_a_gate_on_what_was_not_watched_is_an_error(switched_off, failed):
    for folder in (switched_off, failed.directory):
        result = call("report", folder, "--fail-on", "stall,recompile")
        assert result.returncode == 2
        assert "--fail-on recompile cannot be checked: the compile probe" in result.stderr
        assert [call("report", folder, "--fail-on", kinds).returncode for kinds in ("stall", "any")] == [0, 0]


def test_files_that_do_not_say_what_was_watched_gate_as_before():
    stored = ROOT / "tests/stored/0.1"
    assert [job["probes"] for job in diagnosis(stored)["jobs"]] == [{}, {}]
    assert [call("report", stored, "--fail-on", kind).returncode for kind in ("recompile", "stall")] == [1, 0]


def test_debug_shows_the_traceback_and_what_each_probe_attached_to(failed):
    assert "the compile probe failed:\nTraceback (most recent call last):" in failed.stderr
    assert "the compile probe replaces CompilationCallbackHandler.install_callbacks" in failed.stderr
    assert "the steps probe hooks the end of Optimizer.step" in failed.stderr


def test_a_probe_is_off_when_one_that_it_needs_is_or_all_that_it_serves_are():
    states = probes.states(frozenset({"steps"}), {"process_groups": "KeyError: 1"})
    assert (states["gc"], states["stall"]) == (probes.SWITCHED_OFF, "on")
    assert states["collectives"] == "off, because it needs the process_groups probe"
