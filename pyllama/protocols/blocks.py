"""A reply as a row of blocks, which is how `/v1/responses` and `/v1/messages` both give it.

A block is a run of reasoning, a run of text, or one call. In a stream, each starts, grows and ends
before the next one starts:

    Delta(reasoning="Hm")       start 0, grow 0
    Delta(reasoning=".")        grow 0
    Delta(content="Yes")        end 0, start 1, grow 1
    the Result                  end 1
"""

import abc
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pyllama.chat.parse.parser import Delta
from pyllama.core.sampling.logprobs import Token
from pyllama.generation.result import Result
from pyllama.protocols.exchange import Event, Exchange, server_sent
from pyllama.protocols.json_text import Json

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    pieces: list[str] = field(default_factory=list)
    call_id: str = ""
    name: str = ""
    """Of the tool that is called."""
    is_cut_off: bool = False
    logprobs: list[Token] = field(default_factory=list)
    key: str = field(default_factory=lambda: secrets.token_hex(16))
    """Random text to make an id of."""

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


def blocks_of(result: Result) -> list[Block]:
    """The blocks of a whole reply. If it ended with no answer, it has an empty text."""
    assert result.message
    reasoning, calls = result.message.get("reasoning_content"), result.message.get("tool_calls", ())
    blocks = [Block("reasoning", 0, [reasoning])] if reasoning else []
    if result.text or not (calls or (reasoning and is_cut_off(result))):
        blocks.append(Block("text", len(blocks), [result.text], logprobs=result.logprobs or []))
    if blocks:
        blocks[-1].is_cut_off = is_cut_off(result) and not calls
    for call in calls:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        blocks.append(Block("call", len(blocks), [arguments], call["id"], name))
    return blocks


def is_cut_off(result: Result) -> bool:
    return result.finish_reason in ("length", "context_full", "cancelled")


class BlockExchange(Exchange):
    """Follows the blocks of one streamed reply. A subclass writes the events of each."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._unsent_logprobs: list[Token] = []

    @abc.abstractmethod
    def start_events(self, block: Block) -> Iterator[Json]: ...

    @abc.abstractmethod
    def growth_events(self, block: Block, text: str, logprobs: Sequence[Token]) -> Iterator[Json]:
        """`logprobs` are of the tokens since the last piece of text, and come only with text."""

    @abc.abstractmethod
    def end_events(self, block: Block) -> Iterator[Json]: ...

    def written(self, *events: Json) -> bytes:
        return b"".join(server_sent(event, is_named=True) for event in events)

    def on_event(self, index: int, event: Event) -> bytes:
        events = self._on_result(event) if isinstance(event, Result) else self._on_delta(event)
        return self.written(*events)

    def _on_delta(self, delta: Delta) -> Iterator[Json]:
        self._unsent_logprobs += delta.logprobs
        if delta.reasoning:
            yield from self._grow("reasoning", delta.reasoning)
        if delta.content:
            yield from self._grow("text", delta.content)
        if fragment := delta.call_fragment:
            yield from self._grow("call", fragment.arguments, fragment.id, fragment.name)
            self.blocks[-1].is_cut_off = not fragment.is_last

    def _on_result(self, result: Result) -> Iterator[Json]:
        has_answer = any(block.kind != "reasoning" for block in self.blocks)
        if not has_answer and not (self.blocks and is_cut_off(result)):
            yield from self._start("text")
        if self.blocks[-1].kind != "call":
            self.blocks[-1].is_cut_off = is_cut_off(result)
        yield from self.end_events(self.blocks[-1])

    def _grow(self, kind: Kind, text: str, call_id: str = "", name: str = "") -> Iterator[Json]:
        if not self.blocks or (self.blocks[-1].kind, self.blocks[-1].call_id) != (kind, call_id):
            yield from self._start(kind, call_id, name)
        block, logprobs = self.blocks[-1], list[Token]()
        if kind == "text":
            logprobs, self._unsent_logprobs = self._unsent_logprobs, []
        block.pieces.append(text)
        block.logprobs += logprobs
        yield from self.growth_events(block, text, logprobs)

    def _start(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Json]:
        if self.blocks:
            yield from self.end_events(self.blocks[-1])
        self.blocks.append(Block(kind, len(self.blocks), call_id=call_id, name=name))
        yield from self.start_events(self.blocks[-1])
