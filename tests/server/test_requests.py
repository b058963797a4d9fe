"""Each field of a request, and each refusal, on the tiny model."""

import pytest

from pyllama import Context, Engine, Model, Sampling, Session
from tests.chatting import REASONING_TEMPLATE, user
from tests.components import require_module
from tests.pictures import data_url, picture
from tests.server.serving import events, on_a_thread

create_app = require_module("pyllama.server.app").create_app

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
USUAL = {
    CHAT: {"messages": [user("a")], "max_tokens": 8},
    TEXT: {"prompt": "a", "max_tokens": 8},
    "/v1/embeddings": {"input": "a"},
}


@pytest.fixture(scope="module")
def server(tiny, tiny_of):
    embedder = Context(tiny_of("encoder"), n_threads=1, embeddings=True)
    with Engine(tiny, 256, n_threads=1) as engine:
        app = create_app(engine, embedder=embedder, max_body_bytes=100_000)
        with on_a_thread(app) as server:
            yield server


def post(server, path, **fields):
    return server.http.post(path, json=USUAL[path] | fields)


def texts(server, **fields):
    return [choice["text"] for choice in post(server, TEXT, **fields).json()["choices"]]


def alone(model, count=8, **settings):
    with Session(model, 256, n_threads=1) as session:
        session.advance("a")
        return session.complete(count, Sampling(**settings)).result().text


def test_choices_differ_and_a_seed_repeats_them(server, tiny):
    assert texts(server, seed=5, n=3) == [alone(tiny, seed=seed) for seed in (5, 6, 7)]
    assert texts(server, seed=-1) != texts(server, seed=-1)


def test_llama_cpps_fields_and_its_minus_one(server, tiny):
    theirs = {"top_k": -1, "repeat_last_n": -1, "repeat_penalty": 2, "dynatemp_range": 0.3}
    ours = {"top_k": 0, "penalty_last_n": 256, "repeat_penalty": 2, "temperature_range": 0.3}
    found = texts(server, seed=1, max_tokens=None, n_predict=100.0, **theirs)
    assert found == [alone(tiny, 100, seed=1, **ours)]
    assert post(server, TEXT, max_tokens=-1, ignore_eos=True).json()["usage"]["total_tokens"] == 256


@pytest.mark.parametrize(
    "bias", [{"120": 100}, [[120, 100]], {"x": 100}, [["x", 99], [121, False]]]
)
def test_a_bias_in_each_spelling(server, bias):
    assert texts(server, logit_bias=bias) == ["x" * 8]


def test_a_stop_a_suffix_and_streamed_choices(server):
    assert texts(server, grammar='root ::= "one, two"', stop=", ") == ["one"]
    assert post(server, TEXT, suffix="b").json()["usage"]["prompt_tokens"] == 6
    fields, joined = {"prompt": ["a", "b"], "n": 2, "seed": 1, "echo": True}, [""] * 4
    *chunks, _ = events(post(server, TEXT, stream=True, **fields).iter_lines())
    for [choice] in (chunk["choices"] for chunk in chunks):
        joined[choice["index"]] += choice["text"]
    assert joined == texts(server, **fields)
    assert [text[0] for text in joined] == list("aabb")


def test_a_response_format_of_text_keeps_the_default_grammar(tiny):
    defaults = Sampling(grammar='root ::= "yes"')
    with (
        Engine(tiny, n_threads=1) as engine,
        on_a_thread(create_app(engine, sampling=defaults)) as server,
    ):
        [choice] = post(server, CHAT, response_format={"type": "text"}).json()["choices"]
    assert choice["message"]["content"] == "yes"


def test_the_default_sampling_is_the_models_own(tiny_with, tiny):
    model = tiny_with(metadata={"general.sampling.temp": 0.0})
    with Engine(model, n_threads=1) as engine, on_a_thread(create_app(engine)) as server:
        assert texts(server, max_tokens=40) == [alone(tiny, 40, temperature=0)]


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_openais_penalties_are_passed_on(server, tiny, penalty):
    found = texts(server, max_tokens=100, temperature=0, **{penalty: 2})
    assert found == [alone(tiny, 100, temperature=0, **{penalty: 2})]
    assert found != [alone(tiny, 100, temperature=0)]


def test_harmless_fields_are_accepted(server):
    fields = {"user": "u", "store": True, "tools": [], "stop": None, "reasoning_effort": "none"}
    fields |= {"chat_template_kwargs": {"enable_thinking": False}}
    assert post(server, CHAT, **fields).status_code == 200


def test_reasoning_and_template_variables(tiny_with):
    model = tiny_with(metadata={"tokenizer.chat_template": REASONING_TEMPLATE})
    with Engine(model, n_threads=1) as engine, on_a_thread(create_app(engine)) as server:
        fields = {"grammar": 'root ::= "<think>Hm</think>Yes"', "max_tokens": 40}
        whole = post(server, CHAT, **fields).json()
        *chunks, _ = events(post(server, CHAT, stream=True, **fields).iter_lines())
        off = post(server, CHAT, chat_template_kwargs={"enable_thinking": False}).json()
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    for key, text in {"reasoning_content": "Hm", "content": "Yes"}.items():
        assert whole["choices"][0]["message"][key] == text
        assert "".join(delta.get(key, "") for delta in deltas) == text
    assert off["usage"]["prompt_tokens"] > whole["usage"]["prompt_tokens"]


