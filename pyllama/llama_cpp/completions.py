"""A prompt to the dicts that `create_completion` returns or yields."""

import contextvars
import math
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pyllama import Completion, Model, Result, Sampling, Token
from pyllama.llama_cpp.llama_types import Json
from pyllama.llama_cpp.runtime import closed_error, runtime_of
from pyllama.llama_cpp.sampling import (
    Arguments,
    Ids,
    Scores,
    StoppingCriteria,
    sampling_for,
)
from pyllama.llama_cpp.sequence import MAX_AHEAD, sequences_of, too_long

_FINISH_REASONS = {"eos": "stop", "context_full": "length"}
_ONLY_IF_FORCED = -1e4  # a bias; a chat's syntax may still demand such a token


def prompt_tokens(llama: Any, prompt: Any, suffix: str | None) -> list[int]:
    """A text is the programmer's own template, so a control token's spelling is that token."""
    runtime = runtime_of(llama)
    model = runtime.model
    if suffix:
        return _infill_prompt(model, prompt, suffix, runtime.settings.spm_infill)
    if isinstance(prompt, str):
        tokens = llama.tokenize(prompt.encode(), add_bos=False, special=True) if prompt else []
        prompt = [*model.prompt_tokens(""), *tokens]
    bos = model.special_tokens.bos
    return model.prompt_tokens(prompt) or ([] if bos is None else [bos])


def _infill_prompt(model: Model, prompt: Any, suffix: str, suffix_first: bool) -> list[int]:
    try:
        tokens = model.infill_prompt(
            prompt if isinstance(prompt, str) else model.detokenize(prompt), suffix
        )
    except ValueError as error:
        raise ValueError(f"suffix cannot be used: {error}") from None
    if not suffix_first:
        return tokens
    marks = model.special_tokens
    before, after = (tokens.index(mark or 0) for mark in (marks.fim_pre, marks.fim_suf))
    return [*tokens[:before], *tokens[after:-1], *tokens[before:after], tokens[-1]]


def request_for(
    llama: Any, arguments: Arguments, logprobs: int | None, has_schema: bool = False
) -> dict[str, Any]:
    """The arguments that `Engine.submit` and `Engine.chat` share."""
    runtime = runtime_of(llama)
    echoes = arguments.get("echo") and not arguments["stream"]
    sampling = sampling_for(
        arguments,
        runtime.next_seed(arguments["seed"]),
        runtime.penalty_window,
        logprobs=logprobs,
        prompt_logprobs=logprobs if echoes else None,
    )
    calls_back = bool(arguments.get("stopping_criteria") or arguments["logits_processor"])
    if calls_back:
        sampling = replace(sampling, logits_processors=_callbacks(llama, arguments, sampling))
    if has_schema or sampling.json_schema is not None:
        # llama-cpp-python writes a schema's JSON on one line. Programs count on that, with their
        # `max_tokens` and with `stop="\n"`.
        biases = dict.fromkeys(runtime.newline_tokens(), _ONLY_IF_FORCED)
        sampling = replace(sampling, logit_bias=biases | dict(sampling.logit_bias))
    limit = arguments["max_tokens"]
    return {
        "max_tokens": int(limit) if limit is not None and limit > 0 else None,
        "sampling": sampling,
        "stop": stop_strings(arguments["stop"]),
        # A caller's functions may depend on what the reader has seen, as those of a Stop button do.
        "max_ahead": (1 if calls_back else MAX_AHEAD) if arguments["stream"] else None,
    }


def _callbacks(llama: Any, arguments: Arguments, sampling: Sampling) -> list[Any]:
    """The processors and criteria, which see the caller's tokens and context variables."""
    processors: list[Any] = [sequences_of(llama).adopt_request, *sampling.logits_processors]
    if criteria := arguments.get("stopping_criteria"):
        endings = runtime_of(llama).model.special_tokens.endings
        unbiased = endings - set(map(int, arguments["logit_bias"] or ()))
        end = None if arguments["grammar"] else min(unbiased, default=None)
        processors.append(_stopping(criteria, end))
    run: Callable[..., Any] = contextvars.copy_context().run
    return [partial(run, processor) for processor in processors]


def stop_strings(*stops: str | Sequence[str] | None) -> list[str]:
    """All of them in one list, but for empty ones, which come of a form's blank field."""
    lists = ([stop] if isinstance(stop, str) else stop or () for stop in stops)
    return [stop for each in lists for stop in each if stop != ""]


class _CriteriaMet(Exception):
    pass


def _stopping(criteria: StoppingCriteria, end: int | None) -> Callable[[Ids, Scores], Scores]:
    """Criteria are given the logits, which only a logits processor sees.

    It forces the token `end`. A grammar may forbid every ending token, and then the processor can
    only raise, which also loses the request's cache.
    """

    def check(input_ids: Ids, scores: Scores) -> Scores:
        if criteria(input_ids, scores):
            if end is None:
                raise _CriteriaMet
            scores[end] = math.inf
        return scores

    return check


def without_broken_characters(text: str) -> str:
    """pyllama marks bytes that are not UTF-8, and llama-cpp-python leaves them out."""
    return text.replace("\N{REPLACEMENT CHARACTER}", "")


def text_of(model: Model, tokens: Sequence[int]) -> str:
    pieces = model.pieces
    return b"".join(pieces[token] for token in tokens if token >= 0).decode(errors="ignore")


