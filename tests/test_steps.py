"""Steps, startup, data loading and garbage collection."""

import time

import pytest
from harness import run as run_in

from otel_torch._probes.steps import StepCounter
from otel_torch._schema import names

TRAINING = """
import gc, time
import torch
from torch.utils.data import DataLoader

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 60
    def __getitem__(self, index):
        time.sleep({2: 0.02, 32: 0.6}.get(index, 0))
        return torch.ones(5 if index == 44 else 3)

class Child(torch.optim.SGD):
    def step(self):
        return super().step()

weight = torch.ones(1, requires_grad=True)
first, second = torch.optim.SGD([weight]), Child([weight])
model = torch.compile(lambda x: x.sum(), backend="eager", dynamic=False)
for number, batch in enumerate(DataLoader(Slow(), batch_size=None), 1):
    model(batch)
    if number == 4:
        time.sleep(1.2)
        gc.collect()
    second.step()
    first.step()
model(torch.ones(7))
"""


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    launched = time.time()
    return launched, run_in(tmp_path_factory.mktemp("training"), TRAINING, OTEL_TORCH_STEP_INTERVAL=25).telemetry


def test_each_step_counts_once_with_two_optimizers_and_a_subclass(training):
    assert training[1].total("pytorch.step.duration") == 60
    assert training[1].total("pytorch.dataloader.duration") == 60


def test_a_compiled_subclass_that_calls_super_counts_once(run):
    script = """
    import torch
    class Child(torch.optim.SGD):
        def step(self):
            return super().step()
    weight = torch.ones(1, requires_grad=True)
    weight.sum().backward()
    torch.optim.SGD([weight])  # This gives the parent class hooks of its own.
    update = torch.compile(Child([weight]).step, backend="eager")
    for _ in range(4):
        update()
    """
    assert run(script).telemetry.total("pytorch.step.duration") == 4


@pytest.mark.warm
@pytest.mark.parametrize(
    ("loop", "steps"),
    [
        ("for _ in range(3000): first.step()", 3000),
        ("for each in [first] * 500 + [second] * 500: each.step()", 1000),
        ("for each in [first] * 500 + [second, first] * 500: each.step()", 1000),
        ("for each in [child] * 500 + [first] * 500: each.step()", 1000),
        ("for _ in range(500): torch.optim.SGD([weight]).step()", 500),
        ("for _ in range(500): threads.submit(first.step).result()", 500),
    ],
)
def test_a_burst_of_brief_steps_is_counted_exactly(run, loop, steps):
    script = f"""
    import concurrent.futures, torch
    class Child(torch.optim.SGD):
        def step(self):
            return super().step()
    weight = torch.ones(1, requires_grad=True)
    first, second, child = torch.optim.SGD([weight]), torch.optim.SGD([weight]), Child([weight])
    threads = concurrent.futures.ThreadPoolExecutor(2)
    {loop}
    """
    telemetry = run(script, OTEL_TORCH_STEP_INTERVAL=100).telemetry
    assert telemetry.total("pytorch.step.duration") == steps
    assert set(range(100, steps + 1, 100)) <= {span["pytorch.step.number"] for span in telemetry.named("step")}


@pytest.mark.warm
@pytest.mark.parametrize(
    ("choose", "steps"),
    [
        ("optimizer.param_groups = [groups[index]]", 300),
        ("groups[0]['params'] = [weights[index]]", 300),
        ("optimizer.param_groups = [groups[index]]; weights[index].view(-1)", 300),
        ("optimizer.param_groups = [groups[index]]; weights[index].sum().backward()", 900),
    ],
    ids=["group by group", "through one group", "with views between", "each after a pass of its own"],
)
def test_an_update_that_calls_the_optimizer_for_each_part_of_the_weights_is_one_step(run, choose, steps):
    script = f"""
    import torch
    weights = [torch.ones(1, requires_grad=True) for _ in range(3)]
    optimizer = torch.optim.SGD([{{"params": [each]}} for each in weights])
    groups = optimizer.param_groups
    for _ in range(300):
        sum(weights).backward()
        for index in range(3):
            {choose}
            optimizer.step()
    """
    assert run(script).telemetry.total("pytorch.step.duration") == steps


