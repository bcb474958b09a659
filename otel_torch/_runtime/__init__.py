"""The one runtime of a process: starting it, and what becomes of it at a fork and at exit."""

from __future__ import annotations

import atexit
import functools
import multiprocessing.util
import os
import uuid
from socket import gethostname
from typing import TYPE_CHECKING

from otel_torch._base import library, masking, slow_calls, threads
from otel_torch._base.guard import Guard, set_debugging
from otel_torch._base.text import set_redacting
from otel_torch._export.providers import Providers
from otel_torch._native.interpreter import losing_nothing
from otel_torch._runtime import ctrl_c
from otel_torch._runtime.runtime import Runtime
from otel_torch._settings import config, identity, process
from otel_torch._torch.invisible import hide_all

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

current: Runtime | None = None


def start(tracer_provider: TracerProvider | None, meter_provider: MeterProvider | None, use_globals: bool) -> None:
    global current
    providers = Providers.checked(tracer_provider, meter_provider)
    providers = providers.or_globals() if use_globals else providers
    if current is not None:
        current.reroute(providers)
    else:
        settings = config.load(os.environ)
        if settings.sdk_disabled or process.is_compile_worker():
            return
        set_debugging(settings.debug)
        set_redacting(settings.redact)
        masking.read_environment()
        who = identity.detect(os.environ, process.role(), settings.job_id, gethostname(), _nonce(os.getpid()))
        _install_process_hooks()
        current = Runtime(settings, who, providers, forked=False)
        current.attach()
    # Last in, first out: this must come after a caller's providers have registered their shutdown.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)


def stop() -> None:
    global current
    atexit.unregister(_at_exit)
    if current is not None:
        current.stop()
        current = None


@functools.cache
def _nonce(pid: int) -> str:
    """The same if the plugin is switched off and on again."""
    return uuid.uuid4().hex[:16]


@functools.cache
def _install_process_hooks() -> None:
    """These cannot be undone, so they are installed once and act on whichever runtime is current."""
    hide_all(_after_fork, _finalize_with_multiprocessing, _at_exit)
    os.register_at_fork(after_in_child=losing_nothing(_after_fork))
    # A multiprocessing child leaves through os._exit, and forgets its parent's finalizers at its start.
    multiprocessing.util.register_after_fork(_finalize_with_multiprocessing, _finalize_with_multiprocessing)
    if multiprocessing.parent_process():
        _finalize_with_multiprocessing()


def _finalize_with_multiprocessing(*_: object) -> None:
    multiprocessing.util.Finalize(None, _at_exit, exitpriority=-100)


def _at_exit() -> None:
    global current
    if current is not None:
        with ctrl_c.remembered():
            current.exit()
        current = None


def _after_fork() -> None:
    global current
    threads.forget_after_fork()
    slow_calls.forget()
    parent, current = current, None
    if parent is not None:
        # To free its store client or its sockets could disturb the parent's, or close what is the child's by then.
        library.keep_for_ever(parent)
        with Guard("restarting after a fork", "this process has no telemetry"):
            current = parent.fork()
            current.attach()
