"""`chat` on a session and on an engine. The tiny model says what each test has it say."""

import asyncio
import json
import pickle
import threading

import pytest

from pyllama import BusyError, ClosedError, ContextFullError, Engine, Sampling, Session
from pyllama.stores import MemoryStore
from tests.chatting import CALL, REASONING_TEMPLATE, TOOLS, user
from tests.components import require_module
from tests.generating import SamplingPause, alone, saying

HI = [user("Hi")]
NUMBERS = {"type": "array", "items": {"type": "integer"}}


@pytest.fixture(params=[Session, Engine])
def start(request):
    return lambda model, n_ctx=2048: request.param(model, n_ctx, n_threads=1)


@pytest.fixture
def source(start, tiny):
    with start(tiny) as made:
        yield made


def joined(deltas):
    return "".join(d.reasoning for d in deltas), "".join(d.content for d in deltas)


def test_a_chat_continues_its_rendered_prompt(start, any_tiny):
    prompt = any_tiny.chat_prompt(HI)
    with start(any_tiny) as source:
        completion = source.chat(HI, max_tokens=8)
        text, result = "".join(completion), completion.result()
    assert (result.tokens, result.prompt_tokens) == (alone(any_tiny, prompt, 8), len(prompt))
    assert result.message == {"role": "assistant", "content": text}
    assert (result.text, result.parsed, result.finish_reason) == (text, None, "length")
    assert pickle.loads(pickle.dumps(result)) == result


def test_reasoning_is_apart_from_content(start, tiny_with):
    with tiny_with(metadata={"tokenizer.chat_template": REASONING_TEMPLATE}) as model:
        with start(model) as source:
            completion = source.chat(HI, sampling=saying("<think>Hm, é</think>Yes".encode()))

            async def read():
                return [delta async for delta in completion.stream_deltas()]

            deltas = asyncio.run(read())
        assert joined(deltas) == ("Hm, é", "Yes")
        assert list(completion.stream_deltas()) == deltas
        assert "".join(completion) == completion.result().text == "Yes"
        assert completion.result().message["reasoning_content"] == "Hm, é"


def test_a_call_ends_the_reply(source):
    completion = source.chat(HI, tools=TOOLS, sampling=saying(CALL))
    [streamed] = [call for delta in completion.stream_deltas() for call in delta.tool_calls]
    result = completion.result()
    [call] = result.message["tool_calls"]
    assert streamed == call | {"index": 0}
    assert json.loads(call["function"]["arguments"]) == {"room": "007"}
    assert (result.finish_reason, result.text, result.parsed) == ("tool_calls", "", None)


def test_a_call_that_is_cut_off_is_content(source):
    result = source.chat(HI, tools=TOOLS, sampling=saying(CALL), max_tokens=40).result()
    assert (result.finish_reason, "tool_calls" in result.message) == ("length", False)
    assert result.text.encode() == CALL[:40]


def test_the_same_call_has_a_new_id_each_time(source):
    replies = [source.chat(HI, tools=TOOLS, sampling=saying(CALL)).result() for _ in range(3)]
    assert len({each.message["tool_calls"][0]["id"] for each in replies}) == 3


def test_only_an_answer_that_ends_is_parsed(source):
    def parsed(**limit):
        options = {"response_format": NUMBERS, "sampling": saying(b"[12]")}
        return source.chat(HI, **options, **limit).result().parsed

    assert [parsed(), parsed(max_tokens=3), parsed(stop="2")] == [[12], None, None]


def test_a_validator_runs_once_on_the_readers_thread_and_fails_only_that_reader(source):
    pydantic, threads = require_module("pydantic"), []

    class Even(pydantic.BaseModel):
        n: int

        @pydantic.field_validator("n")
        @classmethod
        def check(cls, n):
            threads.append(threading.current_thread())
            if n % 2:
                raise ValueError("it is odd")
            return n

    odd = source.chat(HI, response_format=Even, sampling=saying(b'{"n":1}'))
    for read in (lambda: list(odd), odd.result, lambda: list(odd.stream_deltas())):
        with pytest.raises(ValueError, match="it is odd"):
            read()
    threads.clear()
    even = source.chat(HI, response_format=Even, sampling=saying(b'{"n":2}'))
    assert ("".join(even), even.result().parsed.n) == ('{"n":2}', 2)
    assert threads == [threading.current_thread()]


def test_a_plain_completions_deltas_are_its_text(tiny):
    with Engine(tiny, 64, n_threads=1) as engine:
        completion = engine.submit("a", sampling=saying(b"<think>b"), stop="b")
        assert joined(list(completion.stream_deltas())) == ("", "<think>")
        assert ("".join(completion), completion.result().message) == ("<think>", None)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"messages": "Hi"}, TypeError, "messages"),
        ({"messages": [], "drop_oldest": True}, ValueError, "empty"),
        ({"messages": [user("x" * 3000)]}, ContextFullError, "drop_oldest=True"),
        ({"messages": [user("x" * 3000)], "drop_oldest": True}, ContextFullError, "last turn"),
        ({"drop_oldest": "yes"}, TypeError, "drop_oldest"),
        ({"max_tokens": -1}, ValueError, "max_tokens"),
        ({"max_token": 1}, TypeError, "did you mean 'max_tokens'"),
        ({"tool": []}, TypeError, "did you mean 'tools'"),
        ({"temperature": 1}, TypeError, r"sampling=Sampling\(temperature="),
        ({"tool_choice": "required"}, ValueError, "tool"),
        (
            {"response_format": NUMBERS, "sampling": Sampling(grammar='root ::= "a"')},
            ValueError,
            "leave one out",
        ),
    ],
)
def test_a_refused_chat_raises_at_once_and_changes_nothing(source, options, error, cause):
    first = source.chat(HI, max_tokens=4).result()
    before = getattr(source, "tokens", None)
    with pytest.raises(error, match=cause):
        source.chat(**{"messages": [user("Other")]} | options)
    assert getattr(source, "tokens", None) == before
    assert source.chat(HI, max_tokens=4).result().tokens == first.tokens


