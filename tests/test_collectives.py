"""Real gloo ranks on loopback."""

import re
from collections import Counter

import pytest
from harness import GLOO_TRACKS_ALL, HAS_HOOKS, TORCH, free_port
from harness import run as run_in

pytestmark = pytest.mark.warm

PARALLEL = """
import pickle, time
import torch, torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")  # joins
rank = dist.get_rank()
torch.manual_seed(0)
losses = []

def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        loss = model(torch.full((2, 4), float(rank + step))).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item().hex())

train(torch.compile(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4)), backend="aot_eager"))
train(fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,))))
later = dist.new_group(group_desc="later")

@torch.compile(backend="aot_eager", fullgraph=True)
def summed(x):
    y = x + 1
    dist.all_reduce(y, group=later)
    return functional.all_reduce(y, "sum", later) * 2

for _ in range(3):
    losses.append(summed(torch.ones(5, dtype=torch.float64)).sum().item().hex())
dist.send(torch.ones(6), 1) if rank == 0 else dist.recv(torch.ones(6), 0)
dist.barrier()
entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace(True, False, False)).get("entries", [])
fact(**{
    f"recorded{rank}": [entry["profiling_name"] for entry in entries],
    f"results{rank}": [losses, counters["stats"], counters["frames"], sum(counters["graph_break"].values())],
})
dist.destroy_process_group()
time.sleep(0.2)  # Without the plugin, nothing else lets gloo's threads finish before the interpreter does.
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return run_in(tmp_path_factory.mktemp("parallel"), PARALLEL, ranks=2, torchrun=True, OTEL_TORCH_DETAIL="full")


def family(recorded):
    return recorded.removeprefix("gloo:").split()[0].strip("_").removesuffix("_base").removesuffix("_coalesced")


@pytest.mark.parametrize("rank", [0, 1])
def test_counts_equal_the_flight_recorders_for_ddp_fsdp_and_compiled_collectives(job, rank):
    ours = Counter()
    for point in job.telemetry.latest("pytorch.collective.operations", rank=rank):
        ours[point["pytorch.collective.op"]] += point.value
    assert ours["all_gather"] >= 3
    assert ours["all_reduce"] >= 9
    assert (ours["recv" if rank else "send"], ours["reduce_scatter"]) == ((1, 3) if HAS_HOOKS else (0, 0))
    if not GLOO_TRACKS_ALL:  # The hooks know more than this recorder does.
        ours["all_reduce"] += ours.pop("reduce_scatter", 0)
        del ours["send"], ours["recv"]
    assert ours == Counter(map(family, job.facts[f"recorded{rank}"]))


def test_a_group_made_later_is_counted_with_its_bytes(job):
    assert job.telemetry.total("pytorch.collective.operations", "all_reduce", "later", rank=0) == 6
    assert job.telemetry.total("pytorch.collective.bytes", "all_reduce", "later", rank=0) == 6 * 5 * 8


def test_a_step_is_one_trace_and_its_collectives_say_what_was_timed(job):
    telemetry = job.telemetry
    steps = [span for span in telemetry.named("step") if span["pytorch.step.number"] == 3]
    assert sorted(span.name for span in steps) == ["step rank 0", "step rank 1"]
    assert len({span.trace for span in steps}) == 1
    first, second = (next(span for span in telemetry.children(step) if span.name == "all_reduce") for step in steps)
    assert first.attributes == second.attributes
    assert {key.rpartition(".")[2]: value for key, value in first.attributes.items() if not key.endswith("seq")} == {
        "op": "all_reduce",
        "group": "default_pg",
        "bytes": 80,
        "dtype": "float32",
        "backend": "gloo",
        "timing": "completion" if HAS_HOOKS else "enqueue",
    }
    assert (first.seconds > 0) == HAS_HOOKS
    assert telemetry.total("pytorch.collective.duration", "later", "completion", rank=0) == (6 if HAS_HOOKS else 0)


def test_startup_is_one_trace_and_the_launcher_is_no_rank(job):
    telemetry = job.telemetry
    startups = telemetry.named("startup")
    assert sorted(span.name for span in startups) == ["startup rank 0", "startup rank 1"]
    assert len({(span.trace, span["pytorch.job.id"], span["pytorch.world_size"]) for span in startups}) == 1
    assert all("init_process_group" in [child.name for child in telemetry.children(span)] for span in startups)
    assert [span["code.line.number"] for span in telemetry.named("init_process_group")] == [job.line("joins")] * 2
    roles = {(point["pytorch.process.role"], point.rank) for point in telemetry.points}
    assert roles == {("launcher", None), ("rank", 0), ("rank", 1)}


def test_losses_and_dynamos_counts_are_the_same_without_the_plugin(job, run):
    plain = run(PARALLEL, ranks=2, plugin=False)
    for rank in (0, 1):
        assert job.facts[f"results{rank}"] == plain.facts[f"results{rank}"]


def test_two_torchrun_nodes_agree_on_one_job_and_one_trace(start):
    script = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    dist.destroy_process_group()
    """
    port = free_port()
    nodes = [start(script, ranks=1, port=port, torchrun=["--nnodes=2", f"--node-rank={node}"]) for node in (0, 1)]
    startups = [span for node in nodes for span in node.wait().telemetry.named("startup")]
    assert [(span.rank, span["pytorch.local_rank"]) for span in startups] == [(0, 0), (1, 0)]
    assert len({(span.trace, span["pytorch.job.id"]) for span in startups}) == 1


