"""An embedder and a reranker that all threads share, while some cancel and others close them."""

import asyncio
import contextlib
from random import Random

import numpy as np

from pyllama import Abort, AbortedError, ClosedError, Context, Embedder, Model
from pyllama.selftest.base import refused
from pyllama.selftest.oracle import expect
from pyllama.selftest.other_models import TEXTS, OtherModels, check_as_alone
from pyllama.testing import operation


class Embedders(OtherModels):
    def __init__(self) -> None:
        super().__init__()
        with Context(self._model, 256, n_threads=1, embeddings=True) as context:
            self._vectors = {text: context.embed([text], normalize=False)[0] for text in TEXTS}
        self._embedder = self._new_embedder(Random(0))
        with Model(self._reranker_path) as reranker:
            self._shared_ranker = Embedder(reranker, n_threads=1, n_seq_max=4, pooling="rank")

    def _new_embedder(self, random: Random) -> Embedder:
        size = random.choice([2, 8])
        return self._with_model(
            lambda model: Embedder(model, n_ctx=256, n_threads=1, n_seq_max=size)
        )

    @operation(weight=2)
    def embed_together(self, random: Random) -> None:
        embedder, normalize = self._embedder, random.random() < 0.5
        texts = random.choices(TEXTS, k=random.choice([1, 1, 2, 11]))
        try:
            if random.random() < 0.3:  # this fails in a batch that others may share
                refused(lambda: embedder.embed([[10**6]]), "a token that is none", ValueError)
            rows = embedder.embed(texts, normalize)
        except ClosedError:
            expect(embedder.closed, True, "after a ClosedError, embedder.closed")
            return
        wanted = np.stack([self._vectors[text] for text in texts])
        scale = np.linalg.norm(wanted, axis=1, keepdims=True) if normalize else 1
        check_as_alone(rows, wanted / scale, "an Embedder")

    @operation(weight=1)
    def rank_together(self, random: Random) -> None:
        lists = [random.choices(TEXTS, k=random.randrange(6)) for _ in range(4)]

        async def rank_and_cancel() -> None:
            abort, rank = Abort(), self._shared_ranker.rank_async
            tasks = [asyncio.create_task(rank("a", each)) for each in lists[:-1]]
            tasks.append(asyncio.create_task(rank("a", lists[-1], abort)))
            await asyncio.sleep(0)  # each task queues its documents
            tasks[0].cancel()
            abort.set()
            await asyncio.wait(tasks)
            for task, documents in zip(tasks, lists, strict=True):
                may_fail = (asyncio.CancelledError, AbortedError) if task not in tasks[1:-1] else ()
                with contextlib.suppress(*may_fail):
                    check_as_alone(task.result(), [self._ranks[x] for x in documents], "ranking")

        asyncio.run(rank_and_cancel())

    @operation(weight=0.2)
    def close_embedder(self, random: Random) -> None:
        old, self._embedder = self._embedder, self._new_embedder(random)
        if random.random() < 0.7:  # Otherwise it is only dropped, perhaps with calls under way.
            old.close()
            refused(lambda: old.embed(["a"]), "a closed embedder", ClosedError)
