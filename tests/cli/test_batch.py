import json
import os
import pty

import pytest

from pyllama import Engine, Model
from pyllama.cli.batch_file import Entry
from pyllama.cli.batch_run import MAX_QUEUED, WINDOW, results_in_order
from pyllama.protocols.exchange import Service
from tests.chatting import TOOLS, user
from tests.components import require_module


@pytest.fixture
def batch(cli, tmp_path):
    def run(content, *args, name="prompts"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        result = cli("batch", *args, tmp_path / name, defaults=["-n", 6])
        return result, [json.loads(line) for line in result.stdout.splitlines()]

    return run


def test_text_as_people_save_it(batch, alone):
    result, records = batch("\ufeffHello\r\n\r\n \t\r\né\u2028猫\r\n<|im_end|>")
    expected = [(1, alone("Hello")), (4, alone("é\u2028猫")), (5, alone("<|im_end|>"))]
    assert [(each["line"], each["text"]) for each in records] == expected
    assert (result.exit_code, result.stderr) == (0, "")


def test_each_line_has_its_own_settings(batch, alone):
    messages = [{"role": "user", "content": "Hi"}]
    requests = [
        {"id": {"k": ["\ud800"]}, "prompt": "Hello", "max_tokens": 20.0},
        {"id": 0, "messages": messages, "max_tokens": None},
        {"prompt": "a", "grammar": 'root ::= "one two"', "stop": " ", "logprobs": 2},
        {"prompt": [65], "logit_bias": {"66": 100}},
    ]
    _, records = batch("\n".join(map(json.dumps, requests)))
    texts = [alone("Hello", 20), alone(messages), "one", "B" * 6]
    assert [each["text"] for each in records] == texts
    assert [each.get("id") for each in records] == [each.get("id") for each in requests]
    assert len(records[2]["logprobs"][0]["top"]) == 2


def test_a_prompt_can_be_scored(batch):
    _, [record] = batch(json.dumps({"prompt": [65, 66, 67], "prompt_logprobs": 2}))
    scored = record["prompt_logprobs"]
    assert [each["id"] for each in scored] == [66, 67]
    assert all(each["logprob"] < 0 and len(each["top"]) == 2 for each in scored)


def test_a_bad_line_costs_no_other_result(batch, alone):
    bad = {
        b"Hello": "--format text",
        b'{"prompt": "a"': "not valid JSON",
        b'["a"]': "one object",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b'{"prompt": "a", "id": NaN}': "finite",
        b'{"id": 7, "promt": "a"}': "did you mean 'prompt'",
        b'{"prompt": "a", "prompt": "b"}': "two different values",
        b'{"prompt": 3}': "must be text",
        b'{"prompt": "a", "messages": []}': "not both",
        b'{"prompt": "a", "top_p": 2}': "top_p",
        b'{"prompt": "%s"}' % (b"x" * 5000): "--context-size",
    }
    result, records = batch(b"\n".join([*bad, b'{"prompt": "Hello"}']), "-c", 256, name="a.JSONL")
    for number, (record, cause) in enumerate(zip(records[:-1], bad.values(), strict=True), 1):
        assert cause in record["error"]
        assert f"line {number}: {record['error']}" in result.stderr
    assert (records[5]["id"], records[-1]["text"], result.exit_code) == (7, alone("Hello"), 1)


@pytest.mark.parametrize("name", ["prompts", "prompts.json"])
@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_is_a_batch(batch, alone, name, indent):
    requests = [{"id": 1, "prompt": "a], {"}, "Hello", {"prompt": "é"}]
    text = json.dumps(requests, indent=indent, ensure_ascii=False)
    result, records = batch(f"\ufeff\n{text}\n".replace("\n", "\r\n"), name=name)
    assert [each["text"] for each in records] == [alone("a], {"), alone("Hello"), alone("é")]
    assert [(each["line"], each["item"]) for each in records] == [(2, 1), (2, 2), (2, 3)]
    assert (records[0]["id"], result.exit_code) == (1, 0)


def test_objects_may_be_written_over_several_lines(batch, alone):
    text = "\n".join(json.dumps({"prompt": each}, indent=2) for each in "ab")
    found = [(each["line"], each["text"]) for each in batch(text)[1]]
    assert found == [(1, alone("a")), (4, alone("b"))]


@pytest.mark.parametrize("prompt", ["[INST] Hi", "[1, 2] is", '["a"]'])
def test_a_prompt_may_start_with_a_bracket(batch, alone, prompt):
    assert [each["text"] for each in batch(prompt)[1]] == [alone(prompt)]


def test_a_bad_item_costs_no_other_result(batch, alone):
    result, records = batch('[\n3,\n{"prompt": NaN},\n{"prompt": "a"}]')
    assert "one object" in records[0]["error"]
    assert "finite" in records[1]["error"]
    assert (records[2]["text"], result.exit_code) == (alone("a"), 1)


@pytest.mark.parametrize(
    ("end", "cause", "line"),
    [
        ("", "not valid JSON", 3),
        ('{"prompt": "b"} {"prompt": "c"}]', "not valid JSON", 3),
        pytest.param("[" * 100_000, "nested too deeply", 1, id="deep"),
    ],
)
def test_a_damaged_array_is_one_error(batch, end, cause, line):
    result, [record] = batch(f'[\n{{"prompt": "a"}},\n{end}')
    assert cause in record["error"]
    assert (record["line"], result.exit_code) == (line, 1)


def lines_of(*requests):
    return "\n".join(map(json.dumps, requests))


def test_a_chat_has_its_whole_text_and_its_message(batch, thinker):
    [record] = batch(lines_of({"messages": [user("Hi")]}), *thinker)[1]
    assert record["text"] == "<think>Hm</think>Yes"
    assert record["message"] == {"role": "assistant", "content": "Yes", "reasoning_content": "Hm"}


def test_a_lines_template_variables_replace_the_options(batch, thinker):
    chat = {"messages": [user("Hi")]}
    lines = lines_of(
        chat, chat | {"template_variables": {"enable_thinking": True}}, {"prompt": "a"}
    )
    result, (off, on, _) = batch(
        lines, *thinker[:2], "--template-variable", "enable_thinking=false"
    )
    assert (off["prompt_tokens"] > on["prompt_tokens"], result.exit_code) == (True, 0)


def test_chats_take_tools_and_formats(batch, alone):
    chat = {"messages": [user("Hi")], "max_tokens": 200}
    lights = {"type": "function", "function": {"name": "lights"}}
    lines = lines_of(
        chat | {"tools": TOOLS, "tool_choice": lights, "parallel_tool_calls": False},
        chat | {"response_format": {"const": 12}},
        chat | {"tools": TOOLS, "tool_choice": "none", "grammar": 'root ::= "mine"'},
        chat | {"max_input_tokens": 5},
        {"messages": [user("x" * 3000), {"role": "assistant", "content": "a"}, user("Hi")]},
        {"prompt": "a", "tool_choice": "none"},
    )
    call, number, own, cut, long, wrong = batch(lines, "-c", 2048)[1]
    assert call["message"]["tool_calls"][0]["function"]["name"] == "lights"
    assert (call["finish_reason"], number["text"], own["text"]) == ("tool_calls", "12", "mine")
    assert "use drop_oldest" in cut["error"]
    assert '"drop_oldest": true' in long["error"]
    assert 'goes with "messages"' in wrong["error"]
    lines = lines.splitlines()[4].replace("{", '{"drop_oldest": true, ', 1)
    [short] = batch(lines, "-c", 2048)[1]
    assert (short["dropped_messages"], short["text"]) == (2, alone([user("Hi")]))


def test_a_chat_that_is_refused_is_an_error_in_both_forms(batch):
    messages = [user("Hi"), {"role": "narrator", "content": "3"}]
    plain, openai = batch(lines_of({"messages": messages}, openai_line(messages=messages)))[1]
    assert plain["error"] == openai["error"]["message"]
    assert "narrator" in plain["error"]


def openai_line(url="/v1/chat/completions", **body):
    return {"custom_id": "mine", "method": "POST", "url": url, "body": {"model": "any", **body}}


def test_openai_lines_are_answered_in_kind(batch, alone):
    lines = lines_of(
        openai_line(messages=[user("Hi")], max_completion_tokens=3, logprobs=True, top_logprobs=2),
        openai_line("/v1/completions", prompt="Hello", n=1, stream=False, logprobs=1, user="me"),
    )
    result, records = batch(lines)
    assert [(each["custom_id"], each["error"]) for each in records] == [("mine", None)] * 2
    chat, plain = (each["response"]["body"] for each in records)
    [choice] = chat["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (
        alone([user("Hi")], 3),
        "length",
    )
    assert [len(each["top_logprobs"]) for each in choice["logprobs"]["content"]] == [2] * 3
    assert (plain["choices"][0]["text"], plain["usage"]["completion_tokens"]) == (alone("Hello"), 6)
    types = require_module("openai.types")
    types.Completion.model_validate(plain)
    require_module("openai.types.chat").ChatCompletion.model_validate(chat)
    assert result.exit_code == 0


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (openai_line("/v1/embeddings", input="a"), "/v1/completions"),
        (openai_line(), '"messages": Field required'),
        (openai_line(messages=[user("a")], stream=True), 'cannot "stream"'),
        (openai_line(messages=[user("a")], max_tokens=1, max_completion_tokens=2), "keep one"),
        (openai_line(messages=[user("a")], top_logprobs=2), '"logprobs": true'),
        (openai_line(messages=[user("a")], temprature=1), "did you mean 'temperature'"),
        (openai_line(messages=[user("a")], max_input_tokens=2), "drop_oldest"),
        (openai_line("/v1/completions", prompt="ab", prompt_logprobs=1), "not supported"),
        (openai_line() | {"body": "a"}, "must be a JSON object"),
    ],
)
def test_a_bad_openai_line_is_an_error_in_kind(batch, line, cause):
    result, [record] = batch(lines_of(line))
    assert (record["custom_id"], record["response"], result.exit_code) == ("mine", None, 1)
    assert cause in record["error"]["message"]
    assert f"line 1: {record['error']['message']}" in result.stderr


