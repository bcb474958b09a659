"""Time that goes into something other than the model's work. Its baseline is nothing."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace

from otel_torch._base.wording import duration
from otel_torch._diagnosis.advice import lost_time
from otel_torch._diagnosis.advice.lost_time import Cure
from otel_torch._diagnosis.finding import Finding, once_per_job
from otel_torch._diagnosis.model.estimate import DRIFT, EXCESSIVE, LARGE, NEEDLESS, Estimate, excess, is_worth_a_finding
from otel_torch._diagnosis.model.job import Job
from otel_torch._diagnosis.model.process import Process
from otel_torch._diagnosis.model.table import Frame, Row, Rows, Table, added, by_line, grouped, place_in, total
from otel_torch._diagnosis.rules.host import with_any_doubt
from otel_torch._schema import names
from otel_torch._schema.names import Part, Stage, Use

FORWARDS_IN_A_BACKWARD = 3  # Two as a rule, and one more with activation checkpointing.

_Keyed = Iterator[tuple[Hashable, Finding]]


def find(job: Job) -> Iterator[Finding]:
    """A large share of the run goes, steadily, into something other than the model's work.

    The model's work is the forward pass, the loss, the backward pass and the update. `cause` is `python` for a line of
    yours or the garbage collector, `evaluation`, `communication` for waits that every rank has, or `debug_mode`. The
    cost is that time, and it is taken out of goodput. It must be *large*, or for a debug mode *needless*. If your lines
    are large together, each that is *excessive* gets a finding of its own.

    On a CPU, `cause` is `backward` for what the backward pass computes beyond three times the forward pass. A loop
    over the items of a tensor counts too, with its backward pass, if a fifth of the operations index one.

    Evaluation is the time on batches of another loader than the training's, during which autograd records nothing.
    Arithmetic outside any module counts as the loss as far as the length of the backward pass explains it.
    """
    yield from once_per_job(job, _lines)
    yield from once_per_job(job, _evaluation)
    yield from once_per_job(job, _debug_mode)
    yield from once_per_job(job, _in_the_passes)
    yield from _garbage(job)
    yield from _communication(job)


def _lines(process: Process) -> _Keyed:
    table = process.table
    lines = by_line(table.where(lambda row: _is_outside(row, process)))
    steady = {line: rows for line, rows in lines.items() if table.recurs(rows)}
    # A busy machine stretches what computes, and not what waits. So its part is left out of both sides.
    whole = table.working - table.estimate(total(table.usual_rows).queued).value
    felt = 1 - (process.device_bound_share or 0.0)  # While the device lags, the host's time costs nothing.

    def sure(some: list[Rows]) -> Estimate:
        return _surely_outside(added(some), process) * felt

    if not is_worth_a_finding(sure(list(steady.values())), whole, LARGE):
        return
    alone = [line for line, rows in steady.items() if is_worth_a_finding(sure([rows]), whole, EXCESSIVE)]
    groups = [{line: steady.pop(line)} for line in alone]
    if steady and is_worth_a_finding(sure(list(steady.values())), whole, LARGE):
        groups.append(steady)
    for group in groups:
        yield next(iter(group)), with_any_doubt(_of_lines(group, table, felt), process)


def _is_outside(row: Row, process: Process) -> bool:
    if row.stage != Stage.TRAINING:
        return False
    if row.part == Part.CHECKPOINT:  # Between steps, that has a finding of its own.
        return not process.steps
    if row.part == Part.LISTENING:  # A server waits for requests, and a training job for its own.
        return process.steps > 0
    return row.part in (Part.PYTHON, Part.IMPORT) or row.is_called_collection


def _surely_outside(rows: Rows, process: Process) -> Estimate:
    """Without what may be the model's work all the same: arithmetic on tensors that no module holds, as in a loss."""
    table = process.table
    computing = {
        row: spent.seconds - spent.blocked - spent.queued for row, spent in rows.items() if row.part != Part.GC
    }
    if process.lacks_the_devices_word:  # Any call of torch's may be waiting for the device, and spins meanwhile.
        doubtful = sum(each for row, each in computing.items() if row.stack[-1].own or "/torch/" in row.stack[-1].file)
    else:  # What the backward pass takes beyond the modules' forward passes, the rest of the forward pass may take.
        parts = grouped(table.usual_rows, lambda row: row.part)
        backward, forward = (total(parts.get(part, {})) for part in (Part.BACKWARD, Part.FORWARD))
        unexplained = backward.seconds - backward.queued - backward.blocked - (forward.seconds - forward.queued)
        doubtful = min(sum(computing.values()), max(unexplained, 0.0))
    spent = total(rows)
    own = table.estimate(spent.seconds - spent.queued)
    return excess(own, table.estimate(doubtful)) if doubtful else own


