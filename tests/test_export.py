"""Where telemetry goes, and what the job notices when that fails: nothing but one line."""

import base64
import json
import random
import re
import stat
import time

import pytest
from google.protobuf.json_format import ParseDict
from harness import eventually, free_port
from receiver import REQUESTS, GrpcReceiver, Receiver, as_json, partial_success, server
from telemetry import Telemetry

pytestmark = pytest.mark.warm

WORK = """
import atexit, random, sys, time
atexit.register(lambda: fact(exit=time.monotonic() - finished, random=random.random()))
import torch, otel_torch
random.seed(0)
for _ in range(3):
    with torch.monitor._WaitCounter("work").guard():
        time.sleep(0.02)
print("the job's own output", flush=True)
time.sleep(float(sys.argv[1]))
finished = time.monotonic()
sys.exit(3)
"""
QUICK = {"OTEL_TORCH_SLOW_WAIT": "10ms", "OTEL_METRIC_EXPORT_INTERVAL": 200, "OTEL_BSP_SCHEDULE_DELAY": 100}


def assert_delivered(telemetry):
    assert len(telemetry.named("wait work")) == 3
    assert telemetry.total("pytorch.wait_counter.duration", "work") == 3


def assert_unharmed(job):
    assert job.stdout.startswith("the job's own output\nFACT")
    assert job.stderr.splitlines() == job.messages
    assert job.facts["random"] == random.Random(0).random()
    assert job.facts["exit"] < 2


def test_http_with_settings_as_people_type_them(run, receiver):
    settings = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f' "127.0.0.1:{receiver.port}/v1/traces" ',
        "OTEL_EXPORTER_OTLP_HEADERS": '"X-Key=top%20secret, team=ml"',
        "OTEL_SERVICE_NAME": "'fine-tune'",
        "OTEL_RESOURCE_ATTRIBUTES": "cluster=north",
    }
    job = run(WORK, 0, code=3, OTEL_TORCH_DIR=None, **settings, **QUICK)
    assert_delivered(receiver.telemetry)
    assert_unharmed(job)
    assert {(headers["x-key"], headers["team"]) for headers in receiver.headers} == {("top secret", "ml")}
    assert {(span["service.name"], span["cluster"]) for span in receiver.telemetry.spans} == {("fine-tune", "north")}
    assert "secret" not in json.dumps(receiver.requests)


def test_grpc(run):
    receiver = GrpcReceiver()
    try:
        settings = {"OTEL_EXPORTER_OTLP_PROTOCOL": "GRPC", "OTEL_EXPORTER_OTLP_HEADERS": "team=ml"}
        job = run(WORK, 0, code=3, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url, **settings, **QUICK)
    finally:
        receiver.close()
    assert_delivered(receiver.telemetry)
    assert_unharmed(job)
    assert receiver.headers[0]["team"] == "ml"


def test_the_files_say_what_the_endpoint_is_sent(run, receiver):
    def base64_ids(line):
        return re.sub(r'(Id":")(\w+)', lambda m: m[1] + base64.b64encode(bytes.fromhex(m[2])).decode(), line)

    job = run(WORK, 0, code=3, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url, OTEL_TORCH_SLOW_WAIT="10ms")
    parsed = []
    for signal in ("traces", "metrics"):
        (path,) = job.directory.glob(f"*.{signal}.jsonl")
        assert (stat.S_IMODE(path.stat().st_mode), stat.S_IMODE(path.parent.stat().st_mode)) == (0o600, 0o700)
        for line in path.read_text().splitlines():
            parsed.append(as_json(ParseDict(json.loads(base64_ids(line)), REQUESTS[f"/v1/{signal}"]())))
    ours, theirs = Telemetry(parsed), receiver.telemetry
    assert_delivered(ours)
    assert (ours.spans, ours.points) == (theirs.spans, theirs.points)
    assert [p.raw for p in ours.points if "count" in p.raw] == [p.raw for p in theirs.points if "count" in p.raw]


def test_a_periodic_metric_line_holds_only_changes_and_the_last_is_complete(run):
    script = """
    import gc, time, torch, otel_torch
    gc.disable()
    def wait(key):
        with torch.monitor._WaitCounter(key).guard():
            pass
    wait("early")
    otel_torch.flush()
    wait("late")
    time.sleep(1)
    """
    job = run(script, OTEL_METRIC_EXPORT_INTERVAL=200)
    (path,) = job.directory.glob("*.metrics.jsonl")
    lines = [Telemetry([json.loads(line)]) for line in path.read_text().splitlines()]
    *_, partial, last = lines
    assert {(point.name, *point.attributes.values()) for point in partial.points} == {
        ("pytorch.wait_counter.duration", "late")
    }
    assert [last.total("pytorch.wait_counter.duration", key) for key in ("early", "late")] == [1, 1]
    assert len(last.latest("pytorch.wait_counter.active")) == 2


