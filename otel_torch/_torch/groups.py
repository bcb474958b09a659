"""Process groups: when they come and go, and what torch knows about them.

Only functions that set groups up are wrapped. Wrapping a collective would poison Dynamo's table of them.
No reference to a group is kept, so that destroying one frees it as it would without us.
"""

import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any, Protocol
from urllib.parse import parse_qs, urlsplit
from weakref import WeakValueDictionary

import torch

from otel_torch._base.guard import Guard
from otel_torch._base.interruptions import is_the_jobs, suppress
from otel_torch._base.patch import Function, Patches, drop_own_frame, preceded_by
from otel_torch._base.unmocked import time
from otel_torch._native.work import timed_wait
from otel_torch._signals.groups import Group
from otel_torch._torch.invisible import hide, hide_all

_HOOK_ID = 0x07E17012C4

_by_name: WeakValueDictionary[str, Any] = WeakValueDictionary()


class Listener(Protocol):
    def rendezvous_began(self, rank: int | None, world_size: int | None, address: tuple[str, int] | None) -> None: ...
    def joining(self, rank: int, world_size: int, store: Any) -> None: ...
    def making(self, name: str, ranks: list[int]) -> None: ...
    def set_up(self, default: bool, start: int) -> None: ...
    def created(self, group: Group, process_group: Any) -> None: ...
    def shrunk(self, rank: int, world_size: int, store: Any) -> None: ...
    def destroyed(self, name: str | None) -> None: ...


class Futures:
    """Finds the future of each operation of one gloo group.

    From torch 2.16 every operation has one, which holds only whether it succeeded. Before, there is only that
    of the output tensors, which must not be kept, and reduce_scatter and p2p operations have none.
    """

    def __init__(self) -> None:
        self.complete = True  # Until the first operation shows otherwise.
        self.has_shown_it = False
        self._without: set[str] = set()

    def of(self, op: str, work: Any) -> Any:
        if self.complete:
            try:  # Not `suppress`, which would cost each collective two more calls.
                future = work.get_future_result()
                self.has_shown_it = True
                return future
            except RuntimeError as error:
                if is_the_jobs(error):
                    raise
                self.complete = False
        if op not in self._without:
            try:
                return work.get_future()
            except RuntimeError as error:
                if is_the_jobs(error):
                    raise
                self._without.add(op)
        return None


def time_waits(patches: Patches) -> str | None:
    """Gives the file whose blocking collectives are then timed, since it waits for each as soon as it has issued it."""
    kind = torch.distributed.Work
    if (stand_in := timed_wait(vars(kind).get("wait"))) is None:
        return None
    patches.replace(kind, "wait", stand_in)
    return str(torch.distributed.distributed_c10d.get_rank.__code__.co_filename)


def available() -> bool:
    return bool(torch.distributed.is_available())


