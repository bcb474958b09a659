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
