"""A job that has kept its pace for long, so that the worker rests for seconds, and only takes samples meanwhile."""

import json

import pytest
from harness import eventually
from harness import run as run_in
from telemetry import Telemetry

pytestmark = pytest.mark.warm

OLD = """
import time, torch, otel_torch
from otel_torch import _runtime

weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=1e-5)
runtime = _runtime.current

def step():
    optimizer.zero_grad(), weight.square().sum().backward(), optimizer.step()

def grow_old(work):
    while runtime._pace._working_since is None:
        work(), step()
    runtime._pace._working_since -= 3600
    while runtime._pace._rest_until < time.monotonic() + 4 or not runtime._hub.rests_since:
        work(), step()
"""

STEADY = """
def work():
    time.sleep(0.03)  # sleeps
    end = time.monotonic() + 0.03
    while time.monotonic() < end: pass  # computes

grow_old(work)
rests, began = set(), time.monotonic()
for _ in range(100):
    work(), step()
    rests.add(runtime._hub.rests_since)
time.sleep(1)  # is slow
for _ in range(5):
    work(), step()
fact(rests=len(rests - {None}), steps=runtime._hub.steps.made)
"""


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    return run_in(tmp_path_factory.mktemp("steady"), OLD + STEADY)


def seconds_by_line(job):
    """Sampled, and of those blocked."""
    found = {}
    for span in job.telemetry.named("profile"):
        frames, stacks = (str(span.get(f"pytorch.profile.{key}")).split("\n") for key in ("frames", "stacks"))
        for row in (span.get("pytorch.profile.rows") or "").splitlines():
            stack, _, stage, _, seconds, blocked, *_ = row.split("\t")
            if stage == "training" and stack != "-1":
                line = int(frames[int(stacks[int(stack)].split(";")[-1])].split("\t")[1])
                before = found.get(line, (0, 0))
                found[line] = (before[0] + float(seconds), before[1] + float(blocked))
    return found


def test_rounds_are_rare_and_nothing_is_lost(steady):
    assert 1 <= steady.facts["rests"] <= 10  # Of 60 samples and more.
    assert steady.telemetry.total("pytorch.step.duration") == steady.facts["steps"]
    assert steady.telemetry.total("pytorch.telemetry.dropped") == 0


def test_samples_at_rest_have_their_lines_and_know_whether_the_thread_ran(steady):
    found = seconds_by_line(steady)
    (slept, blocked), (computed, held_up) = found[steady.line("sleeps")], found[steady.line("computes")]
    assert min(slept, computed) > 1.2
    assert blocked > 0.7 * slept
    assert held_up < 0.3 * computed


def test_a_slow_step_in_a_rest_has_its_line(steady):
    slow = max(steady.telemetry.named("step"), key=lambda span: span.seconds)
    assert f":{steady.line('is slow')} in" in slow["pytorch.step.lines"][0]
    assert slow["pytorch.step.line_seconds"][0] > 0.7


def test_a_slow_wait_in_each_of_long_steps_has_its_line_and_its_step(run):
    script = """
def work():
    time.sleep(0.7)

grow_old(work)
with torch.monitor._WaitCounter("pytorch.wait_counter.ours").guard():
    time.sleep(1.05)  # waits
time.sleep(0.3)
step()
fact(step=runtime._hub.steps.made)
"""
    job = run(OLD + script)
    (wait,) = (span for span in job.telemetry.spans if span.get("pytorch.wait_counter.name"))
    assert wait["code.line.number"] == job.line("waits")
    assert job.telemetry.parent(wait)["pytorch.step.number"] == job.facts["step"]


def test_a_process_that_is_killed_in_a_rest_leaves_its_last_steps_and_its_line(start):
    script = """
grow_old(lambda: time.sleep(0.7))
runtime._pace._rest_until = runtime._pace._halt = float("inf")
time.sleep(0.4), step()
fact(steps=runtime._hub.steps.made, stepped=time.time())
time.sleep(90)  # is killed
"""
    job = start(OLD + script)
    eventually(lambda: job.facts)

    def status():
        (path,) = job.directory.glob("*.status.json")
        return Telemetry([json.loads(path.read_bytes())]).named("status")[0]

    eventually(lambda: status().get("code.line.number") == job.line("is killed"))
    job.kill()
    last = status()
    assert last["pytorch.step.number"] == job.facts["steps"]
    assert last.end - last["pytorch.status.last_step_age"] == pytest.approx(job.facts["stepped"], abs=0.1)
    *earlier, latest = last["pytorch.status.last_steps"]
    assert 0.4 <= latest < max(earlier)


def test_ranks_at_rest_leave_the_store_alone(run):
    script = """
import torch.distributed as dist
from otel_torch._torch.store import Store
dist.init_process_group("gloo")
for _ in range(400):
    if runtime._pace._working_since is not None:
        runtime._pace._working_since -= 3600
    dist.all_reduce(torch.ones(1)), step(), time.sleep(0.002)
asked, swap = [], Store.swap
Store.swap = lambda store, key, *rest: (asked.append(key), swap(store, key, *rest))[1]
for _ in range(450):
    dist.all_reduce(torch.ones(1)), step(), time.sleep(0.02)
fact(**{f"asked{dist.get_rank()}": asked.count("alarm")})
dist.destroy_process_group()
"""
    job = run(OLD + script, ranks=2)
    assert max(job.facts.values()) <= 2  # Of 18 periods. One may come in the middle of a round.
