"""`--chat-template`."""

import json
import logging

import pytest
from click.testing import CliRunner

from pyllama import Model, Session
from pyllama.cli.program import program
from tests.components import require_module

TEMPLATE = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "template.jinja").write_text(TEMPLATE)
    return path


def test_each_command_chats_by_it(cli, tiny_with, file):
    path = tiny_with(metadata={"tokenizer.chat_template": None}).path
    with Session(Model(path, chat_template=TEMPLATE), n_threads=1) as session:
        answer = session.chat(HI, max_tokens=8).result().text
    request = json.dumps({"messages": HI})
    assert "--chat-template FILE" in cli("chat", "-m", path, input="Hi\n").stderr
    assert "--chat-template FILE" in cli("batch", "-", "-m", path, input=request).stderr

    options = "-m", path, "-n", 8, "--chat-template", file
    assert cli("run", *options, "Hi").stdout == answer
    assert answer.strip() in cli("chat", *options, input="Hi\n").stdout
    assert json.loads(cli("batch", "-", *options, input=request).stdout)["text"] == answer


def test_the_server_chats_by_it(tiny_paths, file, monkeypatch):
    listening, prompts = require_module("pyllama.server.listening"), []

    def serve(app, listener, engine, *settings):
        prompts.append(engine.model.detokenize(engine.model.chat_prompt(HI)))

    monkeypatch.setattr(listening, "serve", serve)
    monkeypatch.setattr("logging.basicConfig", lambda **settings: None)
    monkeypatch.setattr(logging.getLogger("pyllama.llama"), "propagate", True)  # to restore it
    line = ["serve", "-m", str(tiny_paths["plain"]), "--port", "0", "--chat-template", str(file)]
    CliRunner().invoke(program, line, catch_exceptions=False)
    assert prompts == ["[Hi]"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read the file"), (b"\xff", "not UTF-8"), (b"{% if %}", "not valid Jinja")],
)
def test_a_bad_file_is_a_usage_error(cli, tmp_path, content, message):
    if content is not None:
        (tmp_path / "bad").write_bytes(content)
    done = cli("chat", "-m", "absent.gguf", "--chat-template", tmp_path / "bad")
    assert done.exit_code == 2 and message in done.stderr