def test_lines_with_many_choices_do_not_overload_the_engine(batch):
    lines = [openai_line("/v1/completions", prompt="a", n=128, max_tokens=2)] * 8
    result, records = batch(lines_of(*lines))
    assert [len(each["response"]["body"]["choices"]) for each in records] == [128] * 8
    assert result.exit_code == 0


def test_a_bad_item_of_an_array_costs_no_other_result(batch, alone):
    items = [b'{"prompt": "b", "prompt": "c"}', b'{"prompt": "caf\xe9"}', b'"caf\xe9"', b'"Hello"']
    _, [repeated, *latin, good] = batch(b"[\n" + b",\n".join(items) + b"]")
    assert "two different values" in repeated["error"]
    assert [(each["item"], "0xe9" in each["error"]) for each in latin] == [(2, True), (3, True)]
    assert good["text"] == alone("Hello")


def test_utf16_is_never_taken_for_prompts(batch):
    result, records = batch("a\nb\n".encode("utf-16"))
    assert (result.exit_code, records) == (1, [])
    assert "save it as UTF-8" in result.stderr


def test_the_format_can_be_named(batch, alone):
    assert batch("{a}", "--format", "text")[1][0]["text"] == alone("{a}")
    assert "no prompts" in batch("\n\n")[0].stderr


