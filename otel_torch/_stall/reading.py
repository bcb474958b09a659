"""Why a thread may rightly stand still. The kernel decides that, and the frames of Python and of libraries do.

The text of the user's code, and the names in it, play no part.

A process without steps may be serving. So if it polls, or waits for a socket, a pipe or a queue that something can
fill, it gets one notice and no verdict.
"""

import os
import sys
from collections.abc import Sequence

from otel_torch._schema.names import WaitsFor
from otel_torch._stall.state import IDLE
from otel_torch._stall.survey import Survey, Thread
from otel_torch._torch import frames
from otel_torch._torch.frames import Line

# Each follows "it is", and is never a reason to end the job.
IN_DEBUGGER = "in a debugger"
AT_TERMINAL = "reading from the terminal"
IN_TESTS = "running tests"
AT_PROMPT = "at its prompt"

_PYTHONS_DEBUGGER = (frames.STDLIB + "bdb.py", frames.STDLIB + "pdb.py")
_OTHER_DEBUGGERS = ("/pydevd", "/debugpy/", "/_pydevd_bundle/")
_POOLS = (frames.STDLIB + "multiprocessing/pool.py", frames.STDLIB + "concurrent/futures/")
_PASSIVE = (WaitsFor.LOCK, WaitsFor.TIMER, WaitsFor.EVENTS)
_INPUTS = (WaitsFor.SOCKET_READ, WaitsFor.PIPE_READ, WaitsFor.EVENTS)


def excuse(survey: Survey, last_step: float, in_a_handler: bool) -> str:
    """`last_step` is by `time.monotonic()`, or 0 in a process that has made none."""
    stack = survey.stack
    if any(map(_is_a_debuggers, stack)):
        return IN_DEBUGGER
    child_asks = any(each.waits_for == WaitsFor.TERMINAL and not each.is_in_this_process for each in survey.others)
    if survey.waits_for == WaitsFor.TERMINAL or (child_asks and survey.waits_for != WaitsFor.NOTHING):
        return AT_TERMINAL
    # One test trains, and the next does something else. An abort's message would be captured, and lost.
    if any("/_pytest/" in line.file and frames.origin(line.file) == "library" for line in stack):
        return IN_TESTS
    waits_in = _below_the_users_code(stack)
    if any(frames.is_torch(line.file) for line in waits_in):  # Such as a DataLoader's queue.
        return ""
    if in_a_handler and holds_up_a_request(survey):
        return ""
    in_a_pool = bool(stack) and stack[-1].file.startswith(frames.STDLIB) and any(map(_is_pools_loop, waits_in[-6:]))
    return IDLE if in_a_pool or _serves(survey, last_step) or (not last_step and _takes_tasks(survey)) else ""


def holds_up_a_request(survey: Survey) -> bool:
    """Of a thread in a handler. One that reads, or waits in a library, may only be waiting for more of a stream."""
    in_a_library = any(frames.origin(line.file) == "library" for line in _below_the_users_code(survey.stack))
    return not in_a_library and survey.waits_for not in _INPUTS


def may_be_called_on(survey: Survey) -> bool:
    """Whether another of its threads waits for a person or a connection, and may have work for it at any moment."""
    return any(_listens(each) or each.waits_for == WaitsFor.TERMINAL for each in survey.others)


def awaits_input(survey: Survey) -> bool:
    """Whether one of its Python threads waits for data from outside."""
    return survey.waits_for in _INPUTS or any(each.stack and each.waits_for in _INPUTS for each in survey.others)


def is_interactive() -> bool:
    """A prompt or a notebook waits for its user, and a debugger may stop any thread, also ours."""
    return hasattr(sys, "ps1") or any(name in sys.modules for name in ("ipykernel", "pydevd"))


def is_under_pytest() -> bool:
    return "_pytest.main" in sys.modules and "PYTEST_VERSION" in os.environ


def runs_users_code(stack: Sequence[Line]) -> bool:
    return any(frames.origin(line.file) == "user" for line in stack)


def is_at_a_lock(stack: Sequence[Line], waits_for: str | None) -> bool:
    """A lock is written in C, so a thread that waits for one stays on the line that asks for it."""
    return waits_for == WaitsFor.LOCK and runs_users_code(stack[-1:])


def may_be_in_transfer(survey: Survey) -> bool:
    """Whether the thread may be in send, recv or a request's `wait`, which is C++ and has no frame."""
    stack = survey.stack
    return bool(stack) and survey.waits_for in (WaitsFor.LOCK, None) and frames.origin(stack[-1].file) != "python"


def _serves(survey: Survey, last_step: float) -> bool:
    """A thread that was listening while the job trained is no sign of a server: it may only publish metrics."""
    if survey.waits_for == WaitsFor.CONNECTION:
        return True
    listeners = [each for each in survey.others if _listens(each)] if survey.waits_for in _PASSIVE else []
    return any(each.task.started > last_step or not runs_users_code(survey.stack) for each in listeners)


def _listens(thread: Thread) -> bool:
    return thread.waits_for == WaitsFor.CONNECTION and thread.is_in_this_process


def _takes_tasks(survey: Survey) -> bool:
    """Nothing can arrive in a queue between threads once the other threads have ended."""
    queues = [line.file for line in _below_the_users_code(survey.stack) if line.file.startswith(frames.QUEUES)]
    return bool(queues) and (queues[0] != frames.QUEUES[0] or any(each.stack for each in survey.others))


def _is_a_debuggers(line: Line) -> bool:
    in_a_library = frames.origin(line.file) != "user" or "pydevd" in sys.modules  # An editor brings its own copy.
    return line.file in _PYTHONS_DEBUGGER or (in_a_library and any(part in line.file for part in _OTHER_DEBUGGERS))


def _below_the_users_code(stack: Sequence[Line]) -> Sequence[Line]:
    own = [index for index, line in enumerate(stack) if frames.origin(line.file) == "user"]
    return stack[own[-1] + 1 :] if own else stack


def _is_pools_loop(line: Line) -> bool:
    return line.file.startswith(_POOLS) and line.function in ("worker", "_worker", "_process_worker")
