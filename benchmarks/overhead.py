"""What the plugin costs, beside its peers: overhead.py [NAME...]. docs/performance.md has the method."""

import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

from harness import ROOT, Job, environment, free_port  # noqa: E402
from receiver import Receiver  # noqa: E402

from otel_torch._stall.state import Issued, RankState, Waiting, to_runs  # noqa: E402
from otel_torch._stall.verdict import judge  # noqa: E402

WALL, CPU = 0, 1
TO_FILES = {"plugin": True, "OTEL_TORCH_DIR": "out", "OTEL_EXPORTER_OTLP_ENDPOINT": None}


def show(what, values, unit=""):
    low, middle, high = statistics.quantiles(values, n=4, method="inclusive") if len(values) > 1 else values * 3
    print(f"{what:<58} {middle:9.3f} {unit:<3} [{low:.3f}, {high:.3f}] n={len(values)}", flush=True)


def rounds(count, **variants):
    """Runs every variant once a round, forwards and backwards in turn."""
    results = {name: [] for name in variants}
    for number in range(count):
        for name in reversed(variants) if number % 2 else variants:
            results[name].append(variants[name]())
    return results


def show_ratios(what, results, index=WALL):
    for name in results:
        if name != "off":
            show(
                f"{what}, {name}/off", [a[index] / b[index] for a, b in zip(results[name], results["off"], strict=True)]
            )


def size_of(folder, pattern="*"):
    return sum(path.stat().st_size for path in Path(folder).rglob(pattern) if path.is_file())


