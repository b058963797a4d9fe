"""In a chat, a stop string ends the content. It does nothing in reasoning or in a call."""

import random

import pytest

from pyllama import Engine, Session
from pyllama.generation.completion import TextStream
from pyllama.testing.models.vocabulary import control_token
from tests.chatting import CALL, REASONING_TEMPLATE, TOOLS, user
from tests.generating import saying

START, FIM = control_token("<|im_start|>"), control_token("<|fim_prefix|>")


@pytest.fixture(params=[Session, Engine])
def chat(request, tiny_with):
    model = tiny_with(metadata={"tokenizer.chat_template": REASONING_TEMPLATE})
    with model, request.param(model, 2048, n_threads=1) as source:
        yield lambda said, stop, **options: source.chat(
            [user("Hi")], sampling=saying(said), stop=stop, **options
        )


@pytest.mark.parametrize(
    ("stop", "content", "written"),
    [
        ("Q:", "At six.\n", "At six.\nQ:"),
        ("\n", "At six.", "At six.\n"),  # and not the line breaks that follow the reasoning
        (".\n", "At six", "At six.\n"),
        ("At", "", "At"),
    ],
)
def test_the_reasoning_is_whole(chat, stop, content, written):
    thought = "<think>\nQ: At six.\nYes.\n</think>\n\n"
    completion = chat(f"{thought}At six.\nQ: More?".encode(), stop)
    result, deltas = completion.result(), list(completion.stream_deltas())
    assert result.message["reasoning_content"] == "Q: At six.\nYes."
    assert (result.text, result.message["content"]) == (content, content)
    assert "".join(completion) == "".join(delta.content for delta in deltas) == content
    assert (result.finish_reason, bytes(result.tokens).decode()) == ("stop", thought + written)
    assert "".join(TextStream(completion)) == thought + content


@pytest.mark.parametrize("stop", ["think", "</think>", ">Y", "<"])
def test_a_marker_is_no_content(chat, stop):
    result = chat(b"<think>Hm</think>Yes", stop).result()
    assert (result.text, result.finish_reason) == ("Yes", "eos")


@pytest.mark.parametrize("stop", ["007", "}", "</tool_call>", "<tool_call>", " "])
def test_a_call_is_whole(chat, stop):
    result = chat(CALL, stop, tools=TOOLS).result()
    assert (result.finish_reason, len(result.message["tool_calls"])) == ("tool_calls", 1)


def test_a_stop_before_a_call_ends_the_reply(chat):
    result = chat(b"Done. END " + CALL, "END", tools=TOOLS).result()
    assert result.message == {"role": "assistant", "content": "Done. "}


def test_a_stop_in_text_that_was_held_back_until_the_end(chat):
    result = chat(b"a <tool", "<t", tools=TOOLS).result()
    assert (result.text, result.finish_reason) == ("a ", "stop")


@pytest.mark.parametrize(
    ("said", "stop", "content", "reason"),
    [
        ([*b"a ", START, *b"b"], "<|im_start|>", "a ", "stop"),
        ([*b"a\n", START, *b"b"], "\n<|im_start|>", "a", "stop"),
        ([*b"a", FIM, *b"xb"], "<|fim_prefix|>x", "a", "stop"),
        ([*b"a", FIM, *b"yb"], "<|fim_prefix|>x", "ayb", "eos"),
        ([FIM, *b"b"], "<|fim_prefix|>", "", "stop"),
        ([*b"<think>a", FIM, *b"</think>b"], "<|fim_prefix|>", "b", "eos"),
        ([*b"aE", FIM, *b"NDb"], "END", "a", "stop"),
    ],
)
def test_a_stop_may_spell_a_control_token(chat, said, stop, content, reason):
    result = chat(said, stop).result()
    assert (result.text, result.finish_reason) == (content, reason)


def test_the_content_is_what_it_would_be_with_no_stop_cut_at_the_stop(chat):
    rng = random.Random(0)
    for _ in range(150):
        reasoning, answer, stop = ("".join(rng.choices("ab <\n", k=k)) for k in (6, 10, 2))
        said = f"<think>{reasoning}</think>{answer}.".encode()
        whole, cut = chat(said, ()).result(), chat(said, stop).result()
        assert cut.message == whole.message | {"content": whole.text.partition(stop)[0]}, said
        assert cut.finish_reason == ("stop" if stop in whole.text else "eos")


@pytest.mark.parametrize("answer", ["Hello.", ""])
@pytest.mark.parametrize(
    ("end", "stop"), [("<|end_of_turn|>", "<|end_of_turn|>"), ("\n###", "###")]
)
def test_a_stop_may_be_the_text_that_ends_a_turn(tiny_with, answer, end, stop):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}" + end + "{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    model = tiny_with(metadata={"tokenizer.chat_template": template})
    with model, Session(model, n_threads=1) as session:
        said = saying(f"{answer}{end}user: More?".encode())
        result = session.chat([user("Hi")], sampling=said, stop=stop).result()
    assert (result.text, result.finish_reason) == (answer, "stop")
