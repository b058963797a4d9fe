"""A tool's parameters, closed and split into a schema for each argument."""

import json

import pytest

from pyllama.constraints.chat_schema import chat_schema
from pyllama.constraints.json_schema.arguments import arguments_of, of_types
from pyllama.constraints.json_schema.bare_strings import bare_string
from pyllama.constraints.unordered_json import unordered_json
from tests.components import require_module
from tests.constraints.driving import lark_sampler, matches

require_module("llguidance")
pytestmark = pytest.mark.filterwarnings("error")

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
A = {"type": "object", "properties": {"a": INTEGER}, "required": ["a"]}
B = {"type": "object", "properties": {"b": INTEGER}, "required": ["b"]}


def constrained(model, schema_json):
    return lark_sampler(model, f"start: {unordered_json(schema_json).term}")


def closed(schema_json):
    return chat_schema(schema_json, is_tool=True, strict=False).closed


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({}, "{}", '{"a":1}'),
        ({"type": "object", "properties": {}}, "{}", '{"a":1}'),
        (A, '{"a":1}', '{"a":1,"b":1}'),
        (A | {"additionalProperties": INTEGER}, '{"a":1,"b":1}', "{}"),
        (A | {"required": ["z"]}, '{"z":[]}', '{"z":1,"y":1}'),
        ({"properties": {"x": A}}, '{"x":{"a":1}}', '{"x":{"a":1,"b":1}}'),
        ({"properties": {"x": {"type": "object"}}}, '{"x":{"any":1}}', '{"y":1}'),
        ({"allOf": [A, B]}, '{"a":1,"b":1}', '{"a":1,"b":1,"c":1}'),
        ({"anyOf": [A, B]}, '{"b":1}', '{"a":1,"b":1}'),
        ({"$ref": "#/$defs/a", "$defs": {"a": A}, **B}, '{"a":1,"b":1}', '{"a":1,"b":1,"c":1}'),
        (
            {"allOf": [{"properties": {"x": A}}, {"properties": {"x": B}}]},
            '{"x":{"a":1,"b":1}}',
            '{"y":1}',
        ),
    ],
)
def test_closed_parameters_have_only_the_keys_that_are_listed(tiny, schema, valid, invalid):
    sampler = constrained(tiny, closed(json.dumps(schema)))
    assert matches(sampler, valid)
    assert not matches(sampler, invalid)


def test_each_argument_stands_alone(tiny):
    properties = {
        "unit": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
        "same": {"$ref": "#/properties/unit"},
        "inner": {"anyOf": [{"$ref": "#"}, STRING]},
        "free": {"title": "string"},
        "never": {"not": {}},
        "size": {"type": "number"},
    }
    schema = {"type": "object", "properties": properties, "required": ["same"]}
    found = arguments_of(closed(json.dumps(schema | {"$defs": {"unit": {"enum": ["C", 1]}}})))
    unit, same, inner, free, size = found
    assert [argument.name for argument in found if argument.required] == ["same"]
    assert unit.types == same.types == {"string", "integer", "null"}
    assert (len(free.types), size.types) == (7, {"number", "integer"})
    assert matches(constrained(tiny, same.schema), '"C"')
    assert matches(constrained(tiny, free.schema), "[]")
    objects = constrained(tiny, of_types(inner.schema, inner.types - {"string"}))
    assert matches(objects, '{"same":1,"inner":"x"}')
    assert not any(matches(objects, text) for text in ['"x"', '{"same":2}'])


def test_arguments_are_found_behind_references_and_key_lists():
    schema = {"$ref": "#/$defs/both", "$defs": {"both": {"allOf": [A, B]}}}
    assert [argument[:3] for argument in arguments_of(closed(json.dumps(schema)))] == [
        ("a", True, {"integer"}),
        ("b", True, {"integer"}),
    ]
    record = {"propertyNames": {"enum": ["k"]}, "additionalProperties": STRING}
    assert arguments_of(json.dumps(record)) == (("k", False, {"string"}, json.dumps(STRING)),)


def test_the_arguments_of_a_union_allow_what_any_branch_does():
    with_text = B | {"properties": {"a": STRING, "b": INTEGER}, "required": ["a", "b"]}
    found = arguments_of(closed(json.dumps({"anyOf": [A, with_text]})))
    assert [argument[:3] for argument in found] == [
        ("a", True, {"integer", "string"}),
        ("b", False, {"integer"}),
    ]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"enum": ['a"\\\n', "", 1]}, ['a"\\\n', ""], ["1", "a"]),
        ({"pattern": r"^\d+/[/\w]$"}, ["1/a", "12//"], ["٣/a", "x1/a", "1/ab"]),
        ({"pattern": "^a|b$|[$^|]c"}, ["ax", "x\nb", "x|cx"], ["xa", "bx", "c"]),
        ({"pattern": "(?i)^(a|b)$"}, ["A", "b"], ["ab"]),
        ({"pattern": "^$|^x$"}, ["", "x"], ["xx"]),
        ({"pattern": r"^(?=.*\d)(?!0)\w+$"}, ["a1b"], ["ab", "0a"]),
        ({"format": "date"}, ["2024-02-29"], ["2023-02-29"]),
        ({"format": "uri", "maxLength": 12}, ["http://a.b/c"], ["http://a.b/cd", "a"]),
        ({"minLength": 2, "maxLength": 3, "pattern": "é"}, ["é\n", "aéé"], ["é", "ab", "éééé"]),
        ({"anyOf": [{"const": "x"}, INTEGER, STRING | {"minLength": 3}]}, ["x", "abc"], ["1"]),
    ],
)
def test_a_bare_string_matches_the_text_itself(tiny, schema, valid, invalid):
    sampler = lark_sampler(
        tiny, f'start: TEXT\nTEXT: {bare_string(json.dumps(schema)).terminal} "!"'
    )
    assert [text for text in valid + invalid if matches(sampler, text + "!")] == valid


@pytest.mark.parametrize(
    "schema", [{}, STRING, {"anyOf": [STRING, {"const": "x"}]}, STRING | {"format": "path"}]
)
def test_a_bare_string_without_rules_is_none(schema):
    assert bare_string(json.dumps(schema)).terminal is None
