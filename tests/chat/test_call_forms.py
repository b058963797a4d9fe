"""Templates that list tools, but leave it to us to write past calls."""

import pytest

from pyllama import Model, Sampler, Sampling
from pyllama.chat import ChatFormat
from tests.chat.replies import QUESTION, assistant, call, meaning, tokens_of, tool
from tests.chat.templates import template_source, write_model
from tests.chat.test_constrained import allowed_part, may_end, meant
from tests.chatting import prepare

TOOLS = [tool("go", {"to": {"type": "string"}}, ["to"])]
CALLS = [call("go", 1, to="Rome"), call("go", 2, to="Oslo")]
ROME, OSLO = (f'{{"name": "go", "arguments": {{"to": "{to}"}}}}' for to in ("Rome", "Oslo"))


def teaching(instructions):
    """It shows a tool's result as a user's message, as SmolLM3's template does."""
    return (
        "{% if tools %}<|im_start|>system\nFunctions: {{ tools | tojson }}\n"
        + instructions
        + "<|im_end|>\n{% endif %}{% for m in messages %}<|im_start|>"
        "{{ 'user' if m.role == 'tool' else m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


EACH = teaching('Use:\n<tool_call>\n{"name": <name>, "arguments": <object>}\n</tool_call>')
EACH_CALL = f"<tool_call>\n{ROME}\n</tool_call>\n<tool_call>\n{OSLO}\n</tool_call>"
TAGS = ["<tool_call>", "</tool_call>"]
AS_USER = "user\nThe tool returned:\nSun<|im_end|>"
LFM2_TAGS = ["<|tool_call_start|>", "<|tool_call_end|>"]
CASES = {
    "tags as text": (EACH, {}, EACH_CALL, AS_USER),
    "user-defined tags": (EACH, {"user_defined": TAGS}, EACH_CALL, AS_USER),
    "control tokens": (EACH, {"control": TAGS}, EACH_CALL, AS_USER),
    "a list": (
        teaching('Use <function_calls>[{"arguments": ..., "name": ...}, ...]</function_calls>'),
        {},
        f"<function_calls>[{ROME}, {OSLO}]</function_calls>",
        AS_USER,
    ),
    "no tags": (
        teaching('Respond as {"name": function name, "parameters": dictionary}.'),
        {},
        f"{ROME}\n{OSLO}".replace("arguments", "parameters"),
        AS_USER,
    ),
    "in words": (
        template_source("ibm-granite-granite-3.3-2B-Instruct"),
        {},
        f"<|tool_call|>[{ROME}, {OSLO}]",
        "tool<|end_of_role|>Sun",
    ),
    "only in the vocabulary": (
        template_source("LFM2.5-Instruct"),
        {"control": LFM2_TAGS},
        f"<|tool_call_start|>[{ROME}, {OSLO}]<|tool_call_end|>",
        "<|im_start|>tool\nSun",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_form_that_the_model_knows_is_written_allowed_and_read(case, tmp_path):
    source, vocabulary, written, shown_result = CASES[case]
    model = Model(write_model(tmp_path / "model.gguf", source, **vocabulary))
    tokens, first = tokens_of(model, written), prepare(model, QUESTION, tools=TOOLS)
    prompt = model.detokenize(first.prompt, special=True)
    assert prompt.count("Does it") == 1 and "Tools:" not in prompt
    assert ("To call a tool" in prompt) == (case == "only in the vocabulary")

    for choice in "auto", "required":
        lark = prepare(model, QUESTION, tools=TOOLS, tool_choice=choice).lark
        sampler = Sampler(model, _lark=lark)
        assert allowed_part(model, sampler, tokens) == tokens and may_end(model, sampler)
    reply = ChatFormat(model).parse(tokens, QUESTION, TOOLS)
    assert meaning(reply) == meaning(assistant(calls=CALLS))

    ids = [each["id"] for each in reply["tool_calls"]]
    results = [{"role": "tool", "tool_call_id": id_, "content": "Sun"} for id_ in ids]
    second = prepare(model, [*QUESTION, reply, *results], tools=TOOLS).prompt
    after = model.detokenize(second, special=True).removeprefix(prompt)
    assert after.startswith(written) and after.count(shown_result) == 2
    special = [token for token in tokens if token > 280]
    assert [token for token in second[len(first.prompt) :] if token > 280][
        : len(special)
    ] == special


def test_nothing_after_a_result_tells_the_model_to_stop_calling(tiny_of):
    messages = [*QUESTION, assistant(calls=CALLS[:1]), {"role": "tool", "content": "Sun"}]
    with tiny_of() as model:
        prompt = model.detokenize(prepare(model, messages, tools=TOOLS).prompt, special=True)
    after = prompt.partition("Sun\n</tool_response>")[2]
    assert "next step" in after and "answer" not in after


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("case", ["tags as text", "user-defined tags", "control tokens"])
def test_prose_after_a_call_ends_the_reply_and_forces_no_call(case, choice, temperature, tmp_path):
    model = Model(write_model(tmp_path / "model.gguf", EACH, **CASES[case][1]))
    lark = prepare(model, QUESTION, tools=TOOLS, tool_choice=choice).lark
    first, second = (f"<tool_call>\n{each}\n</tool_call>" for each in (ROME, OSLO))
    for space in "", "\n", " \n\n":
        for calls, expected in ([first], CALLS[:1]), ([first, second], CALLS):
            sampler = Sampler(model, Sampling(temperature=temperature, seed=0), _lark=lark)
            drawn = meant(model, sampler, space.join([*calls, "It is sunny."]))
            assert drawn[-1] in model.special_tokens.endings
            reply = ChatFormat(model).parse(drawn, QUESTION, TOOLS)
            assert meaning(reply) == meaning(assistant(calls=expected))


def test_ignore_eos_holds_after_a_call(tmp_path):
    model = Model(write_model(tmp_path / "model.gguf", EACH))
    lark = prepare(model, QUESTION, tools=TOOLS).lark
    drawn = meant(model, Sampler(model, Sampling(ignore_eos=True), _lark=lark), EACH_CALL + "\nIt")
    assert not set(drawn) & set(model.special_tokens.endings)
