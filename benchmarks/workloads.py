"""What overhead.py runs in subprocesses: workloads.py NAME [ARGUMENT...]. Each prints one FACT line."""

import contextlib
import json
import os
import statistics
import sys
import time
from pathlib import Path

BEGAN = time.perf_counter()

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

import otel_torch  # noqa: E402


def pin():
    """One core for the process, so that the wall clock also pays for every other thread."""
    cores = sorted(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {cores[-1]})


def timed(function, repeats, then=lambda: None):
    """Wall and CPU seconds per call. The CPU time is that of all threads."""
    wall, cpu = time.perf_counter(), time.process_time()
    for _ in range(repeats):
        function()
    then()
    return (time.perf_counter() - wall) / repeats, (time.process_time() - cpu) / repeats


def sdk_providers():
    from opentelemetry import metrics, trace
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if not isinstance(trace.get_tracer_provider(), TracerProvider):
        trace.set_tracer_provider(TracerProvider())
        trace.get_tracer_provider().add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        metrics.set_meter_provider(MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter())]))
    return trace.get_tracer_provider(), metrics.get_meter_provider()


@contextlib.contextmanager
def switched_on(tool, model):
    """Yields what to call after each step, and what to call so that the tool's deferred work is timed too."""
    nothing = lambda: None  # noqa: E731
    if tool == "otel_torch":
        otel_torch.instrument()
        otel_torch.flush()  # The first request also opens the connection.
        yield nothing, otel_torch.flush
        otel_torch.uninstrument()
    elif tool == "torchtel":
        from torchtel import PyTorchInstrumentor

        tracers, _ = sdk_providers()
        instrumentor = PyTorchInstrumentor().instrument(model=model)
        yield nothing, tracers.force_flush
        instrumentor.uninstrument()
    elif tool == "torch.profiler":
        # Stopping it, which sorts the events, is not timed.
        with torch.profiler.profile() as profiler:
            yield profiler.step, nothing
    else:
        yield nothing, nothing


def alternate(tool, work, repeats, pairs, model=None, wait=lambda: None):
    """Off and on in turn within one process, with the order swapped each time."""
    timed(work, repeats // 2)
    with switched_on(tool, model):
        timed(work, 10)
    results = []
    for pair in range(int(pairs)):
        measured = {}
        for state in ("off", "on") if pair % 2 else ("on", "off"):
            with switched_on(tool if state == "on" else "off", model) as (after, finish):
                timed(work, 10, wait)
                measured[state] = timed(lambda: (work(), after()), repeats, lambda: (wait(), finish()))
        results.append([measured["on"], measured["off"]])
    return results


def mlp(width, batch, wrap=lambda model: model):
    layers = [torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, width), torch.nn.ReLU()]
    model = wrap(torch.nn.Sequential(*layers, torch.nn.Linear(width, 10)))
    # It learns slowly, so that every step does much the same arithmetic.
    optimizer, data = torch.optim.SGD(model.parameters(), lr=1e-4), torch.randn(batch, width)

    def step():
        optimizer.zero_grad()
        model(data).square().mean().backward()
        optimizer.step()

    return model, step


def step(tool, pairs):
    pin()
    model, work = mlp(256, 32)
    return alternate(tool, work, 600, pairs, model)


def batch_for(seconds):
    """The size at which the MLP's step takes about so long on this machine."""
    batch = 32
    for _ in range(4):
        work = mlp(256, batch)[1]
        batch = max(round(batch * seconds / min(timed(work, 5)[1] for _ in range(20))), 1)
    return batch