SPAWNED = """
import sys
import torch, torch.distributed as dist, torch.multiprocessing as mp

def work(rank, port):
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    for _ in range(3):
        dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()

if __name__ == "__main__":
    for method in ("spawn", "fork"):
        mp.start_processes(work, (sys.argv[1],), nprocs=2, start_method=method)
"""


def test_spawned_and_forked_ranks_agree_on_an_id_that_the_next_run_on_the_port_does_not_share(run):
    telemetry = run(SPAWNED, free_port()).telemetry
    points = telemetry.latest("pytorch.collective.operations", "all_reduce")
    assert sorted((point.rank, point.value) for point in points) == [(0, 3), (0, 3), (1, 3), (1, 3)]
    assert sorted(Counter(point.attributes["pytorch.job.id"] for point in points).values()) == [2, 2]
    ranked = [span for span in telemetry.named("startup") if span.rank is not None]
    assert sorted(Counter(span.trace for span in ranked).values()) == [2, 2]
    # Inference has no optimizer, so its collectives are in startup.
    assert all([c.name for c in telemetry.children(span)].count("all_reduce") == 3 for span in ranked)


def test_steady_state_adds_no_store_traffic_and_children_are_capped(run):
    script = """
    import time, torch, torch.distributed as dist
    from otel_torch._torch.store import Store
    calls, original = [], Store._call
    Store._call = lambda *args: calls.append(time.monotonic()) or original(*args)
    dist.init_process_group("gloo")
    going = torch.ones(1)
    dist.all_reduce(going)
    start = time.monotonic()
    while going:
        going.fill_(time.monotonic() - start < 3)
        dist.all_reduce(going, dist.ReduceOp.MIN)
        time.sleep(0.005)
    fact(**{f"calls{dist.get_rank()}": [sum(t < start for t in calls), sum(t > start + 0.5 for t in calls)]})
    dist.destroy_process_group()
    """
    job = run(script, ranks=2)
    for rank in (0, 1):
        at_the_start, later = job.facts[f"calls{rank}"]
        assert (at_the_start > 0, later) == (True, 0)
    telemetry = job.telemetry
    for startup in telemetry.named("startup"):
        assert len(telemetry.children(startup)) <= 101
        assert startup["pytorch.step.dropped_children"] > 0
    assert telemetry.total("pytorch.wait_counter.duration", "pytorch.wait_counter.TCPStore__compareSet") == 0


def test_hooks_keep_no_tensor_or_group_and_a_full_queue_drops_and_counts(run):
    script = """
    import gc, time, weakref, torch, torch.distributed as dist
    from otel_torch import _runtime
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    group, tensor = dist.new_group(), torch.ones(3)
    dist.all_reduce(tensor, group=group)
    dist.destroy_process_group(group)
    kept = weakref.ref(group), weakref.ref(tensor)
    del group, tensor
    time.sleep(0.2), gc.collect()
    fact(kept=[ref() is not None for ref in kept])
    tensor = torch.ones(1)
    with _runtime.current._collect_lock:  # As if the worker were stuck.
        for _ in range(20_000):
            dist.all_reduce(tensor)
    """
    job = run(script)
    assert job.facts["kept"] == [False, False]
    reason = "collective_queue_full" if HAS_HOOKS else "flight_recorder_overrun"
    assert job.telemetry.total("pytorch.telemetry.dropped", reason) > 3000
    counted = job.telemetry.total("pytorch.collective.operations")
    assert counted + job.telemetry.total("pytorch.telemetry.dropped", reason) == 20_001


@pytest.mark.skipif(not GLOO_TRACKS_ALL, reason="on this torch, gloo's operations are not all timed")
def test_a_blocking_collective_is_timed_until_it_returns_and_one_that_fails_is_not(run):
    script = """
    import datetime, time, traceback, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    hasty = dist.new_group(group_desc="hasty", timeout=datetime.timedelta(seconds=2))
    dist.barrier(), dist.barrier(group=hasty)
    time.sleep(0.4 * dist.get_rank())
    began = time.time()
    dist.all_reduce(torch.ones(3))
    returned = time.time()
    time.sleep(0.3)
    if dist.get_rank() == 0:
        try:
            dist.all_reduce(torch.ones(3), group=hasty)
        except RuntimeError as error:
            frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
            fact(began=began, returned=returned, innermost=frames[-1])
    dist.barrier()
    """
    job = run(script, ranks=2, OTEL_TORCH_DETAIL="full", OTEL_TORCH_DISABLED_PROBES="stall")
    (span,) = (each for each in job.telemetry.named("all_reduce") if each.rank == 0)
    assert job.facts["began"] - 1e-6 <= span.start < span.start + 0.2 < span.end <= job.facts["returned"] + 1e-6
    assert (span["pytorch.collective.timing"], job.facts["innermost"]) == ("completion", "all_reduce")
    assert job.telemetry.total("pytorch.collective.operations", "all_reduce", "hasty", rank=0) == 1
    assert job.telemetry.total("pytorch.collective.duration", "all_reduce", "hasty", rank=0) == 0


