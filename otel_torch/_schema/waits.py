"""Torch's wait counters, and what their keys mean.

Only a wait on one of the job's threads can be a slow wait, a stall or an alert. Those are the main thread, the one
that switched the plugin on, and those that run the optimizer, compile, hold a lease, wait for a batch or last made
progress. NCCL's own threads hold two waits open for as long as a group lives. A blocked gloo collective opens none.
"""

import re

from otel_torch._schema.common import CODE
from otel_torch._schema.declare import attribute, metric, span

WAIT_NAME = attribute("pytorch.wait_counter.name", "string", "torch's whole key for the counter", users_text="none")

WAIT_SPAN = span(
    "wait {counter}",
    "wait",
    "A wait longer than `OTEL_TORCH_SLOW_WAIT`, as in `wait filelock.enter`, with your line that waited. The line is "
    "seen from another thread, so a wait of under 0.2 s, or one that holds the GIL, may have none. The "
    "counters that only repeat a compile or are open by design, as `subproc_pool.*` and `filelock.region` are, have "
    "metrics but no spans",
    *(WAIT_NAME, *CODE),
    marker=WAIT_NAME,
)

WAIT_DURATION = metric("pytorch.wait_counter.duration", "histogram", "s", "Finished waits", WAIT_NAME)
WAIT_ACTIVE = metric("pytorch.wait_counter.active", "updown", "{wait}", "Waits open now", WAIT_NAME)
WAIT_AGE = metric(
    "pytorch.wait_counter.age", "gauge", "s", "How long one of the job's threads has been in an open wait", WAIT_NAME
)
WAIT_BACKGROUND = metric(
    "pytorch.wait_counter.background",
    "counter",
    "s",
    "Finished waits of 1 s or more on threads that are not the job's, such as NCCL's own. No histogram has them",
    WAIT_NAME,
)

# These stay open by design, or only repeat a compile span. The alerts and the dashboard are tested to use this pattern.
NOT_A_WAIT = re.compile(
    r"wait_counter\.(compile_|\w+_compile)|Scheduler\.|triton_autotuner|subproc_pool\.|filelock\.region"
)


def is_a_wait(key: str) -> bool:
    return not NOT_A_WAIT.search(key)


def is_store_wait(key: str) -> bool:
    """Whether the wait is for another rank."""
    return "TCPStore__" in key or ".c10d." in key


def short_wait_name(key: str) -> str:
    return key.removeprefix("pytorch.").removeprefix("wait_counter.")
