"""A job that runs on and learns nothing. The job has seen the signs, since only it has the values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from otel_torch._base import wording
from otel_torch._diagnosis.advice import learning as advice
from otel_torch._diagnosis.finding import Finding
from otel_torch._diagnosis.model.job import Job
from otel_torch._diagnosis.model.process import Process
from otel_torch._diagnosis.model.telemetry import Span
from otel_torch._schema import names, probes
from otel_torch._schema.names import Sign

NON_FINITE, REPLICAS_DIFFER, NOT_UPDATED, BAD_LOSS, REPEATED_DATA = KINDS = (
    "non_finite",
    "replicas_differ",
    "not_updated",
    "bad_loss",
    "repeated_data",
)
# Local SGD may go without an exchange for so many steps. A run that has ended must have had the fewer.
LONGEST_ALONE, SHORTEST_RUN = 2000, 30
LEFT_CHANCE = 0.9  # A loss that has since fallen below this share of chance was only on a plateau.

_NOT_UPDATED = {
    Sign.LEFT_OUT: "the model uses {weights} that no optimizer holds, and the optimizer holds unused ones",
    Sign.NO_GRADIENTS: "the optimizer steps, and none of its {weights} has a gradient",
    Sign.UNCHANGED: "the optimizer steps, and its {weights} get gradients and do not change",
    Sign.ZERO_RATE: "the learning rate has been zero",
}
_AT_CHANCE = "The loss is {loss:.3g} after {steps:,} steps. A constant answer would have {chance:.3g}."
_BAD_LOSS = {
    Sign.BROADCAST: "The loss compares each prediction with every target of the batch, so the model learns their mean.",
    Sign.ACTIVATION: "The criterion takes logits, and gets the output of a softmax or a sigmoid.",
    Sign.RAW_SCORES: "`nll_loss` takes log-probabilities, and gets the output of a linear layer.",
    Sign.ONE_CLASS: "Every target that counts is the same class, so the loss is near zero and means nothing.",
    Sign.STALE_GRADIENTS: f"{_AT_CHANCE} The gradients are never cleared.",
    Sign.SCHEDULE: f"{_AT_CHANCE} The schedule keeps the learning rate low.",
    Sign.AT_CHANCE: _AT_CHANCE,
}


class _Seen(NamedTuple):
    process: Process
    span: Span

    def get(self, key: str, default: Any = None) -> Any:
        return self.span.attributes.get(key, default)

    @property
    def step(self) -> int:
        return int(self.get(names.STEP_NUMBER, 0))


def find_non_finite(job: Job) -> Iterator[Finding]:
    """The loss or the weights became NaN or infinite, and stayed so for five steps, 50 passes or until the job failed.

    `ranks` are those on which it began, where that shows. `cause` is `loss` or `weights`, whichever was first. The line
    is where the first bad variable of yours was assigned. `figures` has the first `step`, and `good_step` for the last
    checkpoint before it. The cost is the time since then, which is not productive.

    Steps that a `GradScaler` skips do not count, nor do infinities that a mask or a weight always had.
    """
    seen = _seen(job, Sign.LOSS, Sign.WEIGHTS)
    if not seen:
        return
    first = min(seen, key=lambda each: (each.step, not each.get(names.SIGN_IS_ORIGIN)))
    earliest = [each for each in seen if each.step == first.step]
    is_origin = first.get(names.SIGN_IS_ORIGIN) or len(earliest) < len(seen)
    ranks = _ranks(earliest) if is_origin else None
    where = f" on {wording.ranks(ranks)}" if ranks else ""
    what, cure = advice.OPERATIONS.get(first.get(names.SIGN_OPERATION), (None, advice.BAD_LOSS))
    if inputs := first.get(names.SIGN_NAMES):
        what, cure = f"a NaN in `{inputs[0]}`", advice.BAD_INPUT
    in_the_loss = first.get(names.SIGN) == Sign.LOSS and (is_origin or first.process.is_on_gpu)
    summary = (
        f"The loss became NaN or infinite in step {first.step:,}{where}{f', by {what}' if what else ''}."
        if in_the_loss
        else f"The weights had become NaN or infinite by step {first.step:,}."
    )
    finding = _finding(NON_FINITE, summary, cure if in_the_loss else advice.BAD_GRADIENT, first, ranks)
    finding = _with_good_checkpoint(replace(finding, cause=Sign.LOSS if in_the_loss else Sign.WEIGHTS), job, first)
    if again := first.process.profile.latest().get(names.FINITE_AGAIN):
        share = min(max(again - first.step, 0) / max(first.process.steps - first.step, 1), 1.0)
        summary = f"{finding.summary} It was finite again from step {again:,}."
        finding = replace(finding, summary=summary, seconds=finding.seconds * share)
    yield finding


def find_replicas(job: Job) -> Iterator[Finding]:
    """Ranks that should hold the same weights do not.

    `cause` is `unsynced` if the gradients are not averaged: DDP makes no collective, or a `DistributedSampler` divides
    the data and the ranks exchange less than two copies of the weights in the whole run. It is `drifted` if DDP does
    average them, and fingerprints of the weights differ for 20 steps. The cost is the time since then.

    FSDP, tensor and pipeline parallelism, and local SGD under `no_sync` or torch's hook are not reported.
    """
    if seen := _seen(job, Sign.UNSYNCED, Sign.DRIFTED):
        first = min(seen, key=lambda each: each.step)
        sign, other = first.get(names.SIGN), first.get(names.SIGN_OTHER_RANK)
        if sign == Sign.UNSYNCED:
            what, ranks = "DDP has not averaged the gradients, so each rank trains a model of its own", _ranks(seen)
        else:
            ranks = tuple(sorted({other, *(_ranks(seen) or ())}))
            what = f"the weights of {wording.ranks(_ranks(seen) or ())} differ from those of rank {other}"
        finding = _finding(REPLICAS_DIFFER, f"Since step {first.step:,}, {what}.", advice.BY_SIGN[sign], first, ranks)
        yield replace(finding, cause=sign, rank=None)
    elif job.ranks and all(_trains_alone(process, job) for process in job.ranks):
        summary = "The ranks divide the data, and never exchange their gradients: each trains a model of its own."
        yield Finding(REPLICAS_DIFFER, summary, job.ranks[0].run_seconds, advice.NOT_WRAPPED, cause=Sign.UNSYNCED)


def find_not_updated(job: Job) -> Iterator[Finding]:
    """The optimizer steps, and weights that the model uses do not change.

    `cause` is `left_out` if they are in no optimizer while that holds others which get no gradients, `no_gradients` if
    none of its weights gets any for 20 steps, `unchanged` if they do and none has changed in 100 steps, and
    `zero_rate` if every learning rate has been zero for 100 steps. A warm-up may have 1,000 of those, unless the run
    ends in it. The line is the update's, or the one that cuts the loss off from all weights.

    Frozen layers, unused heads and experts, and a layer that you only leave out of the optimizer are not reported.
    """
    for sign, text in _NOT_UPDATED.items():
        if seen := _seen(job, sign):
            first = seen[0]
            weights, examples = wording.counted(first.get(names.SIGN_COUNT, 0), "weight"), first.get(names.SIGN_NAMES)
            summary = f"Since step {first.step:,}, {text.format(weights=weights)}."
            summary += f" They include {wording.listed((f'`{each}`' for each in examples), 'and')}." if examples else ""
            yield replace(_finding(NOT_UPDATED, summary, advice.BY_SIGN[sign], first, _ranks(seen)), cause=sign)


def find_bad_loss(job: Job) -> Iterator[Finding]:
    """A standard criterion is misused, or the loss stays no better than that of a constant answer.

    `cause` is `broadcast` if shapes such as `[n, 1]` and `[n]` are compared, `activation` if probabilities go where
    logits should, `raw_scores` if `nll_loss` gets no logarithms, and `one_class` if all targets are alike and the loss
    is near zero. The line is the loss's.

    It is `at_chance` if one cross entropy or mean squared error is the job's only loss, lies within a twentieth of
    chance or above it in the last quarter of the run, and has stopped falling. That takes 5,000 steps, or 200 in a run
    that has ended. The line makes the optimizer. With `stale_gradients` or `schedule`, the reason shows too, and the
    line is the update's. The cost is the time since the first step.

    Torch 2.8 does not show the targets, so there only an unscaled cross entropy has a level of chance.
    """
    for sign, text in _BAD_LOSS.items():
        for first in (seen := _seen(job, sign))[:1]:
            chance = first.get(names.SIGN_CHANCE, 0.0)
            latest = [loss for step, loss in first.process.profile.losses if step > first.process.steps * 3 / 4]
            loss = sum(each / len(latest) for each in latest) if latest else chance
            if not chance or loss >= LEFT_CHANCE * chance:
                summary = text.format(loss=loss, steps=first.process.steps, chance=chance)
                yield replace(_finding(BAD_LOSS, summary, advice.BY_SIGN[sign], first, _ranks(seen)), cause=sign)


def find_repeated_data(job: Job) -> Iterator[Finding]:
    """The job sees less of its data than it should.

    `cause` is `ranks` if ranks of one DDP get the same batches and have the same loss. The cost is all but one rank's
    share of the time. It is `epochs`, with no cost, if a loader that shuffles gives the same order again.

    A loader that does not shuffle, and one batch that is repeated, are not reported.
    """
    if seen := _seen(job, Sign.SAME_BATCHES):
        ranks = tuple(sorted({seen[0].get(names.SIGN_OTHER_RANK, 0), *(_ranks(seen) or ())}))
        summary = f"{wording.ranks(ranks).capitalize()} train on the same batches."
        finding = _finding(REPEATED_DATA, summary, advice.BY_SIGN[Sign.SAME_BATCHES], seen[0], ranks)
        wasted = finding.seconds * (len(ranks) - 1) / max(job.world_size, len(ranks))
        yield replace(finding, cause=Sign.SAME_BATCHES, seconds=wasted, rank=None)
    if seen := _seen(job, Sign.SAME_ORDER):
        summary = f"A loader that shuffles gives the same order in each epoch, first again at step {seen[0].step:,}."
        finding = _finding(REPEATED_DATA, summary, advice.BY_SIGN[Sign.SAME_ORDER], seen[0], _ranks(seen))
        yield replace(finding, cause=Sign.SAME_ORDER, seconds=0.0, rank=None)


def is_ours_to_say(finding: Finding, process: Process) -> bool:
    """Of the ranks that see a sign, the job has chosen one."""
    spans = [span for span in process.spans(names.SIGN_SPAN) if span.span_id == finding.span_id]
    return any(names.SIGN_SPEAKS in span.attributes for span in spans) if spans else not process.rank


def _seen(job: Job, *signs: str) -> list[_Seen]:
    spans = ((process, span) for process in job.processes for span in process.spans(names.SIGN_SPAN))
    return [_Seen(process, span) for process, span in spans if span.attributes.get(names.SIGN) in signs]


def _ranks(seen: list[_Seen]) -> tuple[int, ...] | None:
    return tuple(sorted({each.process.rank for each in seen if each.process.rank is not None})) or None


def _finding(kind: str, summary: str, cure: str, seen: _Seen, ranks: tuple[int, ...] | None) -> Finding:
    return Finding(
        kind,
        summary,
        max(seen.process.end - seen.span.start, 0) / 1e9,
        cure,
        rank=ranks[0] if ranks else None,
        ranks=ranks,
        function=seen.get(names.CODE_FUNCTION),
        file=seen.get(names.CODE_FILE),
        line=seen.get(names.CODE_LINE),
        figures={"step": seen.step},
        span_id=seen.span.span_id,
    )


def _with_good_checkpoint(finding: Finding, job: Job, first: _Seen) -> Finding:
    saved = job.saved_steps
    # Unless this step's loss began it, the update before may have.
    surely_good = first.get(names.SIGN_FINITE_AT, first.step - (1 if first.get(names.SIGN_IS_ORIGIN) else 2))
    if not (good := [step for step in saved if step <= surely_good]):
        return (
            replace(finding, summary=f"{finding.summary} No checkpoint from before that was seen.")
            if saved
            else finding
        )
    summary = f"{finding.summary} The last good checkpoint is that of step {max(good):,}."
    return replace(finding, summary=summary, figures={**(finding.figures or {}), "good_step": max(good)})


def _trains_alone(process: Process, job: Job) -> bool:
    facts = process.profile.latest()
    exchanged = sum(size for _, size in process.series(names.COLLECTIVE_VOLUME))
    is_long = process.steps >= (SHORTEST_RUN if job.outcome == "finished" else LONGEST_ALONE)
    is_counted = process.has_metrics and process.probes.get("collectives") == probes.ON
    return (
        is_long
        and is_counted
        and names.TRAINS_ALONE in facts
        and exchanged < 2 * facts.get(names.PROFILE_GRADIENT_BYTES, 0)
    )
