"""Job and rank, from what each launcher puts in the environment."""

import pytest

from otel_torch._settings.identity import Identity, as_rank, detect

TORCHRUN = {"RANK": "3", "LOCAL_RANK": "1", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}
SLURM = {"SLURM_JOB_ID": "77", "SLURM_STEP_ID": "2", "SLURM_PROCID": "5", "SLURM_NTASKS": "8", "SLURM_LOCALID": "1"}
KUBERNETES = {"KUBERNETES_SERVICE_HOST": "set", "WORLD_SIZE": "4"}


def of(environ, role="main", job_id=None):
    return detect(environ, role, job_id, "node", "nonce")


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, ("nonce", None, None, None)),
        (TORCHRUN, (None, 3, 1, 4)),
        ({**TORCHRUN, "TORCHELASTIC_RUN_ID": "abc"}, ("abc", 3, 1, 4)),
        (SLURM, ("77.2", 5, 1, 8)),
        ({**SLURM, **TORCHRUN}, ("77.2", 3, 1, 4)),
        (
            {"SLURM_JOB_ID": "77", "SLURM_PROCID": "0", "SLURM_NTASKS": "8", "ENVIRONMENT": "BATCH"},
            ("77-nonce", None, None, None),
        ),
        ({**KUBERNETES, "HOSTNAME": "llama-worker-2", "RANK": "3"}, ("llama", 3, None, 4)),
        ({**KUBERNETES, "HOSTNAME": "llama-2", "JOB_COMPLETION_INDEX": "2"}, ("llama", 2, None, 4)),
        ({"RAY_JOB_ID": "01000000", "RANK": "0", "WORLD_SIZE": "2"}, ("ray-01000000", 0, None, 2)),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, (None, 1, None, 2)),
        ({**SLURM, "PMI_RANK": "5", "PMI_SIZE": "8"}, ("77.2", 5, 1, 8)),
        ({**SLURM, "PMI_RANK": "11", "PMI_SIZE": "16", "MPI_LOCALRANKID": "3"}, ("77", 11, 3, 16)),
        ({**KUBERNETES, "HOSTNAME": "llama-3-2", "JOB_COMPLETION_INDEX": "2"}, ("llama-3", 2, None, 4)),
        ({**KUBERNETES, "HOSTNAME": "llama-1", "RANK": "1"}, ("llama", 1, None, 4)),
        ({"RANK": "-1", "LOCAL_RANK": "-1"}, ("nonce", None, None, None)),
    ],
)
def test_launchers(environ, expected):
    identity = of(environ)
    assert (identity.job_id, identity.rank, identity.local_rank, identity.world_size) == expected


@pytest.mark.parametrize("role", ["launcher", "worker"])
def test_launchers_and_workers_do_not_believe_inherited_ranks(role):
    assert of(SLURM, role).attributes() == {"pytorch.job.id": "77.2", "pytorch.job.attempt": 0}


def test_the_users_id_wins():
    assert of(SLURM, job_id="mine").job_id == "mine"


def test_restarts_and_requeues_are_new_attempts():
    counts = [{"SLURM_RESTART_COUNT": str(s), "TORCHELASTIC_RESTART_COUNT": str(t)} for s in (0, 1) for t in (0, 1)]
    assert [of(environ).attempt for environ in counts] == [0, 1, 1000, 1001]


def test_one_nodes_ranks_share_an_id_that_survives_a_restart_but_not_a_new_run():
    def job_id(path):
        return of({**TORCHRUN, "LOCAL_WORLD_SIZE": "4", "TORCHELASTIC_ERROR_FILE": f"/logs/{path}/error.json"}).job_id

    assert job_id("none_a/attempt_0/0") == job_id("none_a/attempt_1/3") != job_id("none_b/attempt_0/0")


def test_a_process_that_turns_out_to_be_a_rank_gives_up_the_id_that_it_made_alone():
    assert as_rank(of({}), 1, 2, {}).job_id is None
    assert as_rank(of({}), 0, 1, {}).job_id == "nonce"


