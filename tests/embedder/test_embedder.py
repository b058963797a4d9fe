"""An `Embedder` answers as a `Context` does, from any thread, and ends cleanly."""

import asyncio
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pyllama import (
    Abort,
    AbortedError,
    BusyError,
    ClosedError,
    Context,
    ContextFullError,
    Embedder,
    Model,
)
from pyllama.core.context.embeddings import EmbeddingTokenizer
from tests.components import require_module
from tests.core.support import run_python
from tests.generating import PATIENCE
from tests.interrupts import each_interrupt

TEXTS = [f"{n} " + "xyz" * (n % 15) for n in range(70)]


def threads():
    return {each for each in threading.enumerate() if each.name == "pyllama-embedder"}


@pytest.mark.parametrize("kind", ["encoder", "plain", "recurrent"])
@pytest.mark.parametrize("texts", [[], TEXTS[:1], [b"a", [1, 2], "c" * 5000], TEXTS], ids=len)
def test_a_call_by_itself_gets_the_very_rows_of_a_context(tiny_of, kind, texts):
    model = tiny_of(kind)
    wanted = Context(model, 256, n_threads=1, embeddings=True).embed(texts, truncate=True)
    with Embedder(model, n_ctx=256, n_threads=1) as embedder:
        model.close()
        found = embedder.embed(texts, truncate=True)
        awaited = asyncio.run(embedder.embed_async(texts, truncate=True))
    np.testing.assert_array_equal(found, wanted, strict=True)
    np.testing.assert_array_equal(awaited, wanted, strict=True)


@pytest.mark.parametrize("documents", [[], ["a", "b" * 500], TEXTS], ids=len)
def test_a_reranker_ranks_with_no_settings(reranker_path, documents):
    model = Model(reranker_path)
    wanted = Context(model, embeddings=True, pooling="rank").rank("q", documents, truncate=True)
    with Embedder(model) as ranker:
        found = ranker.rank("q", documents, truncate=True)
        awaited = asyncio.run(ranker.rank_async("q", documents, truncate=True))
        with pytest.raises(ValueError, match=r"call rank\(\)"):
            ranker.embed(["a"])
    np.testing.assert_array_equal(found, wanted, strict=True)
    np.testing.assert_array_equal(awaited, wanted, strict=True)


def test_threads_and_event_loops_share_a_real_model(minilm_path):
    texts = [f"The ferry number {n} leaves " + "very " * (n % 7) + "late." for n in range(48)]
    model = Model(minilm_path)
    wanted = Context(model, embeddings=True).embed(texts)

    async def gathered(texts):
        return np.concatenate(await asyncio.gather(*(embedder.embed_async([x]) for x in texts)))

    with Embedder(model) as embedder, ThreadPoolExecutor(8) as pool:
        loops = [pool.submit(asyncio.run, gathered(texts[n : n + 12])) for n in (0, 12)]
        rest = list(pool.map(lambda text: embedder.embed([text]), texts[24:]))
        found = np.concatenate([*(each.result() for each in loops), *rest])
    np.testing.assert_allclose(found, wanted, atol=1e-3)


def test_langchains_retrieval_chain_runs_on_it(minilm_path):
    embeddings, runnables, stores = (
        require_module(f"langchain_core.{name}")
        for name in ("embeddings", "runnables", "vectorstores")
    )

    class Wrapper(embeddings.Embeddings):
        def embed_documents(self, texts):
            return embedder.embed(texts).tolist()

        def embed_query(self, text):
            return self.embed_documents([text])[0]

    facts = {"Which birds live there?": "Puffins nest on the cliffs.", "Boat?": "A ferry sails."}
    with Embedder(Model(minilm_path)) as embedder:
        store = stores.InMemoryVectorStore.from_texts(list(facts.values()), Wrapper())
        retriever = store.as_retriever(search_kwargs={"k": 1})
        # LangChain runs the branches of a dict on the threads of a pool.
        branches = {"found": retriever, "question": runnables.RunnablePassthrough()}
        chain = branches | runnables.RunnableLambda(lambda x: x["found"][0].page_content)
        assert chain.invoke("Boat?") == asyncio.run(chain.ainvoke("Boat?")) == facts["Boat?"]
        assert chain.batch(list(facts)) == list(facts.values())


