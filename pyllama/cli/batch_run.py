"""Any number of requests through an engine, in bounded memory."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pyllama import Completion, Engine, Error, Model, _json_api
from pyllama.cli.batch_file import Entry
from pyllama.cli.messages import explain

WINDOW = 512
"""The most requests held at once: enough to keep the engine busy behind one long answer."""


def results_in_order(
    engine: Engine, model: Model, entries: Iterable[Entry], defaults: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    pending: deque[tuple[dict[str, Any], Completion | str]] = deque()
    for entry in entries:
        pending.append((entry.label, entry.error or _start(engine, model, entry, defaults)))
        while pending and (len(pending) >= WINDOW or _is_over(pending[0][1])):
            yield _record(*pending.popleft())
    while pending:
        yield _record(*pending.popleft())


def _start(
    engine: Engine, model: Model, entry: Entry, defaults: Mapping[str, Any]
) -> Completion | str:
    try:
        return _json_api.submit(engine, model, entry.request, defaults)
    except (*_json_api.REFUSALS, Error, ImportError) as error:
        return explain(error)


def _is_over(outcome: Completion | str) -> bool:
    return isinstance(outcome, str) or outcome.done


def _record(label: dict[str, Any], outcome: Completion | str) -> dict[str, Any]:
    if isinstance(outcome, str):
        return label | {"error": outcome}
    try:
        return label | _json_api.result_fields(outcome.result())
    except (Error, ValueError) as error:
        return label | {"error": explain(error)}
