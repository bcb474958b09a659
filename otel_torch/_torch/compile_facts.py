"""Reads torch's frames, records and exceptions into plain data about a compile."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch

from otel_torch._text import error_message
from otel_torch._torch import frames
from otel_torch._torch.frames import Line

_WRAPPERS = ("inner", "wrapper", "decorate_context", "decorate_autocast", "_wrapped_call_impl", "_call_impl")
_URL = re.compile(r"https://\S*compile-graph-break-site\S*")
# Torch's structured messages begin with a fixed text that names the kind of break.
_BREAK_TYPE = re.compile(r"^(.+)\n  Explanation:", re.MULTILINE)


@dataclass(frozen=True)
class Subject:
    """What is being compiled."""

    line: Line
    module: str | None = None


@dataclass(frozen=True)
class Record:
    """The part of CompilationMetrics that goes on a span. None is "not known"."""

    recompile_reason: str | None = None
    restart_reasons: tuple[str, ...] = ()
    graph_ops: int | None = None
    guard_count: int | None = None


@dataclass(frozen=True)
class GraphBreak:
    reason: str
    type: str | None
    url: str | None
    stack: tuple[Line, ...]


class DynamoFrame:
    """One call of `convert_frame._compile`, read from its frame.

    Wrapping that function would shift the stack depths that torch's own logs skip. Its record has no
    function at the recompile limit, and only names torch's wrapper around a module.
    """

    def __init__(self, frame: FrameType) -> None:
        local = frame.f_locals
        self.subject = _subject(local["code"], local["locals"], frame)
        self._fullgraph = bool(local["one_graph"])
        self._box = local.get("convert_frame_box")

    @classmethod
    def of(cls, frame: FrameType) -> "DynamoFrame | None":
        return cls(frame) if frame.f_code.co_name == "_compile" and frames.is_torch(frame.f_code.co_filename) else None

    def falls_back(self, error: BaseException) -> bool:
        """Whether torch swallows `error` as a matter of course, and runs the function eagerly."""
        strict = self._fullgraph or getattr(self._box, "error_on_graph_break", None)
        kinds = {kind.__name__ for kind in type(error).__mro__}
        return not strict and "UncapturedHigherOrderOpError" not in kinds and bool(kinds & {"Unsupported", "UserError"})


def read_record(metrics_context: Any, caller: FrameType) -> Record:
    metrics: Mapping[str, Any] = metrics_context._metrics
    if metrics_context._level != 1 or "co_name" not in metrics:
        # The context is another compile's: an enclosing one's, or on torch 2.8 another thread's.
        local = caller.f_locals
        metrics = {"recompile_reason": local.get("recompile_reason"), **local.get("metrics", {})}
    return Record(
        metrics.get("recompile_reason"),
        tuple(sorted(map(str, metrics.get("restart_reasons") or ()))),
        metrics.get("graph_op_count"),
        metrics.get("guard_count"),
    )


def is_recompile_limit(error: BaseException) -> bool:
    first_line = error_message(error).partition("\n")[0]
    return "RecompileLimit" in type(error).__name__ or bool(re.search("(recompile|cache) limit exceeded", first_line))


def compile_key() -> object:
    """Torch's context object for the current compile. Backward reuses it, and unlike the id it is unique."""
    return torch._guards.CompileContext.try_get()


def compile_id() -> str | None:
    current = torch._guards.CompileContext.current_compile_id()
    return None if current is None else str(current)


def captured_subject(frame: FrameType) -> tuple[Subject | None, str]:
    """The subject and mode of a whole-graph capture, which `frame` is about to start."""
    subject, mode = None, "aot_compile"
    for caller in frames.walk(frame):
        file = caller.f_code.co_filename
        if not frames.is_torch(file):
            continue
        if "/export/" in file or file.endswith("_export.py"):
            mode = "export"
        if "/export/" in file or "/_dynamo/" in file:
            local = caller.f_locals
            target = next((local[name] for name in ("mod", "model") if callable(local.get(name))), None)
            # The outermost is what the user passed. Torch wraps it on the way in.
            subject = subject if target is None else _subject_of_callable(target, frame)
    return subject, mode


def read_graph_break(arguments: Mapping[str, Any]) -> GraphBreak:
    """From the arguments of `log_graph_break`, which differ in nearly every version."""
    error = arguments.get("exc")
    stack = getattr(error, "real_stack", None) or arguments.get("user_stack")
    return _graph_break(str(error or arguments["reason"]), stack or torch._guards.TracingContext.extract_stack())


def graph_break_of(error: BaseException) -> GraphBreak | None:
    """The break behind a fallback to eager. Torch does not always log it."""
    stack = getattr(error, "real_stack", None)
    return _graph_break(error_message(error), stack) if stack else None


def break_type(reason: str) -> str | None:
    match = _BREAK_TYPE.search(reason)
    return match[1].strip() if match else None


def _graph_break(reason: str, stack: Any) -> GraphBreak:
    url = _URL.search(reason)
    lines = tuple(Line(entry.filename, entry.lineno or 0, entry.name) for entry in stack)
    return GraphBreak(reason, break_type(reason), url[0] if url else None, lines)


def _subject(code: CodeType, local: Mapping[str, Any], frame: FrameType) -> Subject:
    if frames.is_torch(code.co_filename) and code.co_name in _WRAPPERS:
        for name in ("fn", "func", "self"):
            if callable(local.get(name)):
                return _subject_of_callable(local[name], frame)
    owner = local.get("self")
    module = type(owner).__name__ if issubclass(type(owner), torch.nn.Module) else None
    return Subject(Line(code.co_filename, code.co_firstlineno, code.co_name), module)


def _subject_of_callable(target: Any, frame: FrameType) -> Subject:
    owner = target.__self__ if inspect.ismethod(target) else target
    module = type(owner).__name__ if isinstance(owner, torch.nn.Module) else None
    if module and (target is owner or target.__name__ in ("_wrapped_call_impl", "_call_impl")):
        target = inspect.getattr_static(type(owner), "forward")
    code = getattr(inspect.unwrap(target), "__code__", None)
    if code is not None and not frames.is_torch(code.co_filename):
        return Subject(Line(code.co_filename, code.co_firstlineno, code.co_name), module)
    # Torch's own, such as nn.Sequential: the user's only line is the one that calls it.
    name = module or getattr(target, "__name__", type(target).__name__)
    caller = frames.users_line(frames.stack_of(frame))
    return Subject(Line(caller.file, caller.number, name) if caller else Line("", 0, name), module)
