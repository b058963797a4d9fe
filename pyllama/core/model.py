"""A loaded model, shared by all threads."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from pyllama._checks import Prompt, Tokens, flag, instance, integer, token_array
from pyllama.core import params as parameters
from pyllama.core.gguf_file import GgufFile, PathLike
from pyllama.core.vocabulary import Vocabulary
from pyllama.errors import ContextFullError, ModelLoadError, NativeError
from pyllama.ownership import SharedHandle, reads
from pyllama.raw import ffi, lib

MAX_TEXT = 64 << 20


@dataclass(frozen=True)
class SpecialTokens:
    """Token ids, or None where the model has no such token."""

    bos: int | None
    eos: int | None
    eot: int | None
    sep: int | None
    pad: int | None
    fim_pre: int | None
    fim_suf: int | None
    fim_mid: int | None
    fim_rep: int | None
    fim_sep: int | None
    decoder_start: int | None
    endings: frozenset[int]
    """All that end generation."""


def text_of(c_string: Any) -> str:
    data: Any = ffi.string(c_string)
    return str(data, errors="replace")


def read_string(function: Callable[..., int], *args: Any) -> str:
    """Call one of llama.cpp's snprintf-like functions."""
    buffer = ffi.new("char[]", max(function(*args, ffi.NULL, 0), 0) + 1)
    function(*args, buffer, len(buffer))
    return text_of(buffer)


def _utf8(text: object) -> bytes:
    if not isinstance(text, str | bytes | bytearray):
        raise TypeError(f"text must be str or bytes, not a {type(text).__name__}")
    data = text.encode() if isinstance(text, str) and len(text) <= MAX_TEXT else text
    if isinstance(data, str) or len(data) > MAX_TEXT:
        raise ValueError(f"the text is past the limit of {MAX_TEXT} bytes; tokenize it in parts")
    if data is text:
        try:
            data.decode()
        except UnicodeDecodeError as error:  # llama.cpp would replace the bytes, or throw
            raise ValueError(f"bytes must be UTF-8 text, or be decoded first: {error}") from None
    return bytes(data)


def _tokenize(native: Any, data: bytes, add_special: bool, parse_special: bool) -> list[int]:
    count = -(len(data) + 8)  # enough, unless the tokenizer spells some bytes out
    while count < 0:
        tokens = np.empty(-count, np.int32)
        room = ffi.from_buffer("llama_token[]", tokens.data)
        count = lib.pyllama_tokenize(
            native, data, len(data), room, len(tokens), add_special, parse_special
        )
    return tokens[:count].tolist()  # type: ignore[no-any-return]


