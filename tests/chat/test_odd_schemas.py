"""A chat takes any schema: the grammar enforces what it can, and the rest is checked at the end."""

import itertools
import json
from types import SimpleNamespace

import pytest

from pyllama import GrammarError, Model
from pyllama.chat.answer import answer_format
from pyllama.chat.tools import parameters_of
from pyllama.constraints import cache
from pyllama.constraints.json_schema import loosening
from pyllama.constraints.lark import json_value
from pyllama.constraints.unordered_json import unordered_json
from tests.chat.templates import template_source, write_model
from tests.chat.test_argument_order import INTEGER, TEXT, Tool, holding
from tests.components import require_module

SYNTAXES = ["Qwen-Qwen3-0.6B", "Qwen3.5-4B", "google-gemma-4-31B-it", "LFM2.5-8B-A1B"]
A, B = holding({"a": INTEGER}, required=["a"]), holding({"b": INTEGER}, required=["b"])
INTEGERS = {"type": "array", "items": INTEGER}


@pytest.fixture(scope="module", params=SYNTAXES)
def model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("odd") / "model.gguf"
    with Model(write_model(path, template_source(request.param))) as model:
        yield model


def function(parameters, name="f", **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def wrapped(schema, **more):
    return {"type": "json_schema", "json_schema": {"name": "n", "schema": schema, **more}}


# A schema, a valid value, one that only the check refuses, and one that the grammar still does.
CHECKED = {
    "contains": (INTEGERS | {"contains": {"const": 1}}, [2, 1], [2], ["1"]),
    "maxContains": (INTEGERS | {"contains": {"const": 1}, "maxContains": 1}, [1], [1, 1], [[]]),
    "unevaluatedItems": (
        {"type": "array", "allOf": [{"prefixItems": [INTEGER]}], "unevaluatedItems": False},
        *([1], [1, 2], [True]),
    ),
    "unevaluatedProperties": (
        {"anyOf": [A, holding({"b": INTEGER})], "unevaluatedProperties": False, "required": ["c"]}
        | {"type": "object", "if": {"required": ["a"]}, "then": {"properties": {"c": True}}},
        *({"a": 1, "c": 1}, {"b": 1, "c": 1}, {"a": 1}),
    ),
    "look-around": (TEXT | {"pattern": r"^(?!.*(.)\1)[a-z]+$"}, "aba", "abb", "A"),
    "words in a length": (
        TEXT | {"pattern": r"^(?:\S+\s+){0,99}\S+$", "maxLength": 5000},
        *("a b", "a" * 5001, " a"),
    ),
    "overlapping oneOf": (
        {"oneOf": [INTEGER | {"minimum": 0}, INTEGER | {"maximum": 5}]},
        7,
        3,
        [],
    ),
    "many digits": (INTEGER | {"const": 2**60 + 1}, 2**60 + 1, 2**60, 1.5),
    "overlapping keys": (
        {"type": "object", "patternProperties": {"^a": INTEGER, "b$": {"minimum": 2}}},
        *({"ab": 2}, {"ab": 1}, []),
    ),
    "regex": (holding({"r": TEXT | {"format": "regex"}}), {"r": "a*"}, {"r": "*"}, {"r": 1}),
}
NOT_IN_GEMMAS_QUOTES = ("unevaluatedProperties", "overlapping keys")  # they are held to JSON


@pytest.mark.parametrize("name", CHECKED)
def test_only_the_odd_rule_is_left_to_the_check(model, name):
    schema, valid, checked, barred = CHECKED[name]
    if '<|"|>' in model.metadata["tokenizer.chat_template"] and name in NOT_IN_GEMMAS_QUOTES:
        return
    tool = Tool(model, holding({"x": schema, "n": INTEGER | {"maximum": 5}}))
    assert tool.takes({"x": valid, "n": 1}) == (True, True)
    assert tool.takes({"x": checked}) == (True, False)
    assert tool.takes({"x": barred}) == (False, False)
    assert tool.takes({"x": valid, "n": 6}) == (False, False)


# Each of these takes the text "a", and has something that can be neither enforced nor checked.
MEANINGLESS = {
    "Unknown format 'json'": TEXT | {"format": "json"},
    "'minLength' has a value of the wrong type": TEXT | {"minLength": "two"},
    "Invalid type: STRING": {"type": "STRING"},
    "'string' is not a schema": "string",
    "pattern '\\(' is malformed": TEXT | {"pattern": "("},
    "leads nowhere": TEXT | {"$ref": "#/$defs/missing"},
    "is not in this schema": TEXT | {"$ref": "other.json"},
    "'required' has a value": TEXT | {"not": {"required": "a"}},
}


@pytest.mark.parametrize("cause", MEANINGLESS)
def test_what_has_no_meaning_is_ignored(model, cause):
    tool = Tool(model, holding({"x": holding({"y": MEANINGLESS[cause]})}))
    assert tool.takes({"x": {"y": "a"}}) == (True, True)
    assert tool.takes({"x": {"y": []}}) == (False, False)


@pytest.mark.parametrize(
    ("cause", "schema"),
    [*MEANINGLESS.items(), *((name, CHECKED[name][0]) for name in ("contains", "look-around"))],
)
def test_only_what_is_strict_is_refused(cause, schema):
    odd = holding({"x": schema})
    assert len(parameters_of([function(A, strict=True), function(odd, "odd", strict=False)])) == 2
    with pytest.raises(GrammarError, match=f"in the tool 'odd', .*#/properties/x.*{cause}"):
        parameters_of([function(A), function(odd, "odd", strict=True)])
    assert answer_format(wrapped(odd)) and answer_format(odd)
    with pytest.raises(GrammarError, match=cause):
        answer_format(wrapped(odd, strict=True))


@pytest.mark.parametrize(
    "schema",
    [
        INTEGERS | {"uniqueItems": True},
        {"type": "object", "propertyNames": {"pattern": "^a", "maxLength": 2}},
        {"oneOf": [A, B]},
        A | {"dependentRequired": {"a": ["b"]}},
        TEXT | {"nullable": True, "max_length": 1, "maxItems": "of another type"},
    ],
)
def test_strict_takes_what_ordinary_types_bring(schema):
    assert parameters_of([function(holding({"x": schema}), strict=True)])
    assert answer_format(wrapped(schema, strict=True))


@pytest.mark.parametrize(
    ("reference", "definitions"),
    [
        ({"$ref": "#size"}, {"n": INTEGER | {"$anchor": "size"}}),
        ({"$ref": "#size"}, {"n": INTEGER | {"$id": "#size"}}),
        ({"$ref": "http://x/top#/$defs/a%20b"}, {"a b": INTEGER}),
        ({"$ref": "in"}, {"n": False, "m": {"$id": "in", "$ref": "#/n", "n": INTEGER}}),
        ({"$id": "a-mere-label", "$ref": "#/$defs/n"}, {"n": INTEGER}),
        (
            {"$ref": "in"},
            {
                "outer": INTEGER | {"$dynamicAnchor": "t"},
                "m": {"$id": "in", "$dynamicRef": "#t", "$defs": {"t": {"$dynamicAnchor": "t"}}},
            },
        ),
    ],
)
def test_any_reference_within_the_schema_is_enforced(model, reference, definitions):
    tool = Tool(model, holding({"x": reference}) | {"$id": "http://x/top", "$defs": definitions})
    assert [tool.takes({"x": 1}), tool.takes({"x": []})] == [(True, True), (False, False)]


def test_a_string_with_a_long_limit_can_be_closed(model):
    assert (
        Tool(model, holding({"x": TEXT | {"maxLength": 10_000}})).takes({"x": "a"}) == (True,) * 2
    )


def test_parameters_that_are_a_union(model):
    tool = Tool(model, {"anyOf": [A, B]})
    assert tool.takes({"a": 1}) == tool.takes({"b": 1}) == (True, True)
    assert tool.takes({}) == tool.takes({"a": 1, "b": 1}) == (False, False)


def test_closing_its_branches_does_not_hide_that_a_value_fits_two():
    answer = answer_format({"oneOf": [holding({"a": INTEGER}), holding({"b": INTEGER})]})
    with pytest.raises(ValueError, match="oneOf"):
        answer.parse('{"a": 1}')


def test_fields_without_properties_around_them_are_the_arguments(model):
    tool = Tool(model, {"city": TEXT, "days": "int"})
    assert tool.takes({"city": "7", "days": 2}) == (True, True)
    assert tool.takes({"days": "two"}) == (False, False)
    with pytest.raises(GrammarError, match="'city' is no keyword"):
        answer_format({"city": "Oslo"})


@pytest.mark.parametrize(
    "parameters",
    [
        TEXT,
        holding({"x": {"enum": []}}, required=["x"]),
        holding({"x": INTEGER | {"minimum": 2, "maximum": 1}}),
        holding({"x": TEXT | {"minLength": 2, "maxLength": 1}}),
        holding({"x": {"$ref": "#"}}, required=["x"]),
        holding({"x": {"type": "array", "items": False}}),
        holding({f"k{n}": INTEGER for n in range(1001)}),
    ],
)
def test_a_tool_that_makes_no_sense_does_not_sink_the_request(model, parameters):
    assert Tool(model, parameters).takes({"x": [1]})[1] == (parameters is TEXT)


@pytest.mark.parametrize(
    "schema",
    [INTEGER | {"minimum": 2, "maximum": 1}, holding({"x": {"$ref": "#"}}, required=["x"])],
)
def test_an_answer_that_nothing_fits_is_refused(schema):
    with pytest.raises(GrammarError, match=r"Unsatisfiable|without end"):
        answer_format(wrapped(schema))


def test_the_search_for_what_compiles_has_a_time_limit(monkeypatch):
    schema = json.dumps(holding({"x": {"const": 2**60}, "n": INTEGER}))
    assert [gap[:2] for gap in unordered_json(schema).gaps] == [("#/properties/x", "const")]
    monkeypatch.setattr(loosening, "MAX_SECONDS", -1)
    monkeypatch.setattr(cache, "_cache", cache._Cache())
    assert len(unordered_json(schema).gaps) == 4


def test_a_tool_is_prepared_once_and_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "_cache", cache._Cache())
    monkeypatch.setattr(cache, "MAX_CHARACTERS", 20_000)
    first = parameters_of([function(A)])["f"]
    assert parameters_of([function(A)])["f"] is first
    for number in range(20):
        parameters_of([function(holding({f"k{number}": INTEGER}))])
    assert parameters_of([function(A)])["f"] is not first


