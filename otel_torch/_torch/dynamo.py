"""Hooks into Dynamo, attached to each of its modules after somebody else has imported it.

Registered compile callbacks are not enough: `torch.compiler.reset()` drops them, their nesting counter
is shared by all threads, and one that raises silences the rest. So we wrap the class's methods. Each
wrapper passes its arguments on untouched, and reads them only under the guard.
"""

import inspect
import re
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, Protocol

from otel_torch._base.guard import Guard
from otel_torch._base.patch import Function, Patches
from otel_torch._torch import compile_facts as facts
from otel_torch._torch.compile_inputs import Difference, InputHistory
from otel_torch._torch.invisible import hide

AUTOTUNE_EVENTS = (
    "CachingAutotuner.benchmark_all_configs",
    "CachingAutotuner.coordinate_descent_tuning",
    "CachingAutotuner.combo_sequential_autotune",
)
CAPTURE_EVENT = "fullgraph_capture"
AOT_INDUCTOR_EVENT = "compile_fx_aot"
ATTEMPT_EVENT = "compile_attempt_"
GUARDS_EVENT = "build_guards"
CACHE_EVENT = re.compile(r"(fx_graph|autograd)_cache_(hit|miss|bypass)")
PHASE_EVENT = re.compile(
    r"bytecode_tracing|backend_compile|create_aot_dispatcher_function|min_cut_rematerialization_partition"
    r"|_recursive_(pre_grad|joint_graph|post_grad)_passes|inductor_compile|GraphLowering\.run|code_gen"
    r"|PyCodeCache\.load_by_key_path|AOTAutogradCache\.inductor_load|\w+_template_(autotuning|precompiling)"
    r"|build_guards"
)

Exit = Callable[[BaseException | None], object]


class Listener(Protocol):
    def record_opened(self, frame: facts.DynamoFrame | None) -> None: ...
    def record_closed(self, record: facts.Record, error: BaseException | None) -> None: ...
    def callback_entered(self, trigger: str, compile_id: str | None) -> Exit | None: ...
    def event_started(self, name: str, now: int, details: Callable[[], "EventDetails"]) -> None: ...
    def event_ended(self, name: str, now: int, error: BaseException | None) -> None: ...
    def instant_event(self, name: str, bypass_reason: str | None) -> None: ...
    def inputs_compared(self, difference: Difference) -> None: ...
    def graph_broke(self, graph_break: facts.GraphBreak) -> None: ...


class EventDetails:
    def __init__(self, metadata: dict[str, Any], frame: FrameType) -> None:
        self.compile_id = facts.id_text(metadata.get("compile_id"))
        self.kernel: str | None = metadata.get("kernel_name")
        self.frame = frame


def attach(patches: Patches, guard: Guard, listener: Listener) -> None:
    hooks = _Hooks(patches, guard, listener)
    # A lazy backward inside a compiled step runs these while Dynamo is watching. It is to see all of
    # torch's frames, as it would without us, and none of ours.
    for ours in (_Callbacks.__init__, _Callbacks._arrive, _Callbacks._leave):
        hide(ours)
    for calls_torch in (_Callbacks.__enter__, _Callbacks.__exit__):
        hide(calls_torch, callees=False)
    patches.after_import("torch._dynamo.callback", guard, hooks.callbacks)
    patches.after_import("torch._dynamo.metrics_context", guard, hooks.records)
    patches.after_import("torch._dynamo.utils", guard, hooks.events)
    patches.after_import("torch._dynamo.symbolic_convert", guard, hooks.graph_breaks)
    patches.after_import("torch._dynamo.guards", hooks.comparing, hooks.inputs)


