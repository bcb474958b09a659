"""The log of steps, which sums up the brief ones, and the histograms that take their durations."""

import random
import threading
from bisect import bisect_left
from itertools import accumulate, pairwise

import pytest

from otel_torch._schema import names
from otel_torch._signals.metrics import Metrics
from otel_torch._signals.step_log import BRIEF, CAPACITY, FIRST_STEPS, StepLog

MILLISECOND = 10**6


def numbers(steps):
    """The first and the last that each stands for."""
    return [(step.number - len(step.durations) + 1, step.number) for step in steps]


def test_brief_steps_are_summed_up_around_those_that_may_be_kept():
    log, now = StepLog(Metrics(), started=0), 0
    for number in range(40):
        if number == 31:
            compiling = log.current
        now += BRIEF if number == 12 else MILLISECOND
        log.ends.append(now)
    steps = log.take(every=25)
    assert numbers(steps[len(FIRST_STEPS) :]) == [(6, 11), (12, 12), (13, 24), (25, 25), (26, 30), (31, 31), (32, 39)]
    assert steps[-2] is compiling
    assert (log.number, log.made, log.current.start) == (40, 39, now)
    assert log.take(every=25) == []


@pytest.mark.parametrize("seed", range(20))
def test_each_step_is_taken_once_whenever_the_worker_comes(seed):
    draw = random.Random(seed)
    durations = [draw.choice([1, 2, 3, 4, 50]) * MILLISECOND for _ in range(300)]
    every = draw.choice([1, 7, 100])
    log, taken, referred_to = StepLog(Metrics(), started=0), [], []
    for end in accumulate(durations):
        if draw.random() < 0.05:
            referred_to.append(log.current)
        if draw.random() < 0.05:
            taken += log.take(every)
        draw.choice([log.ends.append, log.advance])(end)
    taken += log.take(every)

    assert [each for step in taken for each in step.durations] == durations
    assert [number for first, last in numbers(taken) for number in range(first, last + 1)] == list(range(300))
    assert all(earlier.end == later.start for earlier, later in pairwise(taken))
    alone = [step for step in taken if len(step.durations) == 1]
    assert all(step in alone for step in referred_to)
    wanted = {number for number, each in enumerate(durations) if each >= BRIEF or number % every == 0}
    assert wanted <= {step.number for step in alone}


def test_no_step_is_lost_while_the_worker_takes_them():
    log, taken = StepLog(Metrics(), started=0), []
    job = threading.Thread(target=lambda: [log.ends.append(end) for end in range(1, 300_001)])
    job.start()
    while job.is_alive():
        taken += log.take(every=1000)
    taken += log.take(every=1000)
    assert [each for step in taken for each in step.durations] == [1] * 300_000


def test_without_a_worker_old_steps_are_dropped_and_counted_and_the_numbers_stay_right():
    metrics = Metrics()
    log = StepLog(metrics, started=0)
    for end in range(1, CAPACITY + 11):
        log.advance(end)
    assert metrics.snapshot() == {(names.DROPPED, ((names.DROP_REASON, names.Drop.STEP_QUEUE),)): CAPACITY}
    assert numbers(log.take(every=10**6)) == [(CAPACITY, CAPACITY + 9)]


@pytest.mark.parametrize("seed", range(10))
def test_a_histogram_puts_each_duration_in_its_own_bucket(seed):
    draw, metrics = random.Random(seed), Metrics()
    durations = [10 ** draw.uniform(-8, 6) for _ in range(200)] + [*names.BUCKET_BOUNDS, -1.0]
    draw.shuffle(durations)
    metrics.observe(names.STEP_DURATION, durations[:50])
    metrics.observe(names.STEP_DURATION, durations[50:])

    histogram = metrics.snapshot()[names.STEP_DURATION, ()]
    buckets = [[] for _ in histogram.counts]
    for each in durations:
        buckets[bisect_left(names.BUCKET_BOUNDS, each)].append(max(each, 0))
    assert histogram.counts == list(map(len, buckets))
    assert histogram.sums == pytest.approx(list(map(sum, buckets)))
    assert (histogram.min, histogram.max) == (0, max(durations))
