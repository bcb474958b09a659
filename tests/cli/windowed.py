"""Writes the files of jobs whose steps are summed up in windows, with few of them kept as spans."""

from synthetic import Writer

from otel_torch._schema import names

STEP, STARTUP, GAP = 0.1, 2.0, 3.0
ERROR = {"code": 2}
FRAMES = "user\t7\t\tmain\t/src/train.py\nuser\t30\t\tlog\t/src/train.py"


def restarted(folder, job="job-a", saved_at=None, skew=0.0, killed=False):
    """Two ranks. Rank 1 fails after step 40, at 6 s, and rank 0 follows at 6.2 s. At 9.2 s, 60 steps begin anew."""
    for rank in (0, 1):
        with _writer(folder, rank, job, 0, 0.0) as writer:
            kept = (1, 2) if killed and rank else (1, 2, 36, 37, 38, 39, 40)
            train(writer, 40, kept, windows=30 if killed and rank else 40)
            if saved_at:
                save = {names.CHECKPOINT_OPERATION: "save", names.STEP_NUMBER: saved_at}
                writer.span("checkpoint save", STARTUP + saved_at * STEP, 0.001, save)
            if killed and rank:
                seen = {names.STEP_NUMBER: 40, names.STATUS_LAST_STEP_AGE: 0.0, names.TIME_BY_USE: _books(40)}
                writer.span("status", 0, 6, seen | {names.STATUS_LAST_STEPS: [STEP] * 5})
            else:
                error = {
                    names.ERROR_TYPE: "OSError" if rank else "RuntimeError",
                    names.EXIT_SECONDARY: not rank or None,
                }
                _exit(writer, 6 if rank else 6.2, 40, {names.EXIT_KIND: "exception"} | error, status=ERROR)
        with _writer(folder, rank, job, 1, 6.2 + GAP + skew) as writer:
            train(writer, 60, (1, 2))
            _exit(writer, 8, 60, {names.EXIT_KIND: "finished"})


def _writer(folder, rank, job, attempt, start):
    writer = Writer(folder, rank, 2, job=job, attempt=attempt, skew=start)
    writer.resource[names.PROBES_ON] = "endings,steps,ledger,sampler"
    return writer


def _books(steps):
    return [steps * STEP, STARTUP, *[0.0] * (len(names.USES) - 2)]


def _exit(writer, at, steps, attributes, **fields):
    writer.span("exit", at, 0, {names.STEP_NUMBER: steps, names.TIME_BY_USE: _books(steps)} | attributes, **fields)


def train(writer, steps, kept, slow=None, windows=None):
    """Steps of 100 ms, in windows of ten up to step `windows`. `slow` has the excess of some, which line 30 takes."""
    slow = slow or {}

    def end_of(number):
        return STARTUP + number * STEP + sum(excess for at, excess in slow.items() if at <= number)

    writer.step(0, 0, STARTUP)
    for number in range(1, steps + 1):
        writer.observe(names.STEP_DURATION, STEP + slow.get(number, 0.0))
        if number in kept:
            writer.step(number, end_of(number - 1), STEP + slow.get(number, 0.0))
    for last in range(10, (windows or steps) + 1, 10):
        numbers = [number for number in slow if last - 10 < number <= last]
        window = {
            names.STEP_NUMBER: last,
            names.PROFILE_STEPS: 10,
            names.PROFILE_USUAL_STEP: STEP,
            names.PROFILE_FRAMES: FRAMES,
            names.PROFILE_STACKS: "0\n1",
            names.PROFILE_ROWS: "0\t1\ttraining\tforward\t0.95\t0\t0\t10\t\n0\t1\ttraining\tinput\t0.05\t0\t0\t10\t",
            names.PROFILE_SLOW_STEPS: numbers or None,
            names.PROFILE_SLOW_EXCESS: [slow[number] for number in numbers] or None,
            names.PROFILE_SLOW_STACKS: [1] * len(numbers) or None,
            names.MEMORY_READINGS: [10**9 + last * 10**5],
            names.LOSS_STEPS: [last],
            names.LOSS_VALUES: [100 / last],
        }
        writer.span("profile", end_of(last - 10), end_of(last) - end_of(last - 10), window)
