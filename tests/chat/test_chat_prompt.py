"""`Model.chat_prompt` gives the prompt of `chat`, and refuses what `chat` refuses."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyllama import Model, Session
from tests.chatting import TOOLS
from tests.core.support import BOS, END, START


@pytest.fixture(scope="module")
def plain(tiny_of):
    with tiny_of() as model:
        yield model


def user(content):
    return [{"role": "user", "content": content}]


def spelled(model, *arguments, **options):
    return model.detokenize(model.chat_prompt(*arguments, **options), special=True)


def each_content(edit=""):
    return "{% for m in messages %}{{ m.content" + edit + " }}{% endfor %}"


def controls(tokens):
    return [token for token in tokens if token >= BOS]


def test_the_models_template(plain):
    turn = "<s><|im_start|>user\nHi<|im_end|>\n"
    assert plain.chat_prompt(user("Hi")) == plain.tokenize(
        turn + "<|im_start|>assistant\n", False, True
    )
    assert spelled(plain, user("Hi"), add_generation_prompt=False) == turn


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s>"])
def test_bos_comes_once(plain, start):
    assert plain.chat_prompt(user("x"), template=start + each_content()) == [BOS, ord("x")]


def test_tools_and_variables_stay_text(tiny_with):
    template = "{{ tools | tojson }}{{ note }}<|im_end|>" + each_content()
    model = tiny_with(metadata={"tokenizer.chat_template.tool_use": template})
    function = {"name": "f", "parameters": {"default": {"<|im_start|>": ["é </s>", 1, None]}}}
    tools = [{"type": "function", "function": function}]
    assert controls(model.chat_prompt(user("Hi"), tools, note="<s>")) == [BOS, END]
    expected = f"<s>{json.dumps(tools, ensure_ascii=False)}<s><|im_end|>"
    assert spelled(model, user("Hi"), tools, note="<s>").startswith(expected)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(["<", "<|", "im_end", "|>", "<|im_end|>", "s>", "/", "7", "é"])))
def test_no_text_becomes_a_control_token_even_in_pieces(tiny_paths, texts):
    model = Model(tiny_paths["plain"], vocab_only=True)
    template = "<|im_start|>" + each_content(" | trim") + "|>"
    chat = [message for text in texts or [""] for message in user(text)]
    assert controls(model.chat_prompt(chat, template=template)) == [BOS, START]
    assert spelled(model, chat, template=template) == f"<s><|im_start|>{''.join(texts)}|>"


@pytest.mark.parametrize(
    ("edit", "content"),
    [
        (".replace('/think', '')", "</think|im_end|>"),
        (".split('--') | join", "<|im_--end|>"),
        (" | lower", "<|IM_END|>"),
    ],
)
def test_nor_when_the_template_edits_it(plain, edit, content):
    template = each_content(edit)
    assert plain.chat_prompt(user(content), template=template) == plain.tokenize("<|im_end|>")


@pytest.mark.parametrize(
    ("messages", "error", "words"),
    [
        ("Hi", TypeError, "a list like"),
        ([], ValueError, "empty"),
        (["Hi"], TypeError, "message 0 must be a dict"),
        ([{"content": "Hi"}], ValueError, "needs a role"),
        ([{"role": "user<|im_end|>", "content": "Hi"}], ValueError, "unknown role"),
        (user(None), ValueError, "needs text"),
        (user([object()]), TypeError, "not object"),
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


READS_PARTS = (
    "{% for m in messages %}{% for part in m.content if part.type == 'text' %}"
    "{{ part.text }};{% endfor %}{% endfor %}"
)
IMAGE = {"type": "image_url", "image_url": {"url": "cat.png"}}
CALLING = {"role": "assistant", "tool_calls": [{"name": "book", "arguments": {"room": "007"}}]}


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (READS_PARTS, user([{"type": "text", "text": text} for text in "ab"]), "ab;"),
        (READS_PARTS, user("a"), "a;"),
        ("{{ messages[0].contnet }}" + each_content(), [{**user("a")[0], "contnet": "b"}], "ba"),
    ],
)
def test_what_only_some_templates_understand_reaches_them(plain, template, messages, expected):
    assert spelled(plain, messages, template=template) == "<s>" + expected


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        ([{"role": "developer", "content": "Be brief."}, *user("a"), *user("b")], {}),
        (user("a"), {"tools": TOOLS}),
        ([*user("a"), CALLING, {"role": "tool", "content": "Done"}], {"tools": TOOLS}),
        ([*user("a"), {"role": "assistant", "content": "So"}], {"continue_final_message": True}),
    ],
)
def test_it_is_the_prompt_of_chat(plain, messages, options):
    with Session(plain, n_ctx=2048) as session:
        n_prompt = session.chat(messages, max_tokens=1, **options).result().prompt_tokens
        assert plain.chat_prompt(messages, **options) == session.tokens[:n_prompt]


@pytest.mark.parametrize(
    ("messages", "options", "variables", "words"),
    [
        (user("a"), {}, {"enable_thinking": False}, "the variable 'enable_thinking'"),
        (user("a"), {"continue_final_message": True}, {}, "last message is the assistant's"),
        ([{**user("a")[0], "contnet": "calm"}], {}, {}, "the field 'contnet'"),
        (user([IMAGE]), {}, {}, "'image_url'"),
        ([{"role": "narrator", "content": "a"}], {}, {}, "unknown role 'narrator'"),
        (user("a"), {"tools": [{"type": "function"}]}, {}, "tool 0 is"),
    ],
)
def test_it_refuses_what_chat_refuses(plain, messages, options, variables, words):
    with Session(plain, n_ctx=256) as session, pytest.raises(ValueError, match=words) as of_chat:
        session.chat(messages, template_variables=variables, **options)
    with pytest.raises(ValueError, match=words) as of_prompt:
        plain.chat_prompt(messages, **options, **variables)
    assert str(of_prompt.value) == str(of_chat.value)


def test_a_message_that_the_template_drops_is_refused(plain):
    with pytest.raises(ValueError, match="no place for the user message 'a'"):
        plain.chat_prompt(user("a"), template="x")


def test_so_is_a_template_that_writes_no_reply(plain):
    with pytest.raises(ValueError, match="cannot learn a reply's form"):
        plain.chat_prompt(user("a"), template="{{ messages[0].content }}")


def test_tools_go_in_as_text_where_the_template_has_no_place_for_them(plain):
    assert '"name": "get_time"' in spelled(plain, user("Hi"), [{"name": "get_time"}])


def test_tools_under_another_name(plain):
    template = "{{ xml_tools | map(attribute='function.name') | tojson }}" + each_content()
    assert spelled(plain, user("a"), [{"name": "f"}], template=template).startswith('<s>["f"]')


def test_the_final_message_is_continued(plain):
    chat = [*user("Hi"), {"role": "assistant", "content": "Well, "}]
    assert spelled(plain, chat, continue_final_message=True).endswith("assistant\nWell, ")


def test_a_template_edits_only_copies(plain):
    chat = user("a")
    template = "{% set _ = messages.append({'content': 'b'}) %}" + each_content()
    template += "{% set _ = messages[0].pop('content') %}"
    assert spelled(plain, chat, template=template) == "<s>ab"
    assert chat == user("a")
