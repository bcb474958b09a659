"""What the files keep of a long run."""

import json
import random
import threading
from types import SimpleNamespace

import pytest
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext
from telemetry import Telemetry

from otel_torch._export.files import MetricFiles, SpanFiles
from otel_torch._export.producer import Export, Producer
from otel_torch._export.sender import Outage, Sender
from otel_torch._report import gate
from otel_torch._report.read import files, recording
from otel_torch._report.result import diagnose
from otel_torch._schema import names
from otel_torch._settings.config import load
from otel_torch._signals.metrics import Metrics

pytestmark = pytest.mark.warm

LIMIT = 100_000


def writer(kind, folder, limit=LIMIT):
    hub = SimpleNamespace(config=load({"OTEL_TORCH_FILE_LIMIT": str(limit)}), metrics=Metrics())
    resource = {names.INSTANCE_ID: "one"}
    return kind(str(folder / "job"), hub, lambda: resource, Outage("write", "")), hub.metrics


def span(name, number, parent=None, size=0):
    context, above = (n and SpanContext(1, n, False) for n in (number, parent))
    attributes = {names.CODE_STACKTRACE: "x" * size}
    return ReadableSpan(name, context, above, attributes=attributes, start_time=number, end_time=number)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def dropped(metrics, reason):
    return metrics.snapshot().get((names.DROPPED, ((names.DROP_REASON, reason),)), 0)


@pytest.mark.parametrize("share_of_rare", [0, 0.004, 0.2, 1])
def test_the_cap_always_holds_and_each_rare_span_is_on_file_or_counted(tmp_path, share_of_rare):
    (spans, metrics), chance, made, number = writer(SpanFiles, tmp_path), random.Random(0), 0, 0
    for _ in range(20):
        batch = []
        for number in range(number + 1, number + 1 + chance.choice([1, 5, 256])):  # noqa: B020
            rare = chance.random() < share_of_rare
            made += rare
            batch.append(
                span("stall", number, size=chance.choice([0] * 30 + [16_000])) if rare else span("step", number)
            )
        spans.write(batch)
        assert size_of(tmp_path) <= LIMIT
    kept, lost = Telemetry.from_folder(tmp_path), dropped(metrics, "rare_spans_lost")
    assert (len(kept.named("stall")) + lost, bool(lost)) == (made, share_of_rare > 0.01)
    assert [int(each.id, 16) for each in (kept.spans[0], kept.spans[-1])] == [1, number]
    assert bool(gate.lost_events(recording.read(files.find_files([tmp_path])))) == bool(lost)


def test_the_step_around_a_rare_span_is_kept_with_it(tmp_path):
    spans, _ = writer(SpanFiles, tmp_path)
    for number in range(1, 600):
        if number == 200:
            spans.write([span("graph_break", 9999, parent=200)])
        spans.write([span("step", number)])
    kept = Telemetry.from_folder(tmp_path)
    assert kept.parent(*kept.named("graph_break")).name == "step"
    assert f"{199:016x}" not in {each.id for each in kept.spans}


def test_a_full_queue_still_takes_rare_spans_and_counts_those_that_it_cannot(tmp_path):
    spans, metrics = writer(SpanFiles, tmp_path)
    write, stuck, free = spans.write, threading.Event(), threading.Event()
    spans.write = lambda items: (stuck.set(), free.wait(60), write(items))
    sender = Sender(spans, metrics, capacity=4, batch=4, delay=None)
    sender.put(span("step", 1))
    assert stuck.wait(60)
    for number, name in enumerate(["step"] * 10 + ["stall"] * 5, 2):
        sender.put(span(name, number))
    free.set()
    assert sender.flush().wait(60)
    sender.stop()
    assert [each.name for each in Telemetry.from_folder(tmp_path).spans] == ["step"] * 5 + ["stall"] * 4
    assert (dropped(metrics, "export_queue_full"), dropped(metrics, "rare_spans_lost")) == (7, 1)


def test_steady_training_gets_a_line_a_minute_and_a_hang_or_a_new_series_one_at_once(tmp_path):
    (file, metrics), producer = writer(MetricFiles, tmp_path, 10**8), Producer(dict, delta=False)

    def lines_from(exports, steps):
        before = len(path.read_bytes().splitlines()) if path.exists() else 0
        for _ in range(exports):
            metrics.observe(names.STEP_DURATION, [1.0] * steps)
            file.write([Export(producer.produce(metrics.snapshot()), complete=False)])
        return len(path.read_bytes().splitlines()) - before

    path = tmp_path / "job.metrics.jsonl"
    assert (lines_from(30, steps=10), lines_from(61, steps=10)) == (30, 10)
    metrics.drop(names.Drop.EXPORT_FAILED)
    assert (lines_from(1, steps=10), lines_from(1, steps=10), lines_from(1, steps=0)) == (1, 0, 1)
    last = Telemetry([json.loads(path.read_bytes().splitlines()[-1])])
    assert last.total("pytorch.step.duration") == 930


def test_a_recompile_from_the_middle_of_a_rotated_run_is_still_found(run):
    script = """
    import torch, otel_torch
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    double = torch.compile(lambda x: x * 2, backend="eager")
    for step in range(3000):
        double(torch.ones(2 if step < 1500 else 3))
        optimizer.step()
        step % 100 or otel_torch.flush()
    """
    job = run(script, OTEL_TORCH_FILE_LIMIT="200KB", OTEL_TORCH_DETAIL="full")
    assert 1000 not in {span.get("pytorch.step.number") for span in job.telemetry.spans}
    assert sum(path.stat().st_size for path in job.directory.glob("*.traces*")) <= 200_000
    assert [job.telemetry.parent(each).name for each in job.telemetry.compiles()] == ["startup", "step"]
    recorded = recording.read(files.find_files([job.directory]))
    assert "recompile" in [finding.kind for finding in diagnose(recorded).findings]
    assert gate.lost_events(recorded) is None
