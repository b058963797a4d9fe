"""Schemas that ask for less than they seem to, and schemas that would compile for too long."""

import pytest

from pyllama.errors import GrammarError
from tests.components import require_module
from tests.constraints.driving import matches, sampler_after

require_module("llguidance")
pytestmark = pytest.mark.filterwarnings("error")

INTEGER = {"type": "integer"}
UNTYPED = {"properties": {"a": INTEGER}, "required": ["a"]}
RECORD = {"type": "object", **UNTYPED}


@pytest.mark.parametrize(
    "schema",
    [
        {"name": "n", "schema": RECORD, "strict": True},
        {"type": "json_schema", "json_schema": {"name": "n", "schema": RECORD}},
        {"type": "json_schema", "name": "n", "schema": RECORD},
        {"response_format": {"type": "json_object", "schema": RECORD}},
        {"type": "function", "function": {"name": "n", "description": "d", "parameters": RECORD}},
        {"name": "n", "input_schema": RECORD},
        {"name": "n", "schema": {"$ref": "#/$defs/r", "$defs": {"r": RECORD}}},
        {"$ref": "#/components/r", "components": {"r": RECORD}, "title": "string", "x-mine": 1},
        {"$ref": "#/$defs/any", "$defs": {"any": {}}, **RECORD},
        {"type": "object", "properties": {"a": {"type": "integer", "required": True}}},
        UNTYPED,
    ],
)
def test_what_is_clearly_meant_is_enforced(tiny, schema):
    sampler = sampler_after(tiny, json_schema=schema)
    assert matches(sampler, '{"a":1}')
    assert not any(matches(sampler, text) for text in ["{}", '{"a":"x"}', '"a"'])


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "json_object"}, '{"b":[]}', "[]"),
        ({"prefixItems": [INTEGER], "additionalItems": False}, "[1]", "[1,2]"),
        ({"type": ["object", "null"], "allOf": [UNTYPED]}, "null", "{}"),
        ({"properties": {"schema": INTEGER}}, '{"schema":1}', "1"),
        ({"items": {"title": "string"}}, "[1]", "1"),
        ({"description": "anything"}, "1", "x"),
    ],
)
def test_a_schema_is_narrowed_no_further_than_it_is_meant(tiny, schema, valid, invalid):
    sampler = sampler_after(tiny, json_schema=schema)
    assert matches(sampler, valid)
    assert not matches(sampler, invalid)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"name": "str", "age": "int"}, "'name' is no keyword; for a field"),
        ({"name": INTEGER, "schema": INTEGER}, "'name' is no keyword"),
        ({"title": "string"}, "'title' is no keyword"),
        ({"type": "object", "age": INTEGER, "required": ["age"]}, "'age' is no keyword"),
        ({"type": "array", "items": {"age": "integer"}}, "#/items: 'age'"),
        ({"type": "object", "requried": ["a"]}, "write 'required'"),
        ({"$defs": {"r": RECORD}}, "only definitions"),
        ({"type": "json_object", "schema": '{"type": "string"}'}, "'schema': there must be one"),
        ({"type": "json_object", "json_schema": RECORD, "schema": INTEGER}, "'json_schema' and"),
    ],
)
def test_a_schema_that_would_enforce_nothing_is_refused(tiny, schema, message):
    with pytest.raises(GrammarError, match=message):
        sampler_after(tiny, json_schema=schema)


def test_other_ignored_keys_give_one_warning(tiny):
    with pytest.warns(UserWarning, match="'sorted' at # and 'maxLength' at #") as caught:
        sampler = sampler_after(tiny, json_schema={"type": "array", "sorted": 1, "maxLength": 1})
    assert len(caught) == 1
    assert matches(sampler, "[2,1]")


def nested(depth, wrap):
    return wrap(nested(depth - 1, wrap)) if depth else INTEGER


def prefixes(count, start=0):
    return {"patternProperties": {f"^k{n}_": INTEGER for n in range(start, start + count)}}


def words(count, prefix=""):
    return {"enum": [f"{prefix}{n}" for n in range(count)]}


TEN = {f"a{n}": {} for n in range(10)}
COSTLY = {
    "patternProperties": prefixes(101),
    "joined patternProperties": {"allOf": [prefixes(60), prefixes(60, 60)]},
    "joint patterns": {"allOf": [{"pattern": f"a.{{{n}}}b"} for n in range(30)]},
    "folded classes": {"pattern": "(?i)" + r"\p{Any}" * 1000},
    "oneOf": {"oneOf": [words(20_000), words(20_000)]},
    "beside anyOf": nested(25, lambda x: {"items": x, "anyOf": [{"minItems": 1}, {"maxItems": 5}]}),
    "into properties": nested(8, lambda x: {"patternProperties": {"^a": x}, "properties": TEN}),
    "into items": nested(8, lambda x: {"allOf": [{"items": x}, {"prefixItems": [{}] * 10}]}),
    "beside $ref": {
        "$defs": {"big": {"properties": {"a": words(20_000)}}},
        "prefixItems": [{"$ref": "#/$defs/big", "type": "object"}] * 1000,
    },
    "long paths": {"properties": {"a" * 500_000: {"prefixItems": [{}] * 40_000}}},
    "long text": {"description": "a" * 2_000_000},
}


@pytest.mark.parametrize("name", COSTLY)
def test_a_costly_schema_is_refused_at_a_stated_limit(tiny, name):
    with pytest.raises(GrammarError, match=r"limit of \d"):
        sampler_after(tiny, json_schema=COSTLY[name])


def test_a_large_schema_that_is_not_costly_compiles(tiny):
    assert matches(sampler_after(tiny, json_schema=prefixes(100)), '{"k99_":1}')
    shared = {"$defs": {"big": words(20_000)}, "prefixItems": [{"$ref": "#/$defs/big"}] * 1000}
    assert matches(sampler_after(tiny, json_schema=shared), '["19999"]')


@pytest.mark.parametrize("piece", ["?", "()", "|", "."])
def test_a_costly_grammar_is_refused_at_a_stated_limit(tiny, piece):
    with pytest.raises(GrammarError, match="limit of 200,000 items"):
        sampler_after(tiny, grammar='root ::= "a"' + piece * 400_000)
