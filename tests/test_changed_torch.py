"""A torch in which a private name has gone or changed: that probe warns once, and the others go on.

Each change is made just while the plugin attaches, or in a way that torch itself does not mind.
"""

import pytest
from harness import HAS_HOOKS
from harness import run as run_in

SCRIPT = """
import os, sys
from unittest import mock
import torch, torch._dynamo, torch.distributed as dist
import otel_torch, otel_torch._runtime, otel_torch._export.pipeline
from torch._dynamo import callback, metrics_context, symbolic_convert, utils

c10d, loaders = dist.distributed_c10d, torch.utils.data.dataloader
translator = symbolic_convert.InstructionTranslatorBase
breaks = translator if hasattr(translator, "log_graph_break") else symbolic_convert
torch.optim.SGD([torch.ones(1, requires_grad=True)])

def missing(owner, name):
    original = vars(owner)[name]
    delattr(owner, name)
    otel_torch.instrument()
    setattr(owner, name, original)

def resigned(owner, name):
    original = getattr(owner, name)
    setattr(owner, name, lambda *renamed, **options: original(*renamed, **options))
    otel_torch.instrument()

def replaced(owner, name, value):
    setattr(owner, name, value)
    otel_torch.instrument()

def work():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for batch in torch.utils.data.DataLoader([1.0]):
        with torch.monitor._WaitCounter("work").guard():
            dist.all_reduce(batch)
        result = torch.compile(lambda x: x + 1, backend="eager")(batch)
        torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
    otel_torch.flush()
    dist.destroy_process_group()
    return result.item()

for number, change in enumerate(sys.argv[1:]):
    if os.fork() == 0:
        os.environ["OTEL_SERVICE_NAME"] = str(number)
        os.dup2(os.open(f"stderr{number}", os.O_WRONLY | os.O_CREAT), 2)
        eval(change)
        fact(**{str(number): work()})
        otel_torch.uninstrument()
        os._exit(0)
    os.wait()
"""

METRICS = {
    "wait_counters": "pytorch.wait_counter.duration",
    "compile": "pytorch.compile.duration",
    "steps": "pytorch.step.duration",
    "dataloader": "pytorch.dataloader.duration",
    "collectives": "pytorch.collective.operations",
}
DYNAMO = [
    'callback.CompilationCallbackHandler, "install_callbacks"',
    'metrics_context.MetricsContext, "__exit__"',
    'utils.ChromiumEventLogger, "log_event_start"',
    'utils.ChromiumEventLogger, "log_event_end"',
    'utils.ChromiumEventLogger, "log_instant_event"',
    'breaks, "log_graph_break"',
]
GROUPS = ("rendezvous", "_new_process_group_helper", "_register_process_group", "_unregister_all_process_groups")
CHANGES = {
    **{f"{how}({name})": "compile" for name in DYNAMO for how in ("missing", "resigned")},
    **{f'missing(c10d, "{name}")': "process_groups" for name in GROUPS},
    'resigned(c10d, "_new_process_group_helper")': "process_groups",
    'missing(torch._C._monitor, "_WaitCounter")': "wait_counters",
    'missing(loaders, "_BaseDataLoaderIter")': "dataloader",
    'missing(sys.modules["torch.optim.optimizer"], "_global_optimizer_post_hooks")': "steps",
    'replaced(dist.ProcessGroup, "register_post_hook", lambda self: None)'
    if HAS_HOOKS
    else 'replaced(torch._C._distributed_c10d, "_dump_fr_trace", lambda: None)': (
        "collectives" if HAS_HOOKS else "flight_recorder"
    ),
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return run_in(tmp_path_factory.mktemp("changed"), SCRIPT, *CHANGES, plugin=False, warm=True)


@pytest.mark.parametrize(("number", "change"), list(enumerate(CHANGES)), ids=list(CHANGES))
def test_only_that_probe_is_lost(job, number, change):
    stderr = (job.folder / f"stderr{number}").read_text()
    assert job.facts.get(str(number)) == 2, stderr
    (message,) = [line for line in stderr.splitlines() if line.startswith("otel_torch:")]
    assert f"the {CHANGES[change]} probe failed" in message
    lost = "collectives" if CHANGES[change] in ("process_groups", "flight_recorder") else CHANGES[change]
    exported = {point.name for point in job.telemetry.points if point["service.name"] == str(number)}
    assert {metric for probe, metric in METRICS.items() if probe != lost} <= exported


def test_a_torch_that_cannot_hide_hooks_from_dynamo_costs_one_line_and_no_probe(run):
    job = run(SCRIPT, 'missing(torch._C._dynamo.eval_frame, "_FrameExecStrategy")', plugin=False)
    (message,) = [line for line in (job.folder / "stderr0").read_text().splitlines() if line.startswith("otel_torch:")]
    assert ("hiding from Dynamo failed" in message, job.facts) == (True, {"0": 2})
    assert set(METRICS.values()) <= {point.name for point in job.telemetry.points}
