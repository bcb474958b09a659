"""Writes telemetry files in the plugin's format, for jobs that are too large or too exact to run."""

import bisect
import hashlib
import itertools
import json
from collections import defaultdict

from otel_torch._schema import names

EPOCH = 1_800_000_000 * 10**9
_span_ids = itertools.count(1)


def encode(value):
    if isinstance(value, list):
        return {"arrayValue": {"values": [encode(item) for item in value]}}
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int):
        return {"intValue": str(value)}
    return {"doubleValue" if isinstance(value, float) else "stringValue": value}


def pairs(attributes):
    return [{"key": key, "value": encode(value)} for key, value in attributes.items() if value is not None]


def histogram_point(values):
    counts = [0] * (len(names.BUCKET_BOUNDS) + 1)
    for value in values:
        counts[bisect.bisect_left(names.BUCKET_BOUNDS, value)] += 1
    point = {"count": str(len(values)), "sum": sum(values), "min": min(values), "max": max(values)}
    return {**point, "bucketCounts": list(map(str, counts)), "explicitBounds": names.BUCKET_BOUNDS}


class Writer:
    """One process. Times are seconds from the job's start, and `skew` is the error of its host's clock."""

    def __init__(self, folder, rank=None, world_size=None, job="job-a", attempt=0, role=None, skew=0.0):
        self.instance = f"{next(_span_ids):08x}"
        self.traces = folder / f"train-host-{rank}-{self.instance}.traces.jsonl"
        self.metrics = folder / f"train-host-{rank}-{self.instance}.metrics.jsonl"
        self.rank, self.job, self.skew, self.now = rank, job, skew, 0.0
        self.resource = {
            "service.name": "train",
            "service.instance.id": self.instance,
            "host.name": f"host-{(rank or 0) // 8}",
            names.JOB_ID: job,
            names.JOB_ATTEMPT: attempt,
            names.RANK: rank,
            names.WORLD_SIZE: world_size,
            names.PROCESS_ROLE: role or ("main" if rank is None else "rank"),
        }
        self._spans = []
        self._observed = defaultdict(list)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.flush()
        for (metric, attributes), values in self._observed.items():
            self.point(metric, histogram_point(values), dict(attributes))

    def reserve(self, step):
        """Ranks share a step's trace in groups of 16."""
        trace = hashlib.sha256(f"{self.job} {step} {(self.rank or 0) // 16}".encode()).hexdigest()[:32]
        return trace, f"{next(_span_ids):016x}"

    def span(self, name, start, seconds, attributes=None, parent=None, ids=None, **fields):
        ids = ids or (parent[0] if parent else f"{next(_span_ids):032x}", f"{next(_span_ids):016x}")
        self.now = max(self.now, start + seconds)
        self._spans.append(
            {
                "traceId": ids[0],
                "spanId": ids[1],
                **({"parentSpanId": parent[1]} if parent else {}),
                "name": name,
                "kind": 1,
                "startTimeUnixNano": self._time(start),
                "endTimeUnixNano": self._time(start + seconds),
                "attributes": pairs(attributes or {}),
                **fields,
            }
        )
        if len(self._spans) >= 512:
            self.flush()
        return ids

    def step(self, number, start, seconds, ids=None):
        attributes = {names.STEP_NUMBER: number, names.STEP_KEPT_BECAUSE: "detail" if number else "startup"}
        return self.span("step" if number else "startup", start, seconds, attributes, ids=ids or self.reserve(number))

    def compile(self, function, compile_id, start, seconds, reason=None, outcome="compiled", extra=None, **more):
        attributes = {
            names.COMPILE_ID: compile_id,
            names.COMPILE_TRIGGER: "DYNAMO",
            names.COMPILE_OUTCOME: outcome,
            names.COMPILE_RECOMPILE_REASON: reason,
            names.CODE_FUNCTION: function,
            names.CODE_FILE: "/src/model.py",
            names.CODE_LINE: 10 + int(compile_id.split("/")[0]),
        }
        return self.span(f"dynamo {function}", start, seconds, attributes | (extra or {}), **more)

    def wait(self, counter, start, seconds):
        self.span(f"wait {counter}", start, seconds, {names.WAIT_NAME: f"pytorch.wait_counter.{counter}"})
        self.observe(names.WAIT_DURATION, seconds, {names.WAIT_NAME: f"pytorch.wait_counter.{counter}"})

    def observe(self, metric, value, attributes=None):
        self._observed[metric, tuple((attributes or {}).items())].append(value)

    def point(self, metric, value, attributes=None, time=None, start=0.0, delta=False):
        point = {
            "startTimeUnixNano": self._time(start),
            "timeUnixNano": self._time(self.now if time is None else time),
            "attributes": pairs(attributes or {}),
            **(value if isinstance(value, dict) else {"asDouble": value}),
        }
        kind = metric.kind if metric.kind in ("histogram", "gauge") else "sum"
        data = {"dataPoints": [point]} | ({} if kind == "gauge" else {"aggregationTemporality": 1 if delta else 2})
        self._write(self.metrics, "Metrics", [{"name": metric.name, kind: data}])

    def flush(self):
        if self._spans:
            self._write(self.traces, "Spans", self._spans)
        self._spans = []

    def _time(self, seconds):
        return str(EPOCH + round(self.skew * 1e9) + round(seconds * 1e9))

    def _write(self, path, signal, items):
        scope = {"scope": {"name": names.SCOPE}, signal.lower(): items}
        entry = {"resource": {"attributes": pairs(self.resource)}, f"scope{signal}": [scope]}
        with path.open("a") as file:
            file.write(json.dumps({f"resource{signal}": [entry]}, separators=(",", ":")) + "\n")


