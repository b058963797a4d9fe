"""Any number of requests through an engine, in bounded memory."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pyllama import Completion, Engine, Error, Model
from pyllama.cli.batch_file import Entry
from pyllama.cli.messages import explain
from pyllama.server import json_api, openai_batch

WINDOW = 512
"""The most requests held at once: enough to keep the engine busy behind one long answer."""


def results_in_order(
    engine: Engine, model: Model, entries: Iterable[Entry], defaults: Mapping[str, Any]
) -> Iterator[tuple[Entry, dict[str, Any]]]:
    """Each entry, with its `error` set if it failed, and its line of output."""
    pending: deque[tuple[Entry, Completion | None]] = deque()
    for entry in entries:
        pending.append((entry, None if entry.error else _start(engine, model, entry, defaults)))
        while pending and (len(pending) >= WINDOW or _is_over(pending[0][1])):
            yield _finish(model, *pending.popleft())
    while pending:
        yield _finish(model, *pending.popleft())


def _start(
    engine: Engine, model: Model, entry: Entry, defaults: Mapping[str, Any]
) -> Completion | None:
    request = entry.request
    try:
        if is_openai := openai_batch.is_batch_line(request):
            request = openai_batch.batch_request(request, model, engine.max_length)
        return json_api.submit(engine, model, request, defaults, strict=is_openai)
    except (*json_api.REFUSALS, Error, ImportError) as error:
        entry.error = explain(error)
        return None


def _is_over(completion: Completion | None) -> bool:
    return completion is None or completion.done


def _finish(
    model: Model, entry: Entry, completion: Completion | None
) -> tuple[Entry, dict[str, Any]]:
    is_openai = openai_batch.is_batch_line(entry.request)
    try:
        if completion is not None and is_openai:
            return entry, openai_batch.batch_result(entry.request, model, completion.result())
        if completion is not None:
            return entry, entry.label | json_api.result_fields(completion)
    except (Error, ValueError) as error:
        entry.error = explain(error)
    if is_openai:
        return entry, openai_batch.batch_result(entry.request, model, str(entry.error))
    return entry, entry.label | {"error": entry.error}
