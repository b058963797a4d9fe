"""A loaded model, shared by all threads."""

import functools
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from operator import methodcaller
from pathlib import Path
from typing import Any, Self, Unpack

from pyllama._support.block import block
from pyllama._support.checks import Prompt, Tokens, flag, integer
from pyllama._support.no_effect import warn_no_effect
from pyllama.core import params as parameters
from pyllama.core.loans import lend
from pyllama.core.model.footprint import check_weights_fit
from pyllama.core.model.gguf_file import PathLike, open_gguf
from pyllama.core.model.native import NativeModel, check_gpu_is_usable, read_string
from pyllama.core.model.overrides import Overrides, checked_overrides
from pyllama.core.model.placement import place
from pyllama.core.model.projector import Projector
from pyllama.core.model.prompts import prompt_tokens
from pyllama.core.model.vocabulary import SpecialTokens
from pyllama.errors import ModelLoadError
from pyllama.ownership import SharedHandle, reads
from pyllama.raw import lib
from pyllama.raw.types import llama_model_p

# Calls `native.free()`. That is a `partial` of a C function, so no Python code runs on the way, and
# no KeyboardInterrupt can land between deciding to free an object and freeing it.
free_native = methodcaller("free")


class _HubParams(parameters.ModelParams, total=False):
    progress: Callable[[float], object] | None
    max_image_tokens: int | None
    kv_overrides: Overrides | None
    chat_template: str | None


# The parameters that `Model.__init__` checks itself, because `parameters.MODEL` does not have them.
_OWN_PARAMS = ("progress", "max_image_tokens", "kv_overrides", "chat_template")


def _check_template(source: str | None) -> None:
    if source is not None:
        # `chat` is a layer above this one, and its Jinja is slow to import.
        from pyllama.chat.given_template import check_template

        check_template(source)


def _without_mmap_by_default(values: dict[str, Any]) -> dict[str, Any]:
    """Have the weights read into memory, unless the caller asks for them to be mapped.

    Mapped weights change when their file is overwritten, and end the process with SIGBUS when it
    is cut short. By default llama.cpp maps them. Even with `use_mmap=False` it maps huge tensors,
    unless `lazy_mode` is off too.
    """
    defaults: dict[str, Any] = {"use_mmap": False}
    if not values.get("use_mmap") and hasattr(lib, "LLAMA_LAZY_MODE_OFF"):
        defaults["lazy_mode"] = lib.LLAMA_LAZY_MODE_OFF
    return defaults | values


