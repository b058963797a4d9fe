"""How much of this machine the process may really use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cpus(root: Path = Path("/")) -> int:
    """The physical cores in the affinity mask, within any container quota.

    ggml's threads spin at barriers, so one thread too many costs far more than one too few.
    """
    if hasattr(os, "sched_getaffinity"):
        cores = len({_core(root, cpu) for cpu in os.sched_getaffinity(0)})
    else:
        cores = os.cpu_count() or 1
    quotas = _limits(root, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    return max(1, min([cores, *(quota // period for quota, period in quotas)]))


def usable_memory(root: Path = Path("/")) -> int:
    """The bytes of physical memory, within any container limit."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = _limits(root, "memory", ["memory.limit_in_bytes"], ["memory.max"])
    return min([physical, *(limit for (limit,) in limits)])


def _core(root: Path, cpu: int) -> str:
    try:
        return (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


def _limits(root: Path, controller: str, v1: list[str], v2: list[str]) -> Iterator[list[int]]:
    """The numbers in the files named for each cgroup version, wherever they set a limit."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount, files = (controller, v1) if controllers else ("", v2)
        path = Path(group.lstrip("/"))
        for level in (path, *path.parents):  # an ancestor's limit binds too
            folder = root / "sys/fs/cgroup" / mount / level
            with contextlib.suppress(OSError):
                words = " ".join((folder / name).read_text() for name in files).split()
                if words and all(word.isdigit() for word in words):
                    yield [int(word) for word in words]
