"""`Llama`, with llama-cpp-python's signatures and defaults. The other modules do the work."""

import dataclasses
import functools
import os
import types
import warnings
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np
import numpy.typing as npt

from pyllama import Model, checked, hub
from pyllama.llama_cpp.completions import complete, prompt_tokens
from pyllama.llama_cpp.downloads import fetch_file
from pyllama.llama_cpp.embeddings import embed
from pyllama.llama_cpp.llama_cache import BaseLlamaCache, LlamaCache, LlamaDiskCache, LlamaRAMCache
from pyllama.llama_cpp.llama_chat_format import handler_for
from pyllama.llama_cpp.llama_cpp import Pointer, model_pointer
from pyllama.llama_cpp.llama_grammar import LlamaGrammar
from pyllama.llama_cpp.llama_tokenizer import BaseLlamaTokenizer, LlamaTokenizer
from pyllama.llama_cpp.llama_types import Json
from pyllama.llama_cpp.runtime import Runtime, closed_error
from pyllama.llama_cpp.sampling import (
    Ids,
    LogitsProcessor,
    LogitsProcessorList,
    MinTokensLogitsProcessor,
    Scores,
    StoppingCriteria,
    StoppingCriteriaList,
)
from pyllama.llama_cpp.sequence import LlamaState, Sequences, common_prefix
from pyllama.llama_cpp.settings import Settings, constructor_signature

# Programs import the other names from this module too.
__all__ = [
    "Llama",
    "LlamaCache",
    "LlamaDiskCache",
    "LlamaGrammar",
    "LlamaRAMCache",
    "LlamaState",
    "LlamaTokenizer",
    "LogitsProcessor",
    "LogitsProcessorList",
    "MinTokensLogitsProcessor",
    "StoppingCriteria",
    "StoppingCriteriaList",
]


def _arguments(variables: Mapping[str, Any]) -> dict[str, Any]:
    """A method's arguments, from its `locals()`."""
    return {name: value for name, value in variables.items() if name != "self"}


def _spelling(model: Model, token: int) -> str:
    with model.pointer() as pointer:
        text = checked.lib.llama_vocab_get_text(checked.lib.llama_model_get_vocab(pointer), token)
        return bytes(checked.ffi.string(text)).decode()