def test_many_texts_are_tokenized_off_the_event_loop(embedder, monkeypatch):
    seen, texts = [], EmbeddingTokenizer.texts

    def noted(tokenizer, *args, **options):
        seen.append(threading.current_thread())
        return texts(tokenizer, *args, **options)

    monkeypatch.setattr(EmbeddingTokenizer, "texts", noted)
    asyncio.run(embedder.embed_async(TEXTS))
    assert seen[0] is not threading.current_thread()


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (["a"], TypeError, "put a single one in a list"),
        ([["a", []]], ValueError, "text 1 is empty"),
        ([["a", "b" * 100]], ContextFullError, "text 1 has 101 tokens"),
        ([["a"], "yes"], TypeError, "normalize"),
        ([["a"], True, True], TypeError, "abort"),
    ],
)
def test_bad_input_is_named_and_leaves_it_usable(embedder, arguments, error, words):
    with pytest.raises(error, match=words):
        embedder.embed(*arguments)
    with pytest.raises(error, match=words):
        asyncio.run(embedder.embed_async(*arguments))
    assert len(embedder.embed(["a"])) == 1


def test_misuse_is_refused(embedder, tiny_of):
    with pytest.raises(ValueError, match="use a reranker"):
        embedder.rank("q", ["a"])
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(embedder)
    with pytest.raises(TypeError, match="model must be"):
        Embedder("model.gguf")
    with pytest.raises(ValueError, match="use an Engine"):
        Embedder(tiny_of(), embeddings=False)
    embedder.close()
    for call in (lambda: embedder.embed([]), lambda: embedder.model, embedder.__enter__):
        with pytest.raises(ClosedError, match="this Embedder"):
            call()


def test_an_abort_stops_a_task_that_waits(embedder, batches):
    async def aborted():
        abort = Abort()
        task = asyncio.create_task(embedder.embed_async(["a"], abort=abort))
        await asyncio.to_thread(batches.running)
        abort.set()
        await task

    with pytest.raises(AbortedError):
        asyncio.run(aborted())


def test_its_own_thread_cannot_wait_for_it_but_can_close_it(embedder, monkeypatch):
    def in_a_finalizer(*args, **options):
        with pytest.raises(BusyError, match="wait for itself"):
            embedder.embed(["a"])
        embedder.close()
        return embed(*args, **options)

    embed = Context.embed
    monkeypatch.setattr(Context, "embed", in_a_finalizer)
    with pytest.raises(ClosedError):
        embedder.embed(["a"])


def test_dropping_it_ends_its_thread(tiny_of):
    before, embedder = threads(), Embedder(tiny_of("encoder"), n_threads=1)
    [thread] = threads() - before
    with pytest.raises(ValueError, match="vocabulary"):  # an error must not keep it in a cycle
        embedder.embed([[10**6]])
    del embedder
    thread.join(PATIENCE)
    assert not thread.is_alive()


def test_a_ctrl_c_anywhere_leaves_it_working(embedder):
    wanted = embedder.embed(["b"] * 9)
    for _ in each_interrupt(lambda: embedder.embed([[1]] * 5)):
        np.testing.assert_allclose(embedder.embed(["b"] * 9), wanted, atol=1e-3)


PRELUDE = """
import atexit, os, sys, threading, warnings, pyllama
model = pyllama.Model(sys.argv[1])
embedder, working = pyllama.Embedder(model, n_threads=2), threading.Event()
def for_ever():
    while True:
        embedder.embed(["abc"] * 100), working.set()
"""
AT_EXIT = """
threading.Thread(target=for_ever, daemon=True).start(), working.wait()
atexit.register(lambda: print(len(embedder.embed(["a"]))))
"""
IN_A_FINALIZER = """
class Application:
    def __del__(self, embedder=embedder, closed=pyllama.ClosedError, write=os.write):
        try:
            embedder.embed(["a"])
        except closed:
            write(1, b"1\\n")
        embedder.close()
application = Application()
"""
FORKED = """
warnings.simplefilter("ignore", DeprecationWarning)
threading.Thread(target=for_ever, daemon=True).start(), working.wait()
if not (child := os.fork()):
    try:
        embedder.embed(["a"])
    except pyllama.ForkError:
        embedder.close()
        os._exit(len(pyllama.Embedder(model, n_threads=2).embed(["a"])) - 1)
    os._exit(9)
assert os.waitpid(child, 0)[1] == 0
print(len(embedder.embed(["a"])))
"""


@pytest.mark.parametrize(
    "script", [AT_EXIT, IN_A_FINALIZER, FORKED], ids=["at exit", "in a finalizer", "forked"]
)
def test_the_process_ends_quietly(tiny_paths, script):
    assert run_python(PRELUDE + script, tiny_paths["encoder"]) == (0, "1\n", "")
