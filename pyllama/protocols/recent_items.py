"""The latest output items of `/v1/responses`, for clients that send back only an item's id.

Unless it is told `store: false`, the Vercel AI SDK writes each past reply as {"type":
"item_reference", "id": ...}. An id cannot carry the text itself, because a stream announces it
before the text exists. So this much is remembered, in memory alone. Ids are random, so a client
can find only its own items.
"""

import threading
from collections import OrderedDict

from pyllama.protocols.json_text import Json, json_text, read_json

MAX_BYTES = 32 << 20


class RecentItems:
    """Forgets the items that have gone unused for the longest. Any thread may use it."""

    def __init__(self) -> None:
        self._texts = OrderedDict[str, str]()
        self._size = 0
        self._lock = threading.Lock()

    def add(self, item: Json) -> None:
        text = json_text(item)
        with self._lock:
            self._size += len(text) - len(self._texts.get(item["id"], ""))
            self._texts[item["id"]] = text
            while self._size > MAX_BYTES:
                self._size -= len(self._texts.popitem(last=False)[1])

    def get(self, id_: str) -> Json | None:
        with self._lock:
            if (text := self._texts.get(id_)) is None:
                return None
            self._texts.move_to_end(id_)
        item: Json = read_json(text)
        return item
