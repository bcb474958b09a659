"""Ends the open step before an application shuts its own tracer provider down."""

import os
from typing import Any

from otel_torch._base.guard import Guard
from otel_torch._base.patch import Function, Patches
from otel_torch._signals.hub import Hub
from otel_torch._torch.invisible import hide


def end_step_before_shutdown(provider: Any, hub: Hub, patches: Patches) -> None:
    """Startup and the last step otherwise end at exit, too late, and the compiles in them are left without a parent.

    A span processor of ours would not do: it is shut down after the application's, which were added first.
    """
    process = os.getpid()

    @Guard("ending the last step", "its compiles have no parent")
    def end_step() -> None:
        if os.getpid() == process:  # A forked child has the provider, but not the threads that would flush.
            hub.runtime.flush()
            hub.timeline.finish()

    def wrap(original: Function) -> Function:
        def shutdown(*args: Any, **kwargs: Any) -> Any:
            end_step()
            return original(*args, **kwargs)

        return hide(shutdown, callees=False)

    if hasattr(provider, "shutdown"):
        with Guard("watching the tracer provider", "the last step may be lost if the application shuts it down"):
            patches.wrap(provider, "shutdown", wrap)
