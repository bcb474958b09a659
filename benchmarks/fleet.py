"""What a fleet costs the real Collector and the real Prometheus, and whether they lose anything.

python benchmarks/fleet.py [--ranks 4096] [--seconds 180] [--config collector-fleet.yaml]

It records one rank of a real job, and replays that on loopback as many ranks, each with its own connection.
`make stack` builds the Collector.
"""

import argparse
import json
import os
import re
import resource
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from gzip import decompress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import harness
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
    ExportMetricsServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from stack.servers import FLEET, FULL, Servers, get

from otel_torch._base import machine
from otel_torch._schema import names

SENDERS = 16
PROTOBUF = {"Content-Type": "application/x-protobuf"}
STEPS = 20
JOB = f"""
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.compile(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1)), backend="aot_eager")
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in torch.utils.data.DataLoader(torch.ones({STEPS}, 8), num_workers=1):
    model(batch).sum().backward()
    optimizer.step()
torch.save(model.state_dict(), f"checkpoint{{dist.get_rank()}}")
dist.barrier()
dist.destroy_process_group()
"""


class Recording(NamedTuple):
    metrics: ExportMetricsServiceRequest  # One rank's last export.
    step: ExportTraceServiceRequest  # The spans of one of its steps.


@contextmanager
def listening(take: Callable[[str, bytes], None]) -> Iterator[str]:
    """An OTLP endpoint that hands over each request's path and body."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            take(self.path, decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *args: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def attributes_of(holder: Any) -> dict[str, Any]:
    return {attribute.key: attribute.value for attribute in holder.attributes}


def record(folder: Path) -> Recording:
    bodies: dict[str, list[bytes]] = {"/v1/metrics": [], "/v1/traces": []}
    with listening(lambda path, body: bodies[path].append(body)) as url:
        export = {"OTEL_TORCH_DIR": None, "OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_TORCH_JOB_ID": "fleet"}
        harness.run(folder, JOB, ranks=2, messages=None, **export)

    def of_rank_one(groups: Any) -> list[Any]:
        ranks = (attributes_of(group.resource).get(names.RANK) for group in groups)
        return [group for group, rank in zip(groups, ranks, strict=True) if rank and rank.int_value == 1]

    # Protobuf messages that follow each other read as one.
    metrics = of_rank_one(ExportMetricsServiceRequest.FromString(b"".join(bodies["/v1/metrics"])).resource_metrics)
    traces = of_rank_one(ExportTraceServiceRequest.FromString(b"".join(bodies["/v1/traces"])).resource_spans)
    spans = [span for group in traces for scope in group.scope_spans for span in scope.spans]
    trace_id = [span.trace_id for span in spans if span.name == "step rank 1"][-1]
    step = ExportTraceServiceRequest()
    group = step.resource_spans.add(resource=traces[-1].resource)
    group.scope_spans.add(spans=[span for span in spans if span.trace_id == trace_id])
    return Recording(ExportMetricsServiceRequest(resource_metrics=metrics[-1:]), step)


def aged(recorded: ExportMetricsServiceRequest, times: int, slow_input: bool) -> ExportMetricsServiceRequest:
    """The export of a rank that has done the recorded work so many times."""
    request = ExportMetricsServiceRequest()
    request.CopyFrom(recorded)
    for metric in request.resource_metrics[0].scope_metrics[0].metrics:
        kind = metric.WhichOneof("data")
        for point in getattr(metric, kind).data_points:
            point.time_unix_nano = time.time_ns()
            if kind == "histogram":
                point.count *= times
                point.sum = times * (
                    point.sum + (5 if slow_input and metric.name == names.DATALOADER_DURATION.name else 0)
                )
                point.bucket_counts[:] = [count * times for count in point.bucket_counts]
            elif kind == "sum" and metric.sum.is_monotonic:
                field = point.WhichOneof("value")
                setattr(point, field, getattr(point, field) * times)
            elif metric.name == names.PROGRESS_AGE.name:
                point.as_double = time.time() % 1
    return request


class Rank:
    def __init__(self, number: int, address: str) -> None:
        self.number = number
        self._instance = str(uuid.uuid4())
        self._connection = HTTPConnection(address, timeout=60)

    def post(self, path: str, request: Any, group: Any) -> bool:
        """Sends `request` as this rank's, once. Returns whether all of it was taken."""
        identity = attributes_of(group.resource)
        identity[names.INSTANCE_ID].string_value = self._instance
        identity[names.RANK].int_value = self.number
        try:
            self._connection.request("POST", path, request.SerializeToString(), PROTOBUF)
            response = self._connection.getresponse()
            body = response.read()
        except OSError:  # The machine is so far behind that the Collector has closed the connection as idle.
            self._connection.close()
            return False
        # The replies for metrics and for spans have the same fields.
        return response.status == 200 and not ExportMetricsServiceResponse.FromString(body).partial_success.ListFields()