class Model(SharedHandle[NativeModel]):
    """A GGUF model. Any thread may use it at any time.

    The weights are read into memory, so the file may be overwritten or deleted afterwards.
    `progress` is called with a fraction as loading goes on; an exception in it stops the load.
    `mmproj` is the file of a vision model's projector. `max_image_tokens` limits a picture's
    tokens, for projectors that go by its size. `kv_overrides` replace values of the metadata.
    `chat_template` is the text of a Jinja template, which replaces the file's own.

    Without `n_gpu_layers`, a GPU gets as much of the model as leaves room for a context of
    `fit_ctx` tokens. `n_cpu_moe` keeps the experts of that many layers on the CPU.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        progress: Callable[[float], object] | None = None,
        mmproj: PathLike | None = None,
        max_image_tokens: int | None = None,
        kv_overrides: Overrides | None = None,
        chat_template: str | None = None,
        **params: Unpack[parameters.ModelParams],
    ) -> None:
        values = parameters.checked("Model", params, parameters.MODEL, *_OWN_PARAMS, "mmproj")
        if progress is not None and not callable(progress):
            raise TypeError(f"progress must be a function of one float, not {progress!r:.80}")
        _check_template(chat_template)
        values = _without_mmap_by_default(values)
        overrides = checked_overrides(kv_overrides)
        image_tokens = 0  # the projector's own limit
        if max_image_tokens is not None:
            image_tokens = integer("max_image_tokens", max_image_tokens, 1, 2**16)
        if mmproj is None and image_tokens:
            warn_no_effect("max_image_tokens", "without mmproj")
        elif mmproj is not None and values.get("vocab_only"):
            raise ValueError("mmproj needs the model's weights; leave out vocab_only=True")
        elif mmproj is not None:
            os.stat(os.fspath(mmproj))  # report a missing projector before the long load
        check_gpu_is_usable()
        with open_gguf(path) as file:
            self._path = file.path
            placed, projector_on_gpu = place(file, values, overrides, mmproj)
            check_weights_fit(file, placed, overrides)
            if not values.get("vocab_only"):
                file.start_fingerprint()
            native = NativeModel.load(file, placed, overrides, progress)
            super().__init__(native, free_native)
            try:
                native.read(file, placed, overrides)
                file.check_unchanged()
                native.warn_of_unused_params(values)
                if chat_template is not None:
                    native.replace_chat_template(chat_template)
                if mmproj is not None:
                    on_gpu = native.on_gpu and projector_on_gpu
                    native.projector = Projector(
                        native.pointer, native.fingerprint, mmproj, on_gpu, image_tokens
                    )
            except BaseException:
                self.close()
                raise
        self._vocabulary = native.vocabulary

    @classmethod
    def from_hub(
        cls,
        repo: str,
        filename: str | None = None,
        quantize: str = "q8_0",
        *,
        revision: str | None = None,
        mmproj: bool | str = True,
        **params: Unpack[_HubParams],
    ) -> Self:
        """Load a model from the Hugging Face Hub or its cache, as `pyllama.hub.fetch` finds it.

        If the repository has a projector, that is loaded too. `mmproj` may name its file there,
        or be False to do without.
        """
        from pyllama.hub import fetch, fetch_projector

        # A bad parameter is refused before the download, and not after it.
        own: dict[str, parameters.Check] = dict.fromkeys(_OWN_PARAMS, lambda *_: None)
        parameters.checked("Model", params, parameters.MODEL | own)
        _check_template(params.get("chat_template"))
        if not isinstance(mmproj, bool | str):
            raise TypeError(f"mmproj must be True, False or a file's name, not {mmproj!r:.80}")
        path = fetch(repo, filename, quantize, revision=revision)
        find_projector = functools.partial(fetch_projector, repo, revision=revision)
        if isinstance(mmproj, str):
            return cls(path, mmproj=find_projector(mmproj), **params)
        try:
            if mmproj and not params.get("vocab_only") and (projector := find_projector()):
                return cls(path, mmproj=projector, **params)
        except ModelLoadError as error:
            # The caller did not name this projector, and text works without it. We load the model
            # before we warn, because the error may have come from the model itself.
            model = cls(path, **params)
            warn_no_effect("the repository's projector", f"here ({error}); pass mmproj=False")
            return model
        return cls(path, **params)

    @block
    def pointer(self) -> Generator[llama_model_p, None, None]:
        """Borrow the raw pointer. It stays valid until the block ends, whoever closes the model."""
        with super().pointer() as native, self.share() as own, lend(own, native.raw) as pointer:
            yield pointer

    def __repr__(self) -> str:
        return f"<Model {str(self._path)!r}{' closed' if self.closed else ''}>"

    @property
    def path(self) -> Path:
        return self._path

    @property
    @reads
    def metadata(self, native: NativeModel) -> dict[str, str]:
        """The file's scalar metadata, as llama.cpp prints it."""
        return dict(native.metadata)

    @property
    @reads
    def description(self, native: NativeModel) -> str:
        """Its architecture, size and type, as llama.cpp words them."""
        return read_string(lib.llama_model_desc, native.raw)

    @property
    def n_vocab(self) -> int:
        self._check_open()
        return self._vocabulary.size

    @property
    @reads
    def n_ctx_train(self, native: NativeModel) -> int:
        """The length, in tokens, that it was trained on."""
        return native.n_ctx_train

    @property
    @reads
    def n_embd(self, native: NativeModel) -> int:
        return lib.llama_model_n_embd(native.raw)

    @property
    @reads
    def n_layer(self, native: NativeModel) -> int:
        return lib.llama_model_n_layer(native.raw)

    @property
    @reads
    def n_params(self, native: NativeModel) -> int:
        return lib.llama_model_n_params(native.raw)

    @property
    @reads
    def size(self, native: NativeModel) -> int:
        """The size of the weights, in bytes."""
        return lib.llama_model_size(native.raw)

    @property
    @reads
    def is_recurrent(self, native: NativeModel) -> bool:
        """Whether some or all layers keep a state that cannot go back (Mamba, RWKV, hybrids)."""
        return native.is_recurrent

    @property
    @reads
    def sliding_window(self, native: NativeModel) -> int:
        """How far back some layers attend, or 0 if all see everything."""
        return native.sliding_window

    @property
    @reads
    def has_vision(self, native: NativeModel) -> bool:
        """Whether it was loaded with a projector, so that a prompt may hold an `Image`."""
        return native.projector is not None

    @property
    def special_tokens(self) -> SpecialTokens:
        self._check_open()
        return self._vocabulary.special

    @property
    def pieces(self) -> tuple[bytes, ...]:
        """What each token adds to a text: part of a character, or nothing for a control token."""
        self._check_open()
        return self._vocabulary.texts

    @property
    @reads
    def chat_template(self, native: NativeModel) -> str | None:
        """The Jinja template that it was given, or else the file's, if that has one."""
        return native.metadata.get("tokenizer.chat_template")

    @reads
    def tokenize(
        self,
        native: NativeModel,
        text: str | bytes,
        add_special: bool = True,
        parse_special: bool = False,
    ) -> list[int]:
        """The tokens of a text.

        `add_special` adds BOS and EOS if the model asks for them. `parse_special` turns the
        spelling of a control token, such as `<|im_end|>`, into that token.
        """
        flags = flag("add_special", add_special), flag("parse_special", parse_special)
        return native.tokenizer.encode(text, *flags)

    @reads
    def detokenize(self, native: NativeModel, tokens: Tokens, special: bool = False) -> str:
        """The inverse of `tokenize`. With `special`, control tokens are spelled out."""
        return native.tokenizer.decode(tokens, flag("special", special))

    @reads
    def prompt_tokens(
        self, native: NativeModel, prompt: Prompt, *, first: bool = True, limit: int | None = None
    ) -> list[int]:
        """The checked token ids for a prompt: text, ids, or a list that mixes them with `Image`.

        With `first`, the prompt starts a sequence, and its text gets BOS if the model asks for it.
        Otherwise it continues earlier tokens, with no space put between. More than `limit` tokens
        are a `ContextFullError`, and a huge text is refused without being tokenized.
        """
        room = None if limit is None else integer("limit", limit)
        return prompt_tokens(native, prompt, flag("first", first), room)

    @reads
    def infill_prompt(self, native: NativeModel, before: str, after: str) -> list[int]:
        """The prompt that asks for the text between `before` and `after`."""
        marks, tokenizer = native.vocabulary.special, native.tokenizer
        if marks.fim_pre is None or marks.fim_suf is None or marks.fim_mid is None:
            raise ValueError("this model has no fill-in-the-middle tokens; use a code model")
        prefix, suffix = map(tokenizer.encode_continuation, (before, after))
        return [*tokenizer.start, marks.fim_pre, *prefix, marks.fim_suf, *suffix, marks.fim_mid]

    def chat_prompt(
        self,
        /,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        add_generation_prompt: bool = True,
        template: str | None = None,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> list[int]:
        """The tokens that `Session.chat` and `Engine.chat` prompt with for these messages.

        Nothing in the messages or tools becomes a control token. `variables` go to the template.
        Messages that `chat` refuses are refused here too, such as one with an unknown role.
        """
        # `chat` is a layer above this one, and its Jinja is slow to import.
        from pyllama.chat.format import prompt_alone
        from pyllama.chat.options import Chat

        chat = Chat(
            messages,
            tools=tools,
            continue_final_message=continue_final_message,
            template_variables=variables,
        )
        return prompt_alone(self, chat, template, add_generation_prompt)


@reads
def native_model(_: Model, native: NativeModel) -> NativeModel:
    """The caller must keep a handle on the model open for as long as it uses the pointer."""
    return native
