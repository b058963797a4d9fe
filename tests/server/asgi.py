"""Calling the application as an ASGI server does, in this process and with no socket."""

import asyncio
import json
from collections import deque

_ANSWER_FIELDS = {"content", "text", "delta", "embedding", "relevance_score", "tokens"}


class Connection:
    """One request. Its `receive` and `send` really yield, and hold the application to ASGI."""

    def __init__(self, path, fields=None, leaves_after=None):
        """The client leaves once it has been sent `leaves_after` messages."""
        body = json.dumps(fields).encode() if fields else b""
        self.path, self.status, self.body = path, None, b""
        self.is_complete = self.has_returned = False
        self.faults = []  # kept and not raised, since the application would catch them
        self.scope = {
            "type": "http",
            "method": "POST" if fields else "GET",
            "path": path,
            "query_string": b"",
            "headers": [
                (b"content-type", b"application/json"),
                (b"content-length", b"%d" % len(body)),
            ],
        }
        self._unsent, self._ended = deque([body[:10], body[10:]]), asyncio.Event()
        self._messages, self._leaves_after = 0, leaves_after

    async def call(self, app):
        try:
            await app(self.scope, self._receive, self._send)
        finally:
            self.has_returned = True
        return self

    def leave(self):
        self._ended.set()

    def answer(self):
        """The strings and numbers that the model gave, without the ids and times around them."""
        assert self.status == 200 and self.is_complete, (self.status, self.body)
        found = []

        def note(fields):
            for value in map(fields.get, sorted(_ANSWER_FIELDS & fields.keys())):
                values = value if isinstance(value, list) else [value]
                found.extend(each for each in values if each and not isinstance(each, dict))
            return fields

        for line in self.body.splitlines():
            if (data := line.removeprefix(b"data: ")).startswith(b"{"):
                json.loads(data, object_hook=note)
        return found

    async def _receive(self):
        await asyncio.sleep(0)
        if self._unsent and not self._ended.is_set():
            body = self._unsent.popleft()
            return {"type": "http.request", "body": body, "more_body": bool(self._unsent)}
        await self._ended.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message):
        is_start = message["type"] == "http.response.start"
        if self.has_returned:
            self.faults.append(f"{message['type']} came after the application had returned")
        elif self.is_complete or is_start != (self.status is None):
            self.faults.append(f"{message['type']} came out of order")
        if is_start:
            self.status = message["status"]
        else:
            self.body += message["body"]
            self.is_complete = not message.get("more_body")
        self._messages += 1
        if self.is_complete or self._messages == self._leaves_after:
            self._ended.set()
        await asyncio.sleep(0)