def replay(recording: Recording, ranks: list[Rank], rounds: int, interval: float, straggler: int) -> int:
    """Each rank exports its metrics once a round, and a kept step every tenth. Returns the refused requests."""
    began = time.monotonic()

    def send(share: list[Rank]) -> int:
        refused, step = 0, ExportTraceServiceRequest()
        step.CopyFrom(recording.step)
        for number in range(rounds):
            usual, slow = (aged(recording.metrics, number + 1, slow_input) for slow_input in (False, True))
            for rank in share:
                time.sleep(max(began + (number + rank.number / len(ranks)) * interval - time.monotonic(), 0))
                request = slow if rank.number == straggler else usual
                refused += not rank.post("/v1/metrics", request, request.resource_metrics[0])
                if number % 10 == 0:  # All ranks keep the same step, so the spans come in a burst.
                    refused += not rank.post("/v1/traces", step, step.resource_spans[0])
        return refused

    with ThreadPoolExecutor(SENDERS) as senders:
        return sum(senders.map(send, (ranks[first::SENDERS] for first in range(SENDERS))))


def count_spans(request: ExportTraceServiceRequest) -> int:
    return sum(len(scope.spans) for group in request.resource_spans for scope in group.scope_spans)


def cpu_seconds(pid: int) -> float:
    return sum(map(int, machine.stat(pid)[11:13])) / os.sysconf("SC_CLK_TCK")


def peak_megabytes(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", machine.read(f"/proc/{pid}/status"))[0]) * 1024 / 1e6


def measure(folder: Path, recording: Recording, options: argparse.Namespace) -> list[str]:
    """Prints the figures, and returns what was lost."""
    rounds, straggler = max(round(options.seconds / options.interval), 2), options.ranks * 2 // 3
    arrived: list[int] = []
    with (
        listening(lambda _, body: arrived.append(count_spans(ExportTraceServiceRequest.FromString(body)))) as sink,
        Servers(folder) as servers,
    ):
        programs = {
            "Collector": servers.start_collector(main=options.config, jaeger=sink).pid,
            "Prometheus": servers.start_prometheus("prometheus-fleet.yaml", every=options.scrape).pid,
        }

        def number(query: str) -> float:
            return next((float(found["value"][1]) for found in servers.query(query)), 0.0)

        harness.eventually(lambda: number("up"))
        ranks = [Rank(rank, servers.otlp_http.removeprefix("http://")) for rank in range(options.ranks)]
        before, began = {name: cpu_seconds(pid) for name, pid in programs.items()}, time.time()
        refused = replay(recording, ranks, rounds, options.interval, straggler)
        used, ended = {name: cpu_seconds(pid) - before[name] for name, pid in programs.items()}, time.time()
        harness.eventually(lambda: number("timestamp(up)") > ended, timeout=180)

        run = f"[{time.time() - began + 60:.0f}s]"
        complete = number(f"count(pytorch_step_duration_seconds_count == {STEPS * rounds})")
        spans = count_spans(recording.step) * options.ranks * len(range(0, rounds, 10))
        slowest = servers.query(f"topk(1, rate(pytorch_dataloader_duration_seconds_sum{run}))")
        (rules,) = json.loads(get(f"{servers.prometheus}/api/v1/rules"))["data"]["groups"]
        series, nominal = number("scrape_samples_scraped"), rounds * options.interval
        print(f"{options.config}, {options.ranks:,} ranks, {rounds} exports each, sent in {ended - began:.0f} s")
        print(f"  {series:,.0f} series, {series / options.ranks:.0f} a rank")
        print(f"  longest scrape {number(f'max_over_time(scrape_duration_seconds{run})'):.1f} s", end=", ")
        print(f"last evaluation of all alerts {rules['evaluationTime']:.1f} s")
        for name, pid in programs.items():
            cpu = f"{used[name]:.1f} s of CPU, or {used[name] / nominal:.2f} cores"
            print(f"  {name}: {cpu}, peak memory {peak_megabytes(pid):,.0f} MB")
        print(f"  a scrape is {len(get(f'http://{servers.metrics}/metrics')) / 1e6:.1f} MB before compression")
        checks = {
            f"{refused} requests were refused or failed": refused == 0,
            f"only {complete:.0f} ranks have their last step in Prometheus": complete == options.ranks,
            f"{sum(arrived)} of {spans} spans arrived": sum(arrived) == spans,
            "a scrape failed": number(f"min_over_time(up{run})") == 1,
            "an alert could not be evaluated": all(rule["health"] != "err" for rule in rules["rules"]),
            "the slow rank is not named": [each["metric"]["pytorch_rank"] for each in slowest] == [str(straggler)],
        }
    return [loss for loss, holds in checks.items() if not holds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=4096)
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--interval", type=float, default=30, help="seconds between a rank's exports")
    parser.add_argument("--scrape", help="such as 1s, in place of the interval in deploy/prometheus-fleet.yaml")
    parser.add_argument("--config", choices=[FLEET, FULL], default=FLEET)
    options = parser.parse_args()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # One socket for each rank.
    with tempfile.TemporaryDirectory() as folder:
        losses = measure(Path(folder), record(Path(folder, "job")), options)
    if losses:
        sys.exit(f"Lost: {'; '.join(losses)}.")
    print("  nothing was lost")


if __name__ == "__main__":
    main()
