"""Job and rank, from what each launcher puts in the environment."""

import pytest

from otel_torch._identity import Identity, as_rank, detect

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
