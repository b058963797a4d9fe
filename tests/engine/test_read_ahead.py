"""An idle engine decodes the start of the next turn, where the template drops past reasoning."""

import threading

import pytest

from pyllama import AbortedError, Engine
from pyllama.chat.options import Chat
from pyllama.engine.engine import start_group
from pyllama.engine.read_ahead import ReadAhead
from pyllama.generation.request import Request
from pyllama.stores import MemoryStore
from tests.chatting import CALL, REASONING_TEMPLATE, TOOLS, user
from tests.generating import PATIENCE, assert_greedy, saying
from tests.models import GENERATING_KINDS
from tests.waiting import eventually

ANSWER = " ".join(["An answer that is worth reading."] * 9)
FIRST = [user("Why?")]
SECOND = [*FIRST, {"role": "assistant", "content": ANSWER}, user("Go on")]


@pytest.fixture
def thinker(request, tiny_with):
    kind = getattr(request, "param", "plain")
    return tiny_with(kind, metadata={"tokenizer.chat_template": REASONING_TEMPLATE})


def answer(
    engine, reads_ahead=True, reply=None, salt=None, reasoning=b"<think>Hm.</think>", **options
):
    sampling = saying(reasoning + (reply or ANSWER.encode()))
    request = Request(Chat(FIRST, **options), sampling=sampling, cache_salt=salt)
    [completion] = start_group(engine, [request], reads_ahead=reads_ahead)
    return completion.result(PATIENCE)


@pytest.fixture
def finished(monkeypatch):
    """It is set when the last chunk of a prompt has been read."""
    event, decode = threading.Event(), ReadAhead._decode_chunk
    monkeypatch.setattr(ReadAhead, "_decode_chunk", lambda *args: decode(*args) or event.set())
    return event


def decoded_next(model, engine, **options):
    result = engine.chat(SECOND, max_tokens=5, **options).result(PATIENCE)
    assert_greedy(model, model.chat_prompt(SECOND), result.tokens)
    return result.prompt_tokens - result.cached_tokens


@pytest.mark.parametrize("thinker", GENERATING_KINDS, indirect=True)
def test_the_next_turn_decodes_only_the_new_message(thinker, finished):
    with Engine(thinker, n_threads=1) as engine:
        assert answer(engine).text == ANSWER
        assert finished.wait(PATIENCE)
        assert decoded_next(thinker, engine) < 25


def test_what_was_read_has_the_salt_and_reaches_the_store(thinker, finished):
    store = MemoryStore(2**24)
    with Engine(thinker, store=store, n_threads=1) as engine:
        answer(engine, salt="a")
        assert finished.wait(PATIENCE)
        assert decoded_next(thinker, engine) == len(thinker.chat_prompt(SECOND))
    with Engine(thinker, store=store, n_threads=1) as engine:
        assert decoded_next(thinker, engine, cache_salt="a") < 25


def test_a_request_interrupts_the_batch_and_reading_goes_on_afterwards(thinker, finished):
    with Engine(thinker, n_threads=1) as engine:
        reader, others, errors = engine._runner.read_ahead, [], []
        apply_adapters, generate = reader._apply_adapters, engine._runner._context.generate

        def arrive(text):  # just before the first batch
            apply_adapters(text)
            if not others:
                others.append(engine.submit([1, 2, 3], 5))

        def watched(*args):
            try:
                return generate(*args)
            except AbortedError as error:
                errors.append(type(error))
                raise

        reader._apply_adapters, engine._runner._context.generate = arrive, watched
        answer(engine)
        assert finished.wait(PATIENCE)
        assert (errors, others[0].done) == ([AbortedError], True)
        assert_greedy(thinker, [1, 2, 3], others[0].result().tokens)
        assert decoded_next(thinker, engine) < 25


def test_a_template_with_no_reasoning_is_read_ahead_if_it_rewrites_answers(tiny_with, finished):
    template = (
        "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}"
        "{% if add_generation_prompt %}[assistant](now){% endif %}"
    )
    model = tiny_with(metadata={"tokenizer.chat_template": template})
    with Engine(model, n_threads=1) as engine:
        answer(engine, reasoning=b"")
        assert finished.wait(PATIENCE)
        assert decoded_next(model, engine) < 25


def test_a_template_that_rewrites_nothing_is_soon_left_alone(tiny):
    with Engine(tiny, n_threads=1) as engine:
        reader = engine._runner.read_ahead
        for count in (1, 2, 3):
            answer(engine, reply=b"xy" * 20, reasoning=b"")
            eventually(lambda count=count: reader._needless == count)
        reader.step = lambda: False  # so that what is added stays
        answer(engine, reply=b"xy" * 20, reasoning=b"")
        assert engine.submit([1], 1).result(PATIENCE).tokens
        assert not reader._to_render


def test_nothing_is_read_after_a_call_or_for_a_python_caller(thinker, monkeypatch):
    rendered = []
    monkeypatch.setattr(ReadAhead, "_render", lambda self, _, request, text: rendered.append(text))
    with Engine(thinker, n_threads=1) as engine:
        answer(engine, reads_ahead=False)
        assert answer(engine, reply=CALL, tools=TOOLS).finish_reason == "tool_calls"
        answer(engine, reply=b"The last one")
        assert eventually(lambda: rendered) == ["The last one"]
        assert not engine._runner.read_ahead._to_render  # the latest is rendered first
