"""Embedding and reranking over HTTP: taking turns, and Cohere's dialect."""

import asyncio
import json
import math
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from pyllama import Context, Embedder, Model
from pyllama.core.context.embeddings import probabilities
from pyllama.embedder.runner import Runner
from tests.components import require_module
from tests.generating import PATIENCE
from tests.models import ENCODER_LENGTH
from tests.server.serving import on_a_thread
from tests.waiting import eventually

create_app = require_module("pyllama.server.app").create_app
cohere = require_module("cohere")

EMBED = "/v1/embeddings"
DOCUMENTS = ["a", "bb", "ccc"]
FRAME = 3  # the tokens before, between and after a query and its document


def ranker_of(path):
    return Context(Model(path), n_threads=1, embeddings=True, pooling="rank")


@pytest.fixture(scope="module")
def server(tiny_of, reranker_path):
    embedder = Embedder(tiny_of("encoder"), n_threads=1)
    with on_a_thread(create_app(embedder=embedder, reranker=ranker_of(reranker_path))) as server:
        yield server


@pytest.fixture
def ranker(reranker_path):
    return ranker_of(reranker_path)


@pytest.fixture
def batches(monkeypatch):
    """Notes the size and the `Abort` of each batch, and holds the batches until `go` is set."""
    seen = SimpleNamespace(sizes=[], aborts=[], go=threading.Event())
    embed = Context.embed

    def held(context, texts, normalize, abort):
        seen.sizes.append(len(texts)), seen.aborts.append(abort)
        assert seen.go.wait(PATIENCE)
        return embed(context, texts, normalize, abort)

    monkeypatch.setattr(Context, "embed", held)
    yield seen
    seen.go.set()


def sigmoid(score):
    return 1 / (1 + math.exp(-score))


def scores_of(reply):
    return [each.relevance_score for each in sorted(reply.results, key=lambda each: each.index)]


def test_one_text_goes_between_the_batches_of_a_large_request(server, batches, monkeypatch):
    submit, submitted = Runner.submit, []
    monkeypatch.setattr(Runner, "submit", lambda *args: submitted.append(submit(*args)))
    with ThreadPoolExecutor() as pool:
        large = pool.submit(server.http.post, EMBED, json={"input": ["ab"] * 320})
        eventually(lambda: batches.sizes)
        small = pool.submit(server.http.post, EMBED, json={"input": "abc"})
        eventually(lambda: len(submitted) == 2)
        batches.go.set()
    tokens = [each.result().json()["usage"]["total_tokens"] for each in (small, large)]
    assert tokens == [4, 320 * 3]  # with BOS
    assert batches.sizes == [32, 1, *[32] * 9]


def test_a_text_that_is_too_long_is_named_before_anything_is_computed(server, batches):
    refused = server.http.post(EMBED, json={"input": ["a"] * 2000 + ["a" * 100]})
    assert refused.json()["error"]["message"].startswith("text 2000 has 101 tokens")
    assert batches.sizes == []


def test_a_client_that_leaves_stops_its_batches(server, batches):
    body = json.dumps({"input": ["ab"] * 320})
    head = f"POST {EMBED} HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        eventually(lambda: batches.aborts)
    eventually(batches.aborts[0].is_set)
    batches.go.set()
    assert server.http.post(EMBED, json={"input": ["ab"] * 400}).status_code == 200
    assert sum(batches.sizes) == 32 + 400


def test_an_embedder_stays_its_owners_and_closing_it_fails_the_health_check(reranker_path):
    with Embedder(Model(reranker_path)) as own, on_a_thread(create_app(reranker=own)) as server:
        request = {"query": "q", "documents": ["a"]}
        [result] = server.http.post("/v1/rerank", json=request).json()["results"]
        assert result["relevance_score"] == pytest.approx(own.rank("q", ["a"])[0])
        own.close()
        assert server.http.post("/v1/rerank", json=request).status_code == 503
        assert server.http.get("/health").status_code == 503


def test_coheres_client_gets_scores_from_0_to_1(server, ranker):
    raw = ranker.rank("q", DOCUMENTS)
    with cohere.ClientV2("any", base_url=server.url) as client:
        reply = client.rerank(model="any", query="q", documents=DOCUMENTS, top_n=2, priority=1)
    assert [(each.index, each.relevance_score) for each in reply.results] == [
        (n, pytest.approx(sigmoid(raw[n]))) for n in raw.argsort()[:0:-1]
    ]
    assert reply.id and reply.meta.tokens.input_tokens == 3 * (FRAME + 1) + 6
    short_path = server.http.post("/rerank", json={"query": "q", "documents": DOCUMENTS}).json()
    assert short_path["results"][0]["relevance_score"] == reply.results[0].relevance_score


