"""`report --perfetto`, and what the report says of a job as a whole."""

import json
import stat
from collections import defaultdict

import pytest
from command_line import call, diagnosis
from harness import ROOT
from synthetic import Writer, data_parallel
from windowed import restarted, train

from otel_torch._diagnosis.model import limits
from otel_torch._schema import names


class Trace:
    """Checks on the way that the slices of each thread nest, or Perfetto would drop them."""

    def __init__(self, folder, path=None):
        path = path or folder / "trace.json"
        result = call("report", folder, "--perfetto", path)
        assert (result.returncode, "Perfetto" in result.stderr) == (0, True), result.stderr
        events = json.loads(path.read_text())["traceEvents"]
        processes = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
        threads = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
        assert not processes.keys() & threads.keys()
        self.processes = list(processes.values())
        self.slices, self.counters, open_until = defaultdict(list), defaultdict(list), defaultdict(list)
        for event in events:
            if event["ph"] == "C":
                ((key, value),) = event["args"].items()
                self.counters[processes[event["pid"]], f"{event['name']} {key}"].append((event["ts"] / 1e6, value))
            elif event["ph"] != "M":
                start, end = event["ts"], event["ts"] + event.get("dur", 0)
                ends = open_until[event["tid"]] = [each for each in open_until[event["tid"]] if each > start]
                assert start >= 0 and all(end <= each for each in ends)
                self.slices[processes[event["pid"]], threads[event["tid"]]].append(
                    (event["name"], round(start / 1e6, 3), round(end / 1e6, 3), len(ends))
                )
                ends.append(end)


def test_ranks_are_processes_on_one_clock_whose_work_nests_and_whose_collectives_do_not(tmp_path):
    data_parallel(tmp_path, 11, 4, lambda rank, step: {"input": 0.2 * (rank == 1)}, skew=lambda rank: 40 * (rank > 7))
    trace = Trace(tmp_path)
    assert trace.processes == sorted(trace.processes)
    assert trace.processes[::11] == ["job (train, job-a)", "rank 10 on host-1"]
    assert trace.slices["rank 10 on host-1", "training"] == trace.slices["rank 00 on host-0", "training"]
    late = trace.slices["rank 01 on host-0", "training"]
    assert late[:2] == [("startup", 0, 2, 0), ("import torch", 0.1, 1.6, 1)]
    assert late[4:6] == [("step 2", 2.05, 2.3, 0), ("dataloader", 2.05, 2.25, 1)]
    reductions = [its for (process, track), its in trace.slices.items() if process < "rank 01" and "coll" in track]
    assert (len(reductions), [depth for its in reductions for *_, depth in its]) == (3, [0] * 12)
    assert stat.S_IMODE((tmp_path / "trace.json").stat().st_mode) == 0o600


def test_slow_steps_are_slices_marks_of_their_finding_and_peaks_of_a_counter(tmp_path):
    with Writer(tmp_path) as writer:
        train(writer, 60, kept=(1, 2, 15), slow=dict.fromkeys(range(15, 60, 10), 2.0))
    trace, job = Trace(tmp_path), "job (train, job-a)"
    expected = [(round(3.4 + 3 * index, 3), 5.5 + 3 * index) for index in range(5)]
    steps = trace.slices["process 1 on host-0", "training"]
    assert [each[1:3] for each in steps if each[0].startswith("slow step")] == expected
    assert [each[2] for each in steps[:-1]] == [each[1] for each in steps[1:]]  # No time is left out.
    assert [each[1:3] for each in trace.slices[job, "finding 1: slow steps"]] == expected
    assert [time for time, value in trace.counters[job, "step duration (ms)"] if value > 2000] == pytest.approx(
        [start for start, _ in expected]
    )
    assert trace.counters[job, "training loss"][:2] == [(3, 10), (6, 5)]
    assert trace.counters[job, "time: input (%)"][:2] == [(0, 0), (2, pytest.approx(5))]
    assert trace.counters["process 1 on host-0", "memory (MB)"][0] == (3, 1001)


def test_attempts_share_their_ranks_processes_and_jobs_do_not(tmp_path):
    restarted(tmp_path)
    with Writer(tmp_path, job="later", skew=100) as writer:
        writer.step(1, 0, 1)
        writer.span("crosses the step's end", 0.5, 1)
    trace = Trace(tmp_path)
    assert trace.processes[:2] == ["job 1 (train, job-a)", "job 1: rank 0 on host-0"]
    assert trace.slices["job 1 (train, job-a)", "attempts"] == [
        ("attempt 0: failed", 0, 6.2, 0),
        ("restart", 6.2, 9.2, 0),
        ("attempt 1: finished", 9.2, 17.2, 0),
    ]
    endings = trace.slices["job 1: rank 0 on host-0", "stalls and endings"]
    assert endings == [("taken down: RuntimeError", 6.2, 6.2, 0), ("exit", 17.2, 17.2, 0)]
    assert trace.slices["job 2: process 1 on host-0", "training (2)"] == [("crosses the step's end", 100.5, 101.5, 0)]


