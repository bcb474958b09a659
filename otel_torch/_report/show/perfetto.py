"""A recording in the Trace Event Format, as JSON, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from otel_torch._base.wording import plain
from otel_torch._diagnosis.model import ledger
from otel_torch._diagnosis.model.process import Process
from otel_torch._report.attempts import BETWEEN_ATTEMPTS, grouped
from otel_torch._report.read.recording import Recording
from otel_torch._report.result import Diagnosis
from otel_torch._report.show.timeline import series
from otel_torch._report.show.timeline.attempt import Attempt, Extent, placed
from otel_torch._report.show.timeline.bars import EXIT, SLOW_STEP, VICTIM, Bar
from otel_torch._report.show.timeline.marks import mark_of, stall_extent
from otel_torch._schema import names

Event = dict[str, Any]

# The tracks of a rank, from the top. What the training thread does is on the first, where it nests.
_TRAINING, _COLLECTIVES, _GPU, _TROUBLE = _TRACKS = ("training", "collectives", "GPU", "stalls and endings")
_TRACK_OF = {
    names.COLLECTIVE_SPAN.category: _COLLECTIVES,
    names.DEVICE_SPAN.category: _GPU,
    **dict.fromkeys((EXIT, VICTIM, names.RECOVERED_SPAN.category, names.SIGN_SPAN.category), _TROUBLE),
}


class _Slice(NamedTuple):
    extent: Extent
    name: str
    category: str
    args: dict[str, Any]


def trace(recording: Recording, diagnosis: Diagnosis) -> str:
    """Time 0 is the start of the first job. Each job has a process of its own, followed by one for each rank."""
    groups, ids = grouped(recording.jobs), count(1)
    began = min(group.origins[0] for group in groups)
    events = []
    for number, group in enumerate(groups, 1):
        attempts, shift = placed(group, diagnosis), (group.origins[0] - began) // 1000
        for event in _job(attempts, f"job {_padded(number, len(groups))}" if groups[1:] else "", ids):
            events.append(event | {"ts": event["ts"] + shift} if "ts" in event else event)
    about = {"verdict": plain(diagnosis.verdict), "started": min(job["started"] for job in diagnosis.jobs)}
    document = {"traceEvents": events, "displayTimeUnit": "ms", "otherData": about}
    return json.dumps(document, separators=(",", ":"), allow_nan=False)


def _job(attempts: Sequence[Attempt], which: str, ids: Iterator[int]) -> Iterator[Event]:
    """Processes and threads share `ids`, as on Linux. Perfetto would take equal numbers for one thread."""
    job, pid = attempts[0].job, next(ids)
    yield from _process(pid, f"{which or 'job'} ({', '.join(filter(None, (job.service, job.id)))})")
    yield from _track(pid, "attempts", list(_attempts(attempts)), ids)
    for _, name, its in sorted(each for attempt in attempts for each in _findings(attempt)):
        yield from _track(pid, name, its, ids)
    for attempt in attempts:
        yield from _counters_of_the_job(pid, attempt)
    ranks: dict[tuple[bool, int], list[tuple[Attempt, Process]]] = defaultdict(list)
    for attempt in attempts:
        for key, process in attempt.by_lane.items():
            ranks[key].append((attempt, process))
    for (has_no_rank, number), lives in sorted(ranks.items()):
        hosts = dict.fromkeys(filter(None, (process.identity.get(names.HOST_NAME) for _, process in lives)))
        name = f"{'process' if has_no_rank else 'rank'} {_padded(number, len(ranks) - 1)}"
        name += f" on {', '.join(hosts)}" if hosts else ""
        yield from _rank(f"{which}: {name}" if which else name, lives, ids)


def _padded(number: int, largest: int) -> str:
    """Perfetto sorts processes by their names."""
    return str(number).zfill(len(str(largest)))


def _process(pid: int, name: str) -> Iterator[Event]:
    yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": plain(name)}}
    yield {"ph": "M", "pid": pid, "name": "process_sort_index", "args": {"sort_index": pid}}


def _attempts(attempts: Sequence[Attempt]) -> Iterator[_Slice]:
    for attempt in attempts:
        job = attempt.job
        if attempt.previous is not None:
            yield _Slice((attempt.previous.whole[1], attempt.whole[0]), "restart", BETWEEN_ATTEMPTS, {})
        yield _Slice(attempt.whole, f"attempt {job.attempt}: {job.outcome}", "attempt", {"steps": job.steps})


def _findings(attempt: Attempt) -> Iterator[tuple[int, str, list[_Slice]]]:
    """Each has a track: its place in the report, the track's name, and a slice for each time that it took place."""
    for place, finding in attempt.findings.items():
        name, args = finding.summary.replace("`", ""), finding.as_json()
        slices = [_Slice(extent, name, "finding", args) for extent in mark_of(attempt, place).extents]
        yield place, f"finding {place + 1}: {finding.kind.replace('_', ' ')}", slices


