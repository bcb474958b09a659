"""The ways in which Python ends a process or a thread, watched without changing any of them.

`sys.excepthook` is left alone, since any library may replace it. Python keeps an uncaught exception in
`sys.last_value` whoever prints it.
"""

import multiprocessing.process
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

from otel_torch._base.guard import Guard
from otel_torch._base.patch import Function, Patches
from otel_torch._torch import frames
from otel_torch._torch.invisible import hide, is_being_traced


class Listener(Protocol):
    def exit_called(self, error: SystemExit) -> Callable[[], object] | None:
        """In `sys.exit`. Returns what to call if the SystemExit is caught after all."""

    def exiting_at_once(self, code: int) -> None: ...
    def child_process_ended(self, error: BaseException | None) -> None: ...
    def thread_raised(self, error: BaseException, thread: threading.Thread | None) -> None: ...


class _Fate:
    """Lives as long as a SystemExit does. Holding the exception itself would keep every frame of the job alive."""

    def __init__(self, caught: Callable[[], object]) -> None:
        self._caught = caught

    def __del__(self, current_frame: Any = sys._getframe) -> None:
        # The interpreter drops the one that ends the process with no Python code running.
        if current_frame().f_back is not None:
            self._caught()


def attach(patches: Patches, guard: Guard, listener: Listener) -> None:
    hide(_Fate.__del__)
    exit_called, at_once = hide(guard(listener.exit_called)), guard(listener.exiting_at_once)
    process_ended, thread_raised = guard(listener.child_process_ended), guard(listener.thread_raised)

    def wrap_exit(original: Function) -> Function:
        def exit(*args: Any, **kwargs: Any) -> Any:
            if is_being_traced():
                return original(*args, **kwargs)
            try:
                return original(*args, **kwargs)
            except SystemExit as error:
                if caught := exit_called(error):
                    error._otel_torch = _Fate(caught)  # type: ignore[attr-defined]
                raise

        return hide(exit)

    def wrap_exit_at_once(original: Function) -> Function:
        def _exit(status: int) -> Any:
            at_once(status)
            return original(status)

        return hide(_exit)

    def wrap_bootstrap(original: Function) -> Function:
        # In the child, multiprocessing catches whatever `run` raises.
        def _bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
            own_run = process.run

            def run() -> None:
                try:
                    own_run()
                except BaseException as error:
                    process_ended(error)
                    raise
                process_ended(None)

            process.run = hide(run, callees=False)
            return original(process, *args, **kwargs)

        return hide(_bootstrap, callees=False)

    def wrap_thread_hook(original: Function) -> Function:
        def excepthook(args: Any) -> Any:
            if args.exc_value is not None and not isinstance(args.exc_value, SystemExit):
                thread_raised(args.exc_value, args.thread)
            return original(args)

        return excepthook

    patches.wrap(sys, "exit", wrap_exit)
    patches.wrap(os, "_exit", wrap_exit_at_once)
    patches.wrap(multiprocessing.process.BaseProcess, "_bootstrap", wrap_bootstrap)
    patches.wrap(threading, "excepthook", wrap_thread_hook)


def uncaught() -> BaseException | None:
    """The exception that ended the main thread. A prompt, a notebook and pytest set the same variable, and go on."""
    error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    outermost = trace.tb_frame.f_globals.get("__name__") if trace else None
    return error if outermost in ("__main__", "runpy") and not hasattr(sys, "ps1") else None


def unseen_child_error() -> BaseException | None:
    """For a child of multiprocessing that imported torch too late for `run` to be wrapped."""
    for frame in frames.walk(sys._getframe()):
        if frame.f_code.co_name == "_bootstrap" and frame.f_code.co_filename == multiprocessing.process.__file__:
            code = frame.f_locals.get("exitcode")
            return sys.exc_info()[1] or (SystemExit(code) if code else None)
    return None


def exit_code(code: object) -> int:
    """As the interpreter reads the argument of `sys.exit`."""
    return 0 if code is None else code % 256 if isinstance(code, int) else 1
