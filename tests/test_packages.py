"""Which installed packages are the user's own."""

import json
import threading

import pytest
from harness import eventually

from otel_torch._settings import config
from otel_torch._torch import frames, packages


@pytest.mark.parametrize(
    ("source", "installer", "own"),
    [
        ({"url": "file:///src/team", "dir_info": {}}, "pip", True),
        ({"url": "https://example.com/team.git", "vcs_info": {"vcs": "git"}}, "uv", True),
        ({"url": "https://example.com/team.whl", "archive_info": {}}, "pip", False),
        ({"url": "file:///build/team", "dir_info": {}}, "conda", False),
        (7, "pip", False),
        (None, "pip", False),
    ],
)
def test_one_from_a_folder_or_a_repository_is(tmp_path, source, installer, own):
    record = tmp_path / "site-packages" / "the_team-1.0.dist-info"
    record.mkdir(parents=True)
    (record / "RECORD").write_text("team/train.py,sha256=a,9\r\nsingle.py,,\r\n")
    (record / "INSTALLER").write_text(installer)
    if source is not None:
        (record / "direct_url.json").write_text(json.dumps(source))
    files = ("team/train.py", "single.py", "other/train.py")
    assert [packages.is_the_users(str(record.parent / file)) for file in files] == [own, own, False]


def test_the_variable_takes_names_as_people_write_them_and_refuses_paths():
    assert config.load({"OTEL_TORCH_PACKAGES": "My-Team, tools.train"}).packages == {"my_team", "tools"}
    (problem,) = config.load({"OTEL_TORCH_PACKAGES": "/src/team"}).problems
    assert "a comma list of packages" in problem


def test_a_call_that_keeps_the_gil_is_placed_in_the_package_too(run, tmp_path):
    (package := tmp_path / "site-packages").mkdir()
    (package / "team.py").write_text(
        "import ctypes, time\ndef main():\n  time.sleep(1.5)\n  ctypes.PyDLL(None).sleep(4)"
    )
    script = f"""
    import sys, torch, otel_torch
    sys.path.append({str(package)!r})
    import team
    otel_torch.heartbeat()
    team.main()
    """
    job = run(script, messages=None, OTEL_TORCH_PACKAGES="team", OTEL_TORCH_STALL_TIMEOUT=2.5)
    assert "team.py:4" in job.stderr


def test_a_search_that_ends_too_late_still_counts_afterwards(tmp_path, monkeypatch):
    may_end, file = threading.Event(), str(tmp_path / "site-packages/team/train.py")
    monkeypatch.setattr(packages, "PATIENCE", 0.01)
    monkeypatch.setattr(packages, "_search", lambda folder: may_end.wait() and frozenset(["team"]))
    try:
        assert frames.origin(file) == "library"
    finally:
        may_end.set()
    eventually(lambda: frames.origin(file) == "user")


def test_a_look_at_the_stack_asks_no_file_whose_a_frame_is(run):
    script = """
    import sys, time, torch
    from otel_torch._torch import frames
    origin, askers = frames.origin, set()
    def noting(file):
        askers.update(frame.f_code.co_name for frame in frames.walk(sys._getframe()))
        return origin(file)
    frames.origin = noting
    while "sample" not in askers:
        time.sleep(0.1)
    time.sleep(0.5)
    fact(in_a_look="look" in askers)
    """
    assert run(script).facts == {"in_a_look": False}


def test_what_inductor_generates_is_torchs_wherever_its_cache_is():
    assert frames.origin("/scratch/cache/u6/cu6sr5tip5liinfyhpjatc4p6zetondowjdd5y4vhtnxrlsvvzqy.py") == "torch"
    assert frames.origin("/scratch/cache/ac/cache.py") == "user"
