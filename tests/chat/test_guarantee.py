"""Whatever the grammar allows for a guaranteed tool is read back as a valid call."""

import json
import random
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import pytest

from pyllama.chat.tools import parameters_of
from pyllama.constraints.unordered_json import unordered_json
from tests.chat.replies import assistant, call, meaning, tokens_of, written
from tests.chat.test_argument_order import INTEGER, TEXT, holding
from tests.chat.test_constrained import models, parse, sampler_for, wander  # noqa: F401
from tests.chat.test_odd_schemas import function
from tests.components import require_module
from tests.constraints.driving import lark_sampler, matches

jsonschema = require_module("jsonschema")

NUMBER, NULL = {"type": "number"}, {"type": "null"}
EDIT = holding({"old": TEXT | {"minLength": 2}, "all": {"type": "boolean"}}, required=["old"])
GUARANTEED = {
    "text": TEXT,
    "short": TEXT | {"minLength": 2, "maxLength": 4},
    "choice": {"enum": ["it's", 'a "b"', "a\\n", " 7", "7", 8, None]},
    "code": TEXT | {"pattern": "^[a-z ]{1,3}$"},
    "day": TEXT | {"format": "date"},
    "note": {"anyOf": [TEXT, NULL], "default": None},
    "size": {"anyOf": [NUMBER, NULL]},
    "step": INTEGER | {"exclusiveMinimum": -9, "maximum": 2**53 - 1, "multipleOf": 3},
    "share": NUMBER | {"exclusiveMinimum": 0, "maximum": 99.99},
    "words": {"type": "array", "items": TEXT},
    "edits": {"type": "array", "items": {"$ref": "#/$defs/edit"}},
    "extra": {"type": "object"},
    "either": {"oneOf": [INTEGER, TEXT | {"maxLength": 2}]},
}
EXAMPLE = {
    **{"text": "a\n<![CDATA[ & 'b'), \"c\"\\", "short": "\n\n", "choice": "it's", "code": " a "},
    **{"day": "2024-02-29", "note": "null", "size": 1e99, "step": 3, "share": 0.5},
    **{"words": ["</parameter>", "]"], "edits": [{"old": "ab"}], "extra": {"k": [1e99]}},
    "either": "1",
}
TRAPS = ["9e999", "<![CDATA[", "]]>", "\\n", " \n", "True", '["', "')", "')]"]


def is_guaranteed(parameters):
    return parameters_of([function(parameters)])["f"].is_guaranteed


def test_a_random_call_of_a_guaranteed_tool_is_valid(models):  # noqa: F811
    rng = random.Random(0)
    names = list(GUARANTEED)
    for model in models:
        for chosen in (names[:4], names[4:9], names[9:]):
            schema = holding({name: GUARANTEED[name] for name in chosen}, required=chosen)
            schema |= {"additionalProperties": False, "$defs": {"edit": EDIT}}
            assert is_guaranteed(schema)
            tools = [function(schema, description="Does it")]
            example = assistant(calls=[call("f", **{name: EXAMPLE[name] for name in chosen})])
            text = written(model, example, tools)[0]
            sampler = sampler_for(model, tools=tools, tool_choice=function({}))
            for _ in range(5):
                at = rng.randrange(len(text))
                pieces = tokens_of(model, text + text[:at] + "".join(rng.sample(TRAPS, 3)))
                tokens = wander(model, sampler.clone(), pieces, rng, tokens_of(model, text[:at]))
                calls = meaning(parse(model, tokens, tools))[2]
                assert len(calls) == 1, repr(model.detokenize(tokens, special=True))
                jsonschema.validate(calls[0][1], schema)


@pytest.mark.parametrize("schema", [NUMBER, {"type": ["number", "null"]}, {"items": True}, {}])
def test_no_number_is_read_as_infinity(tiny_of, schema):
    with tiny_of() as model:
        sampler = lark_sampler(model, f"start: {unordered_json(json.dumps(schema)).term}")
        form = "[{}]" if "items" in schema else "{}"
        found = [matches(sampler, form.format(text)) for text in ("1.5e+300", "-2e-999", "1e999")]
    assert found == [True, True, False]


@pytest.mark.parametrize(
    ("schema", "allowed", "barred"),
    [
        (INTEGER, ["0", "-7", "9" * 100], ["9" * 101, "1.5", "01"]),
        (INTEGER | {"minimum": 3}, ["3", "9" * 15, str(10**15), str(2**64)], ["9" * 101, "2"]),
        (INTEGER | {"maximum": -3}, ["-3", "-" + "9" * 100], ["-" + "9" * 101, "9" * 20]),
        (NUMBER | {"exclusiveMinimum": 0}, ["0.5", "12", "9" * 20 + ".5"], ["9" * 400 + ".5", "0"]),
        (NUMBER | {"maximum": 9.99}, ["9.9", "-1234.5", "0"], ["-" + "9" * 400 + ".5", "10"]),
        ({"type": "array", "items": INTEGER}, ["[1, 22]"], [f"[{'9' * 101}]"]),
        (
            holding({"\n": INTEGER, "\x1f": INTEGER}, additionalProperties=True),
            [r'{"\n": 1}', r'{"\u001e": "x"}'],
            [r'{"\u000a": "x"}', r'{"\u001F": "x"}'],
        ),
    ],
)
def test_a_guaranteed_value_can_be_read(tiny_of, schema, allowed, barred):
    assert is_guaranteed(holding({"x": schema}))
    with tiny_of() as model:
        sampler = lark_sampler(model, f"start: {unordered_json(json.dumps(schema)).term}")
        assert [text for text in allowed + barred if matches(sampler, text)] == allowed


def test_what_pydantic_usually_writes_is_guaranteed():
    pydantic = require_module("pydantic")

    class Edit(pydantic.BaseModel):
        old: str = pydantic.Field(min_length=1, description="What to replace")
        mode: Literal["first", "all"] = "first"

    class Arguments(pydantic.BaseModel):
        path: Path
        edits: list[Edit]
        first: Edit | None = None
        timeout: float | None = pydantic.Field(None, gt=0)
        environment: dict[str, Any]
        since: datetime

    assert is_guaranteed(Arguments.model_json_schema())


@pytest.mark.parametrize(
    "parameters",
    [
        holding({"x": {"type": "array", "uniqueItems": True}}),
        holding({"x": TEXT | {"pattern": r"^\S+$"}}),
        holding({"x": TEXT | {"format": "regex"}}),
        holding({"x": TEXT | {"contentMediaType": "application/json"}}),
        holding({"x": NUMBER | {"multipleOf": 0.1}}),
        holding({"x": INTEGER | {"multipleOf": 3, "minimum": 0}}),
        holding({"x": INTEGER | {"minimum": 2, "maximum": 1}}),
        holding({"x": TEXT | {"minLength": 2, "maxLength": 1}}),
        holding({"x": {"oneOf": [INTEGER, NUMBER]}}),
        holding({"x": {}}),
        holding({}, additionalProperties=TEXT),
        holding({"x": INTEGER}, minProperties=1),
        holding({"x": False}, required=["x"]),
    ],
)
def test_a_rule_that_some_syntax_leaves_to_the_check_is_not_guaranteed(parameters):
    assert not is_guaranteed(parameters)
