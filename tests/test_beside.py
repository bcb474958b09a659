"""The plugin beside what an application already has: an agent, a configuration file, other tracers and samplers."""

import importlib.util
import itertools
import os
import sys
from pathlib import Path

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.version import __version__ as sdk_version
from telemetry import Telemetry

from otel_torch._signals.spans import Spans

pytestmark = pytest.mark.warm

# Compiles in startup, in a step, and after the last step.
TRAIN = """
import torch
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
double = torch.compile(lambda x: x * 2, backend="eager", dynamic=False)
for size in (2, 2, 2, 3):
    double(torch.ones(size))
    optimizer.step()
double(torch.ones(4))
"""
ONE_STEP = "import torch\ntorch.optim.SGD([torch.ones(1, requires_grad=True)]).step()"
PARENTS = ["startup", "step", "unfinished step"]


def parents_of_compiles(telemetry):
    return [getattr(telemetry.parent(span), "name", None) for span in telemetry.compiles()]


def test_a_job_has_the_sdk_that_the_test_run_asks_for(run):
    (startup,) = run(ONE_STEP).telemetry.named("startup")
    assert startup["telemetry.sdk.version"] == os.environ.get("EXPECTED_SDK", sdk_version)


def test_under_opentelemetry_instrument_the_folder_gets_our_telemetry_too(run, receiver):
    script = "from opentelemetry import trace\ntrace.get_tracer('application').start_span('request').end()" + TRAIN
    job = run(
        script,
        plugin=False,
        prefix=[Path(sys.executable).with_name("opentelemetry-instrument")],
        OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url,
        OTEL_EXPORTER_OTLP_PROTOCOL="http/protobuf",
        OTEL_LOGS_EXPORTER="none",
    )
    assert len(list(job.directory.iterdir())) == 2
    for telemetry in (job.telemetry, receiver.telemetry):
        assert parents_of_compiles(telemetry) == PARENTS
        assert telemetry.history("pytorch.step.duration")[-1].value == 4
    assert [len(each.named("request")) for each in (job.telemetry, receiver.telemetry)] == [0, 1]


def test_a_configuration_file_is_said_once_not_to_be_used(run):
    script = f"{ONE_STEP}\nimport otel_torch\notel_torch.uninstrument(), otel_torch.instrument()"
    job = run(script, OTEL_CONFIG_FILE="otel.yaml", messages=1)
    assert "OTEL_CONFIG_FILE is not used" in job.messages[0]
    assert job.telemetry.named("startup")


@pytest.mark.skipif(not importlib.util.find_spec("logfire"), reason="tests/other-sdks runs this with logfire")
def test_logfires_providers_get_whole_traces_and_metrics(run, receiver):
    script = f"""
import logfire, otel_torch
logfire.configure(send_to_logfire=False, console=False)
otel_torch.instrument()
{TRAIN}
otel_torch.flush()
"""
    run(script, plugin=False, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url, OTEL_LOGS_EXPORTER="none")
    spans = Telemetry(request for request in receiver.requests if "resourceSpans" in request)
    assert parents_of_compiles(spans) == PARENTS
    groups = (group for request in receiver.requests for group in request.get("resourceMetrics", ()))
    metrics = (metric for group in groups for scope in group["scopeMetrics"] for metric in scope["metrics"])
    # logfire makes every histogram an exponential one.
    steps = (metric["exponentialHistogram"] for metric in metrics if metric["name"] == "pytorch.step.duration")
    assert max(int(point["count"]) for each in steps for point in each["dataPoints"]) == 4


class EveryOther(sampling.Sampler):
    """As a sampler that limits a rate, it gives two answers for one span."""

    def __init__(self):
        self._samplers = itertools.cycle([sampling.ALWAYS_ON, sampling.ALWAYS_OFF])

    def should_sample(self, *arguments, **options):
        return next(self._samplers).should_sample(*arguments, **options)

    def get_description(self):
        return "every other"


class Opaque(trace.Tracer):
    """A vendor's tracer, whose ids we cannot choose."""

    def __init__(self, tracer):
        self.start_span = tracer.start_span

    start_span = start_as_current_span = None


class Proxy(trace.Tracer):
    def __init__(self, tracer):
        self.tracer = tracer

    def start_span(self, *arguments, **options):
        return self.tracer.start_span(*arguments, **options)

    start_as_current_span = None


def recorded(sampler, wrap=lambda tracer: tracer):
    exporter, provider, spans = InMemorySpanExporter(), TracerProvider(sampler, shutdown_on_exit=False), Spans()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    spans.use(wrap(provider.get_tracer("ours")))
    return spans, exporter


@pytest.mark.parametrize(
    ("sampler", "wrap", "with_a_parent"),
    [
        (sampling.DEFAULT_ON, Proxy, 6),
        (sampling.DEFAULT_ON, Opaque, 0),
        (sampling.ParentBased(EveryOther()), Proxy, 3),
    ],
    ids=["proxy", "opaque", "rate limit"],
)
def test_no_span_names_a_step_that_is_never_exported(sampler, wrap, with_a_parent):
    spans, exporter = recorded(sampler, wrap)
    for number in range(1, 7):
        step = spans.reserve("step", (number, number))
        spans.emit("compile", step, 1, 2, {})
        spans.emit("step", None, 0, 3, {}, reserved=step)
    spans.use(trace.NoOpTracer())
    exported = exporter.get_finished_spans()
    parents = [span.parent.span_id for span in exported if span.parent]
    assert set(parents) <= {span.context.span_id for span in exported}
    assert (len(parents), len(exported) >= 6) == (with_a_parent, True)


def test_a_compile_under_a_span_that_the_application_sampled_out_is_a_root_with_a_link():
    spans, exporter = recorded(sampling.ALWAYS_ON)
    spans.emit("compile", trace.SpanContext(7, 8, False), 1, 2, {})
    spans.use(trace.NoOpTracer())
    (span,) = exporter.get_finished_spans()
    assert (span.parent, [link.context.span_id for link in span.links]) == (None, [8])
