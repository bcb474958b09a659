"""One job on two hosts, which are network namespaces of the test's own, joined by a cable and to nothing else."""

import contextlib
import re
import shutil
import subprocess

import pytest
from telemetry import Telemetry

pytestmark = pytest.mark.scenario

ADDRESSES = ("10.77.0.1", "10.77.0.2")
SCRIPT = f"""
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo", init_method="tcp://{ADDRESSES[0]}:29500", rank=int(sys.argv[1]), world_size=2)
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
for _ in range(3):
    dist.all_reduce(total := torch.ones(1))
    optimizer.step()
fact(total=total.item())
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def hosts():
    """For each host, the words that run a command on it. A host lasts as long as its first process."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("needs unshare, nsenter and ip")
    with contextlib.ExitStack() as stack:
        keeper = ["unshare", "--net", "--uts", "sh", "-c", "echo ready; read line"]
        keepers = [
            stack.enter_context(subprocess.Popen(keeper, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            for _ in ADDRESSES
        ]
        if not all(each.stdout.readline() for each in keepers):
            pytest.skip("this machine does not allow network namespaces")
        prefixes = [["nsenter", f"--target={each.pid}", "--net", "--uts"] for each in keepers]
        cable = f"ip link add cable type veth peer name cable netns {keepers[1].pid}"
        if subprocess.run([*prefixes[0], *cable.split()]).returncode:
            pytest.skip("this machine does not allow a veth pair")
        for number, (prefix, address) in enumerate(zip(prefixes, ADDRESSES, strict=True), 1):
            up = f"ip address add {address}/24 dev cable && ip link set cable up && ip link set lo up"
            subprocess.run([*prefix, "sh", "-c", f"{up} && hostname ip-10-77-{number}-{number + 20}"], check=True)
        yield prefixes


POD = {"KUBERNETES_SERVICE_HOST": "set", "WORLD_SIZE": 2}
SBATCH = {"SLURM_JOB_ID": 77, "ENVIRONMENT": "BATCH", "SLURM_PROCID": 0, "SLURM_NTASKS": 2}
# Each host's variables, and how the job's id begins.
LAUNCHERS = {
    "hostNetwork": ([{**POD, "HOSTNAME": None, "RANK": rank} for rank in (0, 1)], ""),
    "JobSet": ([{**POD, "HOSTNAME": f"set-workers-{n}-0", "JOB_COMPLETION_INDEX": 0} for n in (0, 1)], "set-workers-"),
    "JobSet with a leader": (
        [{**POD, "HOSTNAME": f"set-{part}-0-0", "JOB_COMPLETION_INDEX": 0} for part in ("leader", "workers")],
        "set-(leader|workers)-",
    ),
    "mpirun in sbatch": (
        [
            {**SBATCH, "PMI_RANK": rank, "PMI_SIZE": 2, "MPI_LOCALRANKID": 0, "SLURM_STEP_ID": step}
            for rank, step in enumerate((None, 0))
        ],
        "77-",
    ),
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_both_hosts_have_one_id_their_own_rank_and_one_trace_for_each_step(start, hosts, launcher, tmp_path):
    variables, beginning = LAUNCHERS[launcher]
    shared = {"OTEL_TORCH_DIR": tmp_path / "both", "GLOO_SOCKET_IFNAME": "cable"}
    jobs = [start(SCRIPT, rank, prefix=hosts[rank], **shared, **variables[rank]) for rank in (0, 1)]
    assert [job.wait().facts for job in jobs] == [{"total": 2}] * 2
    steps = Telemetry.from_folder(tmp_path / "both").named("step")
    assert {(step.rank, step["host.name"]) for step in steps} == {(0, "ip-10-77-1-21"), (1, "ip-10-77-2-22")}
    (job_id,) = {step["pytorch.job.id"] for step in steps}
    assert re.fullmatch(f"{beginning}[0-9a-f]{{{8 if beginning else 16}}}", job_id)
    assert (len(steps), len({step.trace for step in steps})) == (6, 3)