def data_parallel(folder, ranks=2, steps=30, extra=None, timing="completion", keep=None, skew=None, **identity):
    """A job of 50 ms steps. `extra(rank, step)` gives more seconds by cause: input, gc, compile, compute or update."""
    writers = [Writer(folder, rank, ranks, skew=skew(rank) if skew else 0.0, **identity) for rank in range(ranks)]
    began = [2.0] * ranks
    for writer in writers if not keep or keep(0) else ():
        writer.span("import torch", 0.1, 1.5, parent=writer.step(0, 0, 2))
    for step in range(1, steps + 1):
        delays = [extra(rank, step) if extra and step > 1 else {} for rank in range(ranks)]
        ready = [began[r] + 0.045 + sum(delays[r].values()) - delays[r].get("update", 0) for r in range(ranks)]
        reduced = max(ready) + 0.003
        for rank, writer in enumerate(writers):
            end = reduced + 0.002 + delays[rank].get("update", 0)
            kept = not keep or keep(step)
            _one_step(writer, step, (began[rank], ready[rank], reduced, end), delays[rank], timing, kept)
            began[rank] = writer.now = end
    for writer in writers:
        writer.__exit__()
    return writers


def _one_step(writer, step, times, delays, timing, kept):
    start, ready, reduced, end = times
    ids, now = writer.reserve(step), start
    for name, metric, seconds in (
        ("dataloader", names.DATALOADER_DURATION, 0.0002 + delays.get("input", 0)),
        ("gc", names.GC_DURATION, delays.get("gc", 0)),
    ):
        if seconds:
            writer.observe(metric, seconds)
            if kept:
                writer.span(name, now, seconds, parent=ids)
            now += seconds
    if "compile" in delays:
        reason = f"0/{step - 1}: tensor 'x' size mismatch at index 0. expected 4, actual {step}"
        writer.compile("forward", f"0/{step}", now, delays["compile"], reason, parent=ids)
    labels = {names.COLLECTIVE_OP: "all_reduce", names.COLLECTIVE_GROUP: "0", names.COLLECTIVE_TIMING: timing}
    for bucket in range(3):  # As in DDP, the backward pass goes on while earlier buckets are reduced.
        issued = ready - 0.01 * (2 - bucket)
        seconds = reduced - 0.01 * (2 - bucket) - issued if timing == "completion" else 0.0
        if seconds:
            writer.observe(names.COLLECTIVE_DURATION, seconds, labels)
        if kept:
            details = {names.COLLECTIVE_SEQ: 3 * step + bucket, names.COLLECTIVE_BYTES: 2**20}
            details |= {names.COLLECTIVE_DTYPE: "float32", names.COLLECTIVE_BACKEND: "gloo"}
            writer.span("all_reduce", issued, seconds, labels | details, parent=ids)
    writer.observe(names.STEP_DURATION, end - start)
    if kept:
        writer.step(step, start, end - start, ids)
