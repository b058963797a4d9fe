"""The three bugs: how each one shows, and what a good report of it says."""

from pathlib import Path
from typing import NamedTuple

# It has a folder `before` and a folder `after`, with the packages of before.txt and after.txt.
PACKAGES = Path(__file__).parents[3] / ".cache/outside"


class Bug(NamedTuple):
    distribution: str
    issue: int
    symptom: str
    """A regular expression for the failure, so that no other failure counts as finding the bug."""
    attribute: str
    """A regular expression for the name of what both threads touch."""
    lines: tuple[str, ...]
    """The library's lines that a reader needs in order to see the race."""


# Each has the module of its name in scenarios/.
BUGS = {
    "sqlparse": Bug(
        "sqlparse",
        730,
        symptom="wrong type|no attribute '(_SQL_REGEX|_keywords)'",
        attribute="_default_intance",
        lines=("if cls._default_intance is None:", "cls._default_intance = cls()"),
    ),
    "urllib3": Bug(
        "urllib3",
        1252,
        symptom="ClosedPoolError",
        attribute="pool",
        lines=(
            "dispose_func=lambda p: p.close()",
            "old_pool, self.pool = self.pool, None",
            "conn = self.pool.get(block=self.block, timeout=timeout)",
        ),
    ),
    "dateutil": Bug(
        "python-dateutil",
        428,
        symptom="wrong offset",
        attribute="_cachedate|_cachecomp",
        lines=(
            "self._cachedate.insert(0, (dt, self._fold(dt)))",
            "return self._cachecomp[self._cachedate.index((dt, self._fold(dt)))]",
        ),
    ),
}
