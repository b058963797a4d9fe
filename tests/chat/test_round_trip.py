"""What each template writes as a reply parses back to the same message."""

import pytest

import pyllama
from pyllama.chat import ChatFormat
from tests.chat.replies import (
    QUESTION,
    THOUGHT,
    TOOLS,
    assistant,
    call,
    meaning,
    thinking,
    tokens_of,
    written,
)
from tests.chat.templates import (
    chat_template,
    every_template,
    markers,
    template_source,
    write_model,
)

NOTE = 'She said "hi", it\'s <b>fine</b> & {ok}\\n\n  é 日本)'
NESTED = {"names": ["a, b", 'c"'], "seat": {"row": 3}}
REPLIES = {
    "text": assistant("It is 2 < 3.\n\n    Done [ok]."),
    "reasoning": assistant("Done.", THOUGHT),
    "no arguments": assistant(calls=[call("book_all")]),
    "scalars": assistant(
        calls=[call("book", code="007", note=NOTE, seats=2, price=-1.5, window=False)]
    ),
    "nested": assistant(calls=[call("book", code="", **NESTED)]),
    "two calls": assistant(calls=[call("book", code="true"), call("book", 2, code="12", seats=12)]),
    "text and call": assistant("Booking.", None, [call("book", code="x")]),
    "everything": assistant("Booking.", THOUGHT, [call("book", code="x")]),
}
# docs/limits.md names the same.
NOT_READ = {
    "MiniMax-M3": ["nested"],
    "Qwen3-ASR": ["reasoning", "everything"],
}


def _fits_one_turn(capabilities, case):
    """Otherwise the template splits the reply into several, and no model writes that."""
    if case == "two calls":
        return capabilities.parallel_calls or not capabilities.writes_calls
    has_text_beside_call = case in ("text and call", "everything")
    return not has_text_beside_call or capabilities.text_beside_calls in ("shown", "inserted")


@pytest.mark.parametrize("name", every_template())
def test_a_written_reply_parses_back(name, tmp_path):
    source = template_source(name)
    # Models differ in whether tags such as <think> are control tokens.
    for control in {tuple(markers(source, tags)) for tags in (True, False)}:
        with pyllama.Model(
            write_model(tmp_path / f"{len(control)}.gguf", source, control)
        ) as model:
            chat_format, variables = ChatFormat(model), thinking(model)
            wrong = {}
            for case, reply in REPLIES.items():
                if _fits_one_turn(chat_template(model).capabilities, case):
                    tools = TOOLS if "tool_calls" in reply else None
                    text, expected = written(model, reply, tools)
                    message = chat_format.parse(
                        tokens_of(model, text), QUESTION, tools, template_variables=variables
                    )
                    if meaning(message) != expected:
                        wrong[case] = text, meaning(message)
            assert list(wrong) == NOT_READ.get(name, []), str(wrong)