def test_console_and_none(run):
    job = run(
        WORK, 0, code=3, OTEL_TORCH_DIR=None, OTEL_TRACES_EXPORTER="console", OTEL_METRICS_EXPORTER="none", **QUICK
    )
    assert job.stdout.count('"name": "wait work"') == 3
    assert "pytorch.wait_counter.duration" not in job.stdout


def test_metrics_on_the_console(run):
    job = run(WORK, 0, code=3, OTEL_TORCH_DIR=None, OTEL_TRACES_EXPORTER="none", OTEL_METRICS_EXPORTER="console")
    assert re.search(r'"work"\s*},[^}]*"count": 3,', job.stdout)


def test_the_standard_sampler_decides_for_steps_and_their_children_alike(run):
    telemetry = run(WORK, 0, code=3, OTEL_TRACES_SAMPLER="parentbased_always_off", **QUICK).telemetry
    assert (telemetry.spans, telemetry.total("pytorch.wait_counter.duration", "work")) == ([], 3)


def test_equal_seeds_give_different_trace_ids(run):
    first, second = (
        run(WORK, 0, code=3, OTEL_TORCH_DETAIL="normal", OTEL_TORCH_JOB_ID="same", **QUICK) for _ in range(2)
    )
    for part in ("trace", "id"):
        assert not {getattr(s, part) for s in first.telemetry.spans} & {
            getattr(s, part) for s in second.telemetry.spans
        }
    assert first.telemetry.spans[0]["pytorch.job.id"] == "same"


@pytest.mark.serial
@pytest.mark.parametrize("mode", ["refused", "refused grpc", "hang", 429, 500, "garbage"])
def test_a_broken_collector_costs_one_line_and_at_most_two_seconds(run, receiver, mode):
    receiver.mode = mode
    address = f"127.0.0.1:{free_port() if 'refused' in str(mode) else receiver.port}"
    settings = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{address}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc" if mode == "refused grpc" else None,
        "OTEL_EXPORTER_OTLP_HEADERS": "key=hunter2",
    }
    job = run(WORK, 0.5, code=3, messages=1, **settings, **QUICK)
    assert_unharmed(job)
    assert_delivered(job.telemetry)
    assert address in job.messages[0]
    assert {"refused": "Connection refused", 429: "Too Many Requests", 500: "500"}.get(mode, "") in job.messages[0]
    assert "hunter2" not in job.stderr
    assert mode != 500 or job.telemetry.total("pytorch.telemetry.dropped", "export_failed") >= 3


@pytest.mark.parametrize(
    ("answer", "said", "reason"),
    [
        ((302, {"Location": "/login?token=hunter2"}, b""), "a redirect to http://127.0.0.1:", "export_failed"),
        ((200, {}, partial_success(1, "too old")), "rejected 1 span (too old)", "export_rejected"),
    ],
    ids=["redirect", "partial success"],
)
def test_what_an_endpoint_leaves_out_is_counted_even_at_exit_and_costs_one_line(run, answer, said, reason):
    with server(lambda path, number: answer if "traces" in path else (200, {}, b"")) as (url, seen):
        job = run(WORK, 0, code=3, messages=1, OTEL_EXPORTER_OTLP_ENDPOINT=url, OTEL_TORCH_SLOW_WAIT="10ms")
    assert_unharmed(job)
    assert (said in job.messages[0], "hunter2" in job.stderr) == (True, False)
    requests = sum("traces" in path for path, _, _ in seen)
    lost = requests if reason == "export_rejected" else len(job.telemetry.spans)
    assert job.telemetry.total("pytorch.telemetry.dropped", reason) == lost > 0


def test_exporting_over_http_loads_little_and_leaves_no_thread_behind(run, receiver):
    script = """
    import os, sys, time, torch, otel_torch
    threads = lambda: len(os.listdir("/proc/self/task"))
    before = threads()
    otel_torch.instrument()
    with torch.monitor._WaitCounter("work").guard():
        otel_torch.flush()
    otel_torch.uninstrument()
    deadline = time.monotonic() + 30
    while threads() > before and time.monotonic() < deadline:
        time.sleep(0.05)
    heavy = ("requests", "urllib3", "grpc", "opentelemetry.sdk.metrics", "opentelemetry.exporter")
    fact(left=threads() - before, heavy=[name for name in heavy if name in sys.modules])
    """
    job = run(script, plugin=False, OTEL_TORCH_DIR=None, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url)
    assert job.facts == {"left": 0, "heavy": []}
    assert receiver.telemetry.total("pytorch.wait_counter.duration", "work") == 1


