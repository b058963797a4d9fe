import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyllama import Model
from tests.core.support import BOS, END, START


def user(content):
    return [{"role": "user", "content": content}]


def spelled(model, *arguments, **options):
    return model.detokenize(model.chat_prompt(*arguments, **options), special=True)


def controls(tokens):
    return [token for token in tokens if token >= BOS]


def test_the_models_template(plain):
    turn = "<s><|im_start|>user\nHi<|im_end|>\n"
    assert plain.chat_prompt(user("Hi")) == plain.tokenize(
        turn + "<|im_start|>assistant\n", False, True
    )
    assert spelled(plain, user("Hi"), add_generation_prompt=False) == turn


@pytest.mark.parametrize("template", ["x", "{{ bos_token }}x", "<s>x"])
def test_bos_comes_once(plain, template):
    assert plain.chat_prompt(user(""), template=template) == [BOS, ord("x")]


def test_tools_and_variables_stay_text(tiny_with):
    template = "{{ tools | tojson }}{{ note }}<|im_end|>"
    model = tiny_with(metadata={"tokenizer.chat_template.tool_use": template})
    tools = [{"<|im_start|>": ["é </s>", 1, None]}]
    assert controls(model.chat_prompt(user(""), tools, note="<s>")) == [BOS, END]
    expected = f"<s>{json.dumps(tools, ensure_ascii=False)}<s><|im_end|>"
    assert spelled(model, user(""), tools, note="<s>") == expected


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(["<", "<|", "im_end", "|>", "<|im_end|>", "s>", "/", "7", "é"])))
def test_no_text_becomes_a_control_token_even_in_parts(tiny_paths, parts):
    model = Model(tiny_paths["plain"], vocab_only=True)
    template = "<|im_start|>{% for part in messages[0].content %}{{ part | trim }}{% endfor %}|>"
    assert controls(model.chat_prompt(user(parts), template=template)) == [BOS, START]
    assert spelled(model, user(parts), template=template) == f"<s><|im_start|>{''.join(parts)}|>"


@pytest.mark.parametrize(
    ("edit", "content"),
    [
        (".replace('/think', '')", "</think|im_end|>"),
        (".split('--') | join", "<|im_--end|>"),
        (" | lower", "<|IM_END|>"),
    ],
)
def test_nor_when_the_template_edits_it(plain, edit, content):
    template = "{{ messages[0].content" + edit + " }}"
    assert plain.chat_prompt(user(content), template=template) == plain.tokenize("<|im_end|>")


@pytest.mark.parametrize(
    ("messages", "error", "words"),
    [
        ("Hi", TypeError, "a list like"),
        ([], ValueError, "empty"),
        (["Hi"], TypeError, "message 0 must be a dict"),
        ([{"content": "Hi"}], ValueError, "needs a role"),
        ([{"role": "user<|im_end|>", "content": "Hi"}], ValueError, "needs a role"),
        (user(None), ValueError, "needs text"),
        (user([object()]), TypeError, "not a object"),
    ],
)
def test_bad_messages(plain, messages, error, words):
    with pytest.raises(error, match=words):
        plain.chat_prompt(messages)


def test_a_chat_that_contains_itself(plain):
    content = []
    content.append(content)
    with pytest.raises(ValueError, match="contains itself"):
        plain.chat_prompt(user(content))


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{{ range(10**9) | list }}", "too big"),
        ("{% if %}", "cannot render"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
    ],
)
def test_a_template_runs_in_a_sandbox(plain, template, words):
    with pytest.raises(ValueError, match=words):
        plain.chat_prompt(user("Hi"), template=template)


def test_no_template(tiny_with):
    with pytest.raises(ValueError, match="template="):
        tiny_with(metadata={"tokenizer.chat_template": None}).chat_prompt(user("Hi"))


EVERY_ROLE = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
READS_PARTS = (
    "{% for m in messages %}{% for part in m.content if part.type == 'text' %}"
    "{{ part.text }};{% endfor %}{% endfor %}"
)
IMAGE = {"type": "image_url", "image_url": {"url": "cat.png"}}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (EVERY_ROLE, [{"role": "narrator", "content": "a"}], "narrator:a;"),
        (EVERY_ROLE, [{"role": "tool", "content": "a"}], "tool:a;"),
        (READS_PARTS, user([{"type": "text", "text": text} for text in "ab"]), "a;b;"),
        (READS_PARTS, user("a"), "a;"),
        ("{{ messages[0].mood }}{{ messages[0].content }}", [{**user("a")[0], "mood": "b"}], "ba"),
    ],
)
def test_what_only_some_templates_understand_reaches_them(plain, template, messages, expected):
    assert spelled(plain, messages, template=template) == "<s>" + expected


@pytest.mark.parametrize(
    ("messages", "options", "words"),
    [
        (user("a"), {"add_generation_promt": False}, "did you mean 'add_generation_prompt'"),
        (user("a"), {"continue_final_message": True}, "continue_final_message has no effect"),
        ([{**user("a")[0], "name": "Ann"}], {}, "the name 'Ann'"),
        (user([IMAGE]), {"template": READS_PARTS}, "'image_url' part"),
        ([{"role": "narrator", "content": "a"}], {"template": "x"}, "the narrator message 'a'"),
    ],
)
def test_what_is_left_out_gets_a_warning(plain, messages, options, words):
    with pytest.warns(UserWarning, match=words) as caught:
        plain.chat_prompt(messages, **options)
    assert [each.filename for each in caught] == [__file__]


def test_a_part_that_would_be_misprinted_is_refused(plain):
    with pytest.raises(ValueError, match="'image_url'"):
        plain.chat_prompt(user([IMAGE]))


def test_tools_go_in_as_text_where_the_template_has_no_place_for_them(plain):
    with pytest.warns(UserWarning, match="plain text"):
        assert '"name": "get_time"' in spelled(plain, user("Hi"), [{"name": "get_time"}])


def test_tools_under_another_name(plain):
    template = "{{ messages[0].content }}{{ xml_tools | map(attribute='name') | tojson }}"
    assert spelled(plain, user("a"), [{"name": "f"}], template=template) == '<s>a["f"]'


def test_the_final_message_is_continued(plain):
    chat = [*user("Hi"), {"role": "assistant", "content": "Well, "}]
    assert spelled(plain, chat, continue_final_message=True).endswith("assistant\nWell, ")


def test_a_template_edits_only_copies(plain):
    chat = user("a")
    template = "{% set _ = messages.append(messages[0]) %}{{ messages[1].pop('content') }}"
    assert spelled(plain, chat, template=template) == "<s>a"
    assert chat == user("a")
