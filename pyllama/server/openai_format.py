"""Results in OpenAI's shapes, whole or as the chunks of a stream."""

import codecs
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from pyllama import Model, Result, Token
from pyllama.server.prompts import Echo

if TYPE_CHECKING:
    from pyllama.chat import Delta

Json: TypeAlias = dict[str, Any]

_FINISH_REASONS = {"eos": "stop", "context_full": "length", "cancelled": "length"}
_IMPOSSIBLE = -9999.0  # OpenAI's log-probability where JSON would need minus infinity


class _Progress:
    """How far the log-probabilities of one choice have been written."""

    def __init__(self, characters: int) -> None:
        self.started = False
        self.sampled, self._characters = 0, characters
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def offset_of(self, piece: bytes) -> int:
        offset = self._characters
        self._characters += len(self._decoder.decode(piece))
        return offset


class Answer:
    """The answer to one request, which has `n` choices for each of its prompts."""

    def __init__(
        self, model: Model, name: str, *, is_chat: bool, n: int = 1, echoes: Sequence[Echo] = ()
    ) -> None:
        self._model, self._pieces = model, model.pieces
        self._is_chat, self._n, self._echoes = is_chat, n, echoes
        self._progress: dict[int, _Progress] = {}
        identifier = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": identifier, "created": int(time.time()), "model": name}

    def whole(self, results: Sequence[Result]) -> Json:
        choices = []
        for index, result in enumerate(results):
            said = {"message": result.message} if self._is_chat else self._text(index, result.text)
            choices.append({"index": index, **said, **self._ending(index, result)})
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage(results)}

    def first_chunk(self, index: int) -> Json | None:
        """A chat's role comes alone, as from OpenAI: some clients skip that chunk."""
        if not self._is_chat:
            return None
        choice = self._piece(index, {"role": "assistant"})
        return self._chunk([choice | {"logprobs": None, "finish_reason": None}])

    def chunk(self, index: int, delta: "Delta") -> Json:
        said = {
            "content": delta.content,
            "reasoning_content": delta.reasoning,
            "tool_calls": delta.tool_calls,
        }
        choice = self._piece(index, {name: value for name, value in said.items() if value})
        self._of(index).sampled += len(delta.logprobs)
        logprobs = self._logprobs(index, delta.logprobs) if delta.logprobs else None
        return self._chunk([choice | {"logprobs": logprobs, "finish_reason": None}])

    def last_chunk(self, index: int, result: Result) -> Json:
        """If the prompt is scored, this is the only one."""
        said = {} if result.prompt_logprobs is None else {"content": result.text}
        return self._chunk([self._piece(index, said) | self._ending(index, result)])

    def usage_chunk(self, results: Sequence[Result]) -> Json:
        return self._chunk([]) | {"usage": self._usage(results)}

    def _of(self, index: int) -> _Progress:
        if index not in self._progress:
            echoed = self._echoes[index // self._n].text if self._echoes else ""
            self._progress[index] = _Progress(len(echoed))
        return self._progress[index]

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices}

    def _piece(self, index: int, said: Mapping[str, Any]) -> Json:
        if self._is_chat:
            return {"index": index, "delta": said}
        return {"index": index, **self._text(index, said.get("content", ""))}

    def _text(self, index: int, text: str) -> Json:
        progress = self._of(index)
        if self._echoes and not progress.started:
            text = self._echoes[index // self._n].text + text
        progress.started = True
        return {"text": text}

    def _ending(self, index: int, result: Result) -> Json:
        tokens = (result.logprobs or [])[self._of(index).sampled :]
        offsets: Sequence[int] = ()
        if result.prompt_logprobs is not None:
            echo = self._echoes[index // self._n]
            first, offsets = Token(echo.tokens[0]), echo.offsets
            # Evaluation harnesses take the last entry for the generated one, even if it is the end.
            end = [result.end_token] if result.end_token else []
            tokens = [first, *result.prompt_logprobs, *tokens, *end]
        return {
            "logprobs": None if result.logprobs is None else self._logprobs(index, tokens, offsets),
            "finish_reason": _FINISH_REASONS.get(result.finish_reason, result.finish_reason),
        }

    def _usage(self, results: Sequence[Result]) -> Json:
        prompts = [results[start : start + self._n] for start in range(0, len(results), self._n)]
        read = sum(choices[0].prompt_tokens for choices in prompts)
        cached = sum(min(each.cached_tokens for each in choices) for choices in prompts)
        written = sum(len(result.tokens) for result in results)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _logprobs(self, index: int, tokens: Sequence[Token], echoed: Sequence[int] = ()) -> Json:
        """`echoed` has the offsets of the first tokens, if those are the prompt's."""
        if self._is_chat:
            return {"content": [self._entry_with_top(token) for token in tokens]}
        progress = self._of(index)
        generated = [progress.offset_of(self._pieces[each.id]) for each in tokens[len(echoed) :]]
        return {
            "tokens": [self._spelling(token.id) for token in tokens],
            "token_logprobs": [_finite(token.logprob) for token in tokens],
            "top_logprobs": [self._top(token) for token in tokens],
            "text_offset": [*echoed, *generated],
        }

    def _top(self, token: Token) -> Json | None:
        if token.logprob is None:
            return None
        # The least likely first, so that the likelier of two that are spelled alike stays.
        ranked = sorted({*token.top, (token.id, token.logprob)}, key=lambda each: each[1])
        return {self._spelling(id_): _finite(logprob) for id_, logprob in ranked}

    def _entry_with_top(self, token: Token) -> Json:
        top = [self._entry(*each) for each in token.top]
        return self._entry(token.id, token.logprob) | {"top_logprobs": top}

    def _entry(self, token: int, logprob: float | None) -> Json:
        data = list(self._pieces[token]) or None
        return {"token": self._spelling(token), "logprob": _finite(logprob), "bytes": data}

    def _spelling(self, token: int) -> str:
        piece = self._pieces[token].decode(errors="replace")
        return piece or self._model.detokenize([token], special=True)


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _IMPOSSIBLE)
