"""A submitted request, and what the engine's thread is told about it."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from pyllama.core.state import State
from pyllama.engine.slots import Request
from pyllama.generation.generation import Generation


@dataclass(eq=False, slots=True, kw_only=True)
class Job(Request):
    generation: Generation
    submitted: float
    key: str | None
    """Its conversation's name in the store."""
    state: State | None = None
    """From the store, or from parking."""
    parked_bytes: int = 0
    counted: bool = False  # in the statistics, on its first admission


class Submitted(NamedTuple):
    job: Job


class Cancelled(NamedTuple):
    job: Job


class LookedUp(NamedTuple):
    job: Job
    state: State | None


Message: TypeAlias = Submitted | Cancelled | LookedUp | None
"""None asks the engine to stop."""
