"""Runs scripts in real subprocesses, with the plugin switched on as a user would."""

import contextlib
import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import textwrap
import time
from importlib.metadata import version
from pathlib import Path

import pytest
from declared import departures
from nursery import Nursery
from telemetry import Telemetry

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "cases"
TORCH = tuple(int(part) for part in version("torch").split(".")[:2])
HAS_HOOKS = TORCH >= (2, 14)
GLOO_TRACKS_ALL = TORCH >= (2, 16)  # Before, gloo neither records nor times p2p and reduce_scatter.

needs_inductor = pytest.mark.skipif(
    not (os.environ.get("CI") or (shutil.which("g++") and Path(sysconfig.get_path("include"), "Python.h").exists())),
    reason="inductor needs g++ and Python's headers",
)

# A script's first line. `fact(name=value)` hands a value to the test.
PRELUDE = "fact = lambda **f: __import__('os').write(1, ('FACT %s\\n' % __import__('json').dumps(f)).encode())"


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def eventually(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)
    return result


def line_of(path, marker):
    (number,) = [n for n, line in enumerate(Path(path).read_text().splitlines(), 1) if line.endswith(f"# {marker}")]
    return number


def environment(**settings):
    """This process's environment without any launcher's or exporter's variables. None removes a variable."""
    foreign = ("OTEL_", "TORCH_", "TORCHELASTIC_", "SLURM_", "KUBERNETES_", "RAY_", "MASTER_", "TRACEPARENT")
    env = {k: v for k, v in os.environ.items() if not k.startswith(foreign) and k not in ("RANK", "WORLD_SIZE")}
    env.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", PYTHONHASHSEED="0", NO_PROXY="127.0.0.1")
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # Without its bytecode, torch takes four times as long to import.
    env.update(settings)
    return {name: str(value) for name, value in env.items() if value is not None}


@functools.cache
def nursery():
    return Nursery(environment())


def can_be_warm(settings):
    """Python and torch read other variables as they start."""
    return all(name.startswith(("OTEL_", "TRACE")) for name in settings)


class Job:
    """A script, as one process, as `ranks` processes started directly, or under torchrun.

    Telemetry goes to files in `self.directory`, unless the settings say otherwise. A `warm` job is forked from the
    nursery, where that is possible. COLD=1 makes each start from nothing.
    """

    def __init__(
        self,
        folder,
        script,
        *args,
        ranks=None,
        torchrun=None,
        plugin=True,
        prefix=(),
        port=None,
        warm=False,
        **settings,
    ):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.directory = self.folder / "telemetry"
        self.script = script if isinstance(script, Path) else self.folder / "train.py"
        if not isinstance(script, Path):
            self.script.write_text(f"{PRELUDE}\n{textwrap.dedent(script)}")
        settings = {"OTEL_TORCH_ENABLED": 1 if plugin else None, "OTEL_TORCH_DIR": self.directory, **settings}
        port = port or free_port()
        python, per_rank = [*prefix, sys.executable], [{}]
        if torchrun is not None:
            python += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
            python += [f"--master-port={port}", *(torchrun if isinstance(torchrun, list) else ())]
        elif ranks:
            shared = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            per_rank = [{**shared, "RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)]
        warm = warm and torchrun is None and not prefix and can_be_warm(settings) and not os.environ.get("COLD")
        argv, envs = [self.script, *args], [environment(**{**own, **settings}) for own in per_rank]
        for name in ("stdout", "stderr"):
            (self.folder / name).touch()
        if warm:
            self.processes = [nursery().start(argv, self.folder, env) for env in envs]
        else:
            self.processes = [self._launch([*python, *argv], env) for env in envs]

    def _launch(self, command, env):
        with open(self.folder / "stdout", "ab") as stdout, open(self.folder / "stderr", "ab") as stderr:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            return subprocess.Popen(
                list(map(str, command)), env=env, cwd=self.folder, start_new_session=True, **streams
            )

    stdout = property(lambda self: (self.folder / "stdout").read_text(errors="replace"))
    stderr = property(lambda self: (self.folder / "stderr").read_text(errors="replace"))
    codes = property(lambda self: [process.returncode for process in self.processes])
    telemetry = property(lambda self: Telemetry.from_folder(self.directory))

    @property
    def messages(self):
        return [line for line in self.stderr.splitlines() if line.startswith("otel_torch:")]

    @property
    def facts(self):
        lines = [line.partition("FACT ")[2] for line in self.stdout.splitlines() if "FACT " in line]
        return {name: value for line in lines for name, value in json.loads(line).items()}

    def line(self, marker):
        return line_of(self.script, marker)

    def wait(self, code=0, messages=0, timeout=240, declared=True):
        """`messages` is how many lines the plugin must print. So any swallowed fault of ours fails the test.

        So does any telemetry that is not as `declared`.
        """
        try:
            for process in self.processes:
                process.wait(timeout)
        finally:
            self.kill()
        assert code is None or set(self.codes) == {code}, f"exit codes {self.codes}\n{self.stderr[-6000:]}"
        assert messages is None or len(self.messages) == messages, self.stderr[-6000:]
        assert not declared or departures(self.telemetry) == []
        return self

    def kill(self):
        for process in self.processes:
            if process.poll() is None:
                # torchrun gives each rank a session of its own.
                children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
                with contextlib.suppress(OSError):
                    for pid in children.read_text().split():
                        os.kill(int(pid), signal.SIGKILL)
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def run(folder, script, *args, code=0, messages=0, **options):
    return Job(folder, script, *args, **options).wait(code, messages)