def _of_lines(lines: dict[Frame, Rows], table: Table, felt: float) -> Finding:
    (line, rows), *others = lines.items()
    cost = table.estimate(sum(total(each).seconds for each in lines.values())) * felt
    what = f"{line.in_words} and {len(others):,} more take" if others else f"{line.in_words} takes"
    callers = [frame for frame in max(rows, key=rows.__getitem__).stack if frame.own and frame[:2] != line[:2]]
    notes = [f"Called from {frame}" for frame in reversed(callers[-3:])]
    notes += [f"The time lies in {place}"] if (place := place_in(rows)) else []
    notes += (f"Also {other}, {duration(table.time(its).rounded())}" for other, its in others[:3])
    cure = lost_time.cure_of((row.stack, row.call) for row in sorted(rows, key=rows.__getitem__, reverse=True)[:3])
    finding = _finding(f"Outside the model's work, {what}", cost, table, cure, line)
    uses = {Part.GC: Use.SLOW_STEPS, Part.CHECKPOINT: Use.CHECKPOINT}
    booked_as = uses.get(max(rows, key=rows.__getitem__).part, Use.PRODUCTIVE)
    return replace(finding, evidence="\n".join(notes) or None, booked_as=booked_as)


def _finding(opening: str, cost: Estimate, table: Table, cure: Cure, line: Frame | None) -> Finding:
    seconds, share = cost.rounded(table.working), (cost * (1 / table.working)).rounded(1.0)
    summary = f"{opening} {'about ' * bool(cost.error)}{duration(seconds)}, {share:.0%} of the time after startup."
    return Finding("overhead", summary, seconds, cure.advice, cause=cure.cause, booked_as=Use.PRODUCTIVE).at(line)


def _evaluation(process: Process) -> _Keyed:
    table = process.table
    rows = table.where(lambda row: row.stage == Stage.EVALUATION and row.part not in (*names.PAUSE_PARTS, Part.WAITING))
    if is_worth_a_finding(cost := Estimate(process.profile.total(names.PROFILE_EVALUATION)), table.working, LARGE):
        line = next(iter(grouped(rows, lambda row: row.caller)), None)
        finding = _finding("Evaluation takes", cost, table, lost_time.EVALUATING, line)
        yield None, replace(finding, booked_as=Use.OTHER)


def _debug_mode(process: Process) -> _Keyed:
    table = process.table
    rows = table.where(lambda row: row.part == Part.DEBUG)
    if is_worth_a_finding(cost := table.time(rows), table.working, NEEDLESS):
        line = next(iter(by_line(rows)), None)
        yield (
            None,
            _finding("Recording stacks for anomaly detection takes", cost, table, lost_time.ANOMALY_DETECTION, line),
        )


