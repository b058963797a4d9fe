"""The check of a finished value, above all where it differs from the `jsonschema` library's own."""

import json
import math
import subprocess
import sys

import pytest

from pyllama.constraints.json_schema import searching, validation
from pyllama.constraints.json_schema.arguments import arguments_of
from pyllama.constraints.json_schema.validation import check_fits
from pyllama.constraints.lark import json_value
from pyllama.constraints.unordered_json import unordered_json
from pyllama.errors import GrammarError
from tests.components import require_module
from tests.constraints.driving import lark_sampler, matches

require_module("llguidance")
require_module("jsonschema")
pytestmark = pytest.mark.filterwarnings("error")

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
SELF = {"$ref": "#"}
SET = {"type": "array", "uniqueItems": True}
NAMES = {"type": "object", "propertyNames": {"pattern": "^a", "maxLength": 2}}
EITHER = {"anyOf": [SET, {"type": "array", "items": STRING | {"pattern": "^a"}}]}


def check(schema, value):
    check_fits(json.dumps(schema), value)


def nested_lists(depth, inner):
    for _ in range(depth):
        inner = [inner]
    return inner


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "message"),
    [
        (SET, [1, True, "1"], [1, 1.0], "# breaks 'uniqueItems'"),
        (SET, [[1, 2], [2, 1]], [{"a": 1, "b": 2}, {"b": 2, "a": 1}], "uniqueItems"),
        ({"properties": {"x": {"items": SET}}}, {"x": [[1], [1]]}, {"x": [[1, 1]]}, "#/x/0"),
        (EITHER, ["a", "a"], ["b", "b"], "uniqueItems"),
        (NAMES, {"ab": 1}, {"abc": 1}, "the key 'abc' of # breaks 'maxLength'"),
        ({"type": "object", "minProperties": 2}, {"a": 1, "b": 1}, {"a": 1}, "minProperties"),
    ],
)
def test_what_is_not_enforced_is_checked_at_the_end(tiny, schema, valid, invalid, message):
    text = json.dumps(schema)
    assert matches(lark_sampler(tiny, f"start: {unordered_json(text).term}"), json.dumps(valid))
    check_fits(text, valid)
    with pytest.raises(ValueError, match=message):
        check_fits(text, invalid)
    with pytest.raises(GrammarError, match="as response_format"):
        json_value(text)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "message"),
    [
        ({"multipleOf": 0.1}, 0.3, 0.35, "multipleOf"),
        ({"multipleOf": 0.5}, 10**400, math.inf, "multipleOf"),
        ({"pattern": r"^\w\d$"}, "a1", "é٣", "pattern"),
        ({"pattern": r"^\p{Lu}$"}, "É", "É\n", "pattern"),
        ({"pattern": "^(a+)+$"}, "a" * 100, "a" * 100 + "b", "pattern"),
        ({"not": {"pattern": "^(?!ab)"}}, "abc", "ac", "not"),
        ({"patternProperties": {"^(a+)+$": INTEGER}}, {"a" * 99 + "b": ""}, {"a": ""}, "#/a"),
        (
            {"patternProperties": {r"^\d$": True}, "additionalProperties": False},
            {"3": 1},
            {"٣": 1},
            "the key '٣' is not allowed",
        ),
        ({"format": "date"}, "2024-02-29", "2023-02-29", "2023-02-29"),
        ({"contentMediaType": "application/json"}, "[1]", "[1", "not JSON"),
        (SET, [[1], [True]], [[1], [True], [1]], "uniqueItems"),
        (STRING | {"nullable": True}, "a", None, "type"),
        (DRAFT_4 | {"minimum": 0, "exclusiveMinimum": True}, 0.5, 0, "exclusiveMinimum"),
        (DRAFT_4 | {"maximum": 0, "exclusiveMaximum": False}, 0, 0.5, "maximum"),
        (
            DRAFT_4 | {"type": ["array", "number"], "items": SELF, "multipleOf": 0.1},
            [0.3],
            [""],
            "#/0",
        ),
        (
            {"items": [INTEGER, {"$ref": "#/items/0"}], "additionalItems": STRING},
            [1, 2, ""],
            [1, ""],
            "#/1",
        ),
        ({"properties": {"a": {"required": True}}}, {"a": 1}, {}, "'a'"),
        ({"not": INTEGER | {"required": True}}, "a", 1, "not"),
        (
            {"dependencies": {"a": ["b"], "c": {"required": ["d"]}}},
            {"a": 1, "b": 1},
            {"c": 1},
            "'d'",
        ),
        ({"anyOf": [SELF, INTEGER]}, 1, "a", "type"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_value_is_judged_as_the_grammar_would_judge_it(schema, valid, invalid, message):
    check(schema, valid)
    with pytest.raises(ValueError, match=f"does not fit its JSON schema: .*{message}"):
        check(schema, invalid)


def test_unions_of_references_do_not_take_exponential_time():
    schema = {"type": "array", "anyOf": [{"items": SELF}, {"items": SELF, "minItems": 1}]}
    with pytest.raises(ValueError, match="breaks 'type'"):
        check(schema, nested_lists(50, 1))


def test_a_large_set_of_objects_is_checked():
    check(SET, [{"n": n} for n in range(20_000)])


def test_a_value_that_would_overflow_the_stack_is_refused():
    with pytest.raises(ValueError, match="nested too deeply"):
        check({"items": SELF}, nested_lists(5000, []))


def test_a_check_that_runs_out_of_time_refuses_the_value(monkeypatch):
    monkeypatch.setattr(searching, "MAX_SECONDS", -1)
    with pytest.raises(ValueError, match="more than the limit"):
        check(INTEGER, 1)


def test_backtracking_stops_at_the_time_limit(monkeypatch):
    monkeypatch.setattr(searching, "MAX_SECONDS", 0.05)
    with pytest.raises(ValueError, match="more than the limit"):
        check({"pattern": r"^(?=.)(a|aa|a)+\1$"}, "a" * 5000 + "b")


def test_another_document_is_never_read(tmp_path):
    (other := tmp_path / "other.json").write_text("false")
    check({"$ref": other.as_uri()}, 1)


def test_an_argument_keeps_the_definitions_that_its_conditions_refer_to():
    properties = {"a": INTEGER | {"not": {"$ref": "#/$defs/zero"}}}
    schema = {"properties": properties, "$defs": {"zero": {"const": 0}}}
    argument, _ = arguments_of(json.dumps(schema))
    check_fits(argument.schema, 1)
    with pytest.raises(ValueError, match="breaks 'not'"):
        check_fits(argument.schema, 0)


def test_the_library_is_imported_only_when_it_is_needed():
    program = f"import sys, {validation.__name__}; sys.exit('jsonschema' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