def _rank(name: str, lives: Sequence[tuple[Attempt, Process]], ids: Iterator[int]) -> Iterator[Event]:
    """`lives` has its process in each attempt."""
    pid = next(ids)
    yield from _process(pid, name)
    tracks: dict[str, list[_Slice]] = {track: [] for track in _TRACKS}
    for attempt, process in lives:
        for bar in attempt.bars[process]:
            if bar.kind != names.STALL_SPAN.category:
                tracks[_TRACK_OF.get(bar.kind, _TRAINING)].append(_slice(attempt, process, bar))
        tracks[_TROUBLE] += _stalls(attempt, process)
        for resource, title in series.MEMORY.items():
            readings = series.memory_of(attempt, process, resource)
            yield from _counter(pid, f"{title} (MB)", [(time, size / 1e6) for time, size in readings], attempt.whole[1])
    for track, slices in tracks.items():
        yield from _track(pid, track, slices, ids)


def _slice(attempt: Attempt, process: Process, bar: Bar) -> _Slice:
    span = bar.span
    args = dict(span.attributes)
    if names.TIME_BY_USE in args:
        args[names.TIME_BY_USE] = dict(zip(names.USES, args[names.TIME_BY_USE], strict=False))
    args |= {"error": True} if span.error else {}
    # Perfetto colours a slice by its name, without the digits.
    name = f"slow {bar.label}" if bar.kind == SLOW_STEP and bar.label[-1].isdigit() else bar.label
    return _Slice(attempt.extent(process, span.start, span.end), name, bar.kind, args)


def _stalls(attempt: Attempt, process: Process) -> Iterator[_Slice]:
    """One rank writes a stall's span, and it goes to every rank that it names."""
    for stall in attempt.job.stalls:
        if process.rank in stall.culprits or (process is stall.reporter and not stall.culprits and not stall.waiters):
            name = "stall: busy" if stall.is_notice else "stall: stuck"
        elif process.rank in stall.waiters:
            name = "stall: waits"
        else:
            continue
        yield _Slice(stall_extent(attempt, stall), name, names.STALL_SPAN.category, dict(stall.span.attributes))


def _track(pid: int, name: str, slices: Sequence[_Slice], ids: Iterator[int]) -> Iterator[Event]:
    for index, its in enumerate(_nested(slices, may_nest=name != _COLLECTIVES)):
        thread = {"pid": pid, "tid": next(ids)}
        title = f"{name} ({index + 1})" if index else name
        yield {"ph": "M", **thread, "name": "thread_name", "args": {"name": title}}
        yield {"ph": "M", **thread, "name": "thread_sort_index", "args": {"sort_index": thread["tid"]}}
        for (start, end), text, category, args in its:
            shape = {"ph": "X", "dur": end - start} if end > start else {"ph": "i", "s": "t"}
            yield {**shape, **thread, "ts": start, "name": plain(text), "cat": category, "args": args}


def _nested(slices: Iterable[_Slice], may_nest: bool) -> list[list[_Slice]]:
    """The format lets slices of one thread only follow or contain each other. What overlaps goes to further threads."""
    threads: list[tuple[list[_Slice], list[int]]] = []  # Each with the ends of its open slices, outermost first.
    for each in sorted(slices, key=lambda each: (each.extent[0], -each.extent[1])):
        start, end = each.extent
        for _, ends in threads:
            while ends and ends[-1] <= start:
                ends.pop()
        fitting = (thread for thread in threads if not thread[1] or (may_nest and end <= thread[1][-1]))
        if (thread := next(fitting, None)) is None:
            threads.append(thread := ([], []))
        thread[0].append(each)
        thread[1].append(end)
    return [its for its, _ in threads]


def _counters_of_the_job(pid: int, attempt: Attempt) -> Iterator[Event]:
    milliseconds = [(time, seconds * 1000) for time, seconds in series.step_durations(attempt)]
    yield from _counter(pid, "step duration (ms)", milliseconds, attempt.training[1])
    yield from _counter(pid, "training loss", [(time, value) for time, value, _ in series.loss(attempt)], None)
    columns = series.uses(attempt)
    for use in (use for use in ledger.USES if any(use in column.shares for column in columns)):
        shares = [(column.extent[0], 100 * column.shares.get(use, 0.0)) for column in columns]
        yield from _counter(pid, f"time: {use.replace('_', ' ')} (%)", shares, attempt.whole[1])


def _counter(pid: int, name: str, points: Sequence[tuple[int, float]], zero_at: int | None) -> Iterator[Event]:
    """A counter keeps its value until the next, so one that ends must be set to 0."""
    last = [(max(zero_at, points[-1][0]), 0.0)] if points and zero_at is not None else []
    for time, value in (*points, *last):
        # Perfetto names the track by the event and the key, with a space between.
        title, _, key = name.rpartition(" ")
        yield {"ph": "C", "pid": pid, "ts": time, "name": title, "args": {key: value}}
