"""Files that a released version wrote open, whole, in this one."""

from command_line import diagnosis
from harness import ROOT


def test_files_of_0_1():
    """Two ranks of examples/straggler.py, and examples/train.py."""
    found = diagnosis(ROOT / "tests/stored/0.1")
    assert found["warnings"] == []
    assert sorted((job["service"], job["steps"]) for job in found["jobs"]) == [("straggler.py", 30), ("train.py", 48)]
    kinds = {finding["kind"]: finding for finding in found["findings"]}
    assert (kinds["straggler"]["rank"], kinds["straggler"]["cause"]) == (1, "input")
    assert (kinds["recompile"]["count"], kinds["graph_break"]["line"]) == (2, 23)
    assert [job["outcome"] for job in found["jobs"]] == ["unknown", "unknown"]  # It did not record endings.


def test_files_of_0_2():
    """Two ranks under torchrun. Rank 0 pauses in every tenth step and saves once, and rank 1 is killed."""
    found = diagnosis(ROOT / "tests/stored/0.2")
    (job,), (crash, slow) = found["jobs"], found["findings"]
    assert (found["warnings"], job["outcome"], job["steps"]) == ([], "killed", 89)
    assert (crash["kind"], crash["rank"], crash["line"], crash["victims"]) == ("crash", 1, 20, [0])
    assert (slow["kind"], slow["rank"], slow["function"], slow["line"]) == ("slow_steps", 0, "log_images", 5)
    assert job["time"]["checkpoint"] > 0
