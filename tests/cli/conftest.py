import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from pyllama import Model, Session
from pyllama.cli.program import program
from tests.chatting import REASONING_TEMPLATE


@pytest.fixture(scope="session")
def tiny_options(tiny_paths):
    return ["--model", str(tiny_paths["plain"]), "--threads", "1", "--temperature", "0"]


def not_among(args, options):
    """The options that a test does not give itself, since none may be given twice."""
    given = {"--model" if each == "-m" else each for each in args}
    pairs = zip(options[::2], options[1::2], strict=True)
    return [word for pair in pairs if pair[0] not in given for word in pair]


@pytest.fixture
def cli(tiny_options):
    """Run a command on the tiny model in this process."""

    def invoke(command, *args, defaults=(), input=None):
        options = [] if command == "info" else not_among(args, [*tiny_options, *defaults])
        arguments = [command, *map(str, [*options, *args])]
        return CliRunner().invoke(program, arguments, input, catch_exceptions=False)

    return invoke


@pytest.fixture
def spawn(tiny_options):
    """Start a command on the tiny model as a process, with pipes unless told otherwise."""
    children = []

    def start(command, *args, env=(), **streams):
        options = not_among(args, tiny_options)
        line = [sys.executable, "-m", "pyllama", command, *options, *map(str, args)]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        children.append(subprocess.Popen(line, env=os.environ | dict(env), **pipes | streams))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()


@pytest.fixture
def thinker(tiny_with, tmp_path):
    """Options for a model that reasons, and a grammar that has it do so."""
    with tiny_with(metadata={"tokenizer.chat_template": REASONING_TEMPLATE}) as model:
        (tmp_path / "grammar").write_text('root ::= "<think>Hm</think>Yes"')
        return ["--model", model.path, "--grammar", tmp_path / "grammar", "-n", 40]


@pytest.fixture(scope="session")
def alone(tiny_paths):
    """What a session answers to a prompt, or to a list of messages."""
    with Model(tiny_paths["plain"]) as model, Session(model, n_threads=1) as session:

        def answer(prompt, max_tokens=6):
            session.set_context(model.chat_prompt(prompt) if isinstance(prompt, list) else prompt)
            return session.complete(max_tokens).result().text

        yield answer