def test_a_long_file_is_read_only_a_window_ahead(tiny_paths):
    total, lines_read = 2 * WINDOW + 5, 0

    def entries():
        nonlocal lines_read
        for lines_read in range(1, total + 1):
            length = 1000 if lines_read == 1 else 1  # the others finish, and wait behind it
            yield Entry({"line": lines_read}, {"prompt": "a", "max_tokens": length})

    with (
        Model(tiny_paths["plain"]) as model,
        Engine(model, max_queued=MAX_QUEUED, n_threads=1) as engine,
    ):
        records = results_in_order(Service(engine, sampling={"temperature": 0}), entries())
        for number, (_, record) in enumerate(records, 1):
            assert (record["line"], record["finish_reason"]) == (number, "length")
            assert lines_read - number < WINDOW
    assert number == total


def test_a_terminal_gets_a_progress_bar(spawn, tmp_path):
    (tmp_path / "prompts").write_text("a\n\nb\n")
    terminal, device = pty.openpty()
    child = spawn("batch", "-n", 1, tmp_path / "prompts", stderr=device)
    assert len(child.communicate()[0].splitlines()) == 2
    shown = b""
    os.close(device)
    while b"2/2" not in shown:
        shown += os.read(terminal, 4096) or pytest.fail(f"no full bar in {shown}")
    os.close(terminal)
