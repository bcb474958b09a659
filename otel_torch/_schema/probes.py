"""The table of probes. The runtime, the settings, `doctor`, the report and the docs all follow it."""

from collections.abc import Mapping
from typing import NamedTuple


class ProbeSpec(NamedTuple):
    name: str
    source: str  # Its class, below `otel_torch`. The runtime imports it under the probe's guard.
    watches: str
    cost: str  # What the user loses if it fails.
    needs: tuple[str, ...] = ()  # The probes without which it cannot work. They come earlier in the table.
    serves: tuple[str, ...] = ()  # If all of these are switched off, it has no use.
    opt_in: str | None = None  # The variable that switches it on, if it is off by default.


# Probes are attached and drained in this order, and finished in reverse.
PROBES = (
    ProbeSpec(
        "wait_counters", "_probes.wait_counters.WaitCounterProbe", "torch's wait counters", "there are no wait metrics"
    ),
    ProbeSpec(
        "compile",
        "_probes.compile.probe.CompileProbe",
        "compiles and graph breaks",
        "compiles are not shown and take no lease",
    ),
    ProbeSpec("steps", "_probes.steps.StepProbe", "startup and optimizer steps", "there are no step traces"),
    ProbeSpec(
        "sampler",
        "_probes.sampler.SamplerProbe",
        "the training thread's stack, ten times a second",
        "lost time has no line",
    ),
    ProbeSpec(
        "dataloader", "_probes.dataloader.probe.DataLoaderProbe", "waits for a batch", "waits for input are not shown"
    ),
    ProbeSpec(
        "gc",
        "_probes.garbage.GarbageProbe",
        "Python's garbage collections",
        "garbage collection is not shown",
        serves=("steps",),
    ),
    ProbeSpec(
        "process_groups",
        "_probes.process_groups.ProcessGroupProbe",
        "process groups, and the rank that they give",
        "collectives and other ranks are not seen",
    ),
    ProbeSpec(
        "collectives",
        "_probes.collectives.CollectiveProbe",
        "collective and p2p operations",
        "collectives are not shown",
        needs=("process_groups",),
    ),
    ProbeSpec(
        "flight_recorder",
        "_probes.recorded_collectives.RecordedCollectiveProbe",
        "what only torch's flight recorder knows of collectives",
        "collectives may be missing from metrics and verdicts",
        needs=("process_groups",),
        serves=("collectives", "stall"),
    ),
    ProbeSpec(
        "graphs",
        "_probes.graphs.GraphProbe",
        "replays of CUDA graphs",
        "replays are neither steps nor progress",
        needs=("steps",),
    ),
    ProbeSpec(
        "device",
        "_probes.device.probe.DeviceProbe",
        "the GPU's time and memory",
        "only the host's side of a step is seen",
        needs=("steps", "flight_recorder"),
        opt_in="OTEL_TORCH_DEVICE",
    ),
    ProbeSpec(
        "checkpoints",
        "_probes.checkpoints.CheckpointProbe",
        "saving and loading",
        "checkpoints are not shown and take no lease",
    ),
    ProbeSpec(
        "learning",
        "_probes.learning.probe.LearningProbe",
        "the loss, and now and then the weights and the batches",
        "a job that learns nothing is not found",
        needs=("steps",),
    ),
    ProbeSpec(
        "ledger",
        "_probes.ledger.probe.LedgerProbe",
        "what each second goes into, and slow steps",
        "goodput is only estimated, and slow steps are not found",
        needs=("steps",),
    ),
    ProbeSpec(
        "resources",
        "_probes.resources.probe.ResourceProbe",
        "CPU and memory",
        "leaks and too many threads are not found",
        needs=("ledger",),
    ),
    ProbeSpec(
        "status",
        "_probes.status.probe.StatusProbe",
        "what the process does now, for a file in `OTEL_TORCH_DIR`",
        "`otel-torch status` is blind, and a killed process leaves no last line",
    ),
    ProbeSpec("endings", "_probes.endings.probe.EndingProbe", "how the process ends", "a crash is not reported"),
    ProbeSpec("stall", "_stall.probe.StallProbe", "whether the job is stuck, and why", "a stall will not be reported"),
    ProbeSpec(
        "findings",
        "_probes.findings.probe.FindingProbe",
        "what the other probes emit, with the report's rules",
        "findings come only from `report` and `watch`",
    ),
)

ON = "on"
SWITCHED_OFF = "off by OTEL_TORCH_DISABLED_PROBES"
FAILED = "failed: "


def states(disabled: frozenset[str], faults: Mapping[str, str], opted_in: bool = False) -> dict[str, str]:
    """Each probe's state: `on`, or why not."""
    found: dict[str, str] = {}
    for probe in PROBES:
        lacking = next((name for name in probe.needs if found[name] != ON), None)
        if probe.name in disabled or (probe.serves and disabled.issuperset(probe.serves)):
            found[probe.name] = SWITCHED_OFF
        elif probe.opt_in and not opted_in:
            found[probe.name] = f"off unless {probe.opt_in}=1"
        elif probe.name in faults:
            found[probe.name] = FAILED + faults[probe.name]
        else:
            found[probe.name] = f"off, because it needs the {lacking} probe" if lacking else ON
    return found