class Reply:
    """One completion on its way. Dropping it cancels the completion."""

    def __init__(self, llama: Any, completion: Completion, name: str | None) -> None:
        runtime, sequences = runtime_of(llama), sequences_of(llama)
        self.model, self.completion, self._sequences = runtime.model, completion, sequences
        sequences.start(completion.prompt)
        self._fields = {
            "id": f"cmpl-{uuid.uuid4()}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": runtime.settings.model_path if name is None else name,
        }

    def pieces(self) -> Iterator[tuple[str, Sequence[Token]]]:
        """The text as it comes, with its tokens if they have log-probabilities."""
        known, tokens = self.completion.prompt, self.completion.stream_tokens()
        shown, bytes_behind = 0, 0
        try:
            for delta in self.completion.stream_deltas():
                shown += len(delta.content)
                text = without_broken_characters(delta.content)
                # The reader may stop here, so its thread gets the tokens of the text so far.
                bytes_behind += len(text.encode())
                while bytes_behind > 0 and (token := next(tokens, None)):
                    known.append(token.id)
                    bytes_behind -= len(self.model.pieces[token.id])
                if text:
                    self._sequences.start(known[:-1])
                if text or delta.logprobs:
                    yield text, delta.logprobs
        except _CriteriaMet:
            if rest := self.result().text[shown:]:  # it was held back for a stop string
                yield rest, ()

    def result(self) -> Result:
        """Wait for the end, and leave the text's tokens as the calling thread's sequence."""
        try:
            result = self.completion.result()
        except _CriteriaMet:
            result = self._so_far()
        if result.finish_reason == "cancelled":
            raise closed_error()
        # As in llama-cpp-python, the token that was sampled last is not among them.
        decoded = result.tokens[:-1] if result.end_token is None else result.tokens
        self._sequences.start(self.completion.prompt + decoded)
        return result

    def _so_far(self) -> Result:
        tokens = []
        try:
            for token in self.completion.stream_tokens():
                tokens.append(token)
        except _CriteriaMet:
            pass
        ids, count = [token.id for token in tokens], self.completion.prompt_tokens
        return Result(text_of(self.model, ids), ids, "eos", count, 0, tokens, end_token=Token(-1))

    def with_choice(self, **choice: Any) -> Json:
        return {**self._fields, "choices": [{**choice, "index": 0}]}

    def logprobs(self, tokens: Sequence[Token], offset: int) -> Json:
        """`offset` is where in the text the first token begins."""
        table: Json = {"tokens": [], "text_offset": [], "token_logprobs": [], "top_logprobs": []}
        pieces, so_far = self.model.pieces, b""
        for token in tokens:
            text = text_of(self.model, [token.id])
            top = {text_of(self.model, [other]): logprob for other, logprob in token.top}
            table["tokens"].append(text)
            table["text_offset"].append(offset + len(so_far.decode(errors="ignore")))
            table["token_logprobs"].append(token.logprob)
            best = None if token.logprob is None else top | {text: token.logprob}
            table["top_logprobs"].append(best)
            so_far += pieces[token.id]
        return table


def finish_reason(result: Result) -> str:
    return _FINISH_REASONS.get(result.finish_reason, result.finish_reason)


def usage(result: Result) -> Json:
    prompt, generated = result.prompt_tokens, len(result.tokens)
    total = prompt + generated
    return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": total}


def complete(llama: Any, tokens: list[int], arguments: Arguments) -> Json | Iterator[Json]:
    runtime = runtime_of(llama)
    engine = runtime.engine()
    if len(tokens) >= engine.max_length:
        raise too_long(len(tokens), engine.max_length)
    top = arguments["logprobs"]
    top = None if top is None else int(top)
    completion = engine.submit(tokens, **request_for(llama, arguments, top))
    reply = Reply(llama, completion, arguments["model"])
    if arguments["stream"]:
        return _chunks(reply, len(arguments["prompt"]), top is not None)
    with completion:
        return _whole(reply, arguments["prompt"], bool(arguments["echo"]), top is not None)


def _whole(reply: Reply, prompt: str | Sequence[int], echo: bool, with_logprobs: bool) -> Json:
    result, logprobs = reply.result(), None
    text, tokens = without_broken_characters(result.text), result.logprobs or []
    if echo:
        text = (prompt if isinstance(prompt, str) else text_of(reply.model, prompt)) + text
    if echo and with_logprobs:
        ids = reply.completion.prompt
        echoed = [Token(ids[0]), *(result.prompt_logprobs or map(Token, ids[1:]))]
        if ids[0] == reply.model.special_tokens.bos:  # it is not shown, and the first has no score
            echoed[:2] = map(Token, ids[1:2])
        tokens = echoed + tokens
    if with_logprobs:
        logprobs = reply.logprobs(tokens, 0 if echo else len(prompt))
    whole = reply.with_choice(text=text, logprobs=logprobs, finish_reason=finish_reason(result))
    return whole | {"usage": usage(result)}


def _chunks(reply: Reply, offset: int, with_logprobs: bool) -> Iterator[Json]:
    with reply.completion:
        for text, tokens in reply.pieces():
            logprobs = reply.logprobs(tokens, offset) if with_logprobs else None
            offset += len(text)
            yield reply.with_choice(text=text, logprobs=logprobs, finish_reason=None)
        reason = finish_reason(reply.result())
    yield reply.with_choice(text="", logprobs=None, finish_reason=reason)
