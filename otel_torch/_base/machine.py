"""What Linux says about this process, its threads and its container. What it does not say is zero or None."""

import ctypes
import functools
import os
import re
from typing import NamedTuple

from otel_torch._base import descriptors
from otel_torch._base.interruptions import suppress
from otel_torch._base.unmocked import posix

_PAGE = posix.sysconf("SC_PAGE_SIZE")
_CGROUPS = "/sys/fs/cgroup"
_MEMBERSHIP = "/proc/self/cgroup"


def read(path: str) -> str:
    """Empty if the file is not there: a thread may have ended, and sandboxes leave parts of /proc out."""
    with suppress(OSError):
        return os.fsdecode(descriptors.read_in_proc(path))
    return ""


def _fields(path: str, *wanted: str) -> dict[str, int]:
    """Those that it has, of a file with a name and a number on each line."""
    rows = re.findall(rf"\n({'|'.join(wanted)}):?\s+(\d+)", "\n" + read(path))
    return {name: int(number) for name, number in rows}


def stat(pid: int | str) -> list[str]:
    """The fields of /proc/PID/stat after the program's name, so that the first is the state."""
    return read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def process_key(pid: int) -> str | None:
    """Tells a process from any other with its id, on any host. None if it is dead."""
    fields = stat(pid)
    return f"{id_space()}/{fields[19]}" if fields and fields[0] != "Z" else None


@functools.cache
def id_space() -> str:
    """Equal in two processes for which a process id means the same."""
    namespace = posix.stat("/proc/self/ns/pid").st_ino if posix.access("/proc/self/ns/pid", os.F_OK) else 0
    return f"{read('/proc/sys/kernel/random/boot_id')[:8]}-{namespace}"


def tasks(pid: int | str = "self") -> list[str]:
    with suppress(OSError):
        return descriptors.names_in_proc(f"/proc/{pid}/task")
    return []


def descriptor_target(pid: int, number: int | str) -> str:
    """A path, or a name such as `pipe:[42]`. Empty if the descriptor has been closed."""
    with suppress(OSError):
        return posix.readlink(f"/proc/{pid}/fd/{number}")
    return ""


def sleeps(task: int) -> int:
    """How often one of this process's threads has blocked."""
    return _fields(f"/proc/self/task/{task}/status", "voluntary_ctxt_switches").get("voluntary_ctxt_switches", 0)


class Schedule(NamedTuple):
    ran: float = 0.0
    waited: float = 0.0  # Ready to run, with no core.


def schedule(task: int | str, pid: int | str = "self") -> Schedule:
    if fields := read(f"/proc/{pid}/task/{task}/schedstat").split():
        return Schedule(int(fields[0]) / 1e9, int(fields[1]) / 1e9)
    fields = stat(f"{pid}/task/{task}")
    return Schedule((int(fields[11]) + int(fields[12])) / posix.sysconf("SC_CLK_TCK")) if fields else Schedule()


def counts_runs() -> bool:
    """Whether the kernel tells if a thread has run. Some sandboxes do not."""
    return read("/proc/self/schedstat").split()[2:] not in ([], ["0"])


def cores(task: int | None) -> int:
    """How many a thread may run on. If it has ended or is unknown, how many the calling thread may."""
    with suppress(OSError):
        return len(posix.sched_getaffinity(task or 0))
    return len(posix.sched_getaffinity(0))


class Io(NamedTuple):
    read: int
    written: int


def io(task: int | str, pid: int | str = "self") -> Io:
    """Bytes through a thread's read and write calls."""
    fields = _fields(f"/proc/{pid}/task/{task}/io", "rchar", "wchar")
    return Io(fields.get("rchar", 0), fields.get("wchar", 0))


class Memory(NamedTuple):
    resident: int
    own: int  # Without mapped files, which the kernel can drop.


def memory() -> Memory:
    _, resident, shared, *_ = map(int, read("/proc/self/statm").split() or "000")
    return Memory(resident * _PAGE, (resident - shared) * _PAGE)


def unshared_memory(pid: int) -> int:
    """What a process has written to since it was forked. The kernel walks its pages for this, so call it rarely."""
    return _fields(f"/proc/{pid}/smaps_rollup", "Private_Dirty").get("Private_Dirty", 0) * 1024


class _HeapInfo(ctypes.Structure):
    _fields_ = (("earlier", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("top", ctypes.c_size_t))


def free_in_heap() -> int:
    """The bytes that the job has freed and glibc's allocator has kept. It walks the heap, so call it rarely."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo is None:
        return 0
    mallinfo.restype = _HeapInfo
    return int(mallinfo().free)


@functools.cache
def _cgroup_folders(controller: str) -> list[str]:
    """The process's control group and those above it, in version 1 or 2. A limit on any of them applies."""
    folders = []
    for line in read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = os.path.join(_CGROUPS, controller) if controllers else _CGROUPS
            parts = [part for part in path.split("/") if part]
            folders += [os.path.join(root, *parts[:depth]) for depth in range(len(parts), -1, -1)]
    return [folder for folder in folders if posix.access(folder, os.F_OK)]


class Headroom(NamedTuple):
    left: int
    limit: int


def headroom() -> Headroom | None:
    """Under the tightest memory limit. Cached files count as free."""
    host = _fields("/proc/meminfo", "MemTotal", "MemAvailable")
    found = [Headroom(host["MemAvailable"] * 1024, host["MemTotal"] * 1024)] if "MemAvailable" in host else []
    for folder in _cgroup_folders("memory"):
        limit = (read(f"{folder}/memory.max") or read(f"{folder}/memory.limit_in_bytes")).strip()
        if limit.isdigit() and int(limit) < 2**60:
            used = _fields(f"{folder}/memory.stat", "total_rss", "total_shmem", "anon", "shmem")
            # Version 1 has `shmem` too, as a part of `total_shmem`.
            kinds = ("total_rss", "total_shmem") if "total_rss" in used else ("anon", "shmem")
            held = sum(used.get(kind, 0) for kind in kinds)
            found.append(Headroom(max(int(limit) - held, 0), int(limit)))
    return min(found, default=None)


def oom_kills() -> int:
    """How many processes the kernel has killed in this container for want of memory."""
    files = (
        f"{folder}/{name}"
        for folder in _cgroup_folders("memory")[:1]
        for name in ("memory.events", "memory.oom_control")
    )
    return sum(_fields(file, "oom_kill").get("oom_kill", 0) for file in files)


class CpuLimit(NamedTuple):
    cores: float
    throttled: float  # Seconds for which the limit has held the container back.


def cpu_limit() -> CpuLimit | None:
    found = []
    for folder in _cgroup_folders("cpu"):
        text = read(f"{folder}/cpu.max") or read(f"{folder}/cpu.cfs_quota_us") + read(f"{folder}/cpu.cfs_period_us")
        quota, period, *_ = *text.split(), "", ""
        if quota.isdigit():
            counts = _fields(f"{folder}/cpu.stat", "throttled_usec", "throttled_time", "nr_throttled")
            # The kernel adds up the time of each core, so the periods are the better bound on the wall clock's.
            on_all_cores = counts.get("throttled_usec", 0) / 1e6 + counts.get("throttled_time", 0) / 1e9
            periods = counts.get("nr_throttled", 0) * int(period) / 1e6
            found.append(CpuLimit(int(quota) / int(period), min(on_all_cores, periods)))
    return min(found, default=None)