def attach(patches: Patches, guard: Guard, listener: Listener) -> None:
    c10d = torch.distributed.distributed_c10d
    signature = inspect.signature(c10d._new_process_group_helper)

    def install(name: str, wrap: Callable[[Function], Function], *observers: Function) -> None:
        # A group may be made below a compiled function, and Dynamo raises if it traces our look at one.
        patches.wrap(c10d, name, lambda original: hide(wrap(original), callees=False))
        hide_all(*observers)

    def before(name: str, observer: Function) -> None:
        observe = guard(observer)
        install(name, lambda original: preceded_by(observe, original), observe)

    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> None:
        parts = urlsplit(url)
        given = {name: values[0] for name, values in parse_qs(parts.query).items()}
        from_environment = parts.scheme == "env"

        def number(value: int, name: str) -> int | None:
            text = given.get(name) or (os.environ.get(name.upper(), "") if from_environment else "")
            return value if value >= 0 else int(text) if text.isdigit() else None

        address = (parts.hostname, parts.port) if parts.scheme == "tcp" and parts.hostname and parts.port else None
        address = master_address() if from_environment else address
        listener.rendezvous_began(number(rank, "rank"), number(world_size, "world_size"), address)

    @guard
    def is_default(args: Any, kwargs: Any) -> bool:
        given = signature.bind(*args, **kwargs).arguments
        default = not given["global_ranks_in_group"]
        # The fake backend stands in for ranks that do not exist, and MPI says the rank only later.
        if default and "fake" not in str(given["backend"]) and given["group_rank"] >= 0:
            listener.joining(given["group_rank"], given["group_size"], given["store"])
        # A group that only its members make, with `use_local_synchronization`, has a hash for its name.
        if not default and (name := str(given["group_name"])).isdigit() and len(name) < 10:
            listener.making(name, given["global_ranks_in_group"])
        return default

    def registering(name: str, process_group: Any) -> None:
        # Only `shrink_group` makes a group the default before it registers it. The ranks that remain are renumbered.
        if process_group is c10d.GroupMember.WORLD:
            listener.shrunk(process_group.rank(), process_group.size(), process_group.get_group_store())
        _announce(listener, name, process_group, time.time_ns())

    set_up = guard(listener.set_up)

    def wrap_helper(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start = time.time_ns()
            default = is_default(args, kwargs)
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                drop_own_frame(error)
                raise
            finally:
                set_up(bool(default), start)

        return wrapper

    before("rendezvous", rendezvous)
    before("_register_process_group", registering)
    before("_unregister_process_group", listener.destroyed)
    before("_unregister_all_process_groups", lambda: listener.destroyed(None))
    install("_new_process_group_helper", wrap_helper, is_default, set_up)


def adopt_existing(listener: Listener) -> None:
    """For groups that were made before the plugin was switched on."""
    if torch.distributed.is_initialized():
        store = torch.distributed.distributed_c10d._get_default_store()
        listener.joining(torch.distributed.get_rank(), torch.distributed.get_world_size(), store)
        for process_group, name in torch.distributed.distributed_c10d._world.pg_names.copy().items():
            _announce(listener, name, process_group, 0)


def _announce(listener: Listener, name: str, process_group: Any, made: int) -> None:
    _by_name[name] = process_group
    listener.created(describe(name, process_group, made), process_group)


def describe(name: str, process_group: Any, made: int) -> Group:
    description = process_group.group_desc
    label = name if description in ("", "undefined") else description
    default = not torch.distributed.is_initialized()
    spans_world = default or process_group.size() == torch.distributed.get_world_size()
    return Group(str(name), label, _backend_names(process_group), spans_world, made)


def _backend_names(process_group: Any) -> str:
    with suppress(RuntimeError):  # A custom backend need not know its name.
        backends = sorted({backend.name().lower() for backend in _backends(process_group)})
        return ",".join(backends) or str(process_group.name())
    return str(torch.distributed.get_backend(process_group))


def members(name: str) -> list[int]:
    """The group's global ranks, in the order of its own."""
    c10d, process_group = torch.distributed.distributed_c10d, _by_name.get(name)
    ranks = c10d._world.pg_group_ranks.get(process_group, {})
    # Torch lists a default group that has shrunk by the ranks that its members had before.
    return list(range(len(ranks))) if process_group is c10d.GroupMember.WORLD else sorted(ranks, key=ranks.get)


def timeout(name: str) -> float | None:
    process_group = _by_name.get(name)
    timeouts = map(_timeout_of, _backends(process_group)) if process_group else ()
    return min((seconds for seconds in timeouts if seconds is not None), default=None)


def _timeout_of(backend: Any) -> float | None:
    with suppress(AttributeError, RuntimeError):  # MPI, UCC and custom backends have no options.
        return float(backend.options._timeout.total_seconds())
    return None


def master_address() -> tuple[str, int] | None:
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT", "")
    return (host, int(port)) if host and port.isdigit() else None


def succeeded(result: Any) -> bool:
    """Of a finished future from `Futures.of`, while those are `complete`."""
    return bool(result.value() == 0)


def has_hooks(process_group: Any) -> bool:
    return hasattr(process_group, "register_pre_hook")


def operations_so_far(process_group: Any) -> int:
    return int(process_group._get_sequence_number_for_group())


def operations_if_counted(process_group: Any) -> int | None:
    """Only gloo and NCCL number their collectives, and a group with both shows the count of one."""
    if _backend_names(process_group) in ("gloo", "nccl"):
        with suppress(RuntimeError):
            return operations_so_far(process_group)
    return None


def ranks_of(process_group: Any) -> list[int]:
    """Empty once the group has been destroyed."""
    return members(process_group.group_name)


def register_hooks(name: str, process_group: Any, before: Function, after: Function) -> Callable[[], None]:
    """Returns the undo. The group owns the hooks, so neither may refer to it."""
    process_group.register_pre_hook(_HOOK_ID, before)
    process_group.register_post_hook(_HOOK_ID, after)

    def unregister() -> None:
        if (found := _by_name.get(name)) is not None:
            found.unregister_pre_hook(_HOOK_ID)
            found.unregister_post_hook(_HOOK_ID)

    return unregister


def _backends(process_group: Any) -> Iterator[Any]:
    return (process_group._get_backend(device) for device in process_group._device_types)
