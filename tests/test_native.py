"""The C backend on its own."""

import platform
import re
import subprocess
from pathlib import Path

import pytest

from otel_torch._native import backend
from otel_torch._schema.names import BUCKET_BOUNDS


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_many_threads_lose_no_count_and_the_sanitizer_finds_nothing(sanitizer, tmp_path):
    source, program = Path(__file__).with_name("native_stress.c"), tmp_path / "stress"
    flags = ["-std=gnu11", "-O1", "-g", "-Wall", "-Wextra", "-Werror", "-Wno-unused-value", "-pthread"]
    subprocess.run(
        ["cc", *flags, f"-fsanitize={sanitizer}", "-fno-sanitize-recover", source, "-o", program], check=True
    )
    # Older sanitizers cannot start under the address randomisation of newer kernels.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    allowed = subprocess.run([*fixed_addresses, "true"], capture_output=True).returncode == 0
    result = subprocess.run([*fixed_addresses * allowed, program], capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stderr) == (0, "")
    assert tuple(int(bound) / 1e6 for bound in result.stdout.split()) == BUCKET_BOUNDS


def test_the_library_calls_nothing_that_allocates_locks_or_needs_python():
    listing = subprocess.run(["nm", "-D", "--undefined-only", backend.PATH], capture_output=True, text=True, check=True)
    called = set(re.findall(r" U (\w+)", listing.stdout))
    assert "pthread_self" in called
    assert called <= {"pthread_self", "memcpy", "memset", "__register_atfork", "__stack_chk_fail", "__getauxval"}