@pytest.mark.parametrize("reason", ["last", "detail"])
def test_the_last_steps_of_each_rank_stay_however_small_the_sample_is(tmp_path, monkeypatch, reason):
    monkeypatch.setattr(limits, "OF_A_REPORT", limits.OF_A_REPORT._replace(sampled_spans=20))
    for rank in (0, 1):
        with Writer(tmp_path, rank, 2) as writer:
            for number in range(1, 1001 - rank):
                kept = {names.STEP_NUMBER: number, names.STEP_KEPT_BECAUSE: reason if number > 994 else "detail"}
                writer.span("dataloader", number, 0.5, parent=writer.span("step", number, 1, kept))
    slices = Trace(tmp_path).slices
    for rank in (0, 1):
        late = [name for name, start, *_ in slices[f"rank {rank} on host-0", "training"] if start >= 995 - rank]
        assert [name for name in late if "step" in name] == [f"step {number - rank}" for number in range(996, 1001)]
        if reason == "last":
            assert late.count("dataloader") == 5


def test_a_rank_that_closed_no_last_window_still_counts_in_the_uses_of_time(tmp_path):
    for rank in (0, 1):
        with Writer(tmp_path, rank, 2) as writer:
            train(writer, 40, kept=(1, 2), windows=30 if rank else 40)
            if rank:
                writer.span("status", 0, 6, {names.TIME_BY_USE: [1.0, 2.0, 0.0, 3.0]})
    waiting = dict(Trace(tmp_path).counters["job (train, job-a)", "time: input (%)"])
    assert (waiting[4], waiting[5]) == pytest.approx((5, 75))


def test_a_stall_is_on_each_rank_that_it_names(tmp_path):
    for rank in range(3):
        with Writer(tmp_path, rank, 3) as writer:
            writer.step(1, 0, 1)
            parties = {names.STALL_CULPRIT_RANKS: [1], names.STALL_WAITING_RANKS: [2]}
            if rank == 0:
                writer.span("stall", 1, 9, parties, status={"code": 2})
    slices = Trace(tmp_path).slices
    assert [slices[f"rank {rank} on host-0", "stalls and endings"] for rank in range(3)] == [
        [],
        [("stall: stuck", 1, 10, 0)],
        [("stall: waits", 1, 10, 0)],
    ]


@pytest.mark.parametrize("release", sorted(path.name for path in (ROOT / "tests/stored").iterdir() if path.is_dir()))
def test_the_files_of_each_release_give_a_trace(tmp_path, release):
    trace = Trace(ROOT / "tests/stored" / release, tmp_path / "trace.json")
    assert any(name.startswith("step") for its in trace.slices.values() for name, *_ in its)


def test_the_trace_replaces_neither_telemetry_nor_another_output(tmp_path):
    victim = data_parallel(tmp_path, 1, 3)[0].traces
    result = call("report", tmp_path, "--perfetto", victim)
    assert (result.returncode, "such as trace.json" in result.stderr) == (2, True)
    result = call("report", tmp_path, "--perfetto", tmp_path / "out", "--html", tmp_path / "out")
    assert (result.returncode, "--html and --perfetto cannot both write" in result.stderr) == (2, True)


@pytest.mark.parametrize(("saved_at", "lost"), [(None, 0), (30, 1)])
def test_a_restarted_job_has_one_goodput_without_the_steps_that_were_made_again(tmp_path, saved_at, lost):
    restarted(tmp_path, saved_at=saved_at)
    first, last = diagnosis(tmp_path)["jobs"]
    whole = last["all_attempts"]
    assert ("all_attempts" in first, whole["attempts"], whole["seconds"]) == (False, 2, pytest.approx(17.2))
    assert {use: seconds for use, seconds in whole["time"].items() if seconds > 1e-6} == pytest.approx(
        {"productive": 10 - lost, "startup": 4, "other": 0.2, "between_attempts": 3}
        | ({"lost_work": 1} if lost else {})
    )
    assert f"all 2 attempts, 17 s\n\nGoodput {(10 - lost) / 17.2:.0%}" in call("report", tmp_path).stdout