class Llama:
    """llama-cpp-python's `Llama`. Any number of threads may use it at once, and are batched.

    It takes that class's arguments. `n_ctx` is the limit for each request.
    """

    def __init__(self, model_path: str | os.PathLike[str], **arguments: Any) -> None:
        settings = Settings.of(model_path, arguments)
        self._runtime = runtime = Runtime(settings)
        if (arguments.get("n_ctx") or 0) > runtime.n_ctx:
            warnings.warn(
                f"n_ctx={settings.n_ctx} is lowered to {runtime.n_ctx}, the length that the model "
                "was trained on; to go past that, ask for RoPE scaling, as with rope_freq_scale",
                stacklevel=2,
            )
        self._sequences = Sequences(runtime)
        self._pointer: Pointer | None = None
        self.model_path, self.metadata = settings.model_path, dict(runtime.metadata)
        self.n_batch, self.verbose = runtime.n_batch, settings.verbose
        self.n_threads = settings.n_threads or os.cpu_count()
        self.n_threads_batch = settings.n_threads_batch or self.n_threads
        self.lora_path, self.lora_scale = settings.lora_path, settings.lora_scale
        self.draft_model = settings.draft_model
        self._n_ctx, self._n_vocab = runtime.n_ctx, runtime.model.n_vocab  # programs read these
        self.cache: BaseLlamaCache | None = None
        self.tokenizer_: BaseLlamaTokenizer = settings.tokenizer or LlamaTokenizer(self)
        self.chat_handler, self.chat_format = settings.chat_handler, settings.chat_format
        if self.chat_handler is None and self.chat_format is None:
            has_template = "tokenizer.chat_template" in self.metadata
            self.chat_format = "chat_template.default" if has_template else "llama-2"
        # Copies to read, in place of the two C structs.
        self.model_params = types.SimpleNamespace(**vars(settings))
        self.context_params = types.SimpleNamespace(**vars(settings), embeddings=settings.embedding)
        self.context_params.n_ctx = min(settings.n_ctx or runtime.n_ctx, runtime.n_ctx)

    __init__.__signature__ = constructor_signature()  # type: ignore[attr-defined]

    @classmethod
    def from_pretrained(
        cls,
        repo_id: str,
        filename: str | None = None,
        additional_files: Sequence[str] | None = None,
        local_dir: str | os.PathLike[str] | None = None,
        local_dir_use_symlinks: object = "auto",
        cache_dir: str | os.PathLike[str] | None = None,
        **arguments: Any,
    ) -> Self:
        """Load the file of a Hugging Face repository whose name matches `filename`."""
        path = fetch_file(
            repo_id, filename, hub.fetch, additional_files, local_dir, cache_dir=cache_dir
        )
        return cls(model_path=path, **arguments)

    def close(self) -> None:
        """Free the model. Calls that are under way, and later ones, raise `ClosedError`."""
        self._runtime.close()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has the arguments, and loads the model again."""
        settings = dataclasses.replace(
            self._runtime.settings,
            seed=self._runtime.seed,
            last_n_tokens_size=self.last_n_tokens_size,
            chat_format=self.chat_format,
            chat_handler=self.chat_handler,
        )
        return dict(vars(settings))

    def __setstate__(self, state: dict[str, Any]) -> None:
        Llama.__init__(self, **state)

    def create_completion(
        self,
        prompt: str | Sequence[int],
        suffix: str | None = None,
        max_tokens: int | None = 16,
        temperature: float = 0.8,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        logprobs: int | None = None,
        echo: bool = False,
        stop: str | Sequence[str] | None = (),
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        top_k: int = 40,
        stream: bool = False,
        seed: int | None = None,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        stopping_criteria: StoppingCriteria | None = None,
        logits_processor: Sequence[LogitsProcessor] | None = None,
        grammar: LlamaGrammar | None = None,
        logit_bias: Mapping[Any, float] | None = None,
    ) -> Any:
        """A completion's dict, or with `stream` a generator of its chunks."""
        arguments = _arguments(locals())
        return complete(self, prompt_tokens(self, prompt, suffix), arguments)

    @functools.wraps(create_completion, assigned=())  # wrappers choose options by the signature
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """`create_completion`."""
        return self.create_completion(*args, **kwargs)

    def create_chat_completion(
        self,
        messages: Sequence[Any],
        functions: Sequence[Json] | None = None,
        function_call: str | Json | None = None,
        tools: Sequence[Json] | None = None,
        tool_choice: str | Json | None = None,
        temperature: float = 0.2,
        top_p: float = 0.95,
        top_k: int = 40,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        stream: bool = False,
        stop: str | Sequence[str] | None = (),
        seed: int | None = None,
        response_format: Json | None = None,
        max_tokens: int | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        logits_processor: Sequence[LogitsProcessor] | None = None,
        grammar: LlamaGrammar | None = None,
        logit_bias: Mapping[Any, float] | None = None,
        logprobs: bool | None = None,
        top_logprobs: int | None = None,
    ) -> Any:
        """A chat completion's dict, or with `stream` a generator of its chunks."""
        arguments = _arguments(locals())
        handler = self.chat_handler or handler_for(self.chat_format, self.metadata)
        return handler(llama=self, **arguments)

    def create_chat_completion_openai_v1(self, *args: Any, **kwargs: Any) -> Any:
        """`create_chat_completion`, with the openai package's objects in place of dicts."""
        from openai.types.chat import ChatCompletion, ChatCompletionChunk

        answer = self.create_chat_completion(*args, **kwargs)
        if isinstance(answer, dict):
            return ChatCompletion(**answer)
        return (ChatCompletionChunk(**chunk) for chunk in answer)

    def embed(
        self,
        input: str | Sequence[str],
        normalize: bool = False,
        truncate: bool = True,
        return_count: bool = False,
    ) -> Any:
        """A text's embedding, or a list of them. `return_count` adds the number of tokens."""
        texts = [input] if isinstance(input, str) else input
        vectors, count = embed(self._runtime, self.tokenize, texts, normalize, truncate)
        answer = vectors[0] if isinstance(input, str) else vectors
        return (answer, count) if return_count else answer

    def create_embedding(self, input: str | Sequence[str], model: str | None = None) -> Json:
        vectors, count = self.embed([input] if isinstance(input, str) else input, return_count=True)
        return {
            "object": "list",
            "data": [
                {"object": "embedding", "embedding": vector, "index": index}
                for index, vector in enumerate(vectors)
            ],
            "model": self.model_path if model is None else model,
            "usage": {"prompt_tokens": count, "total_tokens": count},
        }

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        return self.tokenizer_.tokenize(text, add_bos, special)

    def detokenize(
        self, tokens: Sequence[int], prev_tokens: Sequence[int] | None = None, special: bool = False
    ) -> bytes:
        return self.tokenizer_.detokenize(tokens, prev_tokens=prev_tokens, special=special)

    def tokenizer(self) -> LlamaTokenizer:
        return LlamaTokenizer(self)

    def set_seed(self, seed: int) -> None:
        self._runtime.seed = seed

    def set_cache(self, cache: BaseLlamaCache | None) -> None:
        """Prefixes are cached in memory anyway. A cache sets their limit, or adds a folder."""
        if not isinstance(cache, BaseLlamaCache | None):
            raise TypeError(f"cache must be a LlamaRAMCache or a LlamaDiskCache, not {cache!r:.80}")
        self._runtime.use_cache({} if cache is None else cache.engine_params())
        self.cache = cache

    def reset(self) -> None:
        """Empty the calling thread's sequence."""
        self._sequences.start([])

    def eval(self, tokens: Sequence[int]) -> None:
        """Append tokens to the calling thread's sequence, and decode them."""
        self._sequences.evaluate(tokens)

    def sample(
        self,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        temp: float = 0.8,
        repeat_penalty: float = 1.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_eta: float = 0.1,
        mirostat_tau: float = 5.0,
        penalize_nl: bool = True,
        logits_processor: Sequence[LogitsProcessor] | None = None,
        grammar: LlamaGrammar | None = None,
        idx: int | None = None,
    ) -> int:
        """A token to follow the calling thread's sequence, or its token at `idx`."""
        return self._sequences.sample(_arguments(locals()))

    def generate(
        self,
        tokens: Sequence[int],
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        temp: float = 0.8,
        repeat_penalty: float = 1.0,
        reset: bool = True,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        penalize_nl: bool = True,
        logits_processor: Sequence[LogitsProcessor] | None = None,
        stopping_criteria: StoppingCriteria | None = None,
        grammar: LlamaGrammar | None = None,
    ) -> Generator[int, Sequence[int] | None, None]:
        """Yield tokens, also past an ending one. Tokens that are sent to it join the text."""
        return self._sequences.generate(tokens, _arguments(locals()))

    def save_state(self) -> LlamaState:
        """The calling thread's sequence, with its cache and the seed."""
        return self._sequences.save()

    def load_state(self, state: LlamaState) -> None:
        self._sequences.load(state)

    @property
    def n_tokens(self) -> int:
        """The length of the calling thread's sequence. Lowering it takes tokens back."""
        return self._sequences.current().length

    @n_tokens.setter
    def n_tokens(self, length: int) -> None:
        self._sequences.cut(length)

    @property
    def input_ids(self) -> Ids:
        ids = np.array(self._sequences.current().tokens, np.intc)
        ids.flags.writeable = False  # it is a copy, so an edit would be lost
        return ids

    @property
    def scores(self) -> Scores:
        """A row of logits for each of `input_ids`."""
        return self._sequences.current().scores()

    _input_ids, _scores = input_ids, scores  # programs use these too

    @property
    def eval_tokens(self) -> deque[int]:
        return deque(self._sequences.current().tokens, self.n_ctx())

    @property
    def eval_logits(self) -> deque[list[float]]:
        if self._runtime.settings.logits_all:
            return deque(self.scores.tolist(), self.n_ctx())
        sequence = self._sequences.current()
        return deque([sequence.next_logits().tolist()] if sequence.length else [], 1)

    @property
    def last_n_tokens_size(self) -> int:
        return self._runtime.penalty_window

    @last_n_tokens_size.setter
    def last_n_tokens_size(self, size: int) -> None:
        self._runtime.penalty_window = size

    @property
    def model(self) -> Pointer:
        """For the C functions. Once it is taken, the weights stay until this `Llama` is dropped."""
        if self._runtime.closed:
            raise closed_error()
        if self._pointer is None:
            self._pointer = model_pointer(self._runtime.model)
        return self._pointer

    @property
    def _model(self) -> types.SimpleNamespace:
        """Private in llama-cpp-python too, but the usual recipe for a chat formatter uses it."""
        model = self._runtime.model
        return types.SimpleNamespace(
            token_get_text=lambda token: _spelling(model, token),
            n_ctx_train=lambda: model.n_ctx_train,
        )

    @property
    def _ctx(self) -> types.SimpleNamespace:
        return types.SimpleNamespace(kv_cache_clear=self.reset)

    @property
    def ctx(self) -> NoReturn:
        raise AttributeError(
            "this Llama has no ctx, since an engine's thread owns its context; "
            "for C calls, make a pyllama.Context and borrow its pointer()"
        )

    def n_ctx(self) -> int:
        return self._runtime.n_ctx

    def n_embd(self) -> int:
        return self._runtime.model.n_embd

    def n_vocab(self) -> int:
        return self._runtime.model.n_vocab

    def token_bos(self) -> int:
        token = self._runtime.model.special_tokens.bos
        return -1 if token is None else token

    def token_eos(self) -> int:
        token = self._runtime.model.special_tokens.eos
        return -1 if token is None else token

    def token_nl(self) -> int:
        with self._runtime.model.pointer() as model:
            return checked.lib.llama_vocab_nl(checked.lib.llama_model_get_vocab(model))

    def pooling_type(self) -> int:
        return int(getattr(checked.lib, f"LLAMA_POOLING_TYPE_{self._runtime.pooling.upper()}"))

    @staticmethod
    def logits_to_logprobs(logits: npt.ArrayLike, axis: int = -1) -> Scores:
        values = np.asarray(logits, np.single)
        shifted = values - np.nan_to_num(values.max(axis, keepdims=True), posinf=0, neginf=0)
        with np.errstate(divide="ignore"):
            logprobs: Scores = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
        return logprobs

    @staticmethod
    def longest_token_prefix(a: Sequence[int], b: Sequence[int]) -> int:
        return common_prefix(a, b)
