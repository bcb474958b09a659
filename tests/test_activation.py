"""The ways to switch the plugin on and off."""

import random
import sys
from pathlib import Path

import pytest
from harness import run as run_in

MODULES = """
import importlib.util, sys
def loaded(*prefixes):
    return sorted(name for name in sys.modules if name.startswith(prefixes))
importlib.util.find_spec("torch")
fact(before=loaded("otel_torch", "opentelemetry", "torch", "ctypes"))
import torch
fact(after=loaded("otel_torch", "opentelemetry"), heavy=loaded("torch._dynamo", "grpc", "rich", "google.protobuf"))
fact(loader=type(torch.__loader__).__name__)
if "otel_torch" in sys.modules:
    sys.modules["otel_torch"].flush()  # A process that only imports torch keeps no files.
"""


@pytest.mark.parametrize("value", [None, "0", " Off "])
def test_with_the_variable_off_nothing_of_ours_or_of_opentelemetry_is_imported(run, value):
    job = run(MODULES, OTEL_TORCH_ENABLED=value)
    assert (job.facts["after"], job.directory.exists()) == ([], False)


def test_with_it_on_nothing_heavy_loads_before_torch_and_dynamo_never_does(run):
    job = run(MODULES, OTEL_TORCH_ENABLED='"TRUE"')
    assert job.facts["before"] == ["otel_torch", "otel_torch._boot", "otel_torch._imports"]
    assert (job.facts["heavy"], job.facts["loader"]) == ([], "SourceFileLoader")
    (startup,) = job.telemetry.named("startup")
    assert (startup["service.name"], startup["process.pid"], startup.rank) == ("train.py", job.processes[0].pid, None)
    assert startup["pytorch.version"].startswith("2.")
    assert startup["pytorch.job.id"]


def test_a_bad_value_is_named_and_sdk_disabled_is_obeyed(run):
    job = run("import torch", OTEL_TORCH_ENABLED="ture", messages=1)
    assert "OTEL_TORCH_ENABLED='ture'" in job.messages[0]
    assert not job.directory.exists()
    assert not run("import torch", OTEL_SDK_DISABLED="true").directory.exists()


def test_the_api_does_nothing_while_the_plugin_is_off(run):
    script = """
    import sys, otel_torch
    otel_torch.heartbeat(), otel_torch.flush(), otel_torch.uninstrument()
    with otel_torch.lease(1, "nothing"):
        fact(loaded=[name for name in sys.modules if name.startswith(("torch", "opentelemetry"))])
    """
    assert run(script, plugin=False).facts == {"loaded": []}


PROVIDERS = """
import gc, random, sys, threading, time
import torch, torch._dynamo, otel_torch
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

exporter, reader, tracers = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
tracers.add_span_processor(SimpleSpanProcessor(exporter))
meters = MeterProvider([reader])

def work():
    torch.compiler.reset()
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    counter = torch.monitor._WaitCounter("mine")
    for number in range(1000):
        with counter.guard():
            number % 500 or time.sleep(0.03)

def collected():
    data = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    found = {m.name: p for m in data for p in m.data.data_points if "mine" in p.attributes.values()}
    spans = [span for span in exporter.get_finished_spans() if span.name.startswith("dynamo")]
    return found.get("pytorch.wait_counter.duration"), found.get("pytorch.wait_counter.active"), spans

def hooks():
    c10d, hooked = torch.distributed.distributed_c10d, sys.modules["torch.optim.optimizer"]
    owners = (torch._dynamo.callback.CompilationCallbackHandler, torch._dynamo.utils.ChromiumEventLogger, c10d,
              torch._dynamo.metrics_context.MetricsContext, torch._dynamo.symbolic_convert,
              torch._dynamo.symbolic_convert.InstructionTranslatorBase,
              torch.utils.data.dataloader._SingleProcessDataLoaderIter)
    functions = [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
    optimizer_hooks = dict(hooked._global_optimizer_post_hooks)
    return functions, list(gc.callbacks), list(sys.meta_path), optimizer_hooks, threading.enumerate()
"""


