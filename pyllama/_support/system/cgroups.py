"""Linux's control groups, which hold a container's limits."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

_NO_LIMIT = 2**62  # version 1 writes a huge number, where version 2 writes "max"


def cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's group and of its ancestors, whose limits bind it too.

    They are of both cgroup versions, which the names of the files in them tell apart.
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
    """The numbers in these files; or none, if a file is missing or says that there is no limit."""
    with contextlib.suppress(OSError):
        words = " ".join((folder / name).read_text() for name in names).split()
        if all(word.isdigit() and int(word) < _NO_LIMIT for word in words):
            return [int(word) for word in words]
    return []
