"""GPU kernels that are tuned when the job should be at full speed."""

from __future__ import annotations

from collections.abc import Iterator

from otel_torch._base.wording import counted, duration, listed
from otel_torch._diagnosis.finding import Finding, once_per_job
from otel_torch._diagnosis.model.compile_log import Site, Tunings
from otel_torch._diagnosis.model.job import Job
from otel_torch._diagnosis.model.process import WARMUP_STEPS, Process
from otel_torch._schema import names

MANY_TUNINGS = 8

ADVICE = {
    "key": (
        "Triton times every configuration again for each new value of {names}. Take that out of the `key` of "
        "@triton.autotune, or put a coarser argument there, such as the size rounded up to a power of two."
    ),
    "recompile": "Each recompile brings new kernels to tune. Cure the recompiles of this function.",
    "first_use": "These kernels first ran after warm-up, and are tuned once. There is nothing to change.",
}


def find(job: Job) -> Iterator[Finding]:
    """GPU kernels are still being tuned after the first 10 steps: variants of them are timed, to choose the fastest.

    The cost is the time of that late tuning. In a job without steps, one of your own Triton kernels counts once it has
    been tuned more than 8 times. Kernels that are tuned late only because they first run late fail no gate.

    Torch 2.8 does not announce coordinate-descent tuning, which has no span and no lease there.
    """
    return once_per_job(job, _late_tunings)


def _late_tunings(process: Process) -> Iterator[tuple[Site, Finding]]:
    for site, tunings in process.compiles.tunings.items():
        varying = [name for name, values in tunings.keys.items() if len(values) > 1]
        late, seconds = tunings.since(process.warm_since)
        if late:
            when = f"after the first {WARMUP_STEPS} steps"
        elif varying and not process.steps and tunings.count > MANY_TUNINGS:
            when, seconds = "in all", tunings.seconds
        else:
            continue
        advice = _advice(tunings, varying)
        yield (
            site,
            Finding(
                "autotuning",
                f"Tuning the kernels of `{site.function}` took {duration(seconds)} {when}"
                + (f"; it was tuned {counted(tunings.count, 'time')}." if varying else "."),
                seconds,
                advice,
                function=site.function,
                file=site.file,
                line=site.line,
                count=tunings.count,
                after_warmup=late if process.steps else None,
                evidence="\n".join(f"{name} took {counted(len(tunings.keys[name]), 'value')}" for name in varying)
                or ", ".join(tunings.latest.attributes.get(names.COMPILE_KERNELS, ()))
                or None,
                actionable=advice != ADVICE["first_use"],
                span_id=tunings.latest.span_id,
            ),
        )


def _advice(tunings: Tunings, varying: list[str]) -> str:
    if varying:
        return ADVICE["key"].format(names=listed((f"`{name}`" for name in varying), "or"))
    first_compile = tunings.latest.attributes.get(names.COMPILE_ID, "/0").endswith("/0")
    return ADVICE["first_use" if first_compile else "recompile"]
