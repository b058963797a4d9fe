"""What this machine is, and how much of it the process may really use."""

import contextlib
import ctypes
import os
import re
import sys
from pathlib import Path

from pyllama._support.system.cgroups import cgroup_folders, read_numbers

try:
    import resource
except ImportError:
    resource = None  # type: ignore[assignment]

OS_MACRO = "__APPLE__" if sys.platform == "darwin" else f"__{sys.platform}__"  # as C has it
OPEN_FILES = Path("/proc/self/fd")  # a name for each descriptor, where the system has them
# Of the fastest core's capacity. Arm's middle cores lie above this, and its little ones below.
_EFFICIENCY_CAPACITY = 0.6


def usable_cpus(root: Path = Path("/")) -> int:
    """The physical performance cores in the affinity mask, within any container quota.

    ggml's threads spin at barriers, so one thread too many costs far more than one too few,
    and all go at the pace of the slowest.
    """
    if hasattr(os, "sched_getaffinity"):
        cores = len({_core(root, cpu) for cpu in _fastest(root, os.sched_getaffinity(0))})
    else:
        cores = _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu")
        cores = cores or os.cpu_count() or 1
    for folder in cgroup_folders(root, "cpu"):
        v1 = read_numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if limit := v1 or read_numbers(folder, "cpu.max"):
            quota, period = limit
            cores = min(cores, quota // period)
    return max(1, cores)


def lockable_memory() -> int | None:
    """The limit on bytes locked in RAM, or None if there is none, or the process is past it."""
    if not resource:
        return None
    limit, locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0], 0
    with contextlib.suppress(OSError):
        if found := re.search(rb"^VmLck:\s*(\d+)", Path("/proc/self/status").read_bytes(), re.M):
            locked = int(found[1]) << 10
    return limit if locked <= limit else None


def disable_core_dumps() -> None:
    if resource:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _fastest(root: Path, allowed: set[int]) -> set[int]:
    """The CPUs less the efficiency cores, unless there are no others."""
    with contextlib.suppress(OSError, ValueError):
        if performance := allowed & _cpu_list(root / "sys/devices/cpu_core/cpus"):  # Intel's
            return performance
    with contextlib.suppress(OSError, ValueError):
        folder = root / "sys/devices/system/cpu"
        capacity = {cpu: int((folder / f"cpu{cpu}/cpu_capacity").read_text()) for cpu in allowed}
        least = _EFFICIENCY_CAPACITY * max(capacity.values())
        return {cpu for cpu in allowed if capacity[cpu] >= least}
    return allowed


def _cpu_list(path: Path) -> set[int]:
    """Read a list such as `0-3,8`."""
    spans = [span.split("-") for span in path.read_text().split(",")]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _sysctl(name: str) -> int:
    """An integer that macOS knows by this name, or 0."""
    value = ctypes.c_int(0)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    with contextlib.suppress(AttributeError, OSError):
        read = ctypes.CDLL(None).sysctlbyname
        read(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def _core(root: Path, cpu: int) -> str:
    try:
        return (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)
