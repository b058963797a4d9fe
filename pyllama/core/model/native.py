"""What a `Model` owns: llama.cpp's model, and the facts about it that the core needs."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self

from pyllama._support.no_effect import warn_no_effect
from pyllama._support.system.machine import lockable_memory
from pyllama.core.media.chunks import NO_PROJECTOR, MediaChunk
from pyllama.core.model.fingerprint import Fingerprint
from pyllama.core.model.gguf_file import GgufFile
from pyllama.core.model.overrides import Overrides, applied_overrides, native_overrides
from pyllama.core.model.projector import Projector
from pyllama.core.model.tokenizer import Tokenizer
from pyllama.core.model.vocabulary import Vocabulary
from pyllama.core.params import fill
from pyllama.errors import ForkError, ModelLoadError
from pyllama.raw import ffi, lib
from pyllama.raw.types import llama_model_p, pyllama_model_p


def read_string(function: Callable[..., int], *args: Any) -> str:
    """Call one of llama.cpp's snprintf-like functions."""
    buffer = ffi.new("char[]", max(function(*args, ffi.NULL, 0), 0) + 1)
    function(*args, buffer, len(buffer))
    return str(ffi.string(buffer), errors="replace")


_gpu_pids: set[int] = set()  # the processes that loaded a model on a GPU; a child inherits this


def check_gpu_is_usable() -> None:
    """A GPU's driver keeps threads and handles that a forked child does not have."""
    if _gpu_pids - {os.getpid()}:
        raise ForkError(
            "the parent process used the GPU before fork(), so this one cannot; "
            'use the "spawn" start method, or fork before loading any model'
        )


