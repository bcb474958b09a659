"""Wait counters, through our own pipeline and through a caller's provider."""

import json
import subprocess
import sys

import pytest
from harness import environment, free_port
from harness import run as run_in

from otel_torch._schema.names import BUCKET_BOUNDS

pytestmark = pytest.mark.warm

DURATION, SET = "pytorch.wait_counter.duration", "pytorch.wait_counter.TCPStore__set"

WAITS = """
import sys, threading, time
import torch, otel_torch
from torch.monitor import _WaitCounter

store = torch.distributed.TCPStore("127.0.0.1", int(sys.argv[1]), is_master=True, wait_for_workers=False)
for number in range(100):
    store.set(str(number), "x")
    if number == 59:
        otel_torch.flush()

start = time.monotonic()
for _ in range(3):
    with _WaitCounter("nap").guard():
        time.sleep(0.06)
fact(napped=time.monotonic() - start)

guard = _WaitCounter("handed over").guard()
guard.__enter__()
time.sleep(0.3)
otel_torch.flush()
closer = threading.Thread(target=guard.__exit__, args=(None, None, None))
closer.start(), closer.join()

for number in range(int(sys.argv[2])):
    with _WaitCounter(f"key {number}").guard():
        pass
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return run_in(tmp_path_factory.mktemp("waits"), WAITS, free_port(), 100_000)


def test_cpp_and_python_counters_have_an_exact_count_and_sum(job):
    assert job.telemetry.total(DURATION, SET) == 100
    (nap,) = job.telemetry.latest(DURATION, "nap")
    assert (nap.value, nap.temporality, tuple(nap.raw["explicitBounds"])) == (3, 2, BUCKET_BOUNDS)
    assert 0.18 <= nap.raw["sum"] <= job.facts["napped"]
    assert 0.06 <= nap.raw["min"] <= nap.raw["sum"] / 3 <= nap.raw["max"]
    assert sum(map(int, nap.raw["bucketCounts"][BUCKET_BOUNDS.index(0.1) :])) == 3
    assert (BUCKET_BOUNDS[0], BUCKET_BOUNDS[-1]) == (1e-6, 3600)


def test_a_wait_shows_before_it_ends_and_may_end_on_another_thread(job):
    telemetry = job.telemetry
    active, age = (telemetry.history(f"pytorch.wait_counter.{name}", "handed over") for name in ("active", "age"))
    assert (active[0].value, active[-1].value, age[-1].value) == (1, 0, 0)
    assert max(point.value for point in age) >= 0.3
    assert telemetry.total(DURATION, "handed over") == 1


def test_100_000_keys_hit_the_cap_and_the_rest_are_counted_in_an_overflow_series(job):
    points = job.telemetry.latest(DURATION)
    (overflow,) = [point for point in points if point.get("otel.metric.overflow")]
    assert 500 < len(points) <= 513
    assert overflow.value + sum(p.value for p in points if p["pytorch.wait_counter.name"].startswith("key ")) == 100_000


def test_delta_temporality_sends_each_wait_once(run, receiver):
    settings = {
        "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "Delta",
        "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url,
    }
    job = run(WAITS, free_port(), 0, **settings)
    for telemetry in (receiver.telemetry, job.telemetry):
        first, second = telemetry.history(DURATION, SET)
        assert [(point.value, point.temporality) for point in (first, second)] == [(60, 1), (40, 1)]
        assert first.raw["timeUnixNano"] == second.raw["startTimeUnixNano"]


def test_switching_on_too_late_gives_one_warning_and_the_rest_works(run):
    script = """
    import torch, otel_torch
    torch.monitor._WaitCounter("early")
    otel_torch.instrument()
    otel_torch.uninstrument()
    otel_torch.instrument()
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    """
    job = run(script, plugin=False, messages=1)
    assert "before the plugin was switched on" in job.messages[0]
    assert "OTEL_TORCH_ENABLED=1" in job.messages[0]
    assert (len(job.telemetry.compiles()), job.telemetry.latest(DURATION)) == (1, [])


def test_a_flood_of_slow_waits_is_bounded_and_counted(run):
    script = """
    import time, torch
    counter = torch.monitor._WaitCounter("brief")
    for _ in range(3000):
        with counter.guard():
            time.sleep(1e-5)
    """
    telemetry = run(script, OTEL_TORCH_SLOW_WAIT="1us").telemetry
    spans, dropped = len(telemetry.named("wait brief")), telemetry.total("pytorch.telemetry.dropped")
    assert 0 < spans < 300
    assert spans + dropped - telemetry.total("pytorch.telemetry.dropped", "step_children") == 3000


BESIDE = """
import threading, time, torch, otel_torch
from otel_torch import _runtime
from torch.monitor import _WaitCounter