def test_the_first_the_last_every_nth_slow_and_compiling_steps_are_kept(training):
    kept = {span["pytorch.step.number"]: span["pytorch.step.kept_because"] for span in training[1].named("step")}
    expected = {**dict.fromkeys(range(1, 6), "first"), 25: "interval", 33: "slow", 45: "compile", 50: "interval"}
    assert expected.items() <= kept.items()
    assert {kept.pop(number) for number in range(56, 61)} <= {"last", "slow"}
    assert all(kept[number] == "slow" for number in kept.keys() - expected.keys())  # On a busy machine.
    assert len({span.trace for span in training[1].named("step")}) == len(kept) + 5


@pytest.mark.parametrize("ending", ["raise ValueError", "time.sleep(60)"])
def test_the_last_steps_before_a_crash_or_a_stall_are_kept_with_their_waits(run, ending):
    script = f"""
    import time, torch
    class Slow(torch.utils.data.IterableDataset):
        def __iter__(self):
            for number in range(1, 41):
                time.sleep(0.002)
                yield number
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    for number in torch.utils.data.DataLoader(Slow(), batch_size=None):
        optimizer.step()
        time.sleep(0.3 * (number == 37))  # So that they are not all taken in one round.
    {ending}
    """
    crashes = ending.startswith("raise")
    stall = {"OTEL_TORCH_STALL_TIMEOUT": 2, "OTEL_TORCH_STALL_ACTION": "abort"}
    job = run(script, code=1 if crashes else names.ABORT_EXIT_CODE, messages=0 if crashes else 2, **stall)
    last = sorted(job.telemetry.named("step"), key=lambda span: span.start)[-5:]
    assert [span["pytorch.step.number"] for span in last] == [36, 37, 38, 39, 40]
    assert [earlier.end for earlier in last[:-1]] == [later.start for later in last[1:]]
    assert all("dataloader" in {child.name for child in job.telemetry.children(span)} for span in last)


def test_startup_runs_from_process_start_and_shows_imports_and_compiles(training):
    launched, telemetry = training
    (startup,) = telemetry.named("startup")
    children = {span.name: span for span in telemetry.children(startup)}
    assert {"import torch", "import torch._dynamo", "dynamo <lambda>"} <= children.keys()
    assert launched - 0.05 <= startup.start < children["import torch"].start
    assert (startup["pytorch.step.number"], startup.end) == (0, telemetry.named("step")[0].start)


def test_kept_steps_show_their_input_waits_collections_and_compiles(training):
    telemetry = training[1]
    steps = {span["pytorch.step.number"]: span for span in telemetry.named("step")}
    inside = {number: {span.name: span for span in telemetry.children(step)} for number, step in steps.items()}
    assert inside[3]["dataloader"].seconds >= 0.02
    assert inside[33]["dataloader"].seconds >= 0.6
    assert "gc" in inside[4]
    assert inside[45]["dynamo <lambda>"]["pytorch.compile.id"] == "0/1"
    assert telemetry.latest("pytorch.gc.duration")[0].raw["max"] >= inside[4]["gc"].seconds - 1e-6


def test_a_compile_after_the_last_step_has_a_parent(training):
    telemetry = training[1]
    assert telemetry.parent(telemetry.compiles()[-1]).name == "unfinished step"
    assert all(telemetry.parent(span) for span in telemetry.spans if span.parent)


def test_startup_ends_after_its_limit_and_later_compiles_are_roots(run):
    script = """
    import time, torch
    from otel_torch._signals import timeline
    timeline.STARTUP_LIMIT = 0
    time.sleep(1)
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    """
    telemetry = run(script).telemetry
    (startup,), (compiled,) = telemetry.named("startup"), telemetry.compiles()
    assert startup.end < compiled.start
    assert compiled.parent is None


def test_a_signal_during_garbage_collection_still_reaches_the_job(run):
    script = """
    import gc, signal, torch
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    heap = [[] for _ in range(2_000_000)]
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        gc.collect()
        fact(interrupted=False)
    except KeyboardInterrupt:
        fact(interrupted=True)
    """
    assert run(script).facts == {"interrupted": True}


@pytest.mark.parametrize(
    ("updates", "steps"),
    [("AAAA", 4), ("ABABAB", 3), ("ABCABC", 2), ("AAABBB", 6), ("ABABCDCDCD", 5), ("ABABBAB", 4), ("ABABBBB", 5)],
)
def test_which_updates_end_a_step(updates, steps):
    optimizers = {name: type("Optimizer", (), {})() for name in updates}
    counter = StepCounter()
    ends = [end for now, name in enumerate(updates, 1) for end in counter.ends(optimizers[name], now)]
    assert len(ends) == steps
    assert ends == sorted(ends)