class _Hooks:
    def __init__(self, patches: Patches, guard: Guard, listener: Listener) -> None:
        self._patches = patches
        self._guard = guard
        self._listener = listener
        # This reads deep into Dynamo. If that changes, the spans are still good.
        self.comparing = Guard("comparing a compile's inputs", "the advice on recompiles is less exact")

    def callbacks(self, module: Any) -> None:
        def wrap(original: Function) -> Function:
            parameters = _parameters(original, "trigger", "compile_id")

            def install_callbacks(*args: Any, **kwargs: Any) -> Any:
                inner = original(*args, **kwargs)
                return _Callbacks(inner, self._guard, self._listener, lambda: parameters(args, kwargs))

            return hide(install_callbacks, callees=False)

        self._patches.wrap(module.CompilationCallbackHandler, "install_callbacks", wrap)

    def records(self, module: Any) -> None:
        def opened(arguments: dict[str, Any], caller: FrameType) -> None:
            self._listener.record_opened(facts.DynamoFrame.of(caller))

        def closed(arguments: dict[str, Any], caller: FrameType) -> None:
            record = facts.Record()
            with self._guard:
                record = facts.read_record(arguments["self"], caller)
            self._listener.record_closed(record, arguments["exc_value"])

        self._observe(module.MetricsContext, "__enter__", (), opened, after=True)
        self._observe(module.MetricsContext, "__exit__", ("self", "exc_value"), closed, closes=True)

    def events(self, module: Any) -> None:
        def started(arguments: dict[str, Any], caller: FrameType) -> None:
            name, now = arguments["event_name"], arguments["time_ns"]
            self._listener.event_started(name, now, lambda: EventDetails(arguments["metadata"], caller))

        def ended(arguments: dict[str, Any], caller: FrameType) -> None:
            # Torch calls this from a `finally`. An error that is only being handled further out does
            # not have the calling frame at the head of its traceback.
            error = sys.exc_info()[1]
            passing = error is not None and error.__traceback__ is not None and error.__traceback__.tb_frame is caller
            self._listener.event_ended(arguments["event_name"], arguments["time_ns"], error if passing else None)

        def instant(arguments: dict[str, Any], caller: FrameType) -> None:
            metadata = arguments.get("metadata") or {}
            self._listener.instant_event(arguments["event_name"], metadata.get("cache_bypass_reason"))

        logger = module.ChromiumEventLogger
        # After the original, which is what puts the compile id into the metadata.
        self._observe(logger, "log_event_start", ("event_name", "time_ns", "metadata"), started, after=True)
        self._observe(logger, "log_event_end", ("event_name", "time_ns"), ended, closes=True)
        self._observe(logger, "log_instant_event", ("event_name",), instant)

    def graph_breaks(self, module: Any) -> None:
        def broke(arguments: dict[str, Any], caller: FrameType) -> None:
            if not getattr(arguments.get("exc"), "logged", False):
                self._listener.graph_broke(facts.read_graph_break(arguments))

        owner = module if hasattr(module, "log_graph_break") else module.InstructionTranslatorBase
        self._observe(owner, "log_graph_break", ("reason",), broke)

    def inputs(self, module: Any) -> None:
        history = InputHistory()

        @self.comparing
        def guarding(arguments: dict[str, Any], caller: FrameType) -> None:
            # Guards that are loaded from a file come with no trace.
            if getattr(arguments.get("output_graph"), "shape_env", None) is not None:
                self._listener.inputs_compared(history.add(arguments["f_code"], arguments["output_graph"]))

        self._observe(module.CheckFunctionManager, "__init__", ("f_code", "output_graph"), guarding)

    def _observe(
        self,
        owner: Any,
        name: str,
        required: tuple[str, ...],
        observer: Callable[[dict[str, Any], FrameType], None],
        after: bool = False,
        closes: bool = False,
    ) -> None:
        """An observer that `closes` something runs even when the probe is off, so that nothing stays open."""
        guard = self._guard

        def wrap(original: Function) -> Function:
            parameters = _parameters(original, *required)

            @hide
            def notify(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
                if guard.ok or closes:
                    with guard:
                        observer(parameters(args, kwargs), sys._getframe(2))

            def wrapper(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs) if after else None
                notify(args, kwargs)
                return result if after else original(*args, **kwargs)

            return hide(wrapper, callees=False)

        self._patches.wrap(owner, name, wrap)


class _Callbacks:
    """Stands around torch's context manager. A class, because `@contextmanager` shares its code objects."""

    def __init__(self, inner: Any, guard: Guard, listener: Listener, arguments: Callable[[], dict[str, Any]]) -> None:
        self._inner = inner
        self._guard = guard
        self._listener = listener
        self._arguments = arguments
        self._exit: Exit | None = None

    def __enter__(self) -> Any:
        self._arrive()
        try:
            return self._inner.__enter__()
        except BaseException as error:  # Another library's start callback raised.
            self._leave(error)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> Any:
        try:
            return self._inner.__exit__(kind, error, traceback)
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._leave(error)
            del error  # It would keep this frame, and through it the job's tensors, in a cycle.

    def _arrive(self) -> None:
        if self._guard.ok:
            with self._guard:
                arguments = self._arguments()
                trigger, compile_id = arguments["trigger"].name, facts.id_text(arguments["compile_id"])
                self._exit = self._listener.callback_entered(trigger, compile_id)

    def _leave(self, error: BaseException | None) -> None:
        if self._exit is not None:
            with self._guard:
                self._exit(error)


def _parameters(function: Function, *required: str) -> Callable[[tuple[Any, ...], dict[str, Any]], dict[str, Any]]:
    """A quick way to name a call's arguments. Raises if `function` no longer has one that we need."""
    names = tuple(inspect.signature(function).parameters)
    if missing := [name for name in required if name not in names]:
        raise TypeError(f"{function.__name__} has no parameter {missing[0]} in this torch")
    return lambda args, kwargs: dict(zip(names, args, strict=False), **kwargs)
