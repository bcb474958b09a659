"""No compile span refers to a parent that is never exported."""

import pytest
from harness import run as run_in

SCRIPT = """
import contextlib, os, threading
from unittest import mock
import torch
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
import otel_torch

UNSAMPLED = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-00"
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])

class Without(sampling.Sampler):
    def __init__(self, name, decision=sampling.Decision.DROP):
        self.name, self.decision = name, decision
    def should_sample(self, parent_context, trace_id, name, *args, **kwargs):
        return sampling.SamplingResult(self.decision if name == self.name else sampling.Decision.RECORD_AND_SAMPLE)
    def get_description(self):
        return "without one name"

def compile_once(backend="aot_eager"):
    torch.compiler.reset()
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))

@contextlib.contextmanager
def job(name, sampler=sampling.DEFAULT_ON, shared=False, **variables):
    provider, exporter = TracerProvider(sampler), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with mock.patch.dict(os.environ, OTEL_TORCH_JOB_ID=name, **variables):
        otel_torch.instrument(provider if shared else None)
        yield provider
        otel_torch.uninstrument()
    spans = exporter.get_finished_spans()
    fact(**{name: [[s.name, f"{s.context.span_id:016x}", s.parent and f"{s.parent.span_id:016x}"] for s in spans]})

def in_a_request(name, *args, **options):
    with job(name, *args, **options) as provider, provider.get_tracer("application").start_as_current_span("request"):
        compile_once()

in_a_request("another provider")
in_a_request("another provider that drops it", sampling.ALWAYS_OFF)
in_a_request("and we keep everything", sampling.ALWAYS_OFF, OTEL_TRACES_SAMPLER="always_on")
in_a_request("and at basic detail", sampling.ALWAYS_OFF, OTEL_TORCH_DETAIL="basic")
in_a_request("one provider that drops it", Without("request"), shared=True)
in_a_request("recorded and not sampled", Without("request", sampling.Decision.RECORD_ONLY), shared=True)
for name, options in {
    "startup dropped": dict(sampler=Without("startup"), shared=True),
    "a phase dropped": dict(sampler=Without("backend_compile"), shared=True),
    "the compile only recorded": dict(sampler=Without("dynamo <lambda>", sampling.Decision.RECORD_ONLY), shared=True),
    "traceparent not sampled": dict(TRACEPARENT=UNSAMPLED),
    "but we keep everything": dict(TRACEPARENT=UNSAMPLED, OTEL_TRACES_SAMPLER="always_on"),
    "basic detail": dict(OTEL_TORCH_DETAIL="basic"),
    "no steps probe": dict(OTEL_TORCH_DISABLED_PROBES="steps"),
}.items():
    with job(name, **options):
        compile_once()

with job("half of the traces", OTEL_TRACES_SAMPLER="traceidratio", OTEL_TRACES_SAMPLER_ARG="0.5"):
    for _ in range(24):
        optimizer.step()
        compile_once("eager")

for steps in (0, 2):
    with job(f"shut down after {steps} steps", shared=True) as provider:
        for _ in range(steps):
            compile_once("eager")
            optimizer.step()
        compile_once()
        provider.shutdown()

inside, done = threading.Event(), threading.Event()
def stuck(graph, inputs):
    inside.set()
    done.wait(60)
    return graph.forward
with job("ended during a compile"):
    thread = threading.Thread(target=compile_once, args=[stuck])
    thread.start()
    inside.wait(60)
done.set()
thread.join()
"""

# The name of the last compile's parent. None is a root, and "dropped" is a compile that the sampler left out.
PARENTS = {
    "another provider": "request",
    "another provider that drops it": "startup",
    "and we keep everything": "startup",
    "and at basic detail": None,
    "one provider that drops it": "startup",
    "recorded and not sampled": "startup",
    "startup dropped": None,
    "a phase dropped": "startup",
    "the compile only recorded": "dropped",
    "traceparent not sampled": "dropped",
    "but we keep everything": "startup",
    "basic detail": None,
    "no steps probe": None,
    "shut down after 0 steps": "startup",
    "shut down after 2 steps": "unfinished step",
    "ended during a compile": "startup",
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """For each job, the name and the parent of each span id, whether it went to the files or to the application."""
    job = run_in(tmp_path_factory.mktemp("parents"), SCRIPT, plugin=False, warm=True)
    assert "ended span" not in job.stderr
    jobs = {run: {id: (name, parent) for name, id, parent in spans} for run, spans in job.facts.items()}
    for span in job.telemetry.spans:
        jobs[span["pytorch.job.id"]][span.id] = (span.name, span.parent)
    return jobs


def orphans(spans):
    """Startup itself stays under TRACEPARENT, whatever became of that span."""
    return [name for name, parent in spans.values() if parent and parent not in spans and name != "startup"]


@pytest.mark.parametrize("run", PARENTS)
def test_every_parent_is_exported(exported, run):
    spans = exported[run]
    assert orphans(spans) == []
    parents = [parent and spans[parent][0] for name, parent in spans.values() if name.startswith("dynamo ")]
    assert (parents or ["dropped"])[-1] == PARENTS[run]


def test_sampling_by_trace_keeps_a_compile_with_its_step(exported):
    spans = exported["half of the traces"]
    assert orphans(spans) == []
    assert any(name.startswith("dynamo ") for name, _ in spans.values())
