"""Checkpoints as spans."""

import pytest
from harness import run as run_in

SCRIPT = """
from safetensors.torch import load_file, save_file  # This is what imports torch.
import io, os, pickle, time
import torch, torch.distributed.checkpoint as dcp
from torch import load, save

state = {"weight": torch.ones(1_000_000)}  # Far more than the modules that a first load reads.
torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
time.sleep(0.3)
save(state, "plain.pt")  # SAVE
load("plain.pt")  # LOAD
save(state, "old.pt", _use_new_zipfile_serialization=False)  # OLD
save(state, io.BytesIO())  # MEMORY
save_file(state, "model.safetensors")  # SAFE
dcp.save(state, checkpoint_id="sharded")  # DCP SAVE
dcp.load(state, checkpoint_id="sharded")  # DCP LOAD
dcp.async_save(state, checkpoint_id="later").result()
try:
    save(state, "no-such-folder/x.pt")
except RuntimeError:
    pass
from safetensors import torch as safe
safe.load_file("model.safetensors")  # SAFE LOAD

pickle.loads(pickle.dumps(state))
class Files(torch.utils.data.Dataset):
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return load("plain.pt")
list(torch.utils.data.DataLoader(Files()))
list(torch.utils.data.DataLoader(Files(), num_workers=1, multiprocessing_context="fork"))
import otel_torch
fact(leases=len(otel_torch._runtime.current._hub.activity.leases), size=os.path.getsize("plain.pt"))
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return run_in(tmp_path_factory.mktemp("checkpoints"), SCRIPT, PYTHONWARNINGS="ignore")


def checkpoints(job):
    return [span for span in job.telemetry.spans if span.name.startswith("checkpoint")]


@pytest.mark.parametrize(
    ("marker", "operation", "api"),
    [
        ("SAVE", "save", "torch.save"),
        ("LOAD", "load", "torch.load"),
        ("OLD", "save", "torch.save"),
        ("MEMORY", "save", "torch.save"),
        ("SAFE", "save", "safetensors"),
        ("SAFE LOAD", "load", "safetensors"),
        ("DCP SAVE", "save", "torch.distributed.checkpoint.save"),
        ("DCP LOAD", "load", "torch.distributed.checkpoint.load"),
    ],
)
def test_each_way_gives_one_span_with_its_size_and_line(job, marker, operation, api):
    (span,) = [
        span
        for span in checkpoints(job)
        if span.get("code.line.number") == job.line(marker) and span["code.file.path"] == str(job.script)
    ]
    assert (span.name, span["pytorch.checkpoint.api"], span["pytorch.step.number"]) == (
        f"checkpoint {operation}",
        api,
        1,
    )
    assert span["pytorch.checkpoint.bytes"] == pytest.approx(job.facts["size"], rel=0.3)


def test_pickling_and_a_dataset_are_no_checkpoints_and_a_failed_save_holds_no_lease(job):
    assert (len(checkpoints(job)), job.facts["leases"]) == (10, 0)


def test_a_save_in_the_background_is_a_span_that_costs_the_training_nothing(job):
    assert [span.name for span in checkpoints(job) if span.get("pytorch.checkpoint.background")] == ["checkpoint save"]
    assert job.telemetry.total("pytorch.checkpoint.duration") == 9