def test_a_picture_is_seen_and_a_url_is_not_opened(vision_paths):
    def about(url):
        return [user([{"type": "image_url", "image_url": {"url": url, "detail": "auto"}}])]

    path, projector = vision_paths["idefics3"]
    with Engine(Model(path, mmproj=projector), n_threads=1) as engine:
        messages = about(data_url(picture(1)))
        with on_a_thread(create_app(engine)) as server:
            reply = post(server, CHAT, messages=messages, temperature=0).json()
            assert post(server, CHAT, messages=about(f"{server.url}/health")).status_code == 400
        wanted = engine.chat(messages, max_tokens=8).result()
    assert reply["choices"][0]["message"] == wanted.message


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (CHAT, {"messages": [user("a" * 300)]}, "context_length_exceeded"),
        (TEXT, {"prompt": ["a", "a" * 300]}, "context_length_exceeded"),
        ("/v1/embeddings", {"input": "a" * 300}, "context_length_exceeded"),
        (CHAT, {"maxTokens": 1}, "unsupported_parameter"),
        (CHAT, {"guided_json": {"const": 1}}, "unsupported_parameter"),
        (CHAT, {"lora": [{"id": 0, "scale": 1}]}, "--lora"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"messages": [{"role": "wizard", "content": "a"}]}, "wizard"),
        (CHAT, {"max_completion_tokens": 9}, "differs"),
        (CHAT, {"max_tokens": True}, "max_tokens"),
        (CHAT, {"top_logprobs": 1}, "needs"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"grammar": "root ::= ("}, "grammar"),
        (CHAT, {"chat_template_kwargs": {"colour": 1}}, "colour"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "no schema"),
        (CHAT, {"n": 129}, "128"),
        (TEXT, {"prompt": ["a"] * 65, "n": 2}, "limit of 64"),
        (TEXT, {"prompt": [10**6]}, "token id"),
        (TEXT, {"prompt": []}, "empty"),
        (TEXT, {"logit_bias": {"99999": 1}}, "99999"),
        (TEXT, {"best_of": 2}, "best_of"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "limit of 2048"),
        ("/v1/embeddings", {"dimensions": 3}, "only be 64"),
        ("/v1/embeddings", {"input": [1, 2]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": ["a", [1, 2]]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": []}, "not empty"),
        (TEXT, {"prompt": [1.0] * 200}, "integers"),
        (TEXT, {"prompt": [1, [2]]}, "integers"),
        (TEXT, {"prompt": [True]}, "integers"),
        (TEXT, {"prompt": 1}, "integers"),
        (TEXT, {"stop": ["a", 1]}, "valid string"),
        (TEXT, {"logit_bias": 0}, "pairs"),
        (TEXT, {"logit_bias": [[1, 2, 3]]}, "pairs"),
        (TEXT, {"logit_bias": {"1": "a"}}, "must be a number"),
    ],
)
def test_a_bad_request_is_a_400_before_any_stream(server, path, fields, words):
    stream = {"stream": True} if path in (CHAT, TEXT) else {}
    response = post(server, path, **fields | stream)
    assert response.status_code == 400
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert words in response.text


def test_nan_is_refused_as_not_finite(server):
    body, headers = b'{"prompt": "a", "top_p": NaN}', {"Content-Type": "application/json"}
    assert "finite" in server.http.post(TEXT, content=body, headers=headers).text


def test_what_is_no_request(server):
    def status(content, path=TEXT, kind="application/json"):
        response = server.http.post(path, content=content, headers={"Content-Type": kind})
        assert response.json()["error"]["message"]
        return response.status_code

    broken = [b"", b"{", b"[]", b"\xff", b"[" * 90_000, rb'{"prompt": "\ud800"}', rb'{"\ud800": 1}']
    assert {status(body) for body in [*broken, b'{"prompt": "a", "top_p": NaN}']} == {400}
    assert status(b'{"prompt": "a"}', kind="text/plain") == 400  # any web page may send that
    assert status(b" " * 100_001) == status(iter([b" " * 60_000] * 2)) == 413
    assert status(b"{}", "/v1/other") == 404
    assert status(b'{"query": "a", "documents": ["b"]}', "/v1/rerank") == 404
    assert status(b"{}", "/health") == 405


def test_what_cannot_be_served_is_refused(tiny, tiny_of):
    with pytest.raises(ValueError, match="nothing to serve"):
        create_app()
    with pytest.raises(TypeError, match="embedder must be an Embedder"):
        create_app(embedder=tiny)
    encoder = tiny_of("encoder")
    with pytest.raises(ValueError, match="one vector"):
        create_app(embedder=Context(encoder, embeddings=True, pooling="none"))
    with pytest.raises(ValueError, match='pooling="rank"'):
        create_app(reranker=Context(encoder, embeddings=True))
    with pytest.raises(ValueError, match="key is empty"):
        create_app(embedder=Context(encoder, embeddings=True), api_key="")