@pytest.mark.skipif(not HAS_HOOKS, reason="this torch has no hooks")
def test_collectives_that_c_tells_apart_have_their_own_sizes_and_types(run):
    script = """
    import torch, torch.distributed as dist
    from otel_torch import _runtime
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for _ in range(2):
        for shape, kind in (((2, 3), None), ((2, 4), None), ((2, 3), torch.double), ((2,) * 6, None), ((), None)):
            dist.all_reduce(torch.ones(shape, dtype=kind))
        dist.broadcast(torch.ones(2, 3), 0)
        for more in (1, 5):
            dist.group.WORLD.allreduce_coalesced([torch.ones(2, 3), torch.ones(more)]).wait()
    fact(in_c=bool(_runtime.current._hub.routine.arguments_class))
    """
    job = run(script)
    spans = sorted((span for span in job.telemetry.spans if span.get("pytorch.collective.op")), key=lambda s: s.start)
    sizes = [("all_reduce", "float32", 24), ("all_reduce", "float32", 32), ("all_reduce", "float64", 48)]
    sizes += [("all_reduce", "float32", 256), ("all_reduce", "float32", 4), ("broadcast", "float32", 24)]
    sizes += [("all_reduce", "float32", 28), ("all_reduce", "float32", 44)]
    assert [(s.name, s["pytorch.collective.dtype"], s["pytorch.collective.bytes"]) for s in spans] == sizes * 2
    assert job.facts["in_c"]


def test_dynamo_breaks_alike_at_the_wait_for_a_collective_and_torchs_own_method_comes_back(run):
    script = """
    import torch, torch.distributed as dist, otel_torch
    from torch._dynamo.utils import counters
    before = vars(dist.Work)["wait"]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    @torch.compile(backend="eager")
    def later(x, work):
        y = x + 1
        work.wait()
        return y * 2

    later(torch.ones(1), dist.all_reduce(torch.ones(1), async_op=True))
    fact(seen=[list(counters["graph_break"]), counters["frames"], dist.Work.wait.__doc__, dist.Work.wait.__qualname__])
    otel_torch.uninstrument()
    fact(is_back=vars(dist.Work)["wait"] is before)
    dist.destroy_process_group()
    """
    on, off = run(script).facts, run(script, plugin=False).facts
    assert re.sub(r"0x\w+", "", str(on)) == re.sub(r"0x\w+", "", str(off))
    assert on["seen"][0]


@pytest.mark.skipif(not HAS_HOOKS, reason="this torch has no hooks")
def test_without_result_futures_gloo_is_timed_where_it_can_be_and_the_recorder_drops_nothing(run):
    script = """
    import gc, time, weakref, torch, torch.distributed as dist
    from otel_torch import _runtime

    def not_implemented(work):
        raise RuntimeError("Work::getFutureResult not implemented.")
    dist.Work.get_future_result = not_implemented  # As in torch 2.14 and 2.15.

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with _runtime.current._collect_lock:
        tensor = torch.ones(1)
        dist.all_reduce(tensor)
        kept = weakref.ref(tensor)
        del tensor
        time.sleep(0.2), gc.collect()
        fact(kept=kept() is not None)
    dist.reduce_scatter(torch.ones(1), [torch.ones(1)])
    for _ in range(2500):  # More than the recorder holds.
        dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()
    """
    job = run(script, OTEL_TORCH_DETAIL="basic")
    timed = {
        (point["pytorch.collective.op"], point["pytorch.collective.timing"]): point.value
        for point in job.telemetry.latest("pytorch.collective.duration")
    }
    assert timed == {("all_reduce", "completion"): 2501, ("reduce_scatter", "enqueue"): 1}
    assert (job.facts["kept"], job.telemetry.total("pytorch.telemetry.dropped")) == (False, 0)


@pytest.mark.skipif(TORCH < (2, 9), reason="on this torch the recorder is off until the plugin is on")
def test_groups_that_exist_before_instrument_are_followed(run):
    script = """
    import torch, torch.distributed as dist, otel_torch
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(1))
    otel_torch.instrument()
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()
    """
    job = run(script, ranks=2, plugin=False, messages=2)
    assert all("before the plugin was switched on" in message for message in job.messages)
    assert [span["pytorch.collective.seq"] for span in job.telemetry.named("all_reduce")] == [2, 2]
    assert len({point["pytorch.job.id"] for point in job.telemetry.latest("pytorch.collective.operations")}) == 1