def hooks(pairs):
    """The CPU time of a step of 1 ms, and the share that the plugin's hooks add to it, with and without a loader.

    The hooks go in and out with every ten steps, so that both halves meet the same drift of a shared machine.
    """
    optimizers, iterator = (
        sys.modules["torch.optim.optimizer"],
        torch.utils.data.dataloader._SingleProcessDataLoaderIter,
    )
    registries = (optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks)

    def installed():
        return [each.copy() for each in registries], torch.autograd._engine_run_backward, iterator._next_data

    def install(registered, run_backward, next_data):
        for registry, own in zip(registries, registered, strict=True):
            registry.clear()
            registry.update(own)
        torch.autograd._engine_run_backward, iterator._next_data = run_backward, next_data

    def block(work, state):
        install(*state)
        work(), work()  # Until the caches and Python's own specialising are as they would be in a long run.
        start = time.thread_time()
        for _ in range(8):
            work()
        return time.thread_time() - start

    def added(work, on, off):
        took = [(block(work, on), block(work, off)) for _ in range(int(pairs))]
        # A mean, so that the steps count in which Python looks again. Those that the machine has disturbed do not.
        ratios = sorted(with_hooks / without for with_hooks, without in took)
        return statistics.fmean(ratios[len(ratios) // 50 : -len(ratios) // 50]) - 1

    size = batch_for(0.001)
    work, rows = mlp(256, size)[1], [torch.ones(size)]
    batches = iter(torch.utils.data.DataLoader(range(10**12), size, collate_fn=lambda indices: rows))
    plain, loaded = installed(), lambda: (next(batches), work())
    with switched_on("otel_torch", None):
        ours, step = installed(), timed(loaded, 60_000)[1]
        shares = {"control": added(work, plain, plain), "hooks": added(work, ours, plain)}
        shares["hooks, with a loader"] = added(loaded, ours, plain)
        install(*ours)
    return step, shares


def threads(step_seconds, depth):
    """The CPU time of a step, and the share of a core that the plugin's threads take at first and in a steady job."""

    def used():
        tasks = (f"/proc/self/task/{task}" for task in os.listdir("/proc/self/task"))
        ours = (task for task in tasks if Path(task, "comm").read_text() == "otel_torch\n")
        return sum(int(Path(task, "schedstat").read_text().split()[0]) for task in ours) / 1e9

    def share(seconds, levels):
        if levels:
            return share(seconds, levels - 1)
        before, began = used(), time.monotonic()
        timed(work, round(seconds / step[0]))
        return (used() - before) / (time.monotonic() - began)

    is_a_rank, size = "RANK" in os.environ, batch_for(float(step_seconds))
    if is_a_rank:
        dist.init_process_group("gloo")
    work = mlp(256, size, torch.nn.parallel.DistributedDataParallel if is_a_rank else lambda model: model)[1]
    step = [timed(work, 100)[0]]
    if is_a_rank:  # All must make the same number of steps.
        dist.broadcast_object_list(step)
    early = share(20, int(depth))
    share(130, int(depth))  # The plugin's rounds grow rarer until then.
    steady = [share(20, int(depth)) for _ in range(3)]
    if is_a_rank:
        dist.destroy_process_group()
        time.sleep(0.2)
    return step[0], early, steady


def no_optimizer(batches_a_second, stretches):
    """The share of a core that all other threads take, in each stretch of 20 s of a loop that only takes batches."""
    batches, period, shares = iter(torch.utils.data.DataLoader(range(10**9))), 1 / float(batches_a_second), []
    for _ in range(int(stretches)):
        own, everything, began = time.thread_time(), time.process_time(), time.monotonic()
        for number in range(int(20 / period)):
            next(batches)
            time.sleep(max(began + number * period - time.monotonic(), 0))
        shares.append((time.process_time() - everything - time.thread_time() + own) / (time.monotonic() - began))
    return shares


def gpu_step(tool, pairs):
    """A step of about 10 ms on the device, with a loader. Each block ends when the device has finished it."""
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(8))).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batches = iter(torch.utils.data.DataLoader(range(10**9), batch_size=None))

    def step_of(rows):
        data = torch.randn(rows, 2048, device="cuda")

        def step():
            next(batches)
            optimizer.zero_grad()
            model(data).square().mean().backward()
            optimizer.step()

        return step

    timed(step_of(2048), 5, torch.cuda.synchronize)
    rows = int(2048 * 0.01 / timed(step_of(2048), 10, torch.cuda.synchronize)[0])
    return alternate(tool, step_of(max(rows, 1)), 100, pairs, wait=torch.cuda.synchronize)


def learning(weights):
    """The mean step of 30 layers with a loader, and the time that the learning probe's Python code takes in it."""
    from otel_torch._probes.learning.probe import LearningProbe

    def timing(hook):
        def timed_hook(*args):
            began = time.perf_counter()
            answer = hook(*args)
            spent[0] += time.perf_counter() - began
            return answer

        return timed_hook

    for name in ("_before_backward", "_after_batch", "updated"):
        setattr(LearningProbe, name, timing(getattr(LearningProbe, name)))
    otel_torch.instrument()
    width, spent = int((int(weights) / 30) ** 0.5), [0.0]
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(30)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    steps = 300
    began = time.perf_counter()
    for (batch,) in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(steps * 4, width)), 4):
        optimizer.zero_grad(), model(batch).square().mean().backward(), optimizer.step()
    return (time.perf_counter() - began) / steps, spent[0] / steps


def whole_process_step(tool):
    """For a tool that cannot be switched off again."""
    pin()
    model, work = mlp(256, 32)
    if tool == "traceml":
        import traceml_ai

        traceml_ai.init()
        plain = work

        def work():
            with traceml_ai.trace_step(model):
                plain()

    timed(work, 500)
    return timed(work, 3000)


def distributed(kind, tool, pairs):
    """Not pinned: gloo's network thread spins, and on a shared core that would be all there is to see."""
    otel_torch.instrument(), otel_torch.uninstrument()  # In time for the wait counters and the flight recorder.
    dist.init_process_group("gloo")
    tensor = torch.ones(4)
    work = (
        mlp(352, 48, torch.nn.parallel.DistributedDataParallel)[1] if kind == "ddp" else lambda: dist.all_reduce(tensor)
    )
    results = alternate(tool, work, 150 if kind == "ddp" else 2000, pairs)
    dist.destroy_process_group()
    time.sleep(0.2)  # A gloo thread that is still freeing a tensor aborts an interpreter that finalizes.
    return results


