"""How a process ended, and what it was doing when it was last seen."""

import signal

from otel_torch._schema.common import CODE, CODE_STACKTRACE, ERROR_TYPE, PROBES_OFF, PROBES_ON
from otel_torch._schema.declare import Values, attribute, metric, span, value
from otel_torch._schema.device import DEVICE_ALLOCATED, DEVICE_ASKED, DEVICE_CAPACITY, DEVICE_FREE
from otel_torch._schema.ledger import TIME_BY_USE
from otel_torch._schema.resources import MEMORY_LEFT, MEMORY_LIMIT, MEMORY_OF_MODEL, MEMORY_OF_WORKERS, MEMORY_OWN
from otel_torch._schema.stalls import Doing
from otel_torch._schema.steps import STEP_NUMBER

# The small files beside a process's telemetry. Each holds one line of OTLP JSON.
STATUS_SUFFIX = ".status.json"  # Rewritten while the process lives, and removed when it has said how it ended.
HELD_SUFFIX = ".held.json"  # There while one call keeps the GIL.
EXIT_SUFFIX = ".exit.json"  # An exit code that became known after Python had finalized, or that a parent saw.

NATIVE_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


class Exit(Values):
    FINISHED = value("finished", "it reached its end, or exited with code 0")
    EXCEPTION = value("exception", "an exception that nothing caught, which includes Ctrl-C")
    CODE = value("exit_code", "it exited with a code other than 0")
    ABORTED = value("aborted", "the watchdog ended it, under `OTEL_TORCH_STALL_ACTION=abort`")
    DETACHED = value("detached", "`uninstrument()` was called, so its end was not seen")


class Fault(Values):
    CODE = value("code", "the job's code, its settings or its installation")
    DATA = value("data", "an input that is missing or bad")
    MEMORY = value("memory", "too little memory: of the host, of the GPU, or shared")
    DISK = value("disk", "storage that is full or has failed")
    NETWORK = value("network", "the network, or a service behind it")
    HARDWARE = value("hardware", "a GPU or its host")
    PREEMPTION = value("preemption", "a scheduler ended the job, as at a time limit")
    UNKNOWN = value("unknown", "the evidence does not say")


EXIT_KIND = attribute("pytorch.exit.kind", "string", "how the process ended", values=Exit)
EXIT_CODE = attribute("process.exit.code", "int", "the exit code, or minus the number of the signal that ended it")
EXCEPTION_MESSAGE = attribute("exception.message", "string", "the exception's message", users_text="all")
EXIT_SECONDARY = attribute(
    "pytorch.exit.secondary",
    "boolean",
    "set for an error in talking to other ranks, which is what their failure causes",
)
EXIT_OUT_OF_MEMORY = attribute("pytorch.exit.out_of_memory", "boolean", "set if memory had run out")
EXIT_TROUBLE = attribute(
    "pytorch.exit.trouble", "string", "the known trouble that the error fits, such as `disk_full`", users_text="none"
)
EXIT_IN_DATASET = attribute("pytorch.exit.in_dataset", "boolean", "set if it was raised while a batch was being loaded")
EXIT_LAUNCHES_BLOCK = attribute(
    "pytorch.exit.launches_block", "boolean", "set under `CUDA_LAUNCH_BLOCKING=1`, when CUDA's errors have their line"
)
EXIT_THREAD = attribute(
    "pytorch.exit.thread", "string", "the thread's name, if the exception was not the main thread's", users_text="all"
)
EXIT_PENDING = attribute(
    "pytorch.exit.pending", "boolean", "set while the process is still in the `finally` or `except` of that exception"
)
CHILD_PID = attribute("pytorch.child.pid", "int", "the process id of a child")
CHILD_RANK = attribute("pytorch.child.rank", "int", "its rank")
CHILD_STOPPED = attribute("pytorch.child.stopped", "boolean", "set if it was alive until the launcher stopped it")

