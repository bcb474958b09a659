"""What a running job is doing now, from the command line and from a notebook."""

import json
import signal
import subprocess
import sys
import time

import pytest
from command_line import call, diagnosis, environment
from harness import eventually

pytestmark = pytest.mark.scenario

JOB = """
import os, time
import torch, torch.distributed as dist
def wait_for(name):
    while not os.path.exists(name): time.sleep(0.05)  # WAITS
dist.init_process_group("gloo")
wait_for("train")
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
class Stuck(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield time.sleep(600)  # LOADS
for _ in range(30):
    optimizer.step()
    time.sleep(0.05)
if dist.get_rank() == 1:
    list(torch.utils.data.DataLoader(Stuck()))
dist.barrier()  # BARRIER
"""


def groups(folder):
    result = call("status", folder, "--json") if folder.exists() else None
    jobs = json.loads(result.stdout)["jobs"] if result else []
    return [(g["ranks"], g["state"], g["steps"], g["activity"], g["line"]) for job in jobs for g in job["groups"]]


def test_status_follows_a_job_from_its_start_to_its_death(start):
    job = start(JOB, ranks=3)
    eventually(lambda: groups(job.directory) == [([0, 1, 2], "running", [0, 0], "python", job.line("WAITS"))])
    report = diagnosis(job.directory)
    assert ([each["outcome"] for each in report["jobs"]], report["findings"], report["warnings"]) == (
        ["running"],
        [],
        [],
    )

    (job.folder / "train").touch()
    loading = ([1], "running", [30, 30], "dataloader", job.line("LOADS"))
    eventually(
        lambda: groups(job.directory) == [loading, ([0, 2], "running", [30, 30], "collective", job.line("BARRIER"))]
    )
    rates = [rank["rate"] for rank in json.loads(call("status", job.directory, "--json").stdout)["jobs"][0]["ranks"]]
    assert all(5 < rate <= 20 for rate in rates)
    _, odd, rest = call("status", job.directory).stdout.splitlines()
    assert odd.startswith("   rank 1: step 30, ")
    assert odd.endswith(f"waiting for input at {job.script}:{job.line('LOADS')} in __iter__")
    assert rest.startswith("   ranks 0, 2: ")

    blocked = "import sys; sys.modules.update(torch=None, opentelemetry=None); from otel_torch.cli import main; main()"
    command = [sys.executable, "-c", blocked, "status", job.directory, "--watch", "--json"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True) as watcher:
        assert [len(json.loads(watcher.stdout.readline())["jobs"]) for _ in range(2)] == [1, 1]
        watcher.kill()

    for process in job.processes:
        process.send_signal(signal.SIGSTOP)
    job.kill()
    assert {group[1] for group in groups(job.directory)} == {"dead"}
    assert diagnosis(job.directory)["jobs"][0]["outcome"] == "killed"


def test_an_empty_folder_and_a_missing_one(tmp_path):
    assert call("status", tmp_path).stdout.startswith("No job is running")
    result = call("status", tmp_path / "typo")
    assert (result.returncode, "is not a folder" in result.stderr) == (2, True)


def test_in_a_notebook_a_finding_names_its_cell_and_the_report_is_shown_inline(tmp_path):
    from jupyter_client.manager import KernelManager

    cells = [
        "import time, torch, otel_torch\noptimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])",
        "def upload():\n    time.sleep(0.5)",
        *["for step in range(30):\n    optimizer.step()\n    time.sleep(0.02)\n    step % 10 == 5 and upload()"] * 2,
        "otel_torch.show()",
    ]
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"), connection_file=str(tmp_path / "kernel.json"))
    settings = {"OTEL_TORCH_ENABLED": 1, "OTEL_TORCH_DIR": tmp_path / "telemetry", "IPYTHONDIR": tmp_path / "ipython"}
    manager.start_kernel(env=environment(**settings), cwd=tmp_path)
    outputs, client = [], manager.blocking_client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        for cell in cells:
            reply = client.execute_interactive(cell, timeout=120, output_hook=outputs.append)
            assert reply["content"]["status"] == "ok", reply["content"]
            time.sleep(1.5)  # The user thinks, which is no slow step.
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    (shown,) = [
        each["content"]["data"]
        for each in outputs
        if each["msg_type"] == "execute_result" and "text/html" in each["content"]["data"]
    ]
    assert shown["text/plain"].startswith("1 finding: Every 10th step takes")
    assert "at Cell In[2]:2" in shown["text/plain"]
    assert shown["text/html"].startswith("<iframe") and "Cell In[2]" in shown["text/html"]
