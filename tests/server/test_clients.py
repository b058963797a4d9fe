"""Other people's clients, against `pyllama serve` with real models."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pyllama import Context, Model
from tests.chatting import TOOLS, user
from tests.components import require_module
from tests.server.serving import events, openai, process

pydantic = require_module("pydantic")
types = require_module("openai.types.chat")

ASK = {"model": "any", "messages": [user("What is the capital of France?")], "temperature": 0}

# The openai package calls its own method for /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")


class Country(pydantic.BaseModel):
    capital: str


@pytest.fixture(scope="module")
def server(f16_path, minilm_path, reranker_path):
    models = ["-m", f16_path, "--embedder", minilm_path, "--reranker", reranker_path]
    with process(*models, "--name", "smol", "--api-key", "s3cret", key="s3cret") as server:
        yield server


def test_a_chat_is_the_same_whole_streamed_and_async(server):
    request = ASK | {"max_completion_tokens": 8, "logprobs": True, "top_logprobs": 2}
    raw = server.http.post("/v1/chat/completions", json=request).json()
    whole = types.ChatCompletion.model_validate(raw, strict=True)
    [choice] = whole.choices
    assert "Paris" in choice.message.content and whole.model == "smol"

    usage = {"stream_options": {"include_usage": True}}
    lines = server.http.post("/v1/chat/completions", json=request | usage | {"stream": True})
    *chunks, done = events(lines.iter_lines())
    assert chunks[0]["choices"][0]["delta"] == {"role": "assistant"}
    _, *chunks, last = [types.ChatCompletionChunk.model_validate(each) for each in chunks]
    assert (done, last.choices) == ("[DONE]", [])
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1
    for [piece] in (each.choices for each in chunks[:-1]):
        assert "".join(each.token for each in piece.logprobs.content) == piece.delta.content

    async def streamed():
        async with (
            openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="s3cret") as client,
            client.chat.completions.stream(**request) as stream,
        ):
            async for _ in stream:
                pass
            return stream.current_completion_snapshot.choices[0]

    again = asyncio.run(streamed())
    assert again.message.content == choice.message.content
    assert [(each.token, len(each.top_logprobs)) for each in again.logprobs.content] == [
        (each.token, 2) for each in choice.logprobs.content
    ]


def test_parse_gives_the_class(server):
    reply = server.openai.chat.completions.parse(**ASK, response_format=Country, max_tokens=40)
    assert "Paris" in reply.choices[0].message.parsed.capital


def test_a_streamed_call_is_put_together(server):
    request = ASK | {"tools": TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": False}
    with server.openai.chat.completions.stream(**request, max_tokens=60) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "lights")
    assert json.loads(call.function.arguments).keys() == {"on"}
    result = {"role": "tool", "tool_call_id": call.id, "content": "Done."}
    history = {"messages": [*ASK["messages"], choice.message, result], "tool_choice": "none"}
    reply = server.openai.chat.completions.create(**request | history, max_tokens=2)
    assert reply.choices[0].message.content


@pytest.mark.slow
def test_a_langchain_tool_loop(server):
    chat = require_module("langchain_openai").ChatOpenAI(
        base_url=f"{server.url}/v1", api_key="s3cret", temperature=0, max_tokens=60
    )

    @require_module("langchain_core.tools").tool
    def lights(on: bool) -> str:
        """Switch the lights."""
        return "The lights are now blue."

    messages = [("user", "Switch the lights on, and say what colour they are.")]
    reply = chat.bind_tools([lights], tool_choice="any", parallel_tool_calls=False).invoke(messages)
    messages += [reply, *map(lights.invoke, reply.tool_calls)]
    answer = chat.bind_tools([lights], tool_choice="none").stream(messages, max_tokens=24)
    assert messages[-1].content == "The lights are now blue."
    assert "".join(chunk.content for chunk in answer)


def test_completions_of_text_ids_and_lists_equal_transformers(server, reference):
    cases = reference["continuations"][:2]
    prompts = [cases[0]["prompt"], cases[1]["tokens"]]
    reply = server.openai.completions.create(model="", prompt=prompts, n=2, temperature=0)
    assert [each.text for each in reply.choices] == [c["greedy_text"] for c in cases for _ in "12"]
    assert reply.usage.prompt_tokens == sum(len(case["tokens"]) for case in cases)
    assert reply.usage.completion_tokens == 4 * 16


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt(server, reference, stream):
    case = reference["continuations"][0]
    request = {"prompt": [*case["tokens"], case["top5"][1]], "max_tokens": 0, "logprobs": 1}
    reply = server.openai.completions.create(model="", echo=True, stream=stream, **request)
    [choice] = next(iter(reply)).choices if stream else reply.choices
    found = choice.logprobs
    assert choice.text == "".join(found.tokens) == case["prompt"] + " the"
    assert (found.token_logprobs[0], found.text_offset[-1]) == (None, len(case["prompt"]))
    wanted = dict(zip([" Paris", " the"], case["top5_logprob"], strict=False))
    assert found.top_logprobs[-1] == pytest.approx(wanted, abs=0.02)


def test_an_echo_ends_with_the_generated_token_even_if_that_ends_the_text(server):
    request = {"prompt": "One two", "max_tokens": 1, "logprobs": 1, "logit_bias": {"2": 100}}
    [choice] = server.openai.completions.create(model="", echo=True, **request).choices
    assert (choice.text, choice.logprobs.tokens) == ("One two", ["One", " two", "<|im_end|>"])


def test_embeddings_equal_transformers_in_both_encodings(server, minilm_reference):
    cases = minilm_reference["embeddings"]
    texts, wanted = [case["text"] for case in cases], [case["vector"] for case in cases]
    for encoding in ({}, {"encoding_format": "float"}):  # the package asks for base64 by default
        reply = server.openai.embeddings.create(model="", input=texts, **encoding)
        np.testing.assert_allclose([each.embedding for each in reply.data], wanted, atol=2e-3)
        assert reply.usage.prompt_tokens == sum(len(case["tokens"]) for case in cases)


@pytest.mark.slow
def test_langchains_embeddings_work_with_the_option_that_the_refusal_names(
    server, minilm_reference
):
    embeddings = require_module("langchain_openai").OpenAIEmbeddings(
        base_url=f"{server.url}/v1", api_key="s3cret", check_embedding_ctx_length=False
    )
    case = minilm_reference["embeddings"][0]
    np.testing.assert_allclose(embeddings.embed_query(case["text"]), case["vector"], atol=2e-3)


def test_reranking_gives_the_best_first(server, reranker_path):
    texts = ["a", "bb", "ccc"]
    scores = Context(Model(reranker_path), embeddings=True, pooling="rank").rank("q", texts)
    request = {"query": "q", "documents": ["a", {"text": "bb"}, "ccc"], "top_n": 2}
    reply = server.http.post("/v1/rerank", json=request | {"return_documents": True}).json()
    assert reply["results"] == [
        {"index": n, "relevance_score": pytest.approx(scores[n]), "document": {"text": texts[n]}}
        for n in scores.argsort()[:0:-1]
    ]


def test_the_models_are_listed(server):
    assert [each.id for each in server.openai.models.list()] == ["smol", "minilm", "reranker"]
    assert server.openai.models.retrieve("smol").id == "smol"


def test_the_key_guards_all_but_health(server):
    for authorization in ("", "Bearer", "Bearer s3cre", "Basic s3cret", "Bearer é".encode()):
        headers = {"Authorization": authorization}
        assert server.http.get("/health", headers=headers).status_code == 200
        for path in ("/v1/models", "/metrics", "/openapi.json", "/health/x", "/v1/models/health"):
            assert server.http.get(path, headers=headers).status_code == 401
    with pytest.raises(openai.AuthenticationError, match="API key") as caught:
        server.openai.with_options(api_key="wrong").chat.completions.create(**ASK)
    assert caught.value.code == "invalid_api_key"


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(tiny_paths, reranker_path, tmp_path):
    require_module("schemathesis")
    models = ["-m", tiny_paths["plain"], "--embedder", tiny_paths["encoder"]]
    with process(*models, "--reranker", reranker_path, "-c", 64) as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run"]
        command += [f"{server.url}/openapi.json", "--seed", "1", "--max-examples", "25"]
        command += ["--checks", "not_a_server_error,status_code_conformance", "--phases", "fuzzing"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in "".join(server.log)
