"""Which part of a step's collectives counts as waiting for another rank."""

import pytest
from synthetic import Writer

from otel_torch._report.read import files, recording
from otel_torch._schema import names

# The start and end of each collective on ranks 0 and 1, in ms from the step's start, and by how much rank 1 is late.
STEPS = {
    "one after another": ([(0, 30), (40, 60)], [(20, 30), (50, 60)], 30),
    "one rank goes on during the first": ([(0, 30), (10, 60)], [(20, 30), (50, 60)], 40),
    "a completion is noted just late": ([(0, 30), (29.5, 60)], [(20, 30), (50, 60)], 40.5),
    "the first outlasts the second": ([(0, 70), (10, 30)], [(20, 60), (25, 30)], 25),
}


@pytest.mark.parametrize("case", STEPS)
def test_only_collectives_that_block_every_rank_show_who_is_late(tmp_path, case):
    *by_rank, late = STEPS[case]
    labels = {names.COLLECTIVE_OP: "all_reduce", names.COLLECTIVE_TIMING: "completion"}
    for rank, collectives in enumerate(by_rank):
        with Writer(tmp_path, rank, 2) as writer:
            for number in range(2, 8):
                step = writer.step(number, number, 0.1)
                for start, end in collectives:
                    writer.span("all_reduce", number + start / 1000, (end - start) / 1000, labels, parent=step)
    (job,) = recording.read(files.find_files([tmp_path])).jobs
    assert job.lateness.steady[job.ranks[1]].value == pytest.approx(late / 1000)
