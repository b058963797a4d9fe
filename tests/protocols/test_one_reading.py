"""A body means the same over HTTP as in a batch file."""

import dataclasses
import json
import subprocess
import sys

import pytest

from pyllama import ContextFullError, Engine, Sampling
from pyllama.chat.options import Chat, ChatOptions
from pyllama.cli.batch_file import Entry
from pyllama.cli.batch_run import results_in_order
from pyllama.protocols import plain
from pyllama.protocols.exchange import Service
from pyllama.protocols.openai_chat import ChatBody
from pyllama.stores import MemoryStore
from tests.chatting import TOOLS, user
from tests.components import require_module
from tests.server.serving import on_a_thread

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = {"messages": [user("Hi")], "max_tokens": 5, "seed": 1}
HELLO = {"prompt": "Hello", "max_tokens": 5, "seed": 1}


@pytest.fixture(scope="module")
def engine(tiny_of):
    store = MemoryStore(2**24)
    with tiny_of() as model, Engine(model, n_ctx=256, n_threads=1, store=store) as engine:
        yield engine


@pytest.fixture(scope="module")
def http(engine):
    with on_a_thread(require_module("pyllama.server.app").create_app(engine)) as server:
        yield server.http


def in_a_batch(engine, url, body):
    line = Entry({"line": 1}, {"custom_id": "a", "url": url, "body": body})
    [(_, record)] = results_in_order(Service(engine), [line])
    return record


@pytest.mark.parametrize(
    ("url", "body"),
    [
        (CHAT, HI | {"prompt_cache_key": "k", "service_tier": "auto", "store": True}),
        (CHAT, HI | {"n": 3, "top_k": -1, "repeat_last_n": -1, "repetition_penalty": 1.5}),
        (
            CHAT,
            HI
            | {
                "penalize_prompt": False,
                "penalty_last_n": 2,
                "repeat_penalty": 1.5,
                "template_variables": {},
            },
        ),
        (CHAT, HI | {"reasoning_effort": "none", "logit_bias": [["B", 100]], "stop": "C"}),
        (COMPLETIONS, HELLO | {"prompt": ["a", [66, "c"]], "echo": True, "n": 2}),
        (COMPLETIONS, HELLO | {"max_input_tokens": 3}),
    ],
)
def test_a_body_gets_the_same_answer(engine, http, url, body):
    served = http.post(url, json=body).raise_for_status().json()
    batched = in_a_batch(engine, url, body)["response"]["body"]
    assert served["choices"] == batched["choices"]
    assert served["usage"]["total_tokens"] == batched["usage"]["total_tokens"]


def test_so_does_a_body_of_the_newer_protocols(engine, http):
    def both(url, body):
        return http.post(url, json=body).json(), in_a_batch(engine, url, body)["response"]["body"]

    served, batched = both("/v1/messages", HI)
    assert served["content"] == batched["content"]
    served, batched = both("/v1/responses", {"input": "Hi", "max_output_tokens": 5, "seed": 1})
    assert served["output"][0]["content"] == batched["output"][0]["content"]


@pytest.mark.parametrize(
    "fields",
    [{"temprature": 1}, {"top_p": 2}, {"top_logprobs": 1}, {"n": 0}, {"max_input_tokens": 3}],
)
def test_a_bad_body_gets_the_same_error(engine, http, fields):
    served = http.post(CHAT, json=HI | fields)
    assert served.status_code == 400
    batched = in_a_batch(engine, CHAT, HI | fields)
    assert served.json()["error"]["message"] == batched["error"]["message"]


def test_each_way_in_gives_advice_that_its_user_can_follow(engine, http):
    long = {"messages": [user("x" * 300)]}
    with pytest.raises(ContextFullError) as raised:
        engine.chat(**long)
    problem = raised.value.problem
    assert str(raised.value) == f"{problem}; shorten it, pass drop_oldest=True, or raise n_ctx"
    served = http.post(CHAT, json=long).json()["error"]["message"]
    assert served == f'{problem}; shorten it, or add "drop_oldest": true'
    batched = in_a_batch(engine, CHAT, long)["error"]["message"]
    assert batched == f'{problem}; shorten it, add "drop_oldest": true, or raise --context-size'


def test_both_formats_make_the_same_request(engine):
    service = Service(engine, sampling={"top_k": 7}, max_tokens=9, stop=["x"])
    fields = {"messages": [user("Hi")], "temperature": 0.5, "template_variables": {"a": 1}}
    [request] = ChatBody.read(json.dumps(fields).encode()).translate(service).requests
    assert request == plain.read_request(fields, service)
    assert request.sampling == Sampling(temperature=0.5, top_k=7)
    assert (request.max_tokens, request.stop) == (9, ("x",))


def test_a_requests_constraint_replaces_the_default_one(engine):
    service = Service(engine, sampling={"grammar": 'root ::= "a"'})
    chat = {"messages": [user("Hi")]}
    assert plain.read_request(chat, service).sampling.grammar == 'root ::= "a"'
    for own in ({"json_schema": {"const": 1}}, {"response_format": {"const": 1}}, {"tools": TOOLS}):
        assert plain.read_request(chat | own, service).sampling.grammar is None


def test_the_type_of_the_chat_options_lists_them_all():
    options = {field.name: field.type for field in dataclasses.fields(Chat) if field.kw_only}
    assert options == ChatOptions.__annotations__


def test_a_plain_batch_does_not_import_pydantic():
    script = "import sys, pyllama.cli.batch_run; assert 'pydantic' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_no_request_brings_its_own_template(engine, http):
    body = HI | {"template": "{% for m in messages %}{{ m.content }}{% endfor %}"}
    with pytest.raises(TypeError, match="template"):  # as a batch line, or to Ray's handles
        plain.read_request(body, Service(engine))
    usual, given = (http.post(CHAT, json=each) for each in (HI, body))
    prompts = [each.json().get("usage", {}).get("prompt_tokens") for each in (usual, given)]
    assert prompts[0] and prompts[1] in (prompts[0], None)  # it is ignored or refused
