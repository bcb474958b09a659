"""Each way to install gives a package that switches itself on and has its C library."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import ROOT, environment
from telemetry import Telemetry

pytestmark = pytest.mark.packaging

SCRIPT = """
import torch
with torch.monitor._WaitCounter("work").guard():
    pass
import otel_torch
print(otel_torch.__file__)
"""


def call(*command, check=True, cwd=None, **settings):
    result = subprocess.run([*map(str, command)], env=environment(**settings), cwd=cwd, capture_output=True, text=True)
    assert not check or result.returncode == 0, result.stderr
    return result


@pytest.fixture
def source(tmp_path):
    """A copy, because building replaces the library that the other tests have loaded."""
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "otel_torch", folder / "otel_torch", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "hatch_build.py", "otel_torch.pth", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def install_and_run(folder, *target, **settings):
    """Installs into a new environment that borrows torch, pip and hatchling from this one, but not its .pth files."""
    call(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    python = folder / "venv/bin/python"
    (packages,) = (folder / "venv").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = Path(importlib.util.find_spec("pip").origin).parent
    call(
        python,
        pip,
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--ignore-installed",
        *target,
        **settings,
    )
    assert (
        call(python, "-c", "import sys; print([m for m in sys.modules if 'otel_torch' in m])", cwd=folder).stdout
        == "[]\n"
    )
    result = call(python, "-c", SCRIPT, cwd=folder, OTEL_TORCH_ENABLED=1, OTEL_TORCH_DIR=folder / "out")
    assert result.stdout.startswith(str(folder))
    assert "report" in call(folder / "venv/bin/otel-torch", "--help", cwd=folder).stdout
    return result, Telemetry.from_folder(folder / "out")


def build(source, kind, **options):
    return call(sys.executable, "-m", "build", "--no-isolation", f"--{kind}", cwd=source, **options)


@pytest.mark.parametrize("way", ["wheel", "sdist", "git", "editable"])
def test_installing(way, source, tmp_path):
    if way in ("wheel", "sdist"):
        build(source, way)
        target = list((source / "dist").iterdir())
        assert way == "sdist" or f"py3-none-linux_{os.uname().machine}" in target[0].name
    elif way == "git":
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        for command in (("init",), ("add", "."), (*identity, "commit", "-m", "all")):
            call("git", *command, cwd=source)
        target = [f"git+file://{source}"]
    else:
        target = ["--editable", source]
    result, telemetry = install_and_run(tmp_path, *target)
    assert (result.stderr, telemetry.total("pytorch.wait_counter.duration", "work")) == ("", 1)


def test_without_a_compiler_the_install_succeeds_and_one_warning_says_what_is_missing(source, tmp_path):
    result, telemetry = install_and_run(tmp_path, source, CC="no-such-compiler")
    (warning,) = result.stderr.splitlines()
    assert warning.startswith("otel_torch: the C library did not load")
    assert (len(telemetry.named("startup")), telemetry.latest("pytorch.wait_counter.duration")) == (1, [])


def test_a_release_build_fails_without_the_library(source):
    assert 'environment = { OTEL_TORCH_REQUIRE_NATIVE = "1" }' in (source / "pyproject.toml").read_text()
    result = build(source, "wheel", check=False, CC="false", OTEL_TORCH_REQUIRE_NATIVE=1)
    assert result.returncode != 0
    assert "did not compile" in result.stdout + result.stderr
