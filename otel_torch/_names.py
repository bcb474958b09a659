"""Every public telemetry name. These are a contract: add freely, rename none."""

from typing import Literal, NamedTuple

SCOPE = "otel_torch"

# Resource
TORCH_VERSION = "pytorch.version"
JOB_ID = "pytorch.job.id"
JOB_ATTEMPT = "pytorch.job.attempt"
RANK = "pytorch.rank"
LOCAL_RANK = "pytorch.local_rank"
WORLD_SIZE = "pytorch.world_size"
PROCESS_ROLE = "pytorch.process.role"

# Semantic conventions
CODE_FUNCTION = "code.function.name"
CODE_FILE = "code.file.path"
CODE_LINE = "code.line.number"
CODE_STACKTRACE = "code.stacktrace"
ERROR_TYPE = "error.type"
OVERFLOW = "otel.metric.overflow"

COMPILE_ID = "pytorch.compile.id"
COMPILE_TRIGGER = "pytorch.compile.trigger"
COMPILE_OUTCOME = "pytorch.compile.outcome"
COMPILE_MODE = "pytorch.compile.mode"
COMPILE_MODULE = "pytorch.compile.module"
COMPILE_SUPPRESSED_COUNT = "pytorch.compile.suppressed_count"
COMPILE_RECOMPILE_REASON = "pytorch.compile.recompile_reason"
COMPILE_RESTART_REASONS = "pytorch.compile.restart_reasons"
COMPILE_RESTART_COUNT = "pytorch.compile.restart_count"
COMPILE_TIME_BEFORE_RESTART = "pytorch.compile.time_before_restart"
COMPILE_CACHE = "pytorch.compile.cache"
COMPILE_GRAPH_OPS = "pytorch.compile.graph_ops"
COMPILE_GUARD_COUNT = "pytorch.compile.guard_count"
COMPILE_KERNEL_COUNT = "pytorch.compile.kernel_count"
COMPILE_KERNELS = "pytorch.compile.kernels"
COMPILE_PHASE = "pytorch.compile.phase"

BREAK_REASON = "pytorch.graph_break.reason"
BREAK_TYPE = "pytorch.graph_break.type"
BREAK_URL = "pytorch.graph_break.url"
BREAK_ORIGIN = "pytorch.graph_break.origin"

WAIT_NAME = "pytorch.wait_counter.name"

STEP_NUMBER = "pytorch.step.number"
STEP_KEPT_BECAUSE = "pytorch.step.kept_because"
STEP_DROPPED_CHILDREN = "pytorch.step.dropped_children"

COLLECTIVE_OP = "pytorch.collective.op"
COLLECTIVE_GROUP = "pytorch.collective.group"
COLLECTIVE_SEQ = "pytorch.collective.seq"
COLLECTIVE_BYTES = "pytorch.collective.bytes"
COLLECTIVE_DTYPE = "pytorch.collective.dtype"
COLLECTIVE_SIZES = "pytorch.collective.sizes"
COLLECTIVE_BACKEND = "pytorch.collective.backend"
COLLECTIVE_TIMING = "pytorch.collective.timing"

STALL_KIND = "pytorch.stall.kind"
STALL_SUMMARY = "pytorch.stall.summary"
STALL_CULPRIT_RANKS = "pytorch.stall.culprit_ranks"
STALL_WAITING_RANKS = "pytorch.stall.waiting_ranks"
STALL_SILENT_RANKS = "pytorch.stall.silent_ranks"
STALL_ACTIVITY = "pytorch.stall.activity"
STALL_WAITING_AT = "pytorch.stall.waiting_at"
STALL_COMPILE_IDS = "pytorch.stall.compile_ids"
STALL_COMPILE_SECONDS = "pytorch.stall.compile_seconds"
LEASE_REASON = "pytorch.lease.reason"

DROP_REASON = "reason"


class Metric(NamedTuple):
    name: str
    kind: Literal["histogram", "counter", "updown", "gauge"]
    unit: str
    description: str


WAIT_DURATION = Metric("pytorch.wait_counter.duration", "histogram", "s", "Finished waits")
WAIT_ACTIVE = Metric("pytorch.wait_counter.active", "updown", "{wait}", "Waits open now")
WAIT_AGE = Metric("pytorch.wait_counter.age", "gauge", "s", "How long the counter has been open without a gap")
COMPILE_DURATION = Metric("pytorch.compile.duration", "histogram", "s", "Finished compiles")
COMPILE_ACTIVE = Metric("pytorch.compile.active", "updown", "{compile}", "Compiles open now")
RECOMPILES = Metric("pytorch.compile.recompiles", "counter", "{compile}", "Compiles caused by a failed guard")
GRAPH_BREAKS = Metric("pytorch.compile.graph_breaks", "counter", "{break}", "Graph breaks")
RESTART_TIME = Metric("pytorch.compile.restart.time", "counter", "s", "Time in compile attempts that restarted")
STEP_DURATION = Metric("pytorch.step.duration", "histogram", "s", "Training steps")
DATALOADER_DURATION = Metric("pytorch.dataloader.duration", "histogram", "s", "Waits for a batch")
GC_DURATION = Metric("pytorch.gc.duration", "histogram", "s", "Garbage collections")
COLLECTIVE_DURATION = Metric("pytorch.collective.duration", "histogram", "s", "Collective and p2p operations")
COLLECTIVE_OPERATIONS = Metric("pytorch.collective.operations", "counter", "{operation}", "Operations issued")
COLLECTIVE_VOLUME = Metric("pytorch.collective.bytes", "counter", "By", "Bytes handed to operations")
PROGRESS_AGE = Metric("pytorch.progress.age", "gauge", "s", "Time since the process last made progress")
LEASE_REMAINING = Metric("pytorch.lease.remaining", "gauge", "s", "Time left on the lease that ends first, or 0")
STALLS = Metric("pytorch.stalls", "counter", "{stall}", "Verdicts announced")
DROPPED = Metric("pytorch.telemetry.dropped", "counter", "{item}", "Telemetry that was lost")

METRICS = tuple(value for value in list(globals().values()) if isinstance(value, Metric))

# 1, 2, 5, 10 ... microseconds up to an hour. wait_counters.c holds the same table.
BUCKET_BOUNDS = (*(m * 10**e / 1e6 for e in range(9) for m in (1, 2, 5)), 1000.0, 2000.0, 3600.0)
