"""llama-server's `/tokenize`, `/detokenize` and `/apply-template`."""

import contextlib

from pydantic import SkipValidation

from pyllama.chat.format import prompt_text
from pyllama.core.model.model import Model, native_model
from pyllama.protocols.bodies import Items, QueryBody
from pyllama.protocols.exchange import Service
from pyllama.protocols.json_text import Json
from pyllama.protocols.openai_chat import ChatBody


class TokenizeBody(QueryBody):
    content: SkipValidation[str | list[str | int]] = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False

    def answer(self, service: Service) -> Json:
        model, tokens = service.model, []
        for index, part in enumerate(
            self.content if type(self.content) is list else [self.content]
        ):
            if isinstance(part, str):
                add_special = self.add_special and not index
                tokens += model.tokenize(part, add_special, parse_special=self.parse_special)
            elif type(part) is int:
                tokens += model.prompt_tokens([part])
            else:
                raise TypeError('"content" must be text, or a list of texts and token ids')
        if not self.with_pieces:
            return {"tokens": tokens}
        return {"tokens": [{"id": token, "piece": _piece(model, token)} for token in tokens]}


class DetokenizeBody(QueryBody):
    tokens: Items[int] = []  # noqa: RUF012

    def answer(self, service: Service) -> Json:
        """The pieces are joined as they are, so the text keeps a tokenizer's leading space."""
        spelling = native_model(service.model).vocabulary.spelling
        pieces = map(spelling, service.model.prompt_tokens(self.tokens))
        return {"content": b"".join(pieces).decode(errors="replace")}


class ApplyTemplateBody(ChatBody, QueryBody):
    def answer(self, service: Service) -> Json:
        opens_reply = self.add_generation_prompt is not False
        return {"prompt": prompt_text(service.model, self.chat(service), opens_reply)}


def _piece(model: Model, token: int) -> str | list[int]:
    """A token's text, or its bytes if they are only part of a character."""
    data = native_model(model).vocabulary.spelling(token)
    with contextlib.suppress(UnicodeDecodeError):
        return data.decode()
    return list(data)
