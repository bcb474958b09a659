"""What a thread's stack says about why it does not move."""

import os
import re
import sys
from collections.abc import Sequence

from otel_torch._stall.state import IDLE
from otel_torch._torch import frames
from otel_torch._torch.frames import Line

# Each follows "it is", and is never a reason to end the job.
IN_DEBUGGER = "in a debugger"
AT_TERMINAL = "reading from the terminal"
IN_TESTS = "running tests"

_DEBUGGERS = re.compile(r"/(bdb|pdb)\.py$|/(pydevd|debugpy|ipdb|pudb|_pydevd_bundle)[/.]")
_READS_TERMINAL = re.compile(r"\binput\(|\bstdin\b|\bgetpass\(")
_PROMPTS = tuple(frames.STDLIB + name for name in ("getpass.py", "code.py", "cmd.py"))
_SERVES = re.compile(r"serve_forever|handle_request|accept|wait_for_termination|main_loop|_run_once")
_TAKES_A_TASK = tuple(
    frames.STDLIB + name for name in ("queue.py", "multiprocessing/queues.py", "multiprocessing/connection.py")
)
_TAKES_A_LOCK = re.compile(r"with\s|.*\.acquire\(")


def excuse(stack: Sequence[Line], takes_tasks: bool) -> str:
    """`takes_tasks` is for a process that may be a server or a pool's worker, for which an empty queue is no hang."""
    if any(_DEBUGGERS.search(line.file) for line in stack):
        return IN_DEBUGGER
    if stack and (stack[-1].file.startswith(_PROMPTS) or _READS_TERMINAL.search(frames.source(stack[-1]))):
        return AT_TERMINAL
    # One test trains, and the next does something else. An abort's message would be captured, and lost.
    if any("/_pytest/" in line.file for line in stack):
        return IN_TESTS
    waits_in = _below_the_users_code(stack)
    if any(line.file.startswith(frames.TORCH) for line in waits_in):  # Such as a DataLoader's queue.
        return ""
    serves = any(_SERVES.fullmatch(line.function) for line in waits_in[-3:])
    in_a_pool = bool(stack) and stack[-1].file.startswith(frames.STDLIB) and any(map(_is_pools_loop, waits_in[-6:]))
    at_a_queue = takes_tasks and any(line.file.startswith(_TAKES_A_TASK) for line in waits_in)
    return IDLE if serves or in_a_pool or at_a_queue else ""


def is_interactive() -> bool:
    """A prompt or a notebook waits for its user, and a debugger may stop any thread, also ours."""
    return hasattr(sys, "ps1") or any(name in sys.modules for name in ("ipykernel", "pydevd"))


def is_under_pytest() -> bool:
    return "_pytest.main" in sys.modules and "PYTEST_VERSION" in os.environ


def is_at_a_lock(stack: Sequence[Line]) -> bool:
    """A lock is written in C, so a thread that waits for one stays on the line that asks for it."""
    return bool(stack and _TAKES_A_LOCK.match(frames.source(stack[-1])))


def is_in_transfer(stack: Sequence[Line]) -> bool:
    """Whether the thread is in send, recv or a request's `wait`, which is C++ and has no frame."""
    if not stack:
        return False
    return frames.is_in_distributed(stack[-1]) or (
        ".wait(" in frames.source(stack[-1]) and stack[-1].function != "wait"
    )


def _below_the_users_code(stack: Sequence[Line]) -> Sequence[Line]:
    own = [index for index, line in enumerate(stack) if frames.origin(line.file) == "user"]
    return stack[own[-1] + 1 :] if own else stack


def _is_pools_loop(line: Line) -> bool:
    pools = (frames.STDLIB + "multiprocessing/pool.py", frames.STDLIB + "concurrent/futures/")
    return line.file.startswith(pools) and line.function in ("worker", "_worker", "_process_worker")