@pytest.fixture(scope="module")
def with_providers(tmp_path_factory):
    script = """
before = hooks()
otel_torch.instrument(tracers, meters)
otel_torch.instrument(tracers, meters)
random.seed(1)
work()
histogram, active, spans = collected()
exact = dict(otel_torch._native.backend.load().readings())["mine"]
fact(first=[histogram.count, list(histogram.bucket_counts) == exact.counts[:], active.value, len(spans)])
fact(sums=[histogram.sum, sum(exact.sums_us) / 1e6], random=random.random())
fact(job_ids=[histogram.attributes["pytorch.job.id"], spans[0].attributes["pytorch.job.id"]])
with tracers.get_tracer("application").start_as_current_span("request") as request:
    with torch.monitor._WaitCounter("slow").guard():
        time.sleep(1.1)
otel_torch.flush()
fact(slow=[span.parent == request.context for span in exporter.get_finished_spans() if span.name == "wait slow"])
otel_torch.uninstrument()
otel_torch.uninstrument()
time.sleep(0.3)
fact(restored=[a == b for a, b in zip(hooks(), before)])
work()
fact(off=[collected()[0].count, len(collected()[2])])
fact(untouched=[type(trace.get_tracer_provider()).__name__, type(metrics.get_meter_provider()).__name__])
trace.set_tracer_provider(tracers), metrics.set_meter_provider(meters)
otel_torch.instrument()
work()
fact(again=[collected()[0].count, len(collected()[2])])
"""
    return run_in(tmp_path_factory.mktemp("providers"), PROVIDERS + script, plugin=False)


def test_a_callers_providers_get_exact_histograms_and_spans_without_a_flush(with_providers):
    facts = with_providers.facts
    assert facts["first"] == [1000, True, 0, 1]
    assert facts["sums"][0] == pytest.approx(facts["sums"][1], rel=1e-9)
    assert len(set(facts["job_ids"])) == 1
    assert not with_providers.directory.exists()


def test_a_callers_provider_does_not_draw_from_random_for_us(with_providers):
    assert with_providers.facts["random"] == random.Random(1).random()


def test_a_slow_wait_nests_under_the_applications_span(with_providers):
    assert with_providers.facts["slow"] == [True]


def test_uninstrument_undoes_everything_and_instrument_works_again_with_the_globals(with_providers):
    facts = with_providers.facts
    assert facts["restored"] == [True] * 5
    assert (facts["off"], facts["again"]) == ([1000, 1], [2000, 2])
    assert facts["untouched"] == ["ProxyTracerProvider", "_ProxyMeterProvider"]


def test_the_variable_and_a_call_instrument_once_and_the_callers_providers_win(run):
    script = "otel_torch.instrument(tracers, meters)\nwork()\nfact(found=[collected()[0].count, len(collected()[2])])"
    job = run(PROVIDERS + script)
    assert (job.facts["found"], job.telemetry.compiles()) == ([1000, 1], [])


@pytest.mark.parametrize("order", ["{set}; import torch", "import torch; {set}"], ids=["before us", "after us"])
def test_the_variable_leaves_the_applications_global_providers_alone(run, order):
    script = f"""
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    mine = TracerProvider()
    {order.format(set="trace.set_tracer_provider(mine)")}
    with trace.get_tracer("application").start_as_current_span("request") as span:
        with torch.monitor._WaitCounter("brief").guard():
            fact(mine=trace.get_tracer_provider() is mine and span.is_recording())
    """
    job = run(script)
    assert (job.facts, job.stderr) == ({"mine": True}, "")
    assert job.telemetry.total("pytorch.wait_counter.duration", "brief") == 1


def test_opentelemetry_instrument_finds_the_entry_point(run, receiver):
    script = "import torch\ntorch.compile(lambda x: x + 1, backend='eager')(torch.ones(1))"
    settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}
    agent = Path(sys.executable).with_name("opentelemetry-instrument")
    run(script, plugin=False, prefix=[agent], OTEL_LOGS_EXPORTER="none", OTEL_SERVICE_NAME="agent", **settings)
    (span,) = receiver.telemetry.compiles()
    assert span["service.name"] == "agent"
    assert span["telemetry.auto.version"]
    assert receiver.telemetry.parent(span).name == "startup"
    assert receiver.telemetry.total("pytorch.compile.duration") == 1


def test_bad_arguments_get_a_warning_and_no_exception(run):
    script = """
    import torch, otel_torch
    otel_torch.instrument("not a provider")
    for seconds in (float("nan"), -1, None):
        with otel_torch.lease(seconds, "bad"):
            pass
    """
    job = run(script, messages=2)
    assert "tracer_provider" in job.messages[0]
    assert "lease(nan)" in job.messages[1]


def test_disabled_probes_are_silent_and_the_others_work(run):
    script = """
    import torch
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
    torch.compile(lambda x: x + 1, backend="eager")(next(iter(torch.utils.data.DataLoader([1]))))
    """
    telemetry = run(script, OTEL_TORCH_DISABLED_PROBES="Wait_Counters, steps,stall").telemetry
    kinds = {point.name.split(".")[1] for point in telemetry.points}
    assert kinds == {"compile", "dataloader"}
    assert telemetry.named("startup") == []
