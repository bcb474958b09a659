"""Which job this process belongs to, and as which rank: pure functions of what launchers leave behind."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from otel_torch import _names as names
from otel_torch._text import Attributes, clean_attributes

RANKS_PER_TRACE = 16

# Rank, world size and local rank, as each launcher spells them. torchrun inside srun sets both; it wins.
RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("JOB_COMPLETION_INDEX", "WORLD_SIZE", "LOCAL_RANK"),
)


@dataclass(frozen=True)
class Identity:
    role: str  # main, rank, launcher or worker
    name: str | None = None  # What the user or the launcher calls the job.
    name_repeats: bool = False  # Whether the launcher gives the same name to every run of the job.
    run: str | None = None  # Differs between any two runs. None until the ranks have agreed on it.
    attempt: int = 0
    rank: int | None = None
    local_rank: int | None = None
    world_size: int | None = None

    @property
    def job_id(self) -> str | None:
        if self.name and self.name_repeats and self.run:
            return f"{self.name}-{self.run[:8]}"
        return self.name or self.run

    def attributes(self) -> Attributes:
        return clean_attributes(
            {
                names.JOB_ID: self.job_id,
                names.JOB_ATTEMPT: self.attempt,
                names.RANK: self.rank,
                names.LOCAL_RANK: self.local_rank,
                names.WORLD_SIZE: self.world_size,
            }
        )

    def step_ids(self, step: int, fallback: str) -> tuple[int, int]:
        """The trace id, equal on up to 16 ranks with no communication, and this rank's span id.

        `fallback` stands in for the job while nothing is known that its ranks share.
        """
        shared = self.role == "rank" and self.job_id is not None
        job = f"{self.name}/{self.run}/{self.attempt}/{step}" if shared else f"{fallback}/{step}"
        rank = self.rank or 0
        return int(_digest(f"{job}/{rank // RANKS_PER_TRACE}"), 16), int(_digest(f"{job}#{rank}")[:16], 16)


def detect(environ: Mapping[str, str], role: str, job_id: str | None, host: str, nonce: str) -> Identity:
    """`role` is launcher, worker or main. Only a main process may believe the rank variables it sees."""
    name, name_repeats = (job_id, False) if job_id else _launchers_name(environ, host)
    attempt = _number(environ, "SLURM_RESTART_COUNT") or 0
    if (restarts := _number(environ, "TORCHELASTIC_RESTART_COUNT")) is not None:
        # torchrun counts from 0 again after Slurm has requeued the job.
        attempt = 1000 * attempt + restarts
    identity = Identity(role, name, name_repeats, _torchrun_run(environ, host), attempt)
    if role != "main":
        return identity
    rank, world_size, local_rank = _ranks(environ)
    if rank is None:
        return replace(identity, run=nonce)
    run = identity.run or (nonce if world_size == 1 else None)
    return replace(identity, role="rank", run=run, rank=rank, local_rank=local_rank, world_size=world_size)


def as_rank(identity: Identity, rank: int, world_size: int, environ: Mapping[str, str]) -> Identity:
    """The identity of a process that has just told `init_process_group` its rank."""
    if identity.role == "rank" and (identity.rank, identity.world_size) == (rank, world_size):
        return identity
    local_rank = _number(environ, "LOCAL_RANK")
    # A main process made up its run alone. The other ranks cannot know it.
    run = None if identity.role == "main" and world_size > 1 else identity.run
    return replace(identity, role="rank", run=run, rank=rank, local_rank=local_rank, world_size=world_size)


def _ranks(environ: Mapping[str, str]) -> tuple[int | None, int | None, int | None]:
    # sbatch gives the batch script itself SLURM_PROCID=0. Only a step's tasks are ranks.
    batch_script = environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in environ
    for variables in RANK_VARIABLES:
        rank, world_size, local_rank = (_number(environ, variable) for variable in variables)
        if rank is not None and not (batch_script and variables[0] == "SLURM_PROCID"):
            return rank, world_size, local_rank
    return None, None, None


def _launchers_name(environ: Mapping[str, str], host: str) -> tuple[str | None, bool]:
    # Under static rendezvous the run id is the string "none".
    if environ.get("TORCHELASTIC_RUN_ID", "none") not in ("", "none"):
        return environ["TORCHELASTIC_RUN_ID"], False
    if job := environ.get("SLURM_JOB_ID"):
        step = environ.get("SLURM_STEP_ID")
        # One allocation may hold many runs, and only srun numbers them.
        return (f"{job}.{step}", False) if step else (job, True)
    if job := environ.get("RAY_JOB_ID"):
        return f"ray-{job}", True
    if "KUBERNETES_SERVICE_HOST" in environ:
        # The pods of a PyTorchJob, an indexed Job, a JobSet and a StatefulSet end in their index.
        pod = re.fullmatch(r"(.+?)(-master|-worker)?-\d+", environ.get("HOSTNAME", host))
        if pod:
            return pod[1], True
    return None, False


def _torchrun_run(environ: Mapping[str, str], host: str) -> str | None:
    """On a single node all ranks share torchrun's log folder, which has a random name."""
    folder, found, _ = environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition(f"{os.sep}attempt_")
    single_node = "WORLD_SIZE" in environ and environ.get("LOCAL_WORLD_SIZE") == environ["WORLD_SIZE"]
    return _digest(f"{host}{folder}")[:16] if found and single_node else None


def _number(environ: Mapping[str, str], name: str) -> int | None:
    value = environ.get(name, "").strip()
    return int(value) if re.fullmatch(r"[0-9]{1,9}", value) else None


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=16).hexdigest()
