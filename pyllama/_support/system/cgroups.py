"""Linux's control groups, which hold a container's limits."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

_NO_LIMIT = 2**62  # version 1 writes a huge number, where version 2 writes "max"


def cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's group and of that group's ancestors, whose limits apply too.

    With the line "0::/pod/job" in /proc/self/cgroup, they are /sys/fs/cgroup/pod/job,
    /sys/fs/cgroup/pod and /sys/fs/cgroup. That is cgroup version 2. A line of version 1, such as
    "3:memory:/job", names its controllers, and its folders are under /sys/fs/cgroup/memory. The two
    versions name their files differently, so a caller can try both names in each folder.
    """
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            path = Path(group.lstrip("/"))
            yield from (mount / level for level in (path, *path.parents))


def read_numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in these files. It is empty if a file is missing or says there is no limit."""
    with contextlib.suppress(OSError):
        words = " ".join((folder / name).read_text() for name in names).split()
        if all(word.isdigit() and int(word) < _NO_LIMIT for word in words):
            return [int(word) for word in words]
    return []
