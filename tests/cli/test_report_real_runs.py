"""The report on real jobs, recorded by the real plugin."""

import json
import shutil
import sys

import harness
import pytest
from command_line import call, diagnosis, execute, findings
from harness import CASES, free_port, line_of
from stack.servers import Servers
from telemetry import Telemetry

pytestmark = [pytest.mark.serial, pytest.mark.warm]

# Importing torch costs more than all the training, so one pair of ranks records several jobs in turn.
FIVE_JOBS = """
import gc, os, time
import torch, torch._dynamo, torch.distributed as dist
import otel_torch

dist.init_process_group("gloo")
late = dist.get_rank() == 1
root = os.environ["OTEL_TORCH_DIR"]

def slow_backend(graph, inputs):
    time.sleep(0.3)
    return graph.forward

double = torch.compile(lambda x: x * 2, backend=slow_backend, dynamic=False)
double(torch.ones(1))
otel_torch.uninstrument()

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 12
    def __getitem__(self, index):
        time.sleep(0.15 if late and cause == "input" else 0)
        return torch.ones(4, 8)

for cause in ("healthy", "input", "compute", "compile", "gc"):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    gc.collect()
    dist.barrier()
    os.environ.update(OTEL_TORCH_DIR=f"{root}/{cause}", OTEL_TORCH_JOB_ID=cause)
    otel_torch.instrument()
    for step, batch in enumerate(torch.utils.data.DataLoader(Samples(), batch_size=None)):  # LOOP
        loss = model(batch).sum()
        time.sleep(0.17 if late and cause == "compute" else 0.02)
        if late and cause == "gc":
            gc.collect()
        if late and cause == "compile" and step in (3, 6, 9):
            double(torch.ones(step))
        loss.backward()
        optimizer.step()
    otel_torch.uninstrument()
dist.barrier()
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return harness.run(tmp_path_factory.mktemp("jobs"), FIVE_JOBS, ranks=2, warm=True).directory


@pytest.fixture(scope="module")
def at_the_limit(tmp_path_factory):
    return harness.run(tmp_path_factory.mktemp("limit"), CASES / "recompile_limit_eager.py", warm=True).directory


def test_a_healthy_run_is_called_healthy(jobs):
    report = diagnosis(jobs / "healthy")
    assert (report["findings"], report["warnings"]) == ([], [])
    assert report["verdict"].startswith("Healthy: 12 steps on 2 ranks")


@pytest.mark.parametrize("cause", ["input", "compute", "compile", "gc"])
def test_the_top_finding_names_the_straggler_and_its_cause(jobs, cause):
    top, *rest = findings(jobs / cause)
    assert (top["kind"], top["rank"], top["cause"]) == ("straggler", 1, cause)
    assert {found["kind"] for found in rest} == ({"recompile"} if cause == "compile" else set())
    assert cause != "input" or top["line"] == line_of(top["file"], "LOOP")
    if cause in ("input", "compute"):
        assert top["seconds"] == pytest.approx(11 * 0.15, rel=0.3)


def test_the_recompile_limit_comes_before_the_recompiles_that_led_to_it(at_the_limit):
    limit, recompiles = findings(at_the_limit)
    assert (limit["kind"], limit["function"]) == ("recompile_limit", "attend")
    assert limit["file"] == str(CASES / "recompile_limit_eager.py")
    assert (recompiles["kind"], recompiles["count"]) == ("recompile", 7)
    assert "`mask` is a closure" in limit["advice"]


def test_a_slow_wait_is_found_at_the_line_that_waited(run):
    script = """
    import threading, torch
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
    other = store.clone()
    for key, seconds in (("short", 1.1), ("long", 1.6)):
        threading.Timer(seconds, other.set, (key, "")).start()
        if key == "short":
            store.wait([key])  # SHORT
        else:
            store.wait([key])  # LONG
    """
    job = run(script)
    waits = job.telemetry.named("wait TCPStore__wait")
    assert [span["code.line.number"] for span in waits] == [job.line("SHORT"), job.line("LONG")]
    (found,) = findings(job.directory)
    assert (found["kind"], found["count"]) == ("slow_wait", 2)
    assert (found["file"], found["line"]) == (str(job.script), job.line("LONG"))


def test_run_under_torchrun_blames_the_rank_that_ran_out_of_data(tmp_path):
    script = CASES / "uneven_inputs.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    result = execute("run", "--dir", tmp_path, "--", *torchrun, f"--master-port={free_port()}", script)
    assert result.returncode == 0, result.stderr
    report = diagnosis(tmp_path)
    top = report["findings"][0]
    assert (top["kind"], top["cause"], top["rank"]) == ("stall", "missing_ranks", 1)
    assert (top["file"], top["line"]) == (str(script), line_of(script, "CULPRIT"))
    assert f"{script.name}:{line_of(script, 'RANK 0 WAITS')}" in top["evidence"]
    assert report["verdict"] in result.stdout
    assert len(report["jobs"]) == 1


def test_a_rank_that_compiles_past_the_timeout_is_the_top_finding(run):
    stall, *rest = findings(run(CASES / "rank_compiling.py", ranks=2, messages=None).directory)
    assert (stall["kind"], stall["cause"], stall["rank"]) == ("stall", "compiling", 1)
    assert stall["seconds"] >= 9
    assert [(found["kind"], found["rank"]) for found in rest if found["kind"] != "slow_wait"] == [("recompile", 1)]


def test_the_demo_shows_a_slow_line_and_a_recompile_and_their_cures_work(tmp_path):
    script = harness.ROOT / "examples" / "train.py"

    def found(folder, change="", **settings):
        code = f"import sys\nsys.path[0] = {str(script.parent)!r}\nimport train\n{change}\ntrain.main('aot_eager')"
        return findings(harness.run(tmp_path / folder, code, **settings).directory)

    recompile, slow = sorted(found("before"), key=lambda finding: finding["kind"])
    lines = ["", *script.read_text().splitlines()]
    assert (slow["kind"], slow["file"]) == ("slow_steps", str(script))
    assert "time.sleep(" in lines[slow["line"]]
    assert slow["summary"].startswith("Every 10th step takes ")
    assert slow["advice"].startswith("Log less often, as in every 100th step")
    assert (recompile["kind"], recompile["file"]) == ("recompile", str(script))
    assert "def forward(" in lines[recompile["line"]]
    assert recompile["summary"].startswith("1 shape change of `features` in `Classifier.forward` caused 1 recompile")
    assert recompile["after_warmup"] == 1
    assert found("after", "train.LOG_EVERY = 100", **recompile["fix"]["env"]) == []


@pytest.mark.stack
def test_the_collectors_file_exporter_gives_the_same_report(jobs, at_the_limit, tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "collected.json"
    shutil.copytree(jobs, ours)
    shutil.copytree(at_the_limit, ours / "limit")
    pipelines = {signal: {"exporters": ["file"]} for signal in ("traces", "metrics")}
    pipelines["traces"]["exporters"].append("forward/files")
    pipelines["metrics"]["exporters"].append("prometheus")
    config = {
        "exporters": {"file": {"path": str(theirs), "flush_interval": "100ms"}},
        "service": {"pipelines": pipelines},
    }
    (tmp_path / "file.yaml").write_text(json.dumps(config))
    lines = sum(path.read_text().count("\n") for path in ours.rglob("*.jsonl"))
    with Servers(tmp_path) as servers:
        servers.start_collector(tmp_path / "file.yaml")
        assert call("send", ours, "--endpoint", servers.otlp_grpc, "--protocol", "grpc").returncode == 0
        harness.eventually(lambda: theirs.read_text().count("\n") == lines)
    assert diagnosis(theirs) == diagnosis(ours)
    assert len(diagnosis(theirs)["jobs"]) == 7


@pytest.mark.stack
def test_a_sent_run_opens_in_jaeger(at_the_limit, stack):
    recorded = Telemetry.from_folder(at_the_limit).spans
    result = call("send", at_the_limit, "--endpoint", stack.otlp_http)
    assert result.stdout.startswith(f"Sent {len(recorded)} spans to {stack.otlp_http}/v1/traces and ")

    def in_jaeger():
        return {span["spanID"] for trace in stack.traces(recorded[0]["service.name"]) for span in trace["spans"]}

    harness.eventually(lambda: in_jaeger() >= {span.id for span in recorded})
    wrong_port = call("send", at_the_limit, "--endpoint", stack.jaeger)
    assert (wrong_port.returncode, "Sent" in wrong_port.stdout) == (1, False)
