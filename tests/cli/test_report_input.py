"""The report on files as they turn up: packed, cut off, mixed, mangled or wrong."""

import codecs
import gzip
import json
import random
import resource
import shutil
import subprocess

import pytest
from command_line import PROGRAM, call, diagnosis, environment
from synthetic import Writer, data_parallel, histogram_point

from otel_torch._otlp.build import NO_SPANS
from otel_torch._report import gate
from otel_torch._report.read import files, json_file, recording
from otel_torch._schema import names


@pytest.fixture
def job(tmp_path):
    folder = tmp_path / "run"
    folder.mkdir()
    data_parallel(folder, 3, 12, lambda rank, step: {"input": 0.1, "compile": 0.01} if rank == 1 else {})
    return folder


def first(folder, signal="traces"):
    return min(folder.glob(f"*.{signal}.jsonl"))


def indented(data, indent=2, between="\n"):
    return between.join(json.dumps(json.loads(line), indent=indent) for line in data.splitlines()).encode()


SAVED_AS = {
    "indented": (".json", indented),
    "indented by tabs, with crlf": (".json", lambda data: indented(data, "\t").replace(b"\n", b"\r\n")),
    "indented by nothing": (".json", lambda data: indented(data, 0)),
    "indented and joined": (".json", lambda data: indented(data, between="")),
    "indented from the first key": (".json", lambda data: indented(data).replace(b'{\n  "resource', b'{"resource')),
    "an indented list": (".json", lambda data: json.dumps([*map(json.loads, data.splitlines())], indent=1).encode()),
    "indented utf-16 in gzip": (".json.gz", lambda data: gzip.compress(indented(data).decode().encode("utf-16"))),
    "big-endian utf-16": (".jsonl", lambda data: codecs.BOM_UTF16_BE + data.decode().encode("utf-16-be")),
    "a bom on each line": (".jsonl", lambda data: data.replace(b"\n", b"\n" + codecs.BOM_UTF8)),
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
        (lambda: b"x" * (json_file.MAX_LINE_BYTES + 1), "line 1 is longer than the limit of 32 MiB"),
        (lambda: b"[" * 1_000_000, "line 1 is nested deeper than the limit of 64 levels"),
        (lambda: nested(65), "nested deeper"),
        (lambda: nested(100, siblings=b"{},"), "nested deeper"),
        (lambda: nested(64), None),
        (lambda: json.dumps({"resourceSpans": [], "x": ['\\"' + "[" * 99, "{" * 99 + "\\"]}).encode(), None),
        (lambda: json.dumps({"resourceSpans": [], "x": ["", "[" * 99, "", "{" * 99]}).encode(), None),
        (lambda: nested(65, siblings=b'"]",'), "nested deeper"),
        (lambda: b'{"resourceSpans":' + b"1" * 100_000 + b"}", "line 1"),
        (lambda: b"\x00\xff\xfe garbage\n" * 500, "line 1 is not valid JSON; skipped, with 499 more like it"),
    ],
    ids=[
        *("long", "deep", "just too deep", "deep with siblings", "at the limit"),
        *("in strings", "in strings without escapes", "closed only in strings", "number", "garbage"),
    ],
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


def lost(folder):
    return gate.lost_events(recording.read(files.find_files([folder])))


def test_a_damaged_indented_request_is_named_by_its_line_and_the_others_are_read(job):
    expected, good = diagnosis(job), indented(first(job).read_bytes()) + b"\n"
    first(job).write_bytes(b'{\n  "resourceSpans": oops\n}\n' + good + b'{\n  "resourceSpans": [\n')
    report = diagnosis(job)
    assert report["jobs"] == expected["jobs"]
    invalid, cut_off = report["warnings"]
    assert "line 2 is not valid JSON" in invalid
    assert f"line {len(good.splitlines()) + 4} is cut off" in cut_off