def test_a_step_has_one_trace_per_16_ranks_and_one_span_per_rank():
    def ids(rank, step=7, attempt=0, run="run"):
        return Identity("rank", "job", run=run, attempt=attempt, rank=rank, world_size=64).step_ids(step, f"own{rank}")

    assert [len({ids(rank)[0] for rank in ranks}) for ranks in (range(16), range(17), range(64))] == [1, 2, 4]
    assert len({ids(rank)[1] for rank in range(64)}) == 64
    assert len({ids(0)[0], ids(0, step=8)[0], ids(0, attempt=1)[0], ids(0, run="again")[0]}) == 4


def pod(hostname, **variables):
    return {**KUBERNETES, "HOSTNAME": hostname, **{name: str(value) for name, value in variables.items()}}


def under_mpirun(rank, step, prefix):
    """mpirun starts the first node's ranks itself, and one daemon on each other node through srun."""
    slurm = {"SLURM_JOB_ID": "77", "ENVIRONMENT": "BATCH", "SLURM_PROCID": "0", "SLURM_NTASKS": "1"}
    numbers = {
        "OMPI": {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": 2},
        "PMI": {"PMI_RANK": rank, "PMI_SIZE": 2, "MPI_LOCALRANKID": 0},
    }[prefix]
    return {**slurm, **({"SLURM_STEP_ID": "0"} if step else {}), **{k: str(v) for k, v in numbers.items()}}


# Two ranks' variables, and what each rank calls the job before they have spoken.
JOBS = {
    "hostNetwork": ([pod("ip-10-0-1-23", RANK=0), pod("ip-10-0-2-45", RANK=1)], [None, None]),
    "hostNetwork with a master": (
        [pod(f"gpu-{n}", RANK=rank, MASTER_ADDR="llama-master-0.llama.svc") for rank, n in enumerate((17, 4))],
        ["llama", "llama"],
    ),
    "a node named as a pod by chance": ([pod("gpu-0", RANK=0), pod("cpu-9", RANK=1)], ["gpu", None]),
    "JobSet": ([pod(f"set-workers-{n}-0", JOB_COMPLETION_INDEX=0) for n in (0, 1)], ["set-workers"] * 2),
    "JobSet with a leader": (
        [pod(f"set-{part}-0-0", JOB_COMPLETION_INDEX=0) for part in ("leader", "workers")],
        ["set-leader", "set-workers"],
    ),
    "a manifest's --rdzv-id": ([pod("x", RANK=n, TORCHELASTIC_RUN_ID=123) for n in (0, 1)], ["123", "123"]),
    "Open MPI in sbatch": ([under_mpirun(n, step=n, prefix="OMPI") for n in (0, 1)], ["77", "77"]),
    "MPICH in sbatch": ([under_mpirun(n, step=True, prefix="PMI") for n in (0, 1)], ["77", "77"]),
    "a world of one by mistake": ([{"RANK": "0", "WORLD_SIZE": "1"}] * 2, [None, None]),
}


@pytest.mark.parametrize("kind", JOBS)
@pytest.mark.parametrize("winner", [0, 1])
def test_all_ranks_agree_on_one_id_which_the_next_run_does_not_get(kind, winner):
    environs, early_names = JOBS[kind]
    ranks = [as_rank(of(environ), rank, 2, environ) for rank, environ in enumerate(environs)]
    assert [(each.name, each.run) for each in ranks] == [(name, None) for name in early_names]
    first, second = ({each.agreeing(ranks[winner].proposal(run)).job_id for each in ranks} for run in "ab")
    assert (len(first), len(second), len(first | second)) == (1, 1, 2)


def test_no_pod_claims_a_rank_that_is_only_its_place_in_one_job_of_a_jobset():
    assert [of(pod(f"set-workers-{job}-1", JOB_COMPLETION_INDEX=1)).rank for job in (0, 1)] == [1, None]


def test_the_users_id_survives_the_agreement():
    mine = of(TORCHRUN, job_id="mine").agreeing(of(SLURM).proposal("run"))
    assert (mine.job_id, mine.run) == ("mine", "run")
