"""`Model(chat_template=...)`."""

import json
from pathlib import Path

import pytest

from pyllama import Engine, Model, Session
from tests.generating import PATIENCE

TEMPLATE = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


def test_the_advice_for_a_model_with_none_can_be_followed(tiny_with):
    bare = tiny_with(metadata={"tokenizer.chat_template": None})
    with pytest.raises(ValueError, match=r"chat_template=text.*--chat-template FILE"):
        bare.chat_prompt(HI)
    model = Model(bare.path, chat_template=TEMPLATE)
    with Session(model, 256, n_threads=1) as session, Engine(model, 256, n_threads=1) as engine:
        answer = session.chat(HI, max_tokens=4).result().tokens
        assert model.detokenize(session.tokens[:-4]) == "[Hi]"
        assert engine.chat(HI, max_tokens=4).result(PATIENCE).tokens == answer


def test_it_replaces_the_template_for_tools_too(tiny_with):
    own = tiny_with(metadata={"tokenizer.chat_template.tool_use": "For tools" + TEMPLATE})
    long = TEMPLATE + "{#" + "é" * 100_000 + "#}"
    model = Model(own.path, chat_template=long)
    assert model.chat_template == model.share().chat_template == long
    assert own.detokenize(own.chat_prompt(HI, TOOLS)).startswith("For tools[")
    assert model.detokenize(model.chat_prompt(HI, TOOLS)).startswith("[")


def test_a_saved_state_stays_valid(tiny_of):
    saved = Session(tiny_of(), 256, n_threads=1)
    saved.advance("Hello")
    session = Session(tiny_of(chat_template=TEMPLATE), 256, n_threads=1)
    session.restore(saved.save())
    assert session.tokens == saved.tokens


@pytest.mark.parametrize(
    ("template", "kind", "message"),
    [
        (Path("template.jinja"), TypeError, "read_text"),
        (TEMPLATE.encode(), TypeError, "not bytes"),
        ("", ValueError, "never reads `messages`"),
        ("chatml", ValueError, "not its name"),
        ("\n{% for message in messages %}", ValueError, "Jinja in line 2"),
        ("{{ messages | unheard_of }}", ValueError, "unheard_of"),
        ("{{ messages }}\ud800", ValueError, "surrogates"),
        (json.dumps({"chat_template": TEMPLATE}), ValueError, "is JSON"),
        (json.dumps([{"name": "default", "template": TEMPLATE}]), ValueError, "is JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isalpha() else "",
)
def test_a_bad_template_is_refused_before_the_model_is_looked_for(template, kind, message):
    with pytest.raises(kind, match=message):
        Model("absent.gguf", chat_template=template)
    with pytest.raises(kind, match=message):
        Model.from_hub("no repository", chat_template=template)


def test_a_byte_order_mark_stays_out_of_the_prompt(tiny_paths):
    models = (Model(tiny_paths["plain"], chat_template=mark + TEMPLATE) for mark in ("", "\ufeff"))
    plain, marked = (each.chat_prompt([{"role": "user", "content": "Hi"}]) for each in models)
    assert plain == marked