def collective_parts(cores):
    """What torch's hooks cost before the plugin does anything in them.

    With a core for gloo's thread, the collective ends while a hook runs, which spares the caller a sleep.
    """
    from otel_torch._torch.groups import Futures

    otel_torch.instrument(), otel_torch.uninstrument()
    dist.init_process_group("gloo")
    group, tensor = dist.group.WORLD, torch.ones(4)
    if cores == "one":
        pin()

    @contextlib.contextmanager
    def hooked(after):
        group.register_pre_hook(1, lambda args: None), group.register_post_hook(1, after)
        yield
        group.unregister_pre_hook(1), group.unregister_post_hook(1)

    futures = Futures()
    variants = {"no hooks": contextlib.nullcontext, "the plugin": lambda: switched_on("otel_torch", None)}
    if hasattr(group, "register_pre_hook"):
        variants["empty hooks"] = lambda: hooked(lambda args: None)
        variants["an empty callback"] = lambda: hooked(lambda args: futures.of("", args.work).add_done_callback(id))
    calls = dict.fromkeys(variants, lambda: dist.all_reduce(tensor))
    for name in ("no hooks", "the plugin"):
        variants[f"{name}, asynchronous"] = variants[name]
        calls[f"{name}, asynchronous"] = lambda: dist.all_reduce(tensor, async_op=True).wait()
    parts = {name: [] for name in variants}
    for _ in range(31):
        for name, variant in variants.items():
            with variant() as deferred:
                timed(calls[name], 10)
                parts[name].append(timed(calls[name], 3000, deferred[1] if deferred else lambda: None)[1])
    time.sleep(0.2)
    return parts


def guard(tool):
    pin()
    counter = torch.monitor._WaitCounter("benchmark")

    def plain():
        with counter.guard():
            pass

    work = plain
    if tool == "wrapper":
        histogram, attributes = sdk_providers()[1].get_meter("peer").create_histogram("wait"), {"name": "benchmark"}

        def work():
            start = time.perf_counter()
            plain()
            histogram.record(time.perf_counter() - start, attributes)

    return min(timed(work, 20_000) for _ in range(15))


def first_pass(size):
    small = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.LayerNorm(64))
    model = torch.compile(small if size == "small" else torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0))
    return lambda: model(torch.randn(2, 16, 64)).sum().backward()


def cold_compile():
    return timed(first_pass("small"), 1, otel_torch.flush)


def compile_parts(size):
    """The plugin's own CPU time in a cold compile, which stands clear of the noise, and the compile's time."""
    from otel_torch._probes.compile.probe import CompileProbe
    from otel_torch._torch.dynamo import Listener
    from otel_torch._torch.invisible import hide

    spent = [0.0]

    def measured(method):
        def measure(*args):
            start = time.thread_time()
            result = method(*args)
            spent[0] += time.thread_time() - start
            return measured(result) if callable(result) else result

        return hide(measure)

    def on_threads():
        ours = list(sys.modules["otel_torch._base.threads"].ours)
        return sum(time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in ours)

    for name in (name for name in vars(Listener) if not name.startswith("_")):
        setattr(CompileProbe, name, measured(getattr(CompileProbe, name)))
    # No flush, which would write a line that an unchanged script does not.
    return timed(first_pass(size), 1)[0], spent[0], on_threads()


def first_signal():
    with torch.monitor._WaitCounter("benchmark").guard():
        pass
    otel_torch.flush()
    return time.perf_counter() - BEGAN, time.process_time()


def memory():
    optimizer, sizes = torch.optim.SGD([torch.ones(1, requires_grad=True)]), []
    for steps in (100_000, 900_000):
        timed(optimizer.step, steps)
        with open("/proc/self/statm") as statm:
            sizes.append(int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6)
    return sizes


def files(steps, seconds_per_step):
    dist.init_process_group("gloo")
    _, work = mlp(32, 4, torch.nn.parallel.DistributedDataParallel)
    start = time.monotonic()
    for number, _ in enumerate(torch.utils.data.DataLoader(range(int(steps)))):
        work()
        time.sleep(max(start + number * float(seconds_per_step) - time.monotonic(), 0))
    dist.destroy_process_group()


def profiler_bytes():
    _, work = mlp(256, 32)
    with torch.profiler.profile() as profiler:
        timed(work, 100)
    profiler.export_chrome_trace("trace.json")
    return os.path.getsize("trace.json") / 100


if __name__ == "__main__":
    result = globals()[sys.argv[1]](*sys.argv[2:])
    if os.environ.get("RANK", "0") == "0":
        os.write(1, f"FACT {json.dumps({'result': result})}\n".encode())
