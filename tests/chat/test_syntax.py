"""What is derived from two real templates: the worked examples of `derive.py` and `syntax.py`."""

from pyllama import Model
from pyllama.chat.parse.derive import derive
from pyllama.chat.parse.syntax import NAME
from tests.chat.templates import chat_template, template_source, write_model


def derived(name, folder):
    path = write_model(folder / "model.gguf", template_source(name))
    with Model(path, vocab_only=True) as model:
        return derive(chat_template(model), {}, with_tools=True, tools_as_text=False)


def test_calls_that_are_json_between_tags(tmp_path):
    syntax = derived("Qwen-Qwen3-0.6B", tmp_path)
    reasoning, calls, spell = syntax.reasoning, syntax.calls, syntax.controls.spell
    assert (reasoning.opener, reasoning.closer) == ("<think>\n", "</think>")
    assert reasoning.after.call == '\n\n<tool_call>\n{"name": "'
    assert calls.trigger == "<tool_call>"
    assert calls.headers == (f'{NAME}", "arguments": ',)
    assert calls.key_values is None
    assert calls.closer == "}\n</tool_call>"
    assert calls.separator == '\n<tool_call>\n{"name": "'
    assert spell(calls.end) == spell(syntax.content_end) == "<|im_end|>\n"


def test_arguments_that_are_written_one_by_one(tmp_path):
    syntax = derived("google-gemma-4-31B-it", tmp_path)
    arguments, spell = syntax.calls.key_values, syntax.controls.spell
    assert arguments.before_first_key == "{"
    assert arguments.before_value["integer"] == ":"
    assert arguments.after_other.to_next_key == ","
    assert spell(arguments.before_value["string"]) == ':<|"|>'
    assert spell(arguments.after_string.to_call_end) == '<|"|>}<tool_call|>'
    assert spell(arguments.quote) == '<|"|>'
