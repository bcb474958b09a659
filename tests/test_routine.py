"""The steps of a fast job, most of which only C sees."""

import pytest
from harness import run as run_in

pytestmark = pytest.mark.warm

FAST = """
import sys, torch, otel_torch
from torch.utils.data import DataLoader, TensorDataset
from otel_torch import _runtime
from otel_torch._probes.dataloader.probe import DataLoaderProbe
from otel_torch._probes.learning.probe import LearningProbe
from otel_torch._probes.steps import StepProbe

watched = {f.__code__: 0 for f in (StepProbe._updated, LearningProbe._before_backward, DataLoaderProbe._fetched)}
def count(frame, event, argument):
    if event == "call" and frame.f_code in watched:
        watched[frame.f_code] += 1

kind = getattr(torch, sys.argv[1])
weight = torch.ones(1, dtype=kind, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=1e-3)
loader = DataLoader(TensorDataset(torch.ones(4 * 299 + 3, 1, dtype=kind)), 4)
losses = []
for epoch in range(10):
    sys.setprofile(count if epoch == 9 else None)
    for (batch,) in loader:
        loss = (weight * batch).mean().square() + len(losses) % 7
        losses.append(loss.item())
        optimizer.zero_grad(), loss.backward(), optimizer.step()
sys.setprofile(None)
fact(loss=sum(losses[-16:]) / 16, in_python=list(watched.values()))
"""


@pytest.fixture(scope="module", params=["float32", "float64", "bfloat16"])
def fast(request, tmp_path_factory):
    return request.param, run_in(tmp_path_factory.mktemp("fast"), FAST, request.param)


def test_each_step_batch_and_sample_counts_once_and_the_loss_is_the_jobs(fast):
    _, job = fast
    assert job.telemetry.total("pytorch.step.duration") == job.telemetry.total("pytorch.dataloader.duration") == 3000
    assert job.telemetry.total("pytorch.samples") == 10 * (4 * 299 + 3)
    assert job.telemetry.total("pytorch.loss") == pytest.approx(job.facts["loss"], rel=1e-9)


def test_python_sees_few_of_them(fast):
    kind, job = fast
    updates, passes, batches = job.facts["in_python"]
    assert 0 < batches < 150
    assert updates < 150
    assert passes == 300 if kind == "bfloat16" else 0 < passes < 150


@pytest.mark.parametrize("bad", ["loss * float('nan')", "torch.stack([loss, loss / 0])[1]"], ids=["plain", "a view"])
def test_the_first_bad_loss_among_routine_ones_has_its_step(run, bad):
    script = f"""
    import torch
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1e-5)
    for step in range(1, 2030):
        loss = weight.square().sum()
        if step >= 2003:
            loss = {bad}
        optimizer.zero_grad(), loss.backward(), optimizer.step()
    """
    (sign,) = run(script, messages=1).telemetry.named("not learning")
    assert sign["pytorch.step.number"] == 2003


def test_an_evaluation_and_a_slow_batch_among_routine_ones_are_seen(run):
    script = """
    import time, torch
    from torch.utils.data import DataLoader

    class Numbers(torch.utils.data.Dataset):
        def __len__(self):
            return 1000
        def __getitem__(self, index):
            time.sleep(0.3 * (index == 650))
            return torch.ones(1)

    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1e-5)
    for number, batch in enumerate(DataLoader(Numbers())):  # fetches
        optimizer.zero_grad(), (weight * batch).sum().backward(), optimizer.step()
        if number == 820:
            for _ in DataLoader(range(40)):
                time.sleep(0.01)
    """
    job = run(script)
    longest = max(job.telemetry.named("dataloader"), key=lambda span: span.seconds)
    assert (longest.seconds >= 0.3, longest["code.line.number"]) == (True, job.line("fetches"))
    assert job.telemetry.parent(longest)["pytorch.step.number"] == 651
    assert sum(span.get("pytorch.profile.evaluation") or 0 for span in job.telemetry.named("profile")) >= 0.39
    assert job.telemetry.total("pytorch.samples") == 1000