def multiple_of(step):
    return {"type": "number", "multipleOf": step}


@pytest.mark.parametrize(
    "schema",
    [
        multiple_of(2**30) | {"minimum": 2**30, "maximum": 2**40},
        multiple_of(99400891) | {"minimum": 1},
        multiple_of(9.9400891),
        multiple_of(10**9),
        {"allOf": [multiple_of(9973), multiple_of(9967)]},
        {"allOf": [multiple_of(9973), multiple_of(1e-6)]},
        {"allOf": [holding({"a": multiple_of(9973)}), holding({"a": multiple_of(9967)})]},
        holding({"a": multiple_of(9973)}, patternProperties={"^a": multiple_of(9967)}),
        holding({"a": multiple_of(9973), "b": {"$ref": "#"} | holding({"a": multiple_of(9967)})}),
    ],
)
def test_a_large_multiple_never_reaches_llguidance(schema):
    with pytest.raises(GrammarError, match="smaller multipleOf"):
        json_value(json.dumps(schema))
    assert [gap.keyword for gap in unordered_json(json.dumps(schema)).gaps] == ["multipleOf"]


def test_a_large_multiple_is_left_to_the_check(model):
    tool = Tool(model, holding({"x": multiple_of(2**30), "a": multiple_of(1024)}))
    assert tool.takes({"x": 2**31, "a": 2048}) == (True, True)
    assert [tool.takes({"x": 5}), tool.takes({"a": 5})] == [(True, False), (False, False)]