class Benchmarks:
    def __init__(self, folder, receiver):
        Path(folder).mkdir()
        self._folders = (Path(folder, str(number)) for number in itertools.count())
        self._receiver = receiver

    def _job(self, *args, plugin=False, **options):
        options = {"OTEL_TORCH_DIR": None, "OTEL_EXPORTER_OTLP_ENDPOINT": self._receiver.url, **options}
        return Job(next(self._folders), HERE / "workloads.py", *args, plugin=plugin, **options).wait(timeout=1200)

    def _result(self, *args, **options):
        return self._job(*args, **options).facts["result"]

    def _on_and_off(self, *args):
        return {
            "off": lambda: self._result(*args),
            "on": lambda: self._result(*args, plugin=True),
            "control": lambda: self._result(*args),
        }

    def wait(self):
        program = f"{next(self._folders)}-wait"
        subprocess.run(["cc", "-O2", "-pthread", HERE / "wait.c", "-o", program], check=True)
        for threads in "12":
            variants = {
                k: lambda k=k, n=threads: float(subprocess.check_output([program, n, k])) for k in ("on", "bare")
            }
            for kind, values in rounds(9, **variants).items():
                show(f"a wait in C, {threads} thread(s), {kind}", values, "ns")

    def guard(self):
        results = rounds(5, **self._on_and_off("guard", "plain"), wrapper=lambda: self._result("guard", "wrapper"))
        show("Python guard, off", [each[WALL] * 1e9 for each in results["off"]], "ns")
        show_ratios("Python guard", results)

    def _show_pairs(self, what, pairs):
        show(f"{what}: time when off", [off[WALL] * 1e3 for _, off in pairs], "ms")
        for name, index in (("wall", WALL), ("CPU", CPU)):
            show(f"{what}: on/off, {name}", [on[index] / off[index] for on, off in pairs])

    def step(self):
        for tool, pairs in (("otel_torch", 9), ("control", 9), ("torchtel", 3), ("torch.profiler", 3)):
            self._show_pairs(f"MLP step, {tool}", self._result("step", tool, pairs))
        apart = rounds(3, off=lambda: self._result("whole_process_step", "off"), traceml=self._traceml)
        show_ratios("MLP step, wall", apart)
        show_ratios("MLP step, CPU", apart, CPU)

    def hooks(self):
        runs = [self._result("hooks", 1000) for _ in range(3)]
        show("MLP step with a loader, CPU time", [step * 1e6 for step, _ in runs], "µs")
        for part in runs[0][1]:
            show(f"  CPU added, {part}", [shares[part] * 100 for _, shares in runs], "%")

    def threads(self):
        for seconds, depth, ranks, where in (
            (0.001, 0, 0, "OTLP"),
            (0.001, 0, 0, "files"),
            (0.2, 50, 0, "OTLP"),
            (0.02, 0, 2, "OTLP"),
        ):
            options = {"plugin": True, **({"ranks": ranks} if ranks else {}), **(TO_FILES if where == "files" else {})}
            step, early, steady = self._result("threads", seconds, depth, **options)
            show(f"a step, {ranks or 1} process(es), {depth} more frames, to {where}", [step * 1e3], "ms")
            show("  share of a core, in the first 20 s", [early * 100], "%")
            show("  share of a core, steady", [each * 100 for each in steady], "%")

    def no_optimizer(self):
        for name, options, stretches in (("control", {}, 1), ("to files", TO_FILES, 8)):
            for number, share in enumerate(self._result("no_optimizer", 1500, stretches, **options), 1):
                show(f"1,500 batches a second, {name}: threads, until {20 * number} s", [100 * share], "%")

    def learning(self):
        step, probe = self._result("learning", 10**8)
        show("a step with 100 million weights", [step * 1e3], "ms")
        show("  the learning probe's part of that", [100 * probe / step], "%")

    def gpu(self):
        for tool, pairs in (("otel_torch", 9), ("control", 9), ("torch.profiler", 3)):
            self._show_pairs(f"GPU step, {tool}", self._result("gpu_step", tool, pairs, OTEL_TORCH_DEVICE=1))

    def _traceml(self):
        folder = next(self._folders)
        folder.mkdir()
        addresses = ["--aggregator-host=127.0.0.1", "--aggregator-bind-host=127.0.0.1", "--master-addr=127.0.0.1"]
        addresses += [f"--aggregator-port={free_port()}", f"--master-port={free_port()}"]
        command = [
            Path(sys.executable).with_name("traceml"),
            "run",
            "--mode=summary",
            *addresses,
            HERE / "workloads.py",
        ]
        command += ["--args", "whole_process_step", "traceml"]
        output = subprocess.run(command, env=environment(), cwd=folder, capture_output=True, text=True, timeout=600)
        return json.loads(output.stdout.partition("FACT ")[2].splitlines()[0])["result"]

    def ddp(self):
        for tool in ("otel_torch", "control"):
            self._show_pairs(f"DDP step, {tool}", self._result("distributed", "ddp", tool, 15, ranks=2))

    def collective(self):
        # With one rank there is no network, and so far less noise.
        for ranks, tool in itertools.product((1, 2), ("otel_torch", "control")):
            pairs = self._result("distributed", "all_reduce", tool, 21 if ranks == 1 else 7, ranks=ranks)
            show(f"all_reduce, {ranks} rank(s), {tool}: CPU when off", [off[CPU] * 1e6 for _, off in pairs], "µs")
            for name, index in (("wall", WALL), ("CPU", CPU)):
                show(f"  {name} added", [(on[index] - off[index]) * 1e6 for on, off in pairs], "µs")

    def collective_parts(self):
        for cores in ("one", "all"):
            self._show_added(cores, self._result("collective_parts", cores, ranks=1))

    def _show_added(self, cores, parts):
        for part, seconds in parts.items():
            bare = parts["no hooks, asynchronous" if "asynchronous" in part else "no hooks"]
            if seconds is bare:
                show(f"all_reduce on {cores} core(s), {part}", [each * 1e6 for each in seconds], "µs")
            else:
                show(f"  added by {part}", [(on - off) * 1e6 for on, off in zip(seconds, bare, strict=True)], "µs")

    def compile(self):
        def cold(**options):
            return self._result("cold_compile", TORCHINDUCTOR_CACHE_DIR=next(self._folders), **options)

        results = rounds(
            4,
            off=cold,
            on=lambda: cold(plugin=True, OTEL_TORCH_DIR="out"),
            control=cold,
            TORCH_TRACE=lambda: cold(TORCH_TRACE="out"),
        )
        show("cold compile, off", [each[WALL] for each in results["off"]], "s")
        show_ratios("cold compile", results)

    def compile_parts(self):
        for size in ("small", "transformer"):
            both = {"OTEL_TORCH_DIR": "ours", "TORCH_TRACE": "torch", "TORCHINDUCTOR_CACHE_DIR": next(self._folders)}
            job = self._job("compile_parts", size, plugin=True, **both)
            for part, seconds in zip(("in all", "CPU in hooks", "CPU in threads"), job.facts["result"], strict=True):
                show(f"cold compile, {size}, {part}", [seconds * 1e3], "ms")
            for name in ("ours", "torch"):
                show(f"cold compile, {size}, bytes written, {name}", [size_of(job.folder / name) / 1e3], "KB")

    def start(self):
        def python(with_pth):
            venv = next(self._folders)
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
            packages = Path(sysconfig.get_path("purelib", vars={"base": str(venv)}))
            (packages / "checkout.pth").write_text(str(ROOT))
            if with_pth:
                shutil.copy(ROOT / "otel_torch.pth", packages)
            return venv / "bin/python"

        def launch(interpreter, **settings):
            env, began = environment(**settings), time.perf_counter()
            subprocess.run([interpreter, "-c", "pass"], env=env, check=True)
            return (time.perf_counter() - began) * 1e3

        without, installed = python(False), python(True)
        results = rounds(
            200,
            off=lambda: launch(without),
            control=lambda: launch(without),
            unset=lambda: launch(installed),
            set=lambda: launch(installed, OTEL_TORCH_ENABLED=1, OTEL_TORCH_DIR=next(self._folders)),
        )
        for name in ("unset", "set", "control"):
            show(
                f"Python start, {name}: added",
                [a - b for a, b in zip(results[name], results["off"], strict=True)],
                "ms",
            )

    def first_signal(self):
        results = rounds(21, **self._on_and_off("first_signal"), files=lambda: self._result("first_signal", **TO_FILES))
        show("import torch, off", [each[WALL] for each in results["off"]], "s")
        show_ratios("import torch and first signal", results)

    def memory(self):
        off, on = self._result("memory"), self._result("memory", plugin=True)
        for steps, more, less in zip(("100,000", "1,000,000"), on, off, strict=True):
            show(f"memory added after {steps} steps", [more - less], "MB")

    def files(self):
        # Time runs 50 times faster: the step, the metric interval and the span delay alike.
        quick = {"OTEL_METRIC_EXPORT_INTERVAL": 200, "OTEL_BSP_SCHEDULE_DELAY": 20, "OTEL_EXPORTER_OTLP_ENDPOINT": None}
        steps = 2000
        out = self._job("files", steps, 0.02, ranks=2, plugin=True, OTEL_TORCH_DIR="out", **quick).folder / "out"
        # The first 30 exports, of 10 steps each, get more lines than the rest of the day.
        lines = [line for path in out.glob("*.metrics.jsonl") for line in path.read_bytes().splitlines()[30:]]
        metrics = sum(map(len, lines)) / 2 / (steps - 300) * 86400
        traces = size_of(out, "*.traces.jsonl") / 2 / steps * 86400
        show("files per rank and day at one step a second", [(metrics + traces) / 1e6], "MB")
        show("of which metrics", [metrics / 1e6], "MB")
        show("torch.profiler, per step", [self._result("profiler_bytes") / 1e3], "KB")

    def verdict(self):
        def once(world):
            call = Issued(431, "all_reduce", "float32", "[4, 5]")
            waiting = Waiting("0", "default_pg", to_runs(range(world)), call, 120, 900)
            common = {"file": "/job/train.py", "line": 66, "issued": dict.fromkeys("012", call), "waiting": waiting}
            answers = [RankState(0, 120).encode(), *(RankState(r, 120, **common).encode() for r in range(1, world))]
            began = time.perf_counter()
            assert judge([RankState.decode(answer) for answer in answers], world, 120).culprits == [0]
            return (time.perf_counter() - began) * 1e3, len(answers[-1])

        for world in (1024, 4096, 16384):
            show(f"verdict, {world} ranks, with decoding", [once(world)[0] for _ in range(5)], "ms")
        show("one rank's answer, with three groups", [once(16384)[1]], "B")

    def report(self):
        subprocess.run([sys.executable, HERE / "report.py"], check=True)


if __name__ == "__main__":
    known = [name for name in vars(Benchmarks) if not name.startswith("_")]
    if unknown := set(sys.argv[1:]).difference(known):
        sys.exit(f"no benchmark is called {', '.join(unknown)}; there are {', '.join(known)}")
    print(f"median [quartiles]; {os.cpu_count()} cores; Python {sys.version.split()[0]}; torch {version('torch')}")
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Receiver()) as loopback:
        for chosen in sys.argv[1:] or [name for name in known if name != "gpu"]:
            getattr(Benchmarks(scratch + f"/{chosen}", loopback), chosen)()