def packed(head, piece, megabytes, tail=b""):
    return gzip.compress(head) + gzip.compress(piece * (2**20 // len(piece))) * megabytes + gzip.compress(tail)


BOMBS = {
    "blank lines": (lambda: packed(b"", b"\n", 1024), "100,000 blank or nearly empty lines"),
    "empty requests": (lambda: packed(b"", b'{"resourceSpans":[{}]}\nx\n', 1024), "100,000 blank or nearly empty"),
    "empty requests on one line": (lambda: packed(b"", b"{}", 3, b"\n") * 300, "100,000 blank or nearly empty"),
    "lines of spaces": (lambda: packed(b"", b" " * 9999 + b"\n", 1024), "200 times its size"),
    "a wide line": (lambda: packed(b'{"resourceSpans":[', b"{},", 30, b"{}]}\n"), "200 times its size"),
    "many wide lines": (lambda: packed(b'{"resourceSpans":[],"x":[', b"0,", 1, b"0]}\n") * 99, "20 values a byte"),
    "a wide line, unpacked": (lambda: b'{"resourceSpans":[' + b"[]," * 10**7 + b"[]]}\n", "2,000,000 values"),
    "endless indented JSON": (lambda: packed(b"{\n", b" \n", 1024), "32 MiB and 2,000,000 lines"),
}


@pytest.mark.parametrize("kind", BOMBS)
def test_a_file_beyond_a_limit_is_refused_with_exit_code_2_and_spoils_a_gate(job, kind):
    make, limit = BOMBS[kind]
    assert lost(job) is None
    (job / "bomb.jsonl").write_bytes(make())
    result = call("report", job / "bomb.jsonl", "--fail-on", "any")
    assert (result.returncode, limit in result.stderr) == (2, True), result.stderr
    assert limit in lost(job)


def test_a_gate_does_not_pass_a_run_that_lost_rare_events(job):
    def gates():
        return [call("report", job, *flags).returncode for flags in ([], ["--fail-on=stall"], ["--fail-on=straggler"])]

    assert gates() == [0, 0, 1]
    first(job).with_suffix(".5.jsonl").touch()
    assert gates() == [0, 2, 1]


def test_a_line_that_does_not_fit_in_memory_is_unusable_input_and_no_finding(tmp_path):
    text = "\N{ROCKET}" + "x" * 30 * 2**20  # Python then takes four bytes for each character.
    (tmp_path / "wide.jsonl").write_text(f'{{"resourceSpans":[],"x":"{text}"}}\n')
    result = subprocess.run(
        [*PROGRAM, "report", tmp_path, "--fail-on", "any"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (150 * 2**20,) * 2),
        env=environment(),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (result.returncode, "not enough memory to read line 1" in result.stderr) == (2, True), result.stderr


def test_a_gap_spoils_a_gate_unless_rare_events_were_kept_apart(tmp_path):
    (writer,) = data_parallel(tmp_path, 1, 5)
    for path in (writer.metrics, writer.traces):
        assert lost(tmp_path) is None
        path.with_suffix(".5.jsonl").write_bytes(NO_SPANS)
    assert "traces.5.jsonl: the segments just before it are gone, with any compiles" in lost(tmp_path)
    writer.traces.with_suffix(".rare.jsonl").write_bytes(NO_SPANS)
    assert lost(tmp_path) is None
    writer.traces.with_suffix(".rare.2.jsonl").write_bytes(NO_SPANS)
    assert "traces.rare.2.jsonl" in lost(tmp_path)


def test_rare_spans_that_the_job_could_not_write_spoil_a_gate(tmp_path):
    (writer,) = data_parallel(tmp_path, 1, 5)
    writer.point(names.DROPPED, 7, {names.DROP_REASON: "export_failed"})
    assert lost(tmp_path) is None
    writer.point(names.DROPPED, 2, {names.DROP_REASON: "rare_spans_lost"})
    assert lost(tmp_path).startswith("the files lack 2 spans")


def test_small_files_that_come_and_go_are_read_while_they_last_and_cause_no_warning(tmp_path):
    line = b'{"resourceSpans":[]}'
    contents = {"status": line + b" " * 900 + b"\n", "held": line + b"\n" + b" " * 900, "exit": line, "new.status": b""}
    for name, data in contents.items():
        (tmp_path / f"job.{name}.json").write_bytes(data)
    found, warnings = files.find_files([tmp_path]), []

    def read():
        return [request.path.name for request in files.read_requests(found, warnings.append, lambda size: None)]

    assert read() == ["job.exit.json", "job.held.json", "job.status.json"]
    (tmp_path / "job.status.json").unlink()
    (tmp_path / "job.held.json").write_bytes(b"")
    assert (read(), warnings, files.total_bytes(found)) == (["job.exit.json"], [], len(line))
    assert files.find_files(found) == found[:2]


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
