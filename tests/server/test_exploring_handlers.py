"""Requests that are cancelled, left by their client or cut off by a shutdown, at every point."""

import asyncio
import functools
import logging
import re
from collections import Counter

import pytest

from pyllama import Embedder, Engine, Model
from pyllama.testing import ExplorationFailure
from tests.chatting import user
from tests.components import require_module
from tests.server.asgi import Connection
from tests.testing.defences import take_out
from tests.testing.exploring import SlowWork, cancel_everywhere, interleave, settled

application = require_module("pyllama.server.app")
body_reader = require_module("pyllama.server.body_reader")
middleware = require_module("pyllama.server.middleware")

LENGTH = 3
ASK = {"model": "any", "messages": [user("a")], "max_tokens": LENGTH}
GENERATING = {
    "text": ("/v1/completions", {"prompt": "abc", "max_tokens": LENGTH}),
    "chat": ("/v1/chat/completions", ASK),
    "messages": ("/v1/messages", ASK),
    "responses": ("/v1/responses", {"input": "a", "max_output_tokens": LENGTH}),
}
REQUESTS = {
    **GENERATING,
    **{f"{name}_stream": (it[0], it[1] | {"stream": True}) for name, it in GENERATING.items()},
    "embeddings": ("/v1/embeddings", {"input": ["ab", "c"]}),
    "rerank": ("/v1/rerank", {"query": "q", "documents": ["ab", "c"]}),
    "tokenize": ("/tokenize", {"content": "abc"}),
    "health": ("/health", None),
}


class Server:
    """An application for one run, with the one model that its kind of request needs."""

    def __init__(self, name, model, log, max_requests):
        self.name, self.work, self.connections = name, SlowWork(), []
        self._log, self._max_requests = log, max_requests
        log.clear()
        if role := {"embeddings": "embedder", "rerank": "reranker"}.get(name):
            self.source = Embedder(model, n_ctx=256, n_threads=1)
            served = {role: self.source}
        else:
            self.source = Engine(model, 256, n_threads=1)
            served = {"engine": self.source, "sampling": self.work.sampling()}
        if name == "health":  # Only after a fault does the check ask anything of the engine.
            self.source._runner.fault = RuntimeError()
        self.app = application.create_app(**served, max_requests=max_requests)
        [limits] = [it for it in self.app.user_middleware if it.cls is middleware.LimitRequests]
        limits.cls = self._keep_limits

    def _keep_limits(self, *arguments, **named):
        self._limits = middleware.LimitRequests(*arguments, **named)
        return self._limits

    def connect(self, **options):
        self.connections.append(connection := Connection(*REQUESTS[self.name], **options))
        return connection

    async def answer(self):
        return (await self.connect().call(self.app)).answer()

    def shut_down(self):
        """As `pyllama serve` does when the time for open requests is over."""
        self.app.state.shutdown.refuse_unanswered()
        self.closing = asyncio.create_task(self.source.aclose())

    async def assert_at_rest_and_close(self):
        await settled()
        assert not [fault for each in self.connections for fault in each.faults]
        assert not [each for each in self.connections if "pyllama.record" in each.scope]
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert self._limits._free_places == self._max_requests
        assert not [it for it in self._limits._bodies._classes.values() if it._held or it._waiting]
        assert not [lane for lane in self.app.state.preparer._lanes if lane.workers._jobs]
        assert not self.app.state.shutdown._unanswered

        served = Counter((each.path, str(each.status or 499)) for each in self.connections)
        assert not [each for each in self._log.records if each.levelno >= logging.ERROR]
        lines = [each.getMessage() for each in self._log.records if each.name == "pyllama.access"]
        assert Counter(tuple(line.split()[2:4]) for line in lines) == served, "a line is wrong"
        broken = [each for each in self.connections if each.status == 499 or not each.is_complete]
        assert sum("error=client_left" in line for line in lines) <= len(broken)
        assert sum(" error=" in line for line in lines) >= len(broken)

        metrics = (await Connection("/metrics").call(self.app)).body.decode()
        counts = re.findall(r'_seconds_count\{route="(.*)",status="(.*)"\} (.*)', metrics)
        assert {(route, status): float(count) for route, status, count in counts} == served
        assert not re.search(r"^pyllama_requests_\w+ [^0]", metrics, re.M)
        self.source.close()


