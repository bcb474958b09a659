"""Forks, workers and sudden deaths."""

import signal
import time

import pytest
from harness import eventually

LOADERS = """
import torch
from torch.utils.data import DataLoader

if __name__ == "__main__":
    with torch.monitor._WaitCounter("parent").guard():
        pass
    total = 0
    for method in ("fork", "spawn", "forkserver"):
        for persistent in (False, True):
            loader = DataLoader(range(4), num_workers=1, multiprocessing_context=method, persistent_workers=persistent)
            total += sum(int(batch) for _ in range(1 + persistent) for batch in loader)
    fact(total=total)
"""


def processes_in(telemetry):
    return {each["process.pid"] for each in (*telemetry.spans, *telemetry.points)}


def test_idle_loader_workers_write_nothing_connect_to_nothing_and_pose_as_no_rank(run, receiver):
    job = run(LOADERS, ranks=1, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url)
    assert job.facts["total"] == 9 * 6
    assert (len(list(job.directory.iterdir())), receiver.connections) == (2, 2)
    assert processes_in(receiver.telemetry) == {job.processes[0].pid}
    assert job.telemetry.total("pytorch.dataloader.duration") == 9 * 4
    assert job.telemetry.total("pytorch.wait_counter.duration", "parent") == 1


def test_compile_workers_and_other_subprocesses_of_a_rank_write_nothing(run):
    script = """
    import operator, subprocess, sys, functools, torch
    from torch._inductor.compile_worker.subproc_pool import SubprocPool
    pool = SubprocPool(1)
    fact(sum=pool.submit(operator.add, 1, 2).result())
    pool.shutdown()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    """
    job = run(script, ranks=1)
    assert job.facts["sum"] == 3
    assert processes_in(job.telemetry) == {job.processes[0].pid}


def test_200_forks_under_load_neither_deadlock_nor_count_twice(run, receiver):
    script = """
    import multiprocessing, threading, torch, otel_torch
    busy, done, waits = torch.monitor._WaitCounter("busy"), threading.Event(), [0]

    def load():
        while not done.is_set():
            with busy.guard():
                waits[0] += 1
                done.wait(0.002)
            waits[0] % 5 or otel_torch.flush()

    def child(speaks):
        for _ in range(2 * speaks):
            with torch.monitor._WaitCounter("child").guard():
                pass

    thread = threading.Thread(target=load)
    thread.start()
    codes = set()
    with torch.monitor._WaitCounter("open across the forks").guard():
        for number in range(200):
            process = multiprocessing.get_context("fork").Process(target=child, args=(number % 10 == 0,))
            process.start(), process.join(30)
            codes.add(process.exitcode)
    done.set(), thread.join()
    fact(codes=list(codes), waits=waits[0])
    """
    job = run(script, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url, OTEL_TORCH_SLOW_WAIT="1h")
    assert job.facts["codes"] == [0]
    for telemetry in (job.telemetry, receiver.telemetry):
        assert len(processes_in(telemetry)) == 1 + 20
        totals = [
            telemetry.total("pytorch.wait_counter.duration", key) for key in ("busy", "child", "open across the forks")
        ]
        assert totals == [job.facts["waits"], 40, 1]
        assert telemetry.total("pytorch.wait_counter.active") == 0


@pytest.mark.parametrize("death", [signal.SIGTERM, signal.SIGKILL, None], ids=["SIGTERM", "SIGKILL", "os._exit"])
def test_a_sudden_death_is_the_same_and_loses_only_the_last_moments(start, death):
    script = """
    import os, signal, time, torch
    with torch.monitor._WaitCounter("work").guard():
        time.sleep(0.05)
    fact(handler=signal.getsignal(signal.SIGTERM) == signal.SIG_DFL)
    time.sleep(2)
    os._exit(7) if os.environ.get("EXIT") else time.sleep(600)
    """
    job = start(script, OTEL_TORCH_SLOW_WAIT="10ms", OTEL_METRIC_EXPORT_INTERVAL=1000, EXIT=None if death else 1)
    assert eventually(lambda: job.facts) == {"handler": True}
    if death:
        time.sleep(2)
        job.processes[0].send_signal(death)
    telemetry = job.wait(code=-death if death else 7).telemetry
    assert (len(telemetry.named("wait work")), telemetry.total("pytorch.wait_counter.duration", "work")) == (1, 1)


def test_a_signal_that_the_job_has_blocked_waits_for_it(run, receiver):
    script = """
    import os, signal, time, torch, otel_torch
    otel_torch.flush()
    blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.2)
    fact(blocked_before=list(blocked_before), received=signal.sigwait([signal.SIGTERM]))
    """
    job = run(script, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url)
    assert job.facts == {"blocked_before": [], "received": signal.SIGTERM}