_ERROR = (
    ERROR_TYPE,
    EXCEPTION_MESSAGE,
    CODE_STACKTRACE,
    *CODE,
    EXIT_SECONDARY,
    EXIT_OUT_OF_MEMORY,
    *(DEVICE_ASKED, DEVICE_FREE, DEVICE_ALLOCATED, DEVICE_CAPACITY),
    *(EXIT_THREAD, EXIT_TROUBLE, EXIT_IN_DATASET, EXIT_LAUNCHES_BLOCK, MEMORY_OWN, MEMORY_OF_MODEL),
)
EXIT_SPAN = span(
    "exit",
    "exit",
    "The end of a process, with the number of steps that it made. After a failure it has the status ERROR, begins when "
    "the failure was first seen, and gives the innermost line of your own code",
    *(EXIT_KIND, EXIT_CODE, STEP_NUMBER, *_ERROR, EXIT_PENDING, CHILD_PID, TIME_BY_USE, PROBES_ON, PROBES_OFF),
)
THREAD_FAILED_SPAN = span("thread failed", "exit", "An exception that ended one thread", STEP_NUMBER, *_ERROR)
CHILD_EXIT_SPAN = span(
    "child exit",
    "exit",
    "What torchrun, `mp.spawn` or `otel-torch run` saw of a process that it started. This is how a signal is known",
    *(CHILD_PID, CHILD_RANK, CHILD_STOPPED, EXIT_CODE, EXIT_OUT_OF_MEMORY, ERROR_TYPE),
)
EXITS = metric("pytorch.exits", "counter", "{process}", "Endings of processes that trained or failed", EXIT_KIND)
CHILD_FAILURES = metric(
    "pytorch.child.failures", "counter", "{attempt}", "Attempts that torchrun stopped because a rank had failed"
)

STATUS_ACTIVITY = attribute("pytorch.status.activity", "string", "what the training thread is in", values=Doing)
STATUS_RATE = attribute("pytorch.status.rate", "double", "recent steps a second")
STATUS_LAST_STEP_AGE = attribute("pytorch.status.last_step_age", "double", "the time since the last step", unit="s")
STATUS_LAST_STEPS = attribute("pytorch.status.last_steps", "double[]", "how long the last five steps took", unit="s")
STATUS_PROCESS = attribute(
    "pytorch.status.process", "string", "tells this process from a later one with its id", users_text="none"
)
STATUS_GIL_HELD = attribute("pytorch.status.gil_held", "double", "how long one call has kept the GIL", unit="s")
STATUS_STUCK = attribute("pytorch.status.stuck", "boolean", "set if that is past the stall timeout, with no lease")
STATUS_SAVING = attribute("pytorch.status.saving", "boolean", "set while a checkpoint is being written")
STATUS_TIME_LEFT = attribute(
    "pytorch.status.time_left", "double", "the time until the job's limit, where Slurm gives that", unit="s"
)
STATUS_TOTALS = attribute(
    "pytorch.status.totals",
    "double[]",
    "the count and the seconds so far of steps, waits for input, collections, checkpoints and timed collectives",
)
STATUS_SPAN = span(
    "status",
    "status",
    "A process from its start until now, and what it is doing. It is only ever in the process's `.status.json` file",
    *(STEP_NUMBER, STATUS_ACTIVITY, STATUS_RATE, STATUS_LAST_STEP_AGE, *CODE, TIME_BY_USE, MEMORY_LEFT, MEMORY_LIMIT),
    *(STATUS_PROCESS, STATUS_GIL_HELD, STATUS_STUCK, STATUS_SAVING, STATUS_TIME_LEFT, STATUS_TOTALS),
    *(MEMORY_OWN, MEMORY_OF_WORKERS, STATUS_LAST_STEPS),
)


def ended_by(code: int) -> str:
    """`SIGKILL` for -9, and `exit code 1` for 1."""
    if code >= 0:
        return f"exit code {code}"
    return next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