def test_delivery_resumes_when_the_collector_is_back_and_the_queue_stays_bounded(start):
    script = """
    import os, time, torch
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    def wait_for(name):
        while not os.path.exists(name):
            time.sleep(0.05)
    optimizer.step()
    wait_for("down")
    for _ in range(12_000):
        optimizer.step()
    wait_for("up")
    optimizer.step()
    wait_for("seen")
    """
    before = Receiver()
    settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": before.url, "OTEL_EXPORTER_OTLP_TIMEOUT": 3, "OTEL_TORCH_DETAIL": "full"}
    job = start(script, **settings, **QUICK)
    eventually(lambda: before.telemetry.named("step"))
    before.close()
    (job.folder / "down").touch()
    eventually(lambda: job.messages and job.telemetry.total("pytorch.step.duration") == 12_001)
    after = Receiver(port=before.port)
    try:
        eventually(
            lambda: after.telemetry.total("pytorch.telemetry.dropped", "export_queue_full") and after.telemetry.spans
        )
        time.sleep(3)
        (job.folder / "up").touch()
        eventually(lambda: any(span.get("pytorch.step.number") == 12_002 for span in after.telemetry.spans))
        (job.folder / "seen").touch()
        job.wait(messages=1)
    finally:
        after.close()
    assert after.telemetry.total("pytorch.step.duration") == 12_002
    assert (
        len(after.telemetry.spans)
        < 12_000
        <= len(after.telemetry.spans) + after.telemetry.total("pytorch.telemetry.dropped")
    )


def test_a_folder_that_cannot_be_written_costs_one_line(run, receiver, tmp_path):
    (tmp_path / "file").touch()
    settings = {"OTEL_TORCH_DIR": tmp_path / "file/below", "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
    job = run(WORK, 0.5, code=3, messages=1, **settings, **QUICK)
    assert_unharmed(job)
    assert "file/below" in job.messages[0]
    assert_delivered(receiver.telemetry)


def test_a_disk_that_fills_costs_one_line_and_leaves_whole_lines(run):
    full = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))"
    job = run(full + WORK, 1, code=3, messages=1, PYTHONDONTWRITEBYTECODE=1, **QUICK)
    assert_unharmed(job)
    assert "File too large" in job.messages[0]
    texts = [path.read_text() for path in job.directory.iterdir()]
    assert all(text.endswith("\n") for text in texts if text)
    assert job.telemetry.spans


def test_files_rotate_under_the_cap_and_keep_the_start_and_the_end(run):
    script = """
    import torch, otel_torch
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    for step in range(3000):
        optimizer.step()
        step % 20 or otel_torch.flush()
    """
    job = run(script, OTEL_TORCH_FILE_LIMIT="200KB", OTEL_TORCH_DETAIL="full")
    for signal in ("traces", "metrics"):
        assert 100_000 < sum(path.stat().st_size for path in job.directory.glob(f"*.{signal}*")) <= 200_000
    numbers = {span.get("pytorch.step.number") for span in job.telemetry.spans}
    assert (0 in numbers, 1500 in numbers, 3000 in numbers) == (True, False, True)


def test_an_exporter_that_cannot_be_imported_costs_one_line_and_the_files_go_on(run, receiver):
    clash = "import sys\nsys.modules['google.protobuf'] = None"
    job = run(clash + WORK, 0, code=3, messages=1, warm=False, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url, **QUICK)
    assert "OTLP exporter" in job.messages[0]
    assert_unharmed(job)
    assert_delivered(job.telemetry)


def test_an_sdk_that_cannot_be_imported_costs_one_line(run):
    job = run("import sys\nsys.modules['opentelemetry.sdk'] = None" + WORK, 0, code=3, messages=1, warm=False)
    assert_unharmed(job)


@pytest.mark.parametrize("method", ["on_start", "on_end"])
def test_a_span_processor_that_raises_costs_one_line(run, method):
    script = f"""
    import torch, otel_torch
    from opentelemetry import trace
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
    provider = TracerProvider()
    provider.add_span_processor(type("Faulty", (SpanProcessor,), {{"{method}": lambda *args, **kwargs: 1 / 0}})())
    otel_torch.instrument(provider)
    fact(results=[torch.compile(f, backend="eager")(torch.ones(1)).item() for f in (lambda x: x + 1, lambda x: x + 2)])
    fact(leaked=trace.get_current_span().get_span_context().is_valid)
    """
    job = run(script, plugin=False, messages=1)
    assert "span processor" in job.messages[0]
    assert "Traceback" not in job.stderr
    assert job.facts == {"results": [2, 3], "leaked": False}
    assert job.telemetry.total("pytorch.compile.duration") == 2


