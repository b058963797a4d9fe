"""The prefix cache as clients meet it: by content, apart for each salt, and read ahead."""

import threading

import pytest

from pyllama import Engine
from pyllama.engine.read_ahead import ReadAhead
from pyllama.server import create_app
from tests.chatting import REASONING_TEMPLATE, user
from tests.generating import PATIENCE
from tests.server.serving import on_a_thread, process

TEXT = "xy" * 100


def cached(server, prompt, **fields):
    answer = server.openai.completions.create(
        model="", prompt=prompt, max_tokens=1, extra_body=fields
    )
    return answer.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize(("options", "expected"), [([], 200), (["--cache-ram", 0], 1)])
def test_a_prompt_that_left_the_context_is_found_with_no_name(tiny_paths, options, expected):
    with process("-m", tiny_paths["plain"], "-c", 256, *options) as server:
        assert [cached(server, each) for each in (TEXT, "z" * 200, TEXT)] == [0, 1, expected]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": TEXT, "max_tokens": 1}),
        ("/v1/chat/completions", {"messages": [user(TEXT)], "max_tokens": 1}),
        ("/v1/responses", {"input": TEXT, "max_output_tokens": 1}),
        ("/v1/messages", {"messages": [user(TEXT)], "max_tokens": 1}),
    ],
)
def test_every_protocol_takes_a_salt(tiny, route, body):
    with Engine(tiny, n_threads=1) as engine, on_a_thread(create_app(engine)) as server:
        hits = []
        for salt in ("a", "b", None, "a"):
            server.http.post(route, json=body | {"cache_salt": salt}).raise_for_status()
            hits.append(engine.stats().cache_hits)
        assert hits == [0, 0, 0, 1]
        assert server.http.post(route, json=body | {"cache_salt": [1]}).status_code == 400


def test_the_server_reads_an_answer_again_in_the_pause(tiny_with, monkeypatch):
    finished, decode = threading.Event(), ReadAhead._decode_chunk
    monkeypatch.setattr(ReadAhead, "_decode_chunk", lambda *args: decode(*args) or finished.set())
    model = tiny_with(metadata={"tokenizer.chat_template": REASONING_TEMPLATE})
    grammar = {"grammar": f'root ::= "<think>Hm</think>{TEXT}"'}
    with Engine(model, n_threads=1) as engine, on_a_thread(create_app(engine)) as server:
        chat, messages = server.openai.chat.completions, [user("Why?")]
        reply = chat.create(model="", messages=messages, extra_body=grammar).choices[0].message
        assert (reply.reasoning_content, reply.content) == ("Hm", TEXT)
        assert finished.wait(PATIENCE)
        messages += [{"role": "assistant", "content": reply.content}, user("Go on")]
        usage = chat.create(model="", messages=messages, max_tokens=1).usage
    assert usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens < 25
