"""Unchanged scripts, through the real Collector on the committed file, into Jaeger and Prometheus."""

import pytest
from harness import HAS_HOOKS, ROOT, eventually, free_port

pytestmark = pytest.mark.stack


def tags(span):
    return {tag["key"]: tag["value"] for tag in span["tags"]}


def test_compiles_reach_jaeger_and_waits_reach_prometheus(stack, run):
    script = f"""
    import torch
    model = torch.compile(torch.nn.Linear(4, 4))
    model(torch.ones(2, 4)).sum().backward()
    store = torch.distributed.TCPStore("127.0.0.1", {free_port()}, is_master=True, wait_for_workers=False)
    for number in range(100):
        store.set(str(number), "x")
    """
    # With a cache hit there would be no backward compile.
    no_cache = {"TORCHINDUCTOR_AUTOGRAD_CACHE": 0}
    run(script, OTEL_TORCH_DIR=None, OTEL_EXPORTER_OTLP_ENDPOINT=stack.otlp_http, **no_cache)

    def compiles():
        found = [tags(span) for trace in stack.traces("train.py") for span in trace["spans"]]
        return {
            (t["pytorch.compile.trigger"], t["pytorch.compile.id"]) for t in found if "pytorch.compile.trigger" in t
        }

    eventually(lambda: compiles() == {("DYNAMO", "0/0"), ("LAZY_BACKWARD", "0/0")})
    selector = '{job="train.py", pytorch_wait_counter_name="pytorch.wait_counter.TCPStore__set"}'
    (count,) = eventually(lambda: stack.query(f"pytorch_wait_counter_duration_seconds_count{selector}"))
    assert count["value"][1] == "100"
    assert count["metric"]["pytorch_job_id"]
    buckets = stack.query(f"pytorch_wait_counter_duration_seconds_bucket{selector}")
    assert {bucket["metric"]["le"]: bucket["value"][1] for bucket in buckets}["3600"] == "100"


def test_jaeger_shows_the_late_rank_and_the_waiting_ones_in_one_trace(stack, run):
    export = {"OTEL_EXPORTER_OTLP_ENDPOINT": stack.otlp_grpc, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    run(ROOT / "examples/straggler.py", ranks=3, torchrun=True, OTEL_TORCH_DIR=None, **export)

    def fourth_step():
        traces = stack.traces("straggler.py", tags='{"pytorch.step.number": "4"}')
        return sum(span["operationName"] == "all_reduce" for t in traces for span in t["spans"]) == 3 and traces

    (trace,) = eventually(fourth_step)
    steps = {span["spanID"]: span["operationName"] for span in trace["spans"] if not span["references"]}
    assert sorted(steps.values()) == ["step rank 0", "step rank 1", "step rank 2"]
    reduces = {steps[s["references"][0]["spanID"]]: s for s in trace["spans"] if s["operationName"] == "all_reduce"}
    late = reduces.pop("step rank 1")
    for waiting in reduces.values():
        assert late["startTime"] - waiting["startTime"] > 100_000
        if HAS_HOOKS:
            assert waiting["startTime"] + waiting["duration"] >= late["startTime"]
    eventually(lambda: stack.query('pytorch_step_duration_seconds_count{job="straggler.py"} == 30')[2:])
    counts = stack.query('pytorch_step_duration_seconds_count{job="straggler.py"}')
    assert sorted(series["metric"]["pytorch_rank"] for series in counts) == ["0", "1", "2"]
    assert len({series["metric"]["pytorch_job_id"] for series in counts}) == 1


def test_jaeger_finds_a_crash_by_the_error_tag(stack, run):
    script = """
    import torch
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    for step in range(5):
        if step == 3:
            raise ValueError("the loss is nan")  # raises
        optimizer.step()
    """
    export = {"OTEL_TORCH_DIR": None, "OTEL_EXPORTER_OTLP_ENDPOINT": stack.otlp_http, "OTEL_SERVICE_NAME": "endings"}
    job = run(script, code=1, **export)
    eventually(lambda: stack.traces("endings", operation="exit") and stack.traces("endings", operation="step"))

    (trace,) = stack.traces("endings", tags='{"error": "true"}')
    (span,) = trace["spans"]
    assert span["operationName"] == "exit"
    expected = {
        "error.type": "ValueError",
        "exception.message": "the loss is nan",
        "code.line.number": job.line("raises"),
        "pytorch.step.number": 3,
        "process.exit.code": 1,
    }
    assert expected.items() <= tags(span).items()
