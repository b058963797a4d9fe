"""`pyllama chat` decodes the start of the next turn while the user reads."""

import threading

import pytest

from pyllama import Sampling, Session
from pyllama.cli.chat_file import SavedChat
from pyllama.cli.conversation import Conversation
from tests.chatting import REASONING_TEMPLATE
from tests.generating import PATIENCE

ANSWER = "xy" * 150
# As most do, this template shows reasoning only since the user's latest message.
TEMPLATE = REASONING_TEMPLATE.replace(
    "if message.reasoning_content", "if message.reasoning_content and loop.last"
)


@pytest.fixture
def conversation(tiny_with):
    model = tiny_with(metadata={"tokenizer.chat_template": TEMPLATE})
    options = {"sampling": Sampling(grammar=f'root ::= "<think>Hm</think>{ANSWER}"')}
    with Session(model, n_threads=1) as session:
        conversation = Conversation(model, session, SavedChat(), options)
        assert conversation.ask("Why?", lambda delta: None).message["reasoning_content"] == "Hm"
        yield conversation


def decoded_next(conversation):
    result = conversation.ask("Go on", lambda delta: None)
    assert result.text == ANSWER
    return result.prompt_tokens - result.cached_tokens


def test_with_no_pause_the_answer_is_decoded_again(conversation):
    assert decoded_next(conversation) > len(ANSWER)


def test_after_a_pause_only_the_new_message_is(conversation):
    conversation.read_ahead()
    conversation._reader.join(PATIENCE)
    assert decoded_next(conversation) < 25


def test_the_next_message_ends_the_reading_and_keeps_what_it_did(conversation, monkeypatch):
    set_context, began = Session.set_context, threading.Event()

    def slowly(session, tokens):
        began.set()
        assert conversation._stop_reading.wait(PATIENCE)
        return set_context(session, tokens)

    monkeypatch.setattr(Session, "set_context", slowly)
    conversation.read_ahead()
    assert began.wait(PATIENCE)
    assert len(ANSWER) - 64 < decoded_next(conversation) < len(ANSWER)
