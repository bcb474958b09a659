"""Startup and steps, with the input waits and garbage collections inside them."""

from otel_torch._schema.common import CODE, PROBES_OFF, PROBES_ON
from otel_torch._schema.declare import Values, attribute, metric, span, value


class Kept(Values):
    STARTUP = value("startup", "it is the startup")
    FIRST = value("first", "it is one of the first five, or in a distributed job step 9, 16, 23 and so on up to 93")
    INTERVAL = value("interval", "its number is a multiple of `OTEL_TORCH_STEP_INTERVAL`")
    DETAIL = value("detail", "`OTEL_TORCH_DETAIL` is `full`")
    COMPILE = value("compile", "it holds a compile")
    SLOW = value("slow", "it took twice the median of the last 31 and 50 ms more, or a slow wait ended in it")
    LAST = value("last", "it is one of the last five before the process ended or stalled")


class WorkersPhase(Values):
    START = value("start", "they are started, and have not begun to load")
    STOP = value("stop", "they are stopped, at the end of an epoch")


SLOW_FACTOR = 2  # A slow step takes so many times the usual one.

STEP_NUMBER = attribute("pytorch.step.number", "int", "counts from 1, which is only the first update; startup is 0")
STEP_KEPT_BECAUSE = attribute("pytorch.step.kept_because", "string", "why this step has a span", values=Kept)
STEP_DROPPED_CHILDREN = attribute("pytorch.step.dropped_children", "int", "child spans left out at the limit")

STEP_LINES = attribute(
    "pytorch.step.lines",
    "string[]",
    "your lines that took most of a slow step, as the sampler saw it",
    users_text="none",
)
STEP_LINE_SECONDS = attribute("pytorch.step.line_seconds", "double[]", "the time of each", unit="s")
WORKERS_PHASE = attribute("pytorch.dataloader.workers.phase", "string", "what the workers do", values=WorkersPhase)
DATASET_FILE = attribute(
    "pytorch.dataloader.dataset.file", "string", "the file in which loading a batch takes most time", users_text="none"
)
DATASET_LINE = attribute("pytorch.dataloader.dataset.line", "int", "the line in it")

_OF_A_STEP = (STEP_NUMBER, STEP_KEPT_BECAUSE, STEP_DROPPED_CHILDREN)
STARTUP_SPAN = span(
    "startup",
    "startup",
    "From the start of the process to its first optimizer update. In a distributed job the name ends in the rank, as "
    "in `startup rank 1`. With no optimizer it ends at exit or after 10 minutes, and later compiles and slow waits are "
    "traces of their own",
    *(*_OF_A_STEP, PROBES_ON, PROBES_OFF),
)
STEP_SPAN = span(
    "step",
    "step",
    "A step that was kept. Its name ends in the rank too",
    *_OF_A_STEP,
    STEP_LINES,
    STEP_LINE_SECONDS,
    routine=True,
)
UNFINISHED_STEP_SPAN = span(
    "unfinished step", "step", "The time after the last step, if it holds a compile or a slow wait", *_OF_A_STEP
)
IMPORT_TORCH_SPAN = span("import torch", "setup", "That import")
IMPORT_DYNAMO_SPAN = span("import torch._dynamo", "setup", "The import of torch's compiler, which any optimizer causes")
DATALOADER_SPAN = span(
    "dataloader",
    "dataloader",
    "A wait of 1 ms or more for a batch. From 10 ms it has your loop's line",
    *CODE,
    routine=True,
)
WORKERS_SPAN = span(
    "dataloader workers",
    "workers",
    "A wait of 50 ms or more for a loader's worker processes to start or stop, with your loop's line",
    *(WORKERS_PHASE, *CODE),
)
GC_SPAN = span(
    "gc", "gc", "A garbage collection of 1 ms or more. In startup and around compiles, of 50 ms or more", routine=True
)

STEP_DURATION = metric("pytorch.step.duration", "histogram", "s", "Training steps")
DATALOADER_DURATION = metric("pytorch.dataloader.duration", "histogram", "s", "Waits for a batch")
WORKERS_DURATION = metric(
    "pytorch.dataloader.workers.duration",
    "histogram",
    "s",
    "Waits for a loader's workers to start or stop",
    WORKERS_PHASE,
)
GC_DURATION = metric("pytorch.gc.duration", "histogram", "s", "Garbage collections")
