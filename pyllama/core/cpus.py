"""How many threads this process can keep computing at once."""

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
    return max(1, min([cores, *_quotas(root)]))


def _core(root: Path, cpu: int) -> str:
    try:
        return (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


def _quotas(root: Path) -> Iterator[int]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers:
            mount, files = "", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        path = Path(group.lstrip("/"))
        for level in (path, *path.parents):  # an ancestor's limit binds too
            folder = root / "sys/fs/cgroup" / mount / level
            with contextlib.suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if quota.isdigit():
                    yield int(quota) // int(period)
