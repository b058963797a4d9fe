"""What becomes of one request, as the middleware and the routes note it for the log."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.types import Scope

from pyllama import Completion
from pyllama.embedder.embedder import Work
from pyllama.protocols.errors import ApiError

_SCOPE_KEY = "pyllama.record"


@dataclass
class RequestRecord:
    arrived: float = field(default_factory=time.monotonic)
    completions: Sequence[Completion] = ()
    n: int = 1
    """How many of the completions in a row are choices of one prompt."""
    retrieval: Work | None = None
    """What an embedder or a reranker did."""
    error: ApiError | None = None


def record_of(scope: Scope) -> RequestRecord:
    record: RequestRecord = scope.setdefault(_SCOPE_KEY, RequestRecord())
    return record


def drop_record(scope: Scope) -> None:
    """An idle connection keeps its last scope, which must not keep a prompt and its pictures."""
    del scope[_SCOPE_KEY]