NAMES = [
    "pytorch.ProcessGroupNCCL__Watchdog__run",
    "pytorch.ProcessGroupNCCL__HeartbeatMonitor__runLoop",
    "pytorch.wait_counter.TCPStore__wait",
]
done, started = threading.Event(), threading.Barrier(len(NAMES) + 1)

def hold(name):
    with _WaitCounter(name).guard():
        started.wait()
        done.wait()

threads = [threading.Thread(target=hold, args=[name]) for name in NAMES]
for thread in threads:
    thread.start()
started.wait()
time.sleep(3.5)
with _WaitCounter(NAMES[-1]).guard():
    fact(open=_runtime.current._hub.activity.open_waits())
otel_torch.flush()
done.set()
for thread in threads:
    thread.join()
"""


@pytest.mark.parametrize("detail", [None, "basic"])
def test_counters_that_side_threads_hold_are_no_stall_no_slow_wait_and_have_no_age(run, detail):
    job = run(BESIDE, OTEL_TORCH_STALL_TIMEOUT=1, OTEL_TORCH_STALL_ACTION="abort", OTEL_TORCH_DETAIL=detail)
    ((key, age),) = job.facts["open"]  # The job's own wait has its own age, in a counter that it shares.
    assert (key, age < 3) == ("pytorch.wait_counter.TCPStore__wait", True)
    telemetry, watchdog = job.telemetry, "pytorch.ProcessGroupNCCL__Watchdog__run"
    assert [point.value for point in telemetry.history("pytorch.wait_counter.active", watchdog)][-2:] == [1, 0]
    assert {point.value for point in telemetry.history("pytorch.wait_counter.age", watchdog)} == {0}
    assert telemetry.total("pytorch.wait_counter.background", watchdog) >= 3.5
    command = [sys.executable, "-m", "otel_torch", "report", "--json", job.directory]
    assert json.loads(subprocess.run(command, env=environment(), capture_output=True).stdout)["findings"] == []


def test_a_thread_that_trains_holds_a_lease_or_joins_a_group_is_the_jobs(run):
    script = """
    import sys, threading, time, torch, torch.distributed as dist, otel_torch
    from otel_torch import _runtime
    activity = _runtime.current._hub.activity

    def wait(name):
        with torch.monitor._WaitCounter(name).guard():
            time.sleep(1.05)
            fact(**{name: [key for key, _ in activity.open_waits()]})

    def train():
        torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
        wait("trains")

    def lease():
        with otel_torch.lease(60, "loading"):
            wait("leases")

    def join():
        dist.distributed_c10d.rendezvous("tcp://127.0.0.1:" + sys.argv[1], 0, 1)  # Lazy: it connects to nothing.
        wait("joins")

    for work in (join, lease, train):
        thread = threading.Thread(target=work)
        thread.start(), thread.join()
    """
    job = run(script, free_port())
    assert job.facts == {name: [name] for name in ("trains", "leases", "joins")}
    for name in job.facts:
        assert (len(job.telemetry.named(f"wait {name}")), job.telemetry.total(DURATION, name)) == (1, 1)
