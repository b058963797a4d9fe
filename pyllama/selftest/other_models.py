"""Pictures, adapters, ranking and T5.

The oracle does not compute these models. So each answer is compared with the one that the model
gave during set-up, when no other thread was running.
"""

import itertools
from collections.abc import Callable
from pathlib import Path
from random import Random

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pyllama import Adapter, Context, Engine, Image, Model, Mutex, Sampling, Session
from pyllama.selftest.base import OnTinyModel
from pyllama.selftest.oracle import TOLERANCE
from pyllama.stores import MemoryStore
from pyllama.testing import operation
from pyllama.testing.models.architectures import ARCHITECTURES
from pyllama.testing.models.gguf_file import Value, gguf_bytes
from pyllama.testing.models.llama import WIDTH, RandomWeights, write_model
from pyllama.testing.models.projector import write_tiny_projector, write_tiny_vision_model
from pyllama.testing.models.vocabulary import vocabulary_metadata

TEXTS = ["a", "ab", "abab", "ba"]
_PICTURES = 3
_N_TOP = 3
_WITH_LOGPROBS = Sampling(temperature=0, logprobs=_N_TOP)


def check_as_alone(found: ArrayLike, wanted: ArrayLike, what: str) -> None:
    if not np.allclose(found, wanted, rtol=0, atol=2 * TOLERANCE):
        raise AssertionError(f"{what} gave {found!r}, and alone it gave {wanted!r}")


def _picture(seed: int) -> Image:
    return Image(np.random.RandomState(seed).randint(256, size=(16, 24, 3)).astype(np.uint8))


def _write(path: Path, architecture: str, more: dict[str, NDArray[np.float32]]) -> Path:
    shape, weights = ARCHITECTURES[architecture](RandomWeights(0))
    vocabulary = vocabulary_metadata() | {"tokenizer.ggml.token_type_count": 2}
    return write_model(path, "tiny", architecture, shape, weights | more, vocabulary)


def _write_adapter(path: Path, architecture: str) -> Path:
    random, name = RandomWeights(1), "blk.0.attn_output.weight"
    metadata: dict[str, Value] = {
        "general.architecture": architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": 4.0,
    }
    factors = {f"{name}.lora_a": random.matrix(4, WIDTH), f"{name}.lora_b": random.matrix(WIDTH, 4)}
    path.write_bytes(gguf_bytes(metadata, factors))
    return path


class OtherModels(OnTinyModel):
    def __init__(self) -> None:
        super().__init__()
        folder: Callable[[str], Path] = self._path.with_name
        vision = Model(
            write_tiny_vision_model(folder("vision.gguf"), "qwen2vl"),
            mmproj=write_tiny_projector(folder("mmproj.gguf"), "qwen2vl"),
        )
        self._adapter = Adapter(vision, _write_adapter(folder("lora.gguf"), "qwen2vl"))
        self._top_logprobs = {}
        for seed, scale in itertools.product(range(_PICTURES), (0, 1)):
            with Session(vision, 64, n_threads=1, adapters={self._adapter: scale}) as session:
                session.advance(["a", _picture(seed), "b"])
                logits = session.logits()
                top = np.sort(logits)[::-1][:_N_TOP]
                self._top_logprobs[seed, scale] = top - np.logaddexp.reduce(logits)
        self._vision_engine = Engine(vision, 48, 2, MemoryStore(2**20), n_threads=1)

        head = {"cls.output.weight": RandomWeights(2).matrix(1, WIDTH)}
        self._reranker_path = _write(folder("bert.gguf"), "bert", head)
        with Model(self._reranker_path) as bert:
            ranker = Context(bert, n_threads=1, embeddings=True, pooling="rank")
        self._ranks = {text: ranker.rank("a", [text])[0] for text in TEXTS}
        self._ranker = Mutex(ranker)

        with Model(_write(folder("t5.gguf"), "t5", {})) as t5:
            self._t5 = Session(t5, 32, n_threads=1)
        self._t5_scores = []
        for text in TEXTS:
            self._t5.set_context(text)
            self._t5_scores.append(self._t5.score(TEXTS))

    @operation(weight=1)
    def look_at_pictures(self, random: Random) -> None:
        cases = random.choices(list(self._top_logprobs), k=3)
        completions = [
            self._vision_engine.submit(
                ["a", _picture(seed), "b"],
                random.randint(1, 4),
                _WITH_LOGPROBS,
                conversation=random.choice([None, "a"]),
                adapters={self._adapter: scale},
            )
            for seed, scale in cases
        ]
        completions.pop().cancel()
        for case, completion in zip(cases, completions, strict=False):
            first = next(completion.stream_tokens())
            check_as_alone([value for _, value in first.top], self._top_logprobs[case], "a picture")

    @operation(weight=1)
    def rank(self, random: Random) -> None:
        documents = random.choices(TEXTS, k=random.randrange(5))
        with self._ranker.lock() as ranker:
            scores = ranker.rank("a", documents)
        check_as_alone(scores, [self._ranks[each] for each in documents], "ranking")

    @operation(weight=1)
    def score_with_t5(self, random: Random) -> None:
        self._t5.set_context(random.choice(TEXTS))
        # Another thread may have changed the input by now, so the scores of any input will do.
        scores = self._t5.score(TEXTS)
        nearest = min(self._t5_scores, key=lambda each: np.abs(np.subtract(each, scores)).max())
        check_as_alone(scores, nearest, "T5")
