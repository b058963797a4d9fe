import json
import os
import pty

import pytest

from pyllama import Engine, Model
from pyllama.cli.batch_file import Entry
from pyllama.cli.batch_run import WINDOW, results_in_order


@pytest.fixture
def batch(cli, tmp_path):
    def run(content, *args, name="prompts"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        result = cli("batch", "-n", 6, *args, tmp_path / name)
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


def test_a_bad_line_costs_no_other_result(batch, alone):
    bad = {
        b"Hello": "--format text",
        b'{"prompt": "a"': "not valid JSON",
        b'["a"]': "one object",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b'{"prompt": "a", "id": NaN}': "finite",
        b'{"id": 7, "promt": "a"}': "did you mean 'prompt'",
        b'{"prompt": 3}': "must be text",
        b'{"prompt": "a", "messages": []}': "not both",
        b'{"prompt": "a", "top_p": 2}': "top_p",
        b'{"prompt": "%s"}' % (b"x" * 5000): "--context-size",
    }
    result, records = batch(b"\n".join([*bad, b'{"prompt": "Hello"}']), name="a.JSONL")
    for number, (record, cause) in enumerate(zip(records[:-1], bad.values(), strict=True), 1):
        assert cause in record["error"]
        assert f"line {number}: {record['error']}" in result.stderr
    assert (records[5]["id"], records[-1]["text"], result.exit_code) == (7, alone("Hello"), 1)


def test_utf16_is_never_taken_for_prompts(batch):
    result, records = batch("a\nb\n".encode("utf-16"))
    assert result.exit_code == 1
    assert all("save it as UTF-8" in each["error"] for each in records)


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
        Engine(model, max_queued=WINDOW, n_threads=1) as engine,
    ):
        records = results_in_order(engine, model, entries(), {"temperature": 0})
        for number, record in enumerate(records, 1):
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
