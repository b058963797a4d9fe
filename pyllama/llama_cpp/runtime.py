"""The pyllama objects behind one `Llama`, which all its threads share."""

import os
import random
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from pyllama import Adapter, ClosedError, Context, Embedder, Engine, Model, ModelLoadError, Mutex
from pyllama.llama_cpp.settings import RANDOM_SEED, Settings

Worker = TypeVar("Worker")

_PADDING = 256  # llama.cpp rounds a context's size up to a multiple of this
_FROM_THE_FILE: dict[str, Any] = {"use_mmap": True, "use_extra_bufts": False}
_POOLING_NAMES = ("none", "mean", "cls", "last", "rank")  # in the order of the C enum


def closed_error() -> ClosedError:
    return ClosedError("this Llama is closed; make a new one")


def _load(settings: Settings) -> Model:
    params = settings.model_params()
    try:
        return Model(settings.model_path, **params)
    except ModelLoadError as error:
        # llama-cpp-python runs a model that is larger than memory from its file.
        if settings.use_mmap in (None, True) and "use_mmap=True" in str(error):
            return Model(settings.model_path, **params | _FROM_THE_FILE)
        raise


class _Process:
    """What does not survive a fork. A child process makes its own, on the same weights."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.workers: dict[str, Any] = {}
        # This also has an engine that `set_cache` replaced, for as long as its streams are read.
        self.to_close: weakref.WeakSet[Any] = weakref.WeakSet()

    def close(self) -> None:
        with self.lock:
            workers = list(self.to_close)
        for worker in workers:
            worker.close()


_closing: set[threading.Thread] = set()


def _close_dropped(processes: dict[int, _Process]) -> None:
    """Free the memory of a `Llama` that was dropped, without waiting for the garbage collector.

    Closing an engine waits for its thread. A finalizer may not, since it can run on that thread.
    """
    if process := processes.get(os.getpid()):
        thread = threading.Thread(target=process.close, name="pyllama-close", daemon=True)
        thread.start()
        _closing.add(thread)


class Runtime:
    def __init__(self, settings: Settings) -> None:
        if not os.path.exists(settings.model_path):
            raise ValueError(f"Model path does not exist: {settings.model_path}")
        self.settings, self.closed = settings, False
        self.seed = settings.seed or RANDOM_SEED
        self.penalty_window = settings.last_n_tokens_size
        self._params, self._speculate = settings.context_params(), settings.speculate()
        self._cache_params: dict[str, Any] = {}
        self._newline_tokens: list[int] | None = None
        self._processes: dict[int, _Process] = {}
        self._adapters: dict[Adapter, float] = {}
        weakref.finalize(self, _close_dropped, self._processes).atexit = False
        for thread in _closing.copy():  # after `del llm`, the next model may need all of its memory
            thread.join()
            _closing.discard(thread)
        try:
            self.model = _load(settings)
        except ModelLoadError as error:
            raise ValueError(f"Failed to load model from file: {error}") from error
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        settings, model = self.settings, self.model
        self.metadata = model.metadata
        wanted = settings.n_ctx if settings.n_ctx > 0 else model.n_ctx_train or Settings.n_ctx
        self.n_ctx = -(-wanted // _PADDING) * _PADDING
        self.n_batch = min(wanted, settings.n_batch)
        self.pooling = settings.pooling() or _POOLING_NAMES[max(self._number("pooling_type"), 0)]
        causal = self._setting("attention.causal") != "false"
        if settings.attention_type not in (-1, 0 if causal else 1):
            raise ValueError(
                "attention_type cannot differ from the model's own; set the key "
                "ARCHITECTURE.attention.causal in kv_overrides"
            )
        if settings.vocab_only:
            return
        if settings.lora_path:
            self._adapters[Adapter(model, settings.lora_path)] = settings.lora_scale
        # What will be needed is made now, so that a bad setting raises from the constructor.
        if settings.embedding:
            self.embedder()
        elif causal:
            self.n_ctx = self.engine().max_length

    def engine(self) -> Engine:
        return self._worker("engine", self._new_engine)

    def embedder(self) -> Embedder:
        return self._worker("embedder", self._new_embedder)

    def context(self) -> Mutex[Context]:
        """For the logits of every token, which an engine does not give."""
        return self._worker(
            "context",
            lambda: Mutex(Context(self.model, self.n_ctx, adapters=self._adapters, **self._params)),
        )

    def use_cache(self, params: dict[str, Any]) -> None:
        """Later requests get an engine with these parameters. Those under way keep their own."""
        process = self._process()
        with process.lock:
            if params != self._cache_params:
                self._cache_params = params
                process.workers.pop("engine", None)

    def newline_tokens(self) -> list[int]:
        if self._newline_tokens is None:
            pieces = enumerate(self.model.pieces)
            self._newline_tokens = [token for token, piece in pieces if b"\n" in piece]
        return self._newline_tokens

    def next_seed(self, given: int | None) -> int:
        """Each completion's seed follows from the one before, so a whole run can be repeated."""
        with self._process().lock:
            self.seed = random.Random(self.seed).randint(0, 2**32) if given is None else given
            return self.seed

    def close(self) -> None:
        self.closed = True
        self._process().close()
        for adapter in self._adapters:
            adapter.close()
        self.model.close()

    def _process(self) -> _Process:
        pid = os.getpid()
        return self._processes.get(pid) or self._processes.setdefault(pid, _Process())

    def _worker(self, name: str, make: Callable[[], Worker]) -> Worker:
        process = self._process()
        with process.lock:
            if self.closed:
                raise closed_error()
            if name not in process.workers:
                process.workers[name] = make()
                process.to_close.add(process.workers[name])
            worker: Worker = process.workers[name]
            return worker

    def _new_engine(self) -> Engine:
        # The cache grows with the number of threads that generate, unless RoPE depends on its
        # size: scaling is asked for by a size past the trained one, and LongRoPE switches to other
        # frequencies above its original length.
        cells, original = None, self._number("rope.scaling.original_context_length")
        overridden = [*self._params, *(self.settings.kv_overrides or ())]
        if self.n_ctx > self.model.n_ctx_train and any("rope" in name for name in overridden):
            cells = self.n_ctx
        elif self._setting("rope.scaling.attn_factor") and self.n_ctx <= original:
            cells = original
        return Engine(
            self.model,
            cells,
            max_length=self.n_ctx,
            speculate=self._speculate,
            adapters=self._adapters,
            **self._params | self._cache_params,
        )

    def _new_embedder(self) -> Embedder:
        length = min(self.n_batch, self.model.n_ctx_train or self.n_batch)
        params = {name: value for name, value in self._params.items() if name != "n_ubatch"}
        return Embedder(
            self.model, n_ctx=length, pooling=self.pooling, adapters=self._adapters, **params
        )

    def _setting(self, key: str) -> str | None:
        return self.metadata.get(f"{self.metadata.get('general.architecture')}.{key}")

    def _number(self, key: str) -> int:
        return int(self._setting(key) or 0)


def runtime_of(llama: Any) -> Runtime:
    """For the tokenizers and chat handlers, which are given the `Llama`."""
    runtime: Runtime = llama._runtime  # noqa: SLF001
    return runtime