@pytest.fixture
def serving(name, tiny, reranker_path, monkeypatch, caplog):
    """Makes a run's server. Its `right` is the answer to a request that nothing disturbs."""
    caplog.set_level(logging.DEBUG, "pyllama.access")
    # Every body counts as large, and waits until no other is held.
    monkeypatch.setattr(body_reader, "SMALL_BODY_BYTES", 4)
    monkeypatch.setattr(body_reader, "_MEMORY_PER_CLASS", 0)
    # The explorer lets any shorter time pass early, and these clients never stall.
    for module in body_reader, middleware:
        monkeypatch.setattr(module, "CLIENT_TIMEOUT", 90)

    async def serving(max_requests=1):
        return Server(name, model, caplog, max_requests)

    async def undisturbed():
        with (server := await serving()).source:
            return await server.answer()

    with Model(reranker_path) if name == "rerank" else tiny.share() as model:
        right = asyncio.run(undisturbed())
        assert right or name == "health"
        serving.right = pytest.approx(right, abs=1e-3)
        yield serving


def cancel_a_request(serving, **options):
    async def call(server):
        await server.connect(**options).call(server.app)

    cancel_everywhere(serving, call, functools.partial(serves_the_next, serving.right))


async def serves_the_next(right, server):
    steps = server.work.steps
    assert await server.answer() == right
    await server.assert_at_rest_and_close()
    assert server.work.steps <= steps + 1 + LENGTH, "it went on generating"


class Trigger(asyncio.Future):
    """Calls `action` at the very point where the task that awaits it is cancelled."""

    def __init__(self, action):
        super().__init__()
        self._action = action

    def cancel(self, msg=None):
        self._action()
        return super().cancel(msg)


def disturb_a_request(serving, disturb, check):
    """Like `cancel_a_request`, but the request goes on, and `disturb(server)` is called instead."""

    async def call(server):
        trigger = Trigger(lambda: disturb(server))
        server.answering = asyncio.create_task(server.connect().call(server.app))
        server.answering.add_done_callback(lambda _: trigger.done() or trigger.set_result(None))
        await trigger

    async def check_after_the_end(server):
        await server.answering
        await check(server)

    cancel_everywhere(serving, call, check_after_the_end)


def named(quick, slow=()):
    marked = [pytest.param(name, marks=pytest.mark.slow) for name in slow if name not in quick]
    return pytest.mark.parametrize("name", [*quick, *marked])


@named(["chat_stream", "text", "embeddings", "health"], slow=REQUESTS)
def test_a_cancelled_request_leaves_nothing_behind(serving):
    cancel_a_request(serving)


@named(["text_stream"])
def test_nor_does_one_that_is_cancelled_after_its_client_left(serving):
    cancel_a_request(serving, leaves_after=2)


@named(["text"])
def test_a_body_that_kept_its_room_would_be_found(serving, monkeypatch):
    released_unless_cancelled = "except Exception:\n        raise\n    else:"
    take_out(monkeypatch, body_reader._SizeClass, "holding", "finally:", released_unless_cancelled)
    with pytest.raises(ExplorationFailure, match="deadlock"):
        cancel_a_request(serving)


@named(["text_stream"], slow=["chat", "embeddings"])
def test_a_client_that_leaves(serving):
    check = functools.partial(serves_the_next, serving.right)
    disturb_a_request(serving, lambda server: server.connections[0].leave(), check)


@named(["text_stream"], slow=["chat", "embeddings"])
def test_a_shutdown_answers_or_refuses_each_request(serving):
    async def check(server):
        [connection] = server.connections
        assert connection.is_complete and connection.status in (200, 503)
        assert b"shutting_down" in connection.body or connection.answer() == serving.right
        await server.assert_at_rest_and_close()

    disturb_a_request(serving, Server.shut_down, check)


@named([], slow=["text_stream", "embeddings"])
def test_two_requests_of_which_one_is_left(serving):
    async def setup():
        (server := await serving(max_requests=2)).connect()
        return server

    async def stay(server):
        assert await server.answer() == serving.right

    async def ask(server):
        await server.connections[0].call(server.app)

    async def leave(server):
        server.connections[0].leave()

    interleave(setup, ask, stay, leave, check=Server.assert_at_rest_and_close, runs=15)