class Model(SharedHandle[Any]):
    """A GGUF model. Any thread may use it at any time.

    `progress` is called with a fraction as loading goes on; an exception in it stops the load.
    """

    def __init__(
        self, path: PathLike, *, progress: Callable[[float], object] | None = None, **params: Any
    ) -> None:
        values = parameters.checked("Model", params, parameters.MODEL, "progress")
        if progress is not None and not callable(progress):
            raise TypeError(f"progress must be a function of one float, not {progress!r:.80}")
        struct = parameters.fill(lib.llama_model_default_params(), values)
        self._file = GgufFile(path)
        self._vocab_only: bool = values.get("vocab_only", False)
        self._pid = os.getpid()
        callback = 0 if progress is None else id(progress)
        native = lib.pyllama_model_load(os.fsencode(self._file.path), struct, callback)
        super().__init__(native, lib.pyllama_model_free)
        try:
            self._read(native)
        except BaseException:
            self.close()
            raise

    @classmethod
    def from_hub(
        cls, repo: str, filename: str | None = None, quantize: str = "q8_0", **params: Any
    ) -> Self:
        """Load a model from the Hugging Face Hub, or from its cache."""
        from pyllama.hub import fetch

        parameters.checked("Model", params, parameters.MODEL | {"progress": lambda *_: None})
        return cls(fetch(repo, filename, quantize), **params)

    def _read(self, native: Any) -> None:
        raw = native.raw
        self._vocabulary = Vocabulary(native)
        self._n_ctx_train: int = lib.llama_model_n_ctx_train(raw)  # a YaRN context overwrites it
        self._metadata = {
            read_string(lib.llama_model_meta_key_by_index, raw, index): read_string(
                lib.llama_model_meta_val_str_by_index, raw, index
            )
            for index in range(lib.llama_model_meta_count(raw))
        }
        if not float(self._setting("rope.freq_base") or 1) >= 0:
            raise ModelLoadError(f"cannot load {self._file.path}: its RoPE base is not positive")
        for key, value in self._metadata.items():  # such a one aborts inside the graph
            if key.endswith("epsilon") and value.startswith(("-", "nan")):
                raise ModelLoadError(f"cannot load {self._file.path}: its {key} is {value}")

        names = ["bos", "eos", "eot", "sep", "pad"]
        names += [f"fim_{part}" for part in ("pre", "suf", "mid", "rep", "sep")]
        ids = {name: getattr(lib, f"llama_vocab_{name}")(native.vocab) for name in names}
        ids["decoder_start"] = lib.llama_model_decoder_start_token(raw)
        known = {name: id_ if 0 <= id_ < native.n_vocab else None for name, id_ in ids.items()}
        self._special = SpecialTokens(**known, endings=self._vocabulary.endings)
        wants_bos = self._special.bos is not None and lib.llama_vocab_get_add_bos(native.vocab)
        self._start: list[int] = [ids["bos"]] if wants_bos else []

        # SentencePiece and WordPiece tokenizers put a space before any text.
        try:
            probe = _tokenize(native, b"a", False, False)
        except (ValueError, NativeError):  # no tokenizer, or one with no letters
            probe = []
        self._adds_space = b"".join(map(self._vocabulary.spelling, probe)) == b" a"

    def _setting(self, key: str) -> str | None:
        return self._metadata.get(f"{self._metadata.get('general.architecture')}.{key}")

    def _require_tokenizer(self) -> None:
        if not self._vocabulary.size:
            raise ValueError(f"{self._file.path} has no tokenizer, so only the raw API can run it")

    def _lent(self, pointer: Any) -> object:
        return pointer.raw

    def __repr__(self) -> str:
        return f"<Model {str(self._file.path)!r}{' closed' if self.closed else ''}>"

    @property
    def path(self) -> Path:
        return self._file.path

    @property
    def metadata(self) -> dict[str, str]:
        """The file's scalar metadata, as llama.cpp prints it."""
        self._check_open()
        return dict(self._metadata)

    @property
    @reads
    def description(self, native: Any) -> str:
        return read_string(lib.llama_model_desc, native.raw)

    @property
    def n_vocab(self) -> int:
        self._check_open()
        return self._vocabulary.size

    @property
    def n_ctx_train(self) -> int:
        self._check_open()
        return self._n_ctx_train

    @property
    @reads
    def n_embd(self, native: Any) -> int:
        return lib.llama_model_n_embd(native.raw)

    @property
    @reads
    def n_layer(self, native: Any) -> int:
        return lib.llama_model_n_layer(native.raw)

    @property
    @reads
    def n_params(self, native: Any) -> int:
        return lib.llama_model_n_params(native.raw)

    @property
    @reads
    def size(self, native: Any) -> int:
        """Of the weights, in bytes."""
        return lib.llama_model_size(native.raw)

    @property
    @reads
    def is_recurrent(self, native: Any) -> bool:
        """Whether some or all layers keep a state that cannot go back (Mamba, RWKV, hybrids)."""
        return lib.llama_model_is_recurrent(native.raw) or lib.llama_model_is_hybrid(native.raw)

    @property
    @reads
    def sliding_window(self, native: Any) -> int:
        """How far back some layers attend, or 0 if all see everything."""
        return lib.llama_model_n_swa(native.raw)

    @property
    def special_tokens(self) -> SpecialTokens:
        self._check_open()
        return self._special

    @property
    def pieces(self) -> tuple[bytes, ...]:
        """What each token adds to a text: part of a character, or nothing for a control token."""
        self._check_open()
        return self._vocabulary.texts

    @property
    def chat_template(self) -> str | None:
        self._check_open()
        return self._metadata.get("tokenizer.chat_template")

    @reads
    def tokenize(
        self, native: Any, text: str | bytes, add_special: bool = True, parse_special: bool = False
    ) -> list[int]:
        """Add BOS and EOS as the model asks; turn spelled-out control tokens into real ones."""
        flags = flag("add_special", add_special), flag("parse_special", parse_special)
        return _tokenize(native, _utf8(text), *flags)

    @reads
    def detokenize(self, native: Any, tokens: Tokens, special: bool = False) -> str:
        """The inverse of `tokenize`. With `special`, control tokens are spelled out."""
        ids = token_array(tokens)
        special = flag("special", special)
        source = ffi.from_buffer("llama_token[]", ids)
        size = -(8 * len(ids) + 1)
        while size < 0:
            text = bytearray(-size)
            room = ffi.from_buffer(text)
            size = lib.pyllama_detokenize(native, source, len(ids), room, len(text), special)
        start = 1 if self._adds_space and text.startswith(b" ") else 0
        return text[start:size].decode(errors="replace")

    @reads
    def prompt_tokens(
        self, native: Any, prompt: Prompt, *, first: bool = True, limit: int | None = None
    ) -> list[int]:
        """The checked token ids for a prompt of any kind.

        Text that comes `first` gets BOS if the model asks for it; other text joins on with nothing
        between. More than `limit` tokens are a `ContextFullError`, found early for huge text.
        """
        if isinstance(prompt, str | bytes | bytearray):
            fewest = len(prompt) // self._vocabulary.longest_piece
            if limit is not None and fewest > integer("limit", limit):
                raise ContextFullError(
                    f"the text has at least {fewest} tokens, and there is room for {limit}; "
                    "shorten it, or raise n_ctx"
                )
            if first:
                tokens = self._start + _tokenize(native, _utf8(prompt), False, False)
            else:
                tokens = self._continuation(native, _utf8(prompt))
        else:
            tokens = token_array(prompt).tolist()
            for extreme in (min(tokens), max(tokens)) if tokens else ():
                integer("a token id", extreme, 0, self._vocabulary.size - 1)
        if limit is not None and len(tokens) > limit:
            raise ContextFullError(
                f"the prompt has {len(tokens)} tokens, and there is room for {limit}; "
                "shorten it, or raise n_ctx"
            )
        return tokens

    def _continuation(self, native: Any, data: bytes) -> list[int]:
        if self._adds_space:
            # The space goes before a stand-in, which is then cut off again.
            for stand_in in (b"\n", b"\x01"):
                lead = _tokenize(native, stand_in, False, False)
                tokens = _tokenize(native, stand_in + data, False, False)
                if tokens[: len(lead)] == lead:
                    return tokens[len(lead) :]
        return _tokenize(native, data, False, False)

    @reads
    def infill_prompt(self, native: Any, before: str, after: str) -> list[int]:
        """The prompt that asks for the text between `before` and `after`."""
        marks = self._special
        if marks.fim_pre is None or marks.fim_suf is None or marks.fim_mid is None:
            raise ValueError("this model has no fill-in-the-middle tokens; use a code model")
        before_ids, after_ids = (self._continuation(native, _utf8(t)) for t in (before, after))
        return [*self._start, marks.fim_pre, *before_ids, marks.fim_suf, *after_ids, marks.fim_mid]

    @reads
    def chat_prompt(
        self,
        native: Any,
        /,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        add_generation_prompt: bool = True,
        template: str | None = None,
        **variables: Any,
    ) -> list[int]:
        """The messages in the model's chat format, ready for the assistant's turn.

        Nothing in the messages or tools becomes a control token. `variables` go to the template.
        """
        from pyllama.core import chat  # Jinja is slow to import

        for_tools = self._metadata.get("tokenizer.chat_template.tool_use") if tools else None
        source = template or for_tools or self._metadata.get("tokenizer.chat_template")
        if not source:
            raise ValueError("this model has no chat template; pass one as template=")
        trusted: dict[str, Any] = {"add_generation_prompt": add_generation_prompt}
        for name, token in (("bos_token", self._special.bos), ("eos_token", self._special.eos)):
            trusted[name] = "" if token is None else self._vocabulary.spelling(token).decode()
        tokens = chat.render(
            instance("template", source, str),
            self._vocabulary,
            lambda text: _tokenize(native, _utf8(text), False, False),
            trusted,
            {**variables, "messages": messages, "tools": tools},
        )
        return tokens if tokens[:1] == self._start else self._start + tokens

    def _logits_row(self, logits: npt.ArrayLike) -> npt.NDArray[np.float32]:
        with np.errstate(over="ignore"):
            row = np.array(logits, np.float32)
        if row.shape != (self._vocabulary.size,):
            raise ValueError(f"expected {self._vocabulary.size} logits, not shape {row.shape}")
        if not (row < np.inf).all():
            raise ValueError("the logits hold NaN or +inf; -inf rules a token out")
        return row

    @reads
    def _with_native(self, native: Any, function: Callable[[Any], Any]) -> Any:
        return function(native)
