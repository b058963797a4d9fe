"""Reading a JSON body into a Pydantic model. A field that the model does not list is refused.

Pydantic makes an error object for each wrong item and each unknown key, which can take a thousand
times the memory of the body. So give every list the type `Items`, which stops at the first wrong
item, or mark it `SkipValidation` and check it where it is used.
"""

import abc
import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, ClassVar, Self, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pyllama.protocols.errors import ApiError
from pyllama.protocols.exchange import Exchange, Service
from pyllama.protocols.json_text import Json, integer_if_whole, read_json

Item = TypeVar("Item")
Items: TypeAlias = Annotated[list[Item], Field(fail_fast=True)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    IGNORED: ClassVar[frozenset[str]] = frozenset()
    """Fields that are accepted and ask nothing of the answer."""
    SYNONYMS: ClassVar[Mapping[str, str]] = {}
    """Other spellings of a field, each with the field's name in JSON."""

    @classmethod
    def read(cls, data: bytes) -> Self:
        """This takes long for a large body, so call it off the event loop."""
        return cls.of(read_json(data))

    @classmethod
    def of(cls, given: object) -> Self:
        """The body that a parsed JSON value stands for."""
        if not isinstance(given, dict):
            raise ApiError(400, "the body must be a JSON object")
        try:
            return cls.model_validate(cls._under_usual_names(given))
        except ValidationError as error:
            # A union gives an error for each alternative. The deepest says best what is wrong.
            errors = error.errors(include_input=False)
            field = errors[0]["loc"][0]
            own = [each for each in errors if each["loc"][0] == field]
            message = max(own, key=lambda each: len(each["loc"]))["msg"]
            raise ApiError(400, f'"{field}": {message}', param=str(field)) from None

    @classmethod
    def _under_usual_names(cls, given: Json) -> Json:
        """The fields that are neither null nor ignored, with each synonym replaced."""
        usual = {name: field.alias or name for name, field in cls.model_fields.items()}
        known = {*usual.values()}
        fields: Json = {}
        for spelling, value in given.items():
            if value is None or spelling in cls.IGNORED:
                continue
            name = cls.SYNONYMS.get(spelling) or usual.get(spelling, spelling)
            if name not in known:
                raise _unsupported(spelling[:80], known)
            value = integer_if_whole(value)
            if fields.setdefault(name, value) is not value and fields[name] != value:
                raise ApiError(400, f'"{spelling}" differs from another spelling of it; keep one')
        return fields


class GenerationBody(Body):
    """A body that asks the engine to write."""

    stream: bool = False

    @abc.abstractmethod
    def translate(self, service: Service) -> Exchange:
        """This may tokenize, so call it off the event loop too."""


def _unsupported(name: str, known: Iterable[str]) -> ApiError:
    similar = difflib.get_close_matches(name, known, n=1, cutoff=0.85)
    advice = f"did you mean {similar[0]!r}?" if similar else "leave it out"
    return ApiError(400, f'"{name}" is not supported; {advice}', "unsupported_parameter", name)