CLOCK = {"pattern": r"^\d\d:\d\d$"}


@pytest.mark.parametrize(
    ("rules", "valid", "invalid"),
    [
        (CLOCK | {"format": "time"}, "10:00", "10:00:00Z"),
        ({"allOf": [CLOCK, {"format": "time"}]}, "10:00", "10:00:00Z"),
        ({"format": "uri", "pattern": " "}, "a b", "http://a.b"),
        ({"format": "date", "pattern": r"^(?!.*00)\d{8}$"}, "20240101", "2024-01-01"),
        ({"format": "date", "pattern": "^2024"}, "2024-01-01", "2024"),  # both can hold
    ],
)
def test_a_format_gives_way_to_a_pattern_that_rules_it_out(model, rules, valid, invalid):
    schema = holding({"x": TEXT | rules}, required=["x"])
    tool = Tool(model, schema)
    assert [tool.takes({"x": valid}), tool.takes({"x": invalid})] == [(True, True), (False, False)]
    assert answer_format(schema).parse(json.dumps({"x": valid})) == {"x": valid}


def test_a_shared_format_gives_way_only_beside_the_pattern(model):
    time = {"$ref": "#/$defs/time"}
    definitions = {"$defs": {"time": TEXT | {"format": "time"}}}
    tool = Tool(model, holding({"x": time | CLOCK, "y": time}) | definitions)
    assert [tool.takes({"x": "10:00"}), tool.takes({"y": "10:00"})] == [(True, True), (False,) * 2]


def test_an_unknown_format_under_not_rules_nothing_out():
    assert answer_format(TEXT | {"not": {"format": "foo"}}).parse('"a"') == "a"


def test_tools_share_the_time_limit_and_one_that_was_cut_short_is_tried_again(monkeypatch):
    monkeypatch.setattr(cache, "_cache", cache._Cache())
    clock = SimpleNamespace(thread_time=itertools.count().__next__)  # a second for each trial
    monkeypatch.setattr(loosening, "time", clock)
    monkeypatch.setattr(loosening, "MAX_SECONDS", 8)
    tools = [function(holding({name: {"const": 2**60}, "n": INTEGER}), name) for name in "ab"]
    first, second, third = (parameters_of(tools) for _ in range(3))
    assert first["a"] is second["a"]
    assert first["b"] is not second["b"] is third["b"]
    assert [gap.keyword for gap in unordered_json(third["b"].closed).gaps] == ["const"]


def test_a_rule_that_a_class_adds_is_checked_though_pydantic_writes_it_too():
    pydantic = require_module("pydantic")

    class Answer(pydantic.BaseModel):
        ranks: list[int] = pydantic.Field([], json_schema_extra={"uniqueItems": True})
        tags: set[int] = pydantic.Field(set())
        names: dict[int, int] = pydantic.Field({}, json_schema_extra={"minProperties": 2})

    answer = answer_format(Answer)
    assert answer.parse('{"ranks": [1, 2], "tags": [1, 1]}').tags == {1}
    with pytest.raises(ValueError, match="uniqueItems"):
        answer.parse('{"ranks": [1, 1]}')
    with pytest.raises(ValueError, match="minProperties"):
        answer.parse('{"names": {"1": 1}}')
