"""A model may write arguments in its own order, and no call that breaks its schema is passed on."""

import itertools
import json

import pytest

from pyllama import Model, Sampler
from pyllama.chat import ChatFormat
from tests.chat.replies import QUESTION, assistant, call, meaning, thinking, tokens_of, written
from tests.chat.templates import template_source, write_model
from tests.chat.test_constrained import allowed_part, may_end
from tests.chatting import prepare

INTEGER, TEXT = {"type": "integer"}, {"type": "string"}
NEEDS_A = {"required": ["a"]}
FAMILIES = ["Qwen-Qwen3-0.6B", "meta-llama-Llama-3.2-3B-Instruct", "Qwen3.5-4B", "GLM-4.6"]


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("order") / "model.gguf"
    with Model(write_model(path, template_source(request.param))) as model:
        yield model


def holding(properties, **more):
    return {"type": "object", "properties": properties, **more}


class Tool:
    def __init__(self, model, parameters):
        self._model, self._variables = model, {"template_variables": thinking(model)}
        self._tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
        chat = prepare(model, QUESTION, tools=self._tools, **self._variables)
        self._sampler = Sampler(model, _lark=chat.lark)

    def takes(self, arguments):
        """Whether the grammar allows the call, and whether it is then passed on as one."""
        model, sampler = self._model, self._sampler.clone()
        text = written(model, assistant(calls=[call("f", **arguments)]), self._tools)[0]
        tokens = tokens_of(model, text)
        allowed_part(model, sampler, tokens)
        message = ChatFormat(model).parse(tokens, QUESTION, self._tools, **self._variables)
        return bool(may_end(model, sampler)), meaning(message)[2] == [("f", arguments)]


def test_every_order_of_every_valid_choice(model):
    values = {"a": 1, "ab": "x", "c": 3}
    tool = Tool(model, holding({"a": INTEGER, "ab": TEXT, "c": INTEGER}, required=["ab"]))
    for size in range(4):
        for keys in itertools.permutations(values, size):
            assert tool.takes({key: values[key] for key in keys}) == ("ab" in keys,) * 2, keys


@pytest.mark.parametrize("n_required", [0, 3, 64, 70])
def test_more_arguments_than_a_rule_has_bits(model, n_required):
    keys = [f"k{number}" for number in range(70)]
    tool = Tool(model, holding(dict.fromkeys(keys, INTEGER), required=keys[:n_required]))
    order = [*keys[:6], *keys[:5:-1]] if n_required == 70 else keys[::-1]
    assert tool.takes(dict.fromkeys(order, 1)) == (True, True)
    order.remove("k2")
    assert tool.takes(dict.fromkeys(order, 1)) == (not n_required,) * 2


def test_objects_inside_arguments(model):
    point = holding({"x": INTEGER, "y": INTEGER, "next": {"$ref": "#/$defs/point"}})
    points = {"type": "array", "items": {"anyOf": [{"$ref": "#/$defs/point"}, {"type": "null"}]}}
    tool = Tool(model, holding({"points": points}) | {"$defs": {"point": point}})
    assert tool.takes({"points": [None, {"next": {"y": 1, "x": 2}, "x": 3}]}) == (True, True)
    assert tool.takes({"points": [{"y": 1, "x": "2"}]}) == (False, False)


def test_keys_that_the_schema_allows_without_listing_them(model):
    tool = Tool(model, holding({"to": INTEGER}, additionalProperties=TEXT))
    assert tool.takes({"top": "7", "to": 1, "by": "bus"}) == (True, True)
    assert tool.takes({"top": "7", "to": "x"}) == (False, False)


@pytest.mark.parametrize(
    ("rule", "valid", "invalid"),
    [
        ({"dependentRequired": {"a": ["b"]}}, {"b": 1, "a": 1}, {"a": 1}),
        ({"dependencies": {"a": ["c"]}}, {"a": 1, "c": 1}, {"a": 1, "b": 1}),
        ({"dependentSchemas": {"a": {"required": ["b"]}}}, {"b": 1}, {"a": 1}),
        ({"not": {"required": ["a", "b"]}}, {"a": 1}, {"a": 1, "b": 1}),
        ({"if": holding({"a": {"const": 1}}), "then": {"required": ["b"]}}, {"a": 2}, {"a": 1}),
        (
            {"if": NEEDS_A, "then": {"$ref": "#/$defs/c"}, "$defs": {"c": {"required": ["c"]}}},
            {"a": 1, "c": 1},
            {"a": 1},
        ),
        ({"if": NEEDS_A, "else": {"if": True, "then": {"required": ["c"]}}}, {"c": 1}, {"b": 1}),
        ({"minProperties": 1}, {"a": 1}, {}),
        ({"maxProperties": 1}, {"b": 1}, {"a": 1, "b": 1}),
    ],
)
def test_a_rule_about_all_the_arguments(model, rule, valid, invalid):
    tool = Tool(model, holding({"a": INTEGER, "b": INTEGER}, **rule))
    assert tool.takes(valid) == (True, True)
    assert not tool.takes(invalid)[1]


def test_a_schema_that_a_condition_shares_is_not_closed(model):
    shared = {"$ref": "#/$defs/one"}
    schema = holding({"a": shared, "b": {"type": "object", "not": shared}})
    tool = Tool(model, schema | {"$defs": {"one": holding({"k": {"const": 1}}, required=["k"])}})
    assert tool.takes({"b": {"k": 2}}) == (True, True)
    assert not tool.takes({"b": {"k": 1, "z": 1}})[1]


def test_an_answer_keeps_its_required_keys_in_order_and_loses_no_other(tiny_of):
    schema = holding(
        dict.fromkeys(["note", "why", "verdict"], INTEGER), required=["why", "verdict"]
    )
    with tiny_of() as model:
        sampler = Sampler(model, _lark=prepare(model, QUESTION, response_format=schema).lark)
        for keys in itertools.permutations(schema["properties"]):
            tokens = list(json.dumps(dict.fromkeys(keys, 1)).encode())
            is_allowed = allowed_part(model, sampler.clone(), tokens) == tokens
            assert is_allowed == (keys.index("why") < keys.index("verdict")), keys


@pytest.mark.parametrize(("least", "most"), [(0, 1), (1, 1), (2, 3), (0, 0), (1, 10**12)])
def test_a_list_of_objects_keeps_its_bounds(model, least, most):
    items = {"type": "array", "items": holding({"x": INTEGER}), "minItems": least, "maxItems": most}
    tool = Tool(model, holding({"all": items}))
    for count in range(5):
        assert tool.takes({"all": [{"x": 1}] * count}) == (least <= count <= most,) * 2
