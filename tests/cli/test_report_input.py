"""The report on files as they turn up: packed, cut off, mixed, mangled or wrong."""

import codecs
import gzip
import json
import random
import shutil

import pytest
from command_line import call, diagnosis
from synthetic import Writer, data_parallel, histogram_point

from otel_torch import _names as names
from otel_torch.report import files


@pytest.fixture
def job(tmp_path):
    folder = tmp_path / "run"
    folder.mkdir()
    data_parallel(folder, 3, 12, lambda rank, step: {"input": 0.1, "compile": 0.01} if rank == 1 else {})
    return folder


def first(folder, signal="traces"):
    return min(folder.glob(f"*.{signal}.jsonl"))


SAVED_AS = {
    "gzip": (".jsonl.gz", gzip.compress),
    "gzip under the plain name": (".jsonl", gzip.compress),
    "crlf": (".jsonl", lambda data: data.replace(b"\n", b"\r\n")),
    "cr": (".jsonl", lambda data: data.replace(b"\n", b"\r")),
    "joined": (".jsonl", lambda data: data.replace(b"\n", b"")),
    "bom": (".jsonl", lambda data: codecs.BOM_UTF8 + data),
    "utf-16": (".jsonl", lambda data: data.decode().encode("utf-16")),
    "blank lines": (".jsonl", lambda data: b"\n" + data.replace(b"\n", b"\n \n\n")),
    "no last newline": (".jsonl", bytes.rstrip),
    "reversed": (".jsonl", lambda data: b"".join(reversed(data.splitlines(keepends=True)))),
    "the collector's name": (".out", lambda data: data),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_the_form_of_a_file_does_not_change_the_report(job, form):
    expected = diagnosis(job)
    suffix, convert = SAVED_AS[form]
    for path in list(job.iterdir()):
        data = path.read_bytes()
        path.unlink()
        path.with_suffix(suffix).write_bytes(convert(data))
    assert diagnosis(job) == expected
    assert expected["findings"][0]["cause"] == "input"


def test_copies_and_other_files_in_the_folder_change_no_finding(job):
    expected = diagnosis(job)["findings"]
    (job / "all.json").write_bytes(b"".join(path.read_bytes() for path in job.iterdir()))
    (job / "report.json").write_text(call("report", job, "--json").stdout)
    (job / "flight_recorder").mkdir()
    (job / "flight_recorder" / "rank_0.jsonl").write_bytes(b"\x80\x04 a pickle")
    (job / "notes.txt").write_text("hello")
    report = diagnosis(job, first(job))
    assert (report["findings"], report["warnings"]) == (expected, [])


def test_a_cut_off_line_is_named_and_the_rest_is_reported(job):
    path = first(job, "metrics")
    path.write_bytes(path.read_bytes()[:-40])
    report = diagnosis(job)
    (warning,) = report["warnings"]
    assert f"{path}: line {len(path.read_bytes().splitlines())} is cut off" in warning
    assert report["findings"][0]["rank"] == 1


def test_a_cut_off_gzip_file_gives_its_whole_lines(tmp_path):
    (writer,) = data_parallel(tmp_path, 1, 600)
    packed = gzip.compress(writer.traces.read_bytes())
    writer.traces.write_bytes(packed[: len(packed) * 2 // 3])
    report = diagnosis(writer.traces)
    assert "gzip data ends early" in report["warnings"][0]
    assert 200 < report["jobs"][0]["steps"] < 600


def test_a_missing_rank_is_named_and_the_run_is_not_called_healthy(tmp_path):
    gone = data_parallel(tmp_path, 4, 5)[2]
    gone.traces.unlink()
    gone.metrics.unlink()
    report = diagnosis(tmp_path)
    assert report["warnings"][0].startswith("No telemetry from rank 2 of 4")
    assert (report["healthy"], report["jobs"][0]["missing_ranks"]) == (False, [2])
    assert "Healthy" not in report["verdict"]


def test_a_rank_killed_during_startup_is_named(tmp_path):
    for rank in range(2):
        with Writer(tmp_path, rank, 2) as writer:
            writer.span("import torch", 0, 1, parent=writer.reserve(0) if rank else writer.step(0, 0, 2))
    assert diagnosis(tmp_path)["warnings"][0].startswith("The startup of rank 1 never ended")


def test_rotated_segments_are_one_process_and_a_gap_in_them_is_named(tmp_path):
    (writer,) = data_parallel(tmp_path, 1, 1200)
    expected = diagnosis(tmp_path)
    lines = writer.traces.read_text().splitlines(keepends=True)
    writer.traces.write_text(lines[0])
    for number, line in enumerate(lines[1:], 1):
        writer.traces.with_suffix(f".{number}.jsonl").write_text(line)
    assert diagnosis(tmp_path) == expected
    writer.traces.with_suffix(".9.jsonl").unlink()
    (warning,) = diagnosis(tmp_path)["warnings"]
    assert "traces.10.jsonl: the segments just before it are gone" in warning


def test_dropped_telemetry_is_a_warning(tmp_path):
    (writer,) = data_parallel(tmp_path, 1, 5)
    writer.point(names.DROPPED, 7, {names.DROP_REASON: "export_queue_full"})
    writer.point(names.DROPPED, 900, {names.DROP_REASON: "step_children"})
    assert diagnosis(tmp_path)["warnings"] == [
        "The plugin dropped 7 items of telemetry (export_queue_full: 7), so counts may be low."
    ]


def test_jobs_attempts_and_reruns_stay_apart_and_bystanders_are_left_out(tmp_path):
    data_parallel(tmp_path, 2, 10)
    data_parallel(tmp_path, 2, 20, lambda rank, step: {"gc": 0.1 * rank}, attempt=1, skew=lambda rank: 100)
    data_parallel(tmp_path, 2, 30, job="job-b", skew=lambda rank: 200)
    data_parallel(tmp_path, 2, 40, job="job-b", skew=lambda rank: 300)
    with Writer(tmp_path, job=None, role="launcher") as launcher:
        launcher.wait("TCPStore__wait", 0, 60)
    with Writer(tmp_path, job="parent-of-spawn") as parent:
        parent.step(0, 0, 60)
    report = diagnosis(tmp_path)
    assert [(j["id"], j["attempt"], j["steps"], j["world_size"]) for j in report["jobs"]] == [
        ("job-a", 0, 10, 2),
        ("job-a", 1, 20, 2),
        ("job-b", 0, 30, 2),
        ("job-b", 0, 40, 2),
    ]
    assert [(f["job"], f["attempt"], f["cause"]) for f in report["findings"]] == [("job-a", 1, "gc")]


def test_identity_can_come_late_on_spans_and_as_text(tmp_path):
    for rank in range(2):
        with Writer(tmp_path, job=f"provisional-{rank}") as writer:
            writer.span("import torch", 0, 1)
            writer.flush()
            del writer.resource[names.JOB_ID]
            writer.span("step", 1, 1, {names.JOB_ID: "agreed", names.RANK: str(rank), names.WORLD_SIZE: 2})
    (found,) = diagnosis(tmp_path)["jobs"]
    assert (found["id"], [rank["rank"] for rank in found["ranks"]]) == ("agreed", [0, 1])


@pytest.mark.parametrize(
    "points",
    [
        [(0, 10, [1.0], False), (0, 20, [1.0, 2.0, 3.0], False), (0, 15, [1.0, 2.0], False)],
        [(0, 10, [1.0], True), (20, 30, [3.0], True), (10, 20, [2.0], True)],
        [(0, 10, [1.0, 2.0], False), (12, 20, [3.0], False)],
    ],
    ids=["cumulative", "delta", "restarted"],
)
def test_each_value_of_a_metric_counts_once(tmp_path, points):
    writer = Writer(tmp_path)
    for start, time, values, delta in points:
        writer.point(names.STEP_DURATION, histogram_point(values), time=time, start=start, delta=delta)
    (steps,) = diagnosis(tmp_path)["jobs"][0]["durations"]
    assert (steps["count"], steps["total"], steps["max"]) == (3, 6, 3)


def test_wrong_input_says_what_to_do(tmp_path):
    def refusal(path):
        result = call("report", path)
        assert (result.returncode, result.stdout) == (2, "")
        return result.stderr

    assert "does not exist" in refusal(tmp_path / "typo")
    assert "otel-torch run" in refusal(tmp_path)
    (tmp_path / "loss.jsonl").write_text('{"loss": 0.5}\n' * 3)
    assert "line 1 is not an OTLP request" in refusal(tmp_path)
    (tmp_path / "pretty.json").write_text(json.dumps({"resourceSpans": []}, indent=2))
    assert "jq -c" in refusal(tmp_path / "pretty.json")
    (tmp_path / "packed.zst").write_bytes(b"\x28\xb5\x2f\xfd....")
    assert "zstd -d" in refusal(tmp_path / "packed.zst")
    with Writer(tmp_path, role="launcher") as launcher:
        launcher.wait("TCPStore__wait", 0, 1)
    assert "only the telemetry of a launcher" in refusal(tmp_path)


def nested(depth, siblings=b""):
    return b'{"resourceSpans":[],"x":' + (b"[" + siblings) * (depth - 1) + b"]" * (depth - 1) + b"}"


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        (lambda: b"x" * (files.MAX_LINE_BYTES + 1), "line 1 is longer than the limit of 32 MiB"),
        (lambda: b"[" * 1_000_000, "line 1 is nested deeper than the limit of 64 levels"),
        (lambda: nested(65), "nested deeper"),
        (lambda: nested(100, siblings=b"{},"), "nested deeper"),
        (lambda: nested(64), None),
        (lambda: json.dumps({"resourceSpans": [], "x": ['\\"' + "[" * 99, "{" * 99 + "\\"]}).encode(), None),
        (lambda: b'{"resourceSpans":' + b"1" * 100_000 + b"}", "line 1"),
        (lambda: b"\x00\xff\xfe garbage\n" * 500, "line 1 is not valid JSON; skipped, with 499 more like it"),
    ],
    ids=["long", "deep", "just too deep", "deep with siblings", "at the limit", "in strings", "number", "garbage"],
)
def test_a_line_past_a_limit_is_refused_and_the_next_is_read(job, line, warning):
    expected = diagnosis(job)
    first(job).write_bytes(line() + b"\n" + first(job).read_bytes())
    report = diagnosis(job)
    assert report["jobs"] == expected["jobs"]
    assert [warning in text for text in report["warnings"]] == ([True] if warning else [])


def test_an_endless_line_is_not_read_to_its_end(job):
    (job / "bomb.jsonl.gz").write_bytes(gzip.compress(b"0" * 2**24) * 1024)  # 16 GiB once unpacked.
    assert "the rest of the file was not read" in diagnosis(job)["warnings"][1]


def places(node):
    for key in range(len(node)) if isinstance(node, list) else node:
        yield node, key
        if isinstance(node[key], (list, dict)) and key != "explicitBounds":
            yield from places(node[key])


def test_no_wrong_value_anywhere_in_a_request_crashes_the_report(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    (writer, _) = data_parallel(source, 2, 4, lambda rank, step: {"compile": 1.0, "input": 0.3} if rank else {})
    with writer:
        writer.wait("TCPStore__wait", 0, 3)
        writer.span("graph_break", 0, 0, {names.BREAK_REASON: "why", names.CODE_LINE: 3})
        writer.span("stall", 0, 9, {names.STALL_KIND: "mismatch", names.STALL_CULPRIT_RANKS: [1]})
    text = "".join(path.read_text() for path in sorted(source.iterdir()))
    shutil.rmtree(source)
    wrong = [None, "", "x", "NaN", "-1", -1, 0, 1e308, 10**30, "9" * 19, [], [[]], {}, True, {"arrayValue": {}}]
    wrong += [{"stringValue": "\ud800"}, {"intValue": "-5"}, {"intValue": "9" * 18}, {"doubleValue": "Infinity"}]
    chance = random.Random(0)
    for _ in range(60):
        requests = list(map(json.loads, text.splitlines()))
        for node, key in chance.sample(list(places(requests)), 25):
            node[key] = chance.choice(wrong)
        (tmp_path / "mangled.jsonl").write_text("\n".join(map(json.dumps, requests)))
        result = call("report", tmp_path, "--html", tmp_path / "page.html")
        assert result.returncode == 0, result.stderr
