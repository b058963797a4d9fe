"""Keeps generated text inside a JSON Schema, through llguidance."""

import copy
import json
from collections.abc import Sequence
from typing import Self

import numpy as np
import numpy.typing as npt

from pyllama._extras import needs_extra
from pyllama.core.schema_checks import enforceable
from pyllama.errors import GrammarError

MAX_INDENT = 16

_OPTIONS = {"whitespace_pattern": rf" |\n[ \t]{{0,{MAX_INDENT}}}"}
# With forcing, llguidance would allow only the tokens that a call back into Python gives for a
# fixed text, and SentencePiece would add a space to it.
_PREAMBLE = '%llguidance {"no_forcing": true}\nstart: %json '
_MAX_PARSER_ITEMS = 20_000  # an optional property takes four


class _Pieces:
    """A vocabulary as llguidance reads it, with one more token that stands for every ending."""

    bos_token_id = None

    def __init__(self, texts: list[bytes]) -> None:
        self.tokens = [*texts, b"\xff<end>"]
        self.eos_token_id = len(texts)

    def __call__(self, text: bytes) -> list[int]:
        return []  # only probed, since nothing is forced


class JsonTokenizer:
    """A model's tokens, indexed for matching. Slow to make, and safe to share between threads."""

    def __init__(self, pieces: list[bytes], control: Sequence[int], ending: Sequence[int]) -> None:
        with needs_extra("json", "Sampling(json_schema=...)"):
            from llguidance import LLTokenizer, TokenizerWrapper

        textless = {*control, *ending}
        texts = [b"" if token in textless else piece for token, piece in enumerate(pieces)]
        self.ending = list(ending)
        self.index = LLTokenizer(TokenizerWrapper(_Pieces(texts)), slices=LLTokenizer.json_slices())


class JsonMatcher:
    """Follows one JSON value, token by token. For one thread at a time."""

    _known_mask: npt.NDArray[np.bool_] | None

    def __init__(self, tokenizer: JsonTokenizer, schema_json: str) -> None:
        self._tokenizer = tokenizer
        self._grammar = _PREAMBLE + json.dumps(enforceable(schema_json) | {"x-guidance": _OPTIONS})
        self.reset()
        self._mask()  # some faults show only now

    def allowed(self) -> npt.NDArray[np.bool_]:
        """For each token of the vocabulary, whether it may come next."""
        return self._mask().copy()

    def accept(self, token: int) -> None:
        mask = self._mask()
        if not (0 <= token < len(mask) and mask[token]):
            raise ValueError(
                f"the JSON schema does not allow token {token} here; "
                "allowed() tells which tokens it does"
            )
        if token not in self._tokenizer.ending:
            self._known_mask = None
            self._accepted.append(int(token))
            self._matcher.consume_token(int(token))
            self._raise_failure()

    def reset(self) -> None:
        self._replay([])

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._replay(self._accepted)
        return twin

    def _replay(self, tokens: list[int]) -> None:
        # llguidance's own reset and copies keep one lexer, so one's failure would spread to all.
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(max_items_in_row=_MAX_PARSER_ITEMS, verbose_errors=False)
        self._matcher = LLMatcher(self._tokenizer.index, self._grammar, log_level=0, limits=limits)
        self._matcher.consume_tokens(tokens)
        self._accepted = list(tokens)
        self._known_mask = None

    def _mask(self) -> npt.NDArray[np.bool_]:
        if self._known_mask is None:
            mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8).astype(np.bool_)
            self._raise_failure()
            mask[self._tokenizer.ending] = mask[-1]
            self._known_mask = mask[:-1]
        return self._known_mask

    def _raise_failure(self) -> None:
        if self._matcher.is_error():
            # The rest of llguidance's report is about our preamble, or its own state.
            report = self._matcher.get_error().split("\n   1 | ")[0].split("\n<non-verbose")[0]
            cause = report.split("failed to compile JSON schema: ")[-1].split(" Enable '")[0]
            raise GrammarError(
                f"the JSON schema cannot be enforced: {cause.rstrip('.')}. Simplify that part of "
                "it, and check the result for it afterwards"
            )