class NativeModel:
    def __init__(self, pointer: pyllama_model_p) -> None:
        self.pointer = pointer
        self.raw: llama_model_p = pointer.raw
        self.free = partial(lib.pyllama_model_free, pointer)
        self.projector: Projector | None = None

    @classmethod
    def load(
        cls,
        file: GgufFile,
        params: Mapping[str, Any],
        overrides: Overrides,
        progress: Callable[[float], object] | None,
    ) -> Self:
        struct = fill(lib.llama_model_default_params(), params)
        struct.kv_overrides = _entries = native_overrides(overrides)  # `_entries` keeps them alive
        callback = 0 if progress is None else id(progress)  # C++ takes an object by its address
        return cls(lib.pyllama_model_load(file.names[0], struct, callback))

    def read(self, file: GgufFile, params: Mapping[str, Any], overrides: Overrides) -> None:
        """Check the loaded model, and copy the facts about it into attributes.

        They are read once, because every native call releases the GIL, and getting it back from a
        busy thread takes milliseconds.
        """
        raw, self.path, self.params = self.raw, file.path, params
        self.vocab_only = vocab_only = bool(params.get("vocab_only"))
        self.absolute_path, self.file_sizes = file.path.absolute(), file.sizes
        self.on_gpu: bool = self.pointer.on_gpu
        if self.on_gpu:
            _gpu_pids.add(os.getpid())
        self.vocabulary = Vocabulary(self.pointer)
        self.tokenizer = Tokenizer(self.pointer, self.vocabulary)
        self.n_ctx_train = lib.llama_model_n_ctx_train(raw)  # later, a YaRN context changes it
        self.is_recurrent = lib.llama_model_is_recurrent(raw) or lib.llama_model_is_hybrid(raw)
        self.sliding_window = lib.llama_model_n_swa(raw)
        self.input_width = lib.llama_model_n_embd_inp(raw)
        self.has_encoder = lib.llama_model_has_encoder(raw)
        key_at, value_at = lib.llama_model_meta_key_by_index, lib.llama_model_meta_val_str_by_index
        self.metadata = {
            read_string(key_at, raw, index): read_string(value_at, raw, index)
            for index in range(lib.llama_model_meta_count(raw))
        }
        self.overrides = overrides
        log = str(ffi.string(self.pointer.override_log), errors="replace")
        changed = applied_overrides(overrides, log)
        self.metadata |= changed
        self.architecture = self.metadata.get("general.architecture")
        self.causal = self.setting("attention.causal") != "false"
        self._check_metadata()
        # The file is hashed now, because later it may no longer hold the weights that were loaded.
        self.fingerprint = Fingerprint(b"", b"") if vocab_only else file.fingerprint()
        if changed and not vocab_only:
            text = repr(changed).encode()
            self.fingerprint = self.fingerprint.followed_by(text, text)
        self._find_optional_tensors(file)

    def _check_metadata(self) -> None:
        """llama.cpp loads these values, and then computes NaN, or aborts on a compute thread."""
        if not float(self.setting("rope.freq_base") or 1) >= 0:
            raise ModelLoadError(f"cannot load {self.path}: its RoPE base is not positive")
        for key, value in self.metadata.items():
            if key.endswith("epsilon") and value.startswith(("-", "nan")):
                raise ModelLoadError(f"cannot load {self.path}: its {key} is {value}")

    def _find_optional_tensors(self, file: GgufFile) -> None:
        """Whether the model has a classification head, and a table of learned positions.

        Each search reads the file's header again, so we look only in models that may have them.
        """
        vocab_only = self.vocab_only
        # The metadata may list labels for a model with no head, so only the tensor can tell. Other
        # architectures than Jina's use cls.weight for a pooler, which embedders have too.
        head = "cls.weight" if self.architecture == "jina-bert-v2" else "cls.output.weight"
        ranks = self.setting("pooling_type") == str(lib.LLAMA_POOLING_TYPE_RANK)
        self.classifies = not vocab_only and (ranks or not self.causal) and file.has_tensor(head)
        self.has_long_rope = not vocab_only and file.has_tensor("rope_factors_long.weight")
        self.has_position_table = (
            not vocab_only
            and (not self.causal or self.architecture in ("bert", "starcoder"))
            and file.has_tensor("position_embd.weight")
        )

    def replace_chat_template(self, source: str) -> None:
        """Use this template for all chats, also where the file has a second one for tools.

        The fingerprint stays: a template chooses tokens, and changes nothing that they compute.
        """
        self.metadata["tokenizer.chat_template"] = source
        self.metadata.pop("tokenizer.chat_template.tool_use", None)

    def setting(self, key: str) -> str | None:
        """The metadata under the architecture's name: `llama.block_count` for "block_count"."""
        return self.metadata.get(f"{self.architecture}.{key}")

    def require_tokenizer(self) -> None:
        if not self.vocabulary.size:
            raise ValueError(f"{self.path} has no tokenizer, so only the raw API can run it")

    def require_projector(self) -> Projector:
        if self.projector is None:
            raise ValueError(
                "this model has no projector, so it cannot see a picture; "
                "load it as Model(path, mmproj=...)"
            )
        return self.projector

    def check_media(self, chunks: Iterable[MediaChunk]) -> None:
        for chunk in chunks:
            if chunk.shape.projector == NO_PROJECTOR:
                if chunk.shape.width != self.input_width:
                    raise ValueError(
                        f"this model takes embeddings of {self.input_width} numbers, and not of "
                        f"{chunk.shape.width}"
                    )
                continue
            own = self.require_projector()
            # Either hash of the fingerprint will do. A state saved under the sampled hash has a
            # picture's embeddings but not its pixels, so we could not encode the picture again.
            if chunk.shape.projector not in own.fingerprint or chunk.shape.width != own.width:
                raise ValueError(
                    "this picture's tokens are another model's or projector's; give the Image again"
                )

    def warn_of_unused_params(self, given: Mapping[str, Any]) -> None:
        """Warn of each parameter that asked for something which this load could not give."""
        for_gpu = ["main_gpu", "tensor_split", "no_host"]
        if given.get("split_mode") == lib.LLAMA_SPLIT_MODE_ROW:
            for_gpu.append("split_mode")
        reasons = {}
        if self.vocab_only:
            for_weights = [*for_gpu, "n_cpu_moe", "fit_ctx", "use_mlock", "check_tensors"]
            reasons = dict.fromkeys(for_weights, "vocab_only=True loads no weights")
        elif not self.on_gpu:
            # Programs ask for all layers to mean "use a GPU if there is one", which is no mistake.
            if 0 < given.get("n_gpu_layers", 0) < lib.llama_model_n_layer(self.raw):
                for_gpu.append("n_gpu_layers")
            reasons = dict.fromkeys(for_gpu, "llama.cpp finds no GPU")
            limit = lockable_memory() if given.get("use_mlock") else None
            if limit is not None and limit < lib.llama_model_size(self.raw):
                reasons["use_mlock"] = f"this process may lock {limit} bytes; raise `ulimit -l`"
        if self.setting("expert_count") in (None, "0"):
            reasons.setdefault("n_cpu_moe", "this model is not a mixture of experts")
        if "n_gpu_layers" in given:
            reasons.setdefault("fit_ctx", "n_gpu_layers is given, so the layers are not fitted")
        for name in filter(given.get, reasons):
            warn_no_effect(name, f"here: {reasons[name]}")
