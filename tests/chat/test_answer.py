import datetime as dt
import enum
import ipaddress as ip
import json
import random
import subprocess
import sys
import uuid
from collections import deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

import pytest

import pyllama
from pyllama.chat.answer import answer_format
from pyllama.constraints.lark import Lark
from pyllama.constraints.unordered_json import unordered_json
from pyllama.errors import GrammarError
from tests.components import require_module
from tests.constraints.driving import matches, random_text

require_module("llguidance")
pd = require_module("pydantic")
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def tiny(tiny_paths):
    with pyllama.Model(tiny_paths["plain"]) as model:
        yield model


def constrained(model, answer):
    grammar = Lark(f"start: {unordered_json(answer.schema.closed, required_in_order=True).term}")
    return pyllama.Sampler(model, _lark=grammar)


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(pd.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int


class Dog(pd.BaseModel):
    kind: Literal["dog", "puppy"]
    friend: "Annotated[Cat | Dog, pd.Field(discriminator='kind')] | None" = None


class Tree(pd.BaseModel):
    full_name: bool = pd.Field(alias="full name", description="An alias")
    branches: dict[Colour, "Tree"] = pd.Field(default_factory=dict)


def limited(kind, **limits):
    return Annotated[kind, pd.Field(**limits)]


# Each type, and a value of it that must stay possible. The schema by itself says enough of these.
SAID_IN_THE_SCHEMA = [
    (uuid.UUID, "123E4567-e89b-02d3-0456-426614174000"),
    (pd.UUID1, "123e4567-e89b-12d3-a456-426614174000"),
    (pd.UUID4, "123e4567-e89b-42d3-a456-426614174000"),
    (Path, "/tmp/a b"),
    (bytes, "é"),
    (limited(bytes, max_length=3), "abc"),
    (pd.Base64Bytes, "aGk="),
    (pd.Base64UrlBytes, "-_-_aQ=="),
    (pd.SecretStr, "secret"),
    (pd.AnyUrl, "mailto:ada@example.com"),
    (pd.AnyUrl, "file:///tmp/a"),
    (pd.IPvAnyAddress, "::1"),
    (pd.IPvAnyInterface, "192.0.2.7/24"),
    (pd.IPvAnyNetwork, "2001:db8::/32"),
    (ip.IPv4Address, "192.0.2.1"),
    (ip.IPv4Network, "172.16.0.0/12"),
    (ip.IPv6Address, "2001:db8::8a2e:370:7334"),
    (dt.date, "2000-02-29"),
    (dt.time, "23:59:59.5+01:00"),
    (dt.datetime, "2024-12-31T00:00:00Z"),
    (pd.AwareDatetime, "1999-01-30T12:00:00-08:00"),
    (dt.timedelta, "P3DT4H5M"),
    (Fraction, "1/3"),
    (tuple[int, str], [1, "a"]),
    (tuple[bool, ...], [True, True]),
    (deque[float], [1.5]),
    (set[int], [2, 1]),
    (frozenset[Colour], ["green", "red"]),
    (limited(set[Colour | None], min_length=2), [None, "red"]),
    (dict[Colour, int], {"green": 1}),
    (dict[Level, int], {"1": 1, "2": 0}),
    (dict[Literal["a"], Cat], {"a": {"lives": 9}}),
    (dict[pd.UUID4, bool], {"123e4567-e89b-42d3-a456-426614174000": True}),
    (dict[dt.date, bool], {"2024-01-01": True}),
    (dict[limited(str, pattern="^a"), bool], {"ab": True}),
    (dict[limited(str, max_length=2), bool], {"ab": True}),
    (dict[str, Any], {"a": [None]}),
    (dict[str, Cat], {"\x01": {"lives": 9}}),
    (Literal[1, "a", None], None),
    (limited(Cat | Dog, discriminator="kind"), {"kind": "dog", "friend": None}),
    (limited(int, gt=-7, le=100, multiple_of=5), -5),
    (limited(float, gt=0, lt=1), 0.25),
    (limited(str, min_length=2, max_length=4, pattern=r"^\w+$"), "a_1"),
    (Tree, {"full name": True, "branches": {"red": {"full name": False}}}),
]
KNOWN_TO_THE_CLASS = [
    (Decimal, "-12.50"),
    (limited(Decimal, max_digits=5, decimal_places=2), "999.99"),
    (limited(Decimal, max_digits=2, decimal_places=2), "0.05"),
    (limited(Decimal, max_digits=3), "1.25"),
    (limited(Decimal, gt=0), 0.5),
    (limited(Decimal, ge=0, max_digits=5, decimal_places=2), 19.99),
    (limited(Decimal, gt=0, max_digits=38, decimal_places=18), 0.000125),
    (complex, "1-2.5j"),
    (pd.NaiveDatetime, "2024-02-29T10:00:00"),
    (pd.AnyHttpUrl, "http://localhost"),
    (pd.HttpUrl, "https://en.example.org:8080/a_(b)?c=%20#d"),
    (pd.FileUrl, "file:///tmp/a"),
    (pd.PostgresDsn, "postgresql+asyncpg://ada:pw@db:5432/app"),
    (dict[int, bool], {"-1": True}),
    (dict[float, bool], {"1.5": True}),
    (pd.Json, '{"a": [1, "\\n"]}'),
    (pd.Json[list[Cat]], '[{"kind": "cat", "lives": 9}]'),
]
CASES = [(*case, False) for case in SAID_IN_THE_SCHEMA]
CASES += [(*case, True) for case in SAID_IN_THE_SCHEMA + KNOWN_TO_THE_CLASS]


@pytest.mark.parametrize(("kind", "example", "as_class"), CASES, ids=lambda v: str(v)[:40])
def test_whatever_can_be_generated_is_valid_in_pydantic(tiny, kind, example, as_class):
    holder = pd.create_model("Holder", x=(kind, ...))
    answer = answer_format(holder if as_class else holder.model_json_schema())
    sampler = constrained(tiny, answer)
    assert matches(sampler, json.dumps({"x": example}, ensure_ascii=False))
    answer.parse(json.dumps({"x": example}))
    rng = random.Random(0)
    for _ in range(8):
        holder.model_validate_json(random_text(sampler, rng))


def test_the_strict_schemas_of_the_openai_package_work(tiny):
    class Order(pd.BaseModel):
        id: pd.UUID4
        pet: Cat | Dog = pd.Field(discriminator="kind")
        first: Cat = pd.Field(description="Written in place of its reference")
        colours: set[Colour]
        note: str | None = None

    tool = require_module("openai").pydantic_function_tool(Order)["function"]
    wrapper = {"name": "Order", "strict": True, "schema": tool["parameters"]}
    answer = answer_format({"type": "json_schema", "json_schema": wrapper})
    sampler, rng = constrained(tiny, answer), random.Random(0)
    for _ in range(8):
        Order.model_validate(answer.parse(random_text(sampler, rng)))


def test_a_class_gives_an_instance_and_its_own_errors():
    assert answer_format(Cat).parse('{"lives": 9}') == Cat(lives=9)
    with pytest.raises(ValueError, match="lives"):
        answer_format(Cat).parse('{"lives": "many"}')


@pytest.mark.parametrize(
    ("text", "message"),
    [("[1, 1]", "uniqueItems"), ('["a"]', "#/0 breaks 'type'"), ("[1", "JSON"), ("[NaN]", "NaN")],
)
def test_an_answer_that_does_not_fit_is_a_value_error(text, message):
    answer = answer_format({"type": "array", "items": {"type": "number"}, "uniqueItems": True})
    assert answer.parse("[2, 1.5]") == [2, 1.5]
    with pytest.raises(ValueError, match=message):
        answer.parse(text)


def test_a_condition_that_a_class_adds_to_its_schema_is_checked():
    class Named(Cat, json_schema_extra={"dependentRequired": {"lives": ["kind"]}}):
        pass

    assert answer_format(Named).parse('{"kind": "cat", "lives": 9}') == Named(lives=9)
    with pytest.raises(ValueError, match="dependentRequired"):
        answer_format(Named).parse('{"lives": 9}')


def test_keys_are_invented_only_where_that_is_asked_for(tiny):
    class Open(Cat, extra="allow"):
        pass

    formats = [Cat, Cat.model_json_schema(), Open, {"type": "json_object"}]
    samplers = [constrained(tiny, answer_format(given)) for given in formats]
    assert [matches(s, '{"lives":9,"age":1}') for s in samplers] == [False, False, True, True]


@pytest.mark.parametrize("given", [None, {"type": "text"}])
def test_free_text_has_no_format(given):
    assert answer_format(given) is None


@pytest.mark.parametrize("given", ["json", '{"type": "string"}', Cat(lives=1), dict, [Cat], True])
def test_anything_else_is_a_type_error(given):
    with pytest.raises(TypeError, match="response_format must be"):
        answer_format(given)


@pytest.mark.parametrize(
    "given", [{"type": "json_schema"}, {"type": "json_schema", "json_schema": {"name": "n"}}]
)
def test_a_wrapper_without_a_schema_is_refused(given):
    with pytest.raises(GrammarError, match="has no schema in it"):
        answer_format(given)


def test_pydantic_is_not_imported():
    program = (
        "import sys; from pyllama.chat.answer import answer_format;"
        "answer_format({'type': 'integer'}).parse('1'); sys.exit('pydantic' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@pytest.mark.parametrize("recursive", [Tree, Dog])
def test_a_recursive_class_can_be_the_whole_answer(tiny, recursive):
    answer, rng = answer_format(recursive), random.Random(0)
    sampler = constrained(tiny, answer)
    assert all(isinstance(answer.parse(random_text(sampler, rng)), recursive) for _ in range(8))