def test_hostile_names_and_numbers_lose_no_batch(start, receiver):
    script = """
    import time, torch, otel_torch
    def function(x, number):
        return x + len(number)
    function.__code__ = function.__code__.replace(co_name="f" * 5_000_000, co_filename="caf\\udce9.py")
    for text in ("\\ud800", "nan" * 2_000_000, "inf"):
        torch.compile(function, backend="eager")(torch.ones(1), text)
    with torch.monitor._WaitCounter(b"\\xff\\xfe" + b"k" * 5_000_000).guard():
        time.sleep(0.02)
    spans = otel_torch._runtime.current._hub.spans
    spans.emit("odd \\udc80", None, 1, 2, {"a": float("nan"), "b": float("-inf"), "c": [float("inf"), float("nan")]})
    """
    job = start(
        script, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url, OTEL_SERVICE_NAME="caf\udce9", OTEL_TORCH_SLOW_WAIT="10ms"
    ).wait(declared=False)
    for telemetry in (job.telemetry, receiver.telemetry):
        assert [(len(span.name), span["code.file.path"]) for span in telemetry.compiles()] == [
            (200, "caf\\udce9.py")
        ] * 3
        assert len([span for span in telemetry.spans if span.name.startswith("wait \ufffd")]) == 1
        assert [span.attributes for span in telemetry.named("odd \\udc80")] == [{"c": ["Infinity", "NaN"]}]
        assert telemetry.total("pytorch.compile.recompiles") == 2
    assert sum(path.stat().st_size for path in job.directory.iterdir()) < 200_000


def test_an_exporter_that_is_installed_under_the_entry_points_gets_the_signals(run, tmp_path):
    (package := tmp_path / "site/vendor-1.0.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: vendor\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(
        "[opentelemetry_traces_exporter]\nvendor = vendor:Spans\n"
        "[opentelemetry_metrics_exporter]\nvendor = vendor:Metrics\n"
    )
    (package.parent / "vendor.py").write_text(
        "from opentelemetry.sdk.metrics.export import ConsoleMetricExporter\n"
        "from opentelemetry.sdk.trace.export import ConsoleSpanExporter\n"
        "Spans = lambda: ConsoleSpanExporter(out=open('spans', 'w'))\n"
        "Metrics = lambda: ConsoleMetricExporter(out=open('metrics', 'w'))\n"
    )
    chosen = {"OTEL_TRACES_EXPORTER": "vendor", "OTEL_METRICS_EXPORTER": "vendor", "PYTHONPATH": package.parent}
    job = run("import torch; torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()", **chosen)
    assert '"name": "startup"' in (job.folder / "spans").read_text()
    assert '"name": "pytorch.time"' in (job.folder / "metrics").read_text()


def test_the_sdks_otlp_exporter_can_take_the_place_of_ours(run, receiver):
    script = "import torch; torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()"
    run(script, OTEL_TORCH_DIR=None, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url, OTEL_TORCH_OTLP_CLIENT="sdk")
    assert all(headers["user-agent"].startswith("OTel-OTLP-Exporter-Python") for headers in receiver.headers)
    assert receiver.telemetry.named("startup") and receiver.telemetry.latest("pytorch.time")


def test_spans_need_no_sdk_and_a_backend_can_add_to_its_compiles(start):
    script = """
    import sys, torch
    from opentelemetry import trace

    def backend(graph, inputs):
        span = trace.get_current_span()
        span.set_attributes({"kernels": 3, "no value": inputs[0]})
        span.add_event("tuned", {"best": [64, 2]})
        span.record_exception(ValueError("password=hunter2hunter2"))
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    fact(has_sdk="opentelemetry.sdk.trace" in sys.modules)
    """
    job = start(script).wait(declared=False)
    (span,) = job.telemetry.compiles()
    assert (job.facts["has_sdk"], span["kernels"], span.get("no value")) == (False, 3, None)
    text = "".join(path.read_text() for path in job.directory.glob("*.traces.jsonl"))
    assert ('"name":"tuned"' in text, '"stringValue":"ValueError"' in text, "hunter2" in text) == (True, True, False)