def test_a_huge_message_is_refused_untokenized_or_left_out(source):
    messages = [user("word " * 1_000_000), {"role": "assistant", "content": "Yes"}, *HI]
    with pytest.raises(ContextFullError, match="the chat has over"):
        source.chat(messages)
    assert source.chat(messages, max_tokens=1, drop_oldest=True).result().dropped_messages == 2


def test_no_prompt_asks_for_a_call_that_is_not_wanted(source, tiny):
    result = source.chat(HI, tools=TOOLS, tool_choice="none", max_tokens=1).result()
    assert result.prompt_tokens == len(tiny.chat_prompt(HI))


def test_a_closed_one_is_named(source):
    source.close()
    with pytest.raises(ClosedError, match=type(source).__name__):
        source.chat(HI)


def test_a_sessions_tokens_are_the_prompt_however_soon_it_is_cancelled(tiny):
    with Session(tiny, 4096, n_threads=1, n_batch=64) as session:
        for length in (3000, 1, 1500):
            messages = [user("x" * length)]
            completion = session.chat(messages)
            completion.cancel()
            assert session.tokens == tiny.chat_prompt(messages) + completion.result().tokens
        pause = SamplingPause()
        completion = session.chat(messages, max_tokens=4, sampling=pause.sampling)
        pause.wait()
        with pytest.raises(BusyError):
            session.chat(HI)
        pause.open()
        assert completion.result().tokens == alone(tiny, tiny.chat_prompt(messages), 4)


def test_the_next_turn_reuses_the_last_with_its_reply(start, any_tiny):
    messages = [user("Which room?")]
    with start(any_tiny) as source:
        call = saying(any_tiny.tokenize(CALL, add_special=False))
        first = source.chat(messages, tools=TOOLS, sampling=call).result()
        answer = {"role": "tool", "tool_call_id": first.message["tool_calls"][0]["id"]}
        messages += [first.message, answer | {"content": "free"}]
        second = source.chat(messages, tools=TOOLS, sampling=saying(b"Ok")).result()
        messages += [second.message, user("Thanks")]
        third = source.chat(messages, tools=TOOLS, max_tokens=1).result()
    assert second.cached_tokens >= first.prompt_tokens + len(first.tokens) - 1
    assert third.cached_tokens >= second.prompt_tokens + len(second.tokens) - 1


def test_a_named_chat_goes_on_in_another_engine(tiny):
    store, messages, results = MemoryStore(2**24), [], []
    for question in ("x" * 200, "And?"):
        messages.append(user(question))
        with Engine(tiny, 512, store=store, n_threads=1) as engine:
            results.append(engine.chat(messages, sampling=saying(b"Ok"), conversation="a").result())
        messages.append(results[-1].message)
    assert results[1].cached_tokens >= results[0].prompt_tokens


def test_a_long_chat_drops_turns_in_steps(start, tiny):
    messages, results = [{"role": "system", "content": "Be brief."}], []
    with start(tiny, 512) as source:
        for turn in range(40):
            messages.append(user(f"Question {turn}"))
            result = source.chat(messages, sampling=saying(b"Ok"), drop_oldest=True).result()
            seen = messages[:1] + messages[1 + result.dropped_messages :]
            assert (seen[1]["role"], result.prompt_tokens) == ("user", len(tiny.chat_prompt(seen)))
            assert result.prompt_tokens < 384
            if results and result.dropped_messages == results[-1].dropped_messages:
                assert result.cached_tokens >= results[-1].prompt_tokens
            messages.append(result.message)
            results.append(result)
        with pytest.raises(ContextFullError):
            source.chat([*messages, user("More")])
    dropped = [result.dropped_messages for result in results]
    assert dropped == sorted(dropped)
    assert 3 < len(set(dropped)) < 14
    assert all(result.prompt_tokens > 200 for result in results if result.dropped_messages)


@pytest.fixture(scope="module")
def real(f16):
    with Engine(f16, 2048, n_threads=1) as engine:
        yield engine


def test_the_reference_chats(f16, reference):
    with Session(f16, 256, n_threads=1) as session:
        for case in reference["chats"]:
            result = session.chat(case["messages"], max_tokens=8).result()
            assert session.tokens == case["tokens"] + result.tokens
            assert result.tokens == alone(f16, case["tokens"], 8)
            assert result.message["content"] == f16.detokenize(result.tokens)


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"book", "lights"}),
        ({"type": "function", "function": {"name": "lights"}}, {"lights"}),
    ],
)
def test_the_default_model_can_be_made_to_call(real, choice, names):
    options = {"tool_choice": choice, "parallel_tool_calls": False, "max_tokens": 80}
    result = real.chat([user("Tell me a joke.")], tools=TOOLS, **options).result()
    [call] = [each["function"] for each in result.message["tool_calls"]]
    assert (call["name"] in names, result.finish_reason) == (True, "tool_calls")
    [schema] = [t["function"]["parameters"] for t in TOOLS if t["function"]["name"] == call["name"]]
    require_module("jsonschema").validate(json.loads(call["arguments"]), schema)


def test_the_default_model_fills_a_pydantic_class(real):
    class City(require_module("pydantic").BaseModel):
        capital: str

    question = [user("What is the capital of France?")]
    result = real.chat(question, response_format=City, max_tokens=40).result()
    assert result.parsed == City(capital="Paris")