def test_a_reranker_that_gives_probabilities_keeps_them():
    scores = np.array([0.25, -1000, 1000], np.float32)
    assert probabilities(SimpleNamespace(architecture="qwen3"), scores)[0] == 0.25
    found = probabilities(SimpleNamespace(architecture="bert"), scores).tolist()
    assert found == [pytest.approx(sigmoid(0.25)), 0, 1]


@pytest.mark.parametrize(
    ("query", "limit", "read_of_query", "read_of_document"),
    [
        ("q", None, 1, ENCODER_LENGTH - FRAME - 1),
        ("q", 4096, 1, ENCODER_LENGTH - FRAME - 1),
        ("q", 5, 1, 5),
        ("qr" * 10**6, None, ENCODER_LENGTH // 2, ENCODER_LENGTH // 2 - FRAME),
    ],
    ids=["default", "large limit", "small limit", "long query"],
)
def test_coheres_client_has_long_texts_cut(
    server, ranker, query, limit, read_of_query, read_of_document
):
    document = "xyz" * 100
    with cohere.ClientV2("any", base_url=server.url) as client:
        reply = client.rerank(
            model="any", query=query, documents=[document], max_tokens_per_doc=limit
        )
    [wanted] = ranker.rank(query[:read_of_query], [document[:read_of_document]])
    assert scores_of(reply) == [pytest.approx(sigmoid(wanted))]
    assert reply.meta.tokens.input_tokens == FRAME + read_of_query + read_of_document


def test_coheres_first_client_ranks_the_fields_of_objects(server, ranker):
    documents = [{"text": "a", "title": "b", "id": "c"}, {"title": "d"}, "e"]
    with cohere.Client("any", base_url=server.url) as client:
        reply = client.rerank(
            query="q",
            documents=documents,
            rank_fields=["title", "text"],
            return_documents=True,
            max_chunks_per_doc=10,
        )
    wanted = ranker.rank("q", ["title: b\ntext: a", "title: d", "e"])
    assert scores_of(reply) == pytest.approx(wanted.tolist())
    [first] = (each.document for each in reply.results if each.index == 0)
    assert (first.text, first.id) == ("a", "c")


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        ("/v1/rerank", {"documents": ["a", "b" * 100]}, "document 1 has 104 tokens, and"),
        ("/v1/rerank", {"documents": ["b" * 100], "max_tokens_per_doc": 99}, '"truncate": true'),
        ("/v2/rerank", {"documents": ["b" * 100], "truncate": False}, "document 0 has"),
        ("/v2/rerank", {"documents": ["a", {"image": "b"}]}, "document 1 has none"),
        ("/v2/rerank", {"documents": [{"text": "a"}], "rank_fields": ["b"]}, "rank_fields"),
        ("/v2/rerank", {"relevant_spans": {"enabled": True}}, "relevant_spans"),
        ("/rerank", {"max_tokens_per_doc": 0}, "max_tokens_per_doc"),
        ("/rerank", {"topN": 1}, "did you mean 'top_n'"),
    ],
)
def test_a_bad_rerank_request_is_told_why(server, path, fields, words):
    refused = server.http.post(path, json={"query": "q", "documents": DOCUMENTS} | fields)
    assert refused.status_code == 400 and words in refused.json()["error"]["message"]


@pytest.mark.parametrize("path", [EMBED, "/v2/rerank"])
def test_each_text_is_tokenized_and_written_by_itself_off_the_loop(server, monkeypatch, path):
    tokenized, written = [], []

    def note(points):
        with pytest.raises(RuntimeError, match="no running event loop"):
            asyncio.get_running_loop()
        points.append(None)

    monkeypatch.setattr(
        "pyllama.core.context.embeddings.cancellation_point", lambda: note(tokenized)
    )
    monkeypatch.setattr("pyllama.protocols.retrieval.cancellation_point", lambda: note(written))
    texts = ["a"] * 50
    request = {"input": texts} if path == EMBED else {"query": "q", "documents": texts}
    assert server.http.post(path, json=request).status_code == 200
    assert min(len(tokenized), len(written)) >= len(texts)