def _in_the_passes(process: Process) -> _Keyed:
    """The backward pass mirrors the forward pass, and so has a baseline."""
    table = process.table

    def computing(rows: Rows) -> Estimate:
        return table.estimate((spent := total(rows)).seconds - spent.blocked - spent.queued)

    if process.is_on_gpu:
        return
    backward = table.where(lambda row: row.is_in_usual_step and row.part == Part.BACKWARD)
    forward = table.where(lambda row: row.is_in_usual_step and row.part in (Part.FORWARD, Part.PYTHON))
    on_own_lines = {row: spent for row, spent in forward.items() if row.stack and row.stack[-1].own}
    if (picked := process.profile.latest().get(names.ITEMS_PICKED)) and on_own_lines:
        in_layers = {row: spent for row, spent in forward.items() if row not in on_own_lines}
        cost = excess(computing(backward | on_own_lines), computing(in_layers) * (FORWARDS_IN_A_BACKWARD - 1))
        opening = f"A loop indexes a tensor {picked:,} times or more in each step. With its backward pass, that takes"
        cure, line = lost_time.ITEM_BY_ITEM, next(iter(by_line(on_own_lines)), None)
    else:
        cost = excess(computing(backward), computing(forward) * FORWARDS_IN_A_BACKWARD)
        opening = "Beyond what its forward pass explains, the backward pass takes"
        cure, line = lost_time.SLOW_BACKWARD, next(iter(by_line(backward)), None)
    if is_worth_a_finding(cost, table.working, LARGE) and line not in dict(_lines(process)):
        yield None, _finding(opening, cost, table, cure, line)


def _garbage(job: Job) -> Iterator[Finding]:
    """Where every rank has it. One rank that collects more than the others is a straggler."""

    def lost(process: Process) -> Estimate:
        table = process.table
        if table.where(lambda row: row.is_called_collection):
            return table.time(table.where(lambda row: row.part == Part.GC and not row.is_called_collection))
        # The ledger times the long collections exactly, and books them with the slow steps.
        long = process.books.get(Use.SLOW_STEPS, 0.0) - table.slow_seconds
        in_all = min(long, process.seconds_after_startup(names.GC_DURATION, names.GC_SPAN.name))
        # Any of the time after the last step may be among them. A collection just before the exit gets no sample.
        afterwards = process.end - (process.profile.end or process.end)
        timed = Estimate(in_all - afterwards / 1e9)
        return max(timed, table.time(table.where(lambda row: row.part == Part.GC)), key=Estimate.least)

    cost, table = min(((lost(process), process.table) for process in job.processes), key=lambda pair: pair[0].value)
    if is_worth_a_finding(cost, table.working, LARGE):
        finding = _finding("Python's garbage collector takes", cost, table, lost_time.GC, None)
        yield replace(finding, booked_as=Use.SLOW_STEPS)


def _communication(job: Job) -> Iterator[Finding]:
    """What even the rank that waits least has to wait, and that no rank's lateness explains."""
    if len(job.ranks) < 2:
        return
    waits = {p: p.table.where(lambda row: row.is_in_usual_step and row.part == Part.WAITING) for p in job.ranks}
    process = min(job.ranks, key=lambda each: each.table.time(waits[each]).value)
    table, rows = process.table, waits[process]
    queued = max(each.table.estimate(total(each.table.usual_rows).queued).value for each in job.ranks)
    cost = excess(table.time(rows), job.lateness.changing * table.steps)
    if table.recurs(rows) and is_worth_a_finding(excess(cost, Estimate(0.0, DRIFT * queued)), table.working, LARGE):
        cure = lost_time.PIPELINE_BUBBLE if job.is_a_pipeline else lost_time.COLLECTIVES
        line, there = next(iter(by_line(rows).items()), (None, {}))
        in_backward = (place := place_in(there)) and "/autograd/" in place.file
        if in_backward and (count := _reductions_a_step(process)) > 1:
            cure = lost_time.NO_SYNC._replace(advice=lost_time.NO_SYNC.advice.format(count=count))
        elif place and place.file.endswith("/nn/parallel/distributed.py") and "broadcast" in place.function:
            cure = lost_time.BUFFERS
        finding = _finding("Every rank waits for collectives for", cost, table, cure, line)
        yield replace(finding, ranks=tuple(each.rank for each in job.ranks if each.rank is not None))


def _reductions_a_step(process: Process) -> int:
    """How many times a step all-reduces as many bytes as the gradients have."""
    gradients = (
        process.profile.latest().get(names.PROFILE_GRADIENT_BYTES, 0) * process.histogram(names.STEP_DURATION).count
    )
    return (
        round(process.by(names.COLLECTIVE_VOLUME, names.COLLECTIVE_OP).get(names.Op.ALL_REDUCE, 0) / gradients)
        if gradients > 0
        else 0
    )
