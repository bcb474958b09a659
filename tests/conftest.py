import functools
import subprocess
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")
sys.path.append(str(Path(__file__).with_name("cli")))  # The scenarios call the command too.

from harness import Job  # noqa: E402
from receiver import Receiver  # noqa: E402
from stack.servers import Stack  # noqa: E402


@functools.cache
def gpu_count():
    code = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def start(tmp_path, request):
    """Starts a job in the background, and ends it with the test."""
    jobs, warm = [], request.node.get_closest_marker("warm") is not None

    def start(script, *args, **options):
        jobs.append(Job(tmp_path / f"job{len(jobs)}", script, *args, **{"warm": warm, **options}))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


@pytest.fixture
def run(start):
    return lambda script, *args, code=0, messages=0, **options: start(script, *args, **options).wait(code, messages)


@pytest.fixture
def receiver():
    receiver = Receiver()
    yield receiver
    receiver.close()


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("stack")) as stack:
        yield stack


@pytest.fixture(scope="module")
def browser():
    from browser import chromium  # Only the tests of the page need playwright.

    with chromium() as browser:
        yield browser
