"""A container's limits, from control groups of both versions, laid out as the kernel does."""

import pytest

from otel_torch._base import machine

MB = 2**20
NO_LIMIT_IN_V1 = 9223372036854771712
V1 = "5:cpu,cpuacct:/pod/job\n4:memory:/pod/job\n1:name=systemd:/\n0::/\n"
V2 = "0::/pod/job\n"


@pytest.fixture
def container(tmp_path, monkeypatch):
    def lay_out(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".removesuffix("\n") + "\n")

    monkeypatch.setattr(machine, "_CGROUPS", str(tmp_path))
    monkeypatch.setattr(machine, "_MEMBERSHIP", str(tmp_path / "membership"))
    machine._cgroup_folders.cache_clear()
    yield lay_out
    machine._cgroup_folders.cache_clear()


def memory_v1(folder, limit, own, shared):
    counts = {"cache": 50 * MB + shared, "rss": own, "shmem": shared}
    stat = "".join(f"{prefix}{name} {count}\n" for prefix in ("", "total_") for name, count in counts.items())
    return {f"memory/{folder}/memory.limit_in_bytes": limit, f"memory/{folder}/memory.stat": stat}


def memory_v2(folder, limit, own, shared):
    stat = f"anon {own}\nfile {50 * MB + shared}\nshmem {shared}\n"
    return {f"{folder}/memory.max": limit, f"{folder}/memory.stat": stat}


VERSIONS = [pytest.param(V1, memory_v1, NO_LIMIT_IN_V1, id="v1"), pytest.param(V2, memory_v2, "max", id="v2")]


@pytest.mark.parametrize(("membership", "memory", "unlimited"), VERSIONS)
class TestHeadroom:
    def test_shared_memory_counts_once_and_cached_files_not_at_all(self, container, membership, memory, unlimited):
        container(
            membership, memory("pod", unlimited, 20 * MB, 10 * MB) | memory("pod/job", 100 * MB, 20 * MB, 10 * MB)
        )
        assert machine.headroom() == (70 * MB, 100 * MB)

    def test_the_limit_above_counts_where_less_is_left_of_it(self, container, membership, memory, unlimited):
        container(membership, memory("pod", 200 * MB, 190 * MB, 0) | memory("pod/job", 100 * MB, 20 * MB, 0))
        assert machine.headroom() == (10 * MB, 200 * MB)

    def test_a_container_may_see_its_own_group_as_the_root(self, container, membership, memory, unlimited):
        container(membership, memory(".", 100 * MB, 40 * MB, 0))
        assert machine.headroom() == (60 * MB, 100 * MB)

    def test_without_a_limit_it_is_the_hosts(self, container, membership, memory, unlimited):
        container(membership, memory("pod/job", unlimited, 20 * MB, 0))
        assert machine.headroom().limit == machine._fields("/proc/meminfo", "MemTotal")["MemTotal"] * 1024


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (V1, {"memory/pod/job/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 2"}),
        (V2, {"pod/job/memory.events": "max 7\noom 3\noom_kill 2", "pod/memory.events": "oom_kill 5"}),
    ],
)
def test_only_the_containers_own_oom_kills_count(container, membership, files):
    container(membership, files)
    assert machine.oom_kills() == 2


def cpu_v1(folder, quota, periods, seconds):
    return {
        f"cpu/{folder}/cpu.cfs_quota_us": quota or -1,
        f"cpu/{folder}/cpu.cfs_period_us": 100_000,
        f"cpu/{folder}/cpu.stat": f"nr_periods 900\nnr_throttled {periods}\nthrottled_time {seconds * 10**9}",
    }


def cpu_v2(folder, quota, periods, seconds):
    return {
        f"{folder}/cpu.max": f"{quota or 'max'} 100000",
        f"{folder}/cpu.stat": f"nr_periods 900\nnr_throttled {periods}\nthrottled_usec {seconds * 10**6}",
    }


@pytest.mark.parametrize(("membership", "cpu"), [(V1, cpu_v1), (V2, cpu_v2)], ids=["v1", "v2"])
class TestCpuLimit:
    def test_it_is_the_tightest(self, container, membership, cpu):
        container(membership, cpu("pod", 150_000, 50, 3) | cpu("pod/job", 400_000, 0, 0))
        assert machine.cpu_limit() == (1.5, 3)

    def test_many_cores_are_held_back_no_longer_than_the_periods_last(self, container, membership, cpu):
        container(membership, cpu("pod/job", 200_000, 50, 160))
        assert machine.cpu_limit() == (2, 5)

    def test_there_may_be_none(self, container, membership, cpu):
        container(membership, cpu("pod/job", None, 0, 0))
        assert machine.cpu_limit() is None
