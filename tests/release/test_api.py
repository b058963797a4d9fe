"""What the last release's manual showed still works: names, arguments, commands and flags."""

import ast
import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from typing import TypedDict, Unpack

import click
import pytest

import pyllama
from pyllama.cli.program import program
from tests.components import missing
from tests.release import public_api
from tests.release.public_api import breaks

ROOT = Path(__file__).parents[2]
_LINES = Path(__file__).with_name("last_release.txt").read_text("utf-8").splitlines()
RELEASED = dict(line.split(": ", 1) for line in _LINES)
IN_RAY = {name: what for name, what in RELEASED.items() if name.startswith("pyllama.ray")}


def broken(prefix):
    return breaks({name: what for name, what in RELEASED.items() if name.startswith(prefix)})


def test_the_released_api_is_kept():
    assert breaks({name: what for name, what in RELEASED.items() if name not in IN_RAY}) == {}


def test_the_released_deployments_are_kept():
    """In a child process, because this one must not import Ray."""
    if not importlib.util.find_spec("ray"):
        missing("the package ray is not installed")
    script = f"from tests.release.public_api import breaks; print(breaks({IN_RAY!r}))"
    environment = os.environ | public_api.RAY_ENVIRONMENT
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment)
    assert ast.literal_eval(printed.decode()) == {}


def test_type_checkers_and_programs_see_the_same_names():
    imports = {
        alias.asname: node.module.removeprefix("pyllama.")
        for node in ast.walk(ast.parse(Path(pyllama.__file__).read_text("utf-8")))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if alias.asname
    }
    assert imports == pyllama._MODULES


def test_a_removed_name_or_inherited_member_is_found(monkeypatch):
    monkeypatch.delattr(pyllama.hub, "fetch")
    monkeypatch.delattr(pyllama.ThreadBound, "reclaim")
    assert broken(("pyllama.hub", "pyllama.Sampler")) == {
        "pyllama.hub.fetch": "is gone",
        "pyllama.Sampler.reclaim": "is gone",
    }


def test_a_removed_flag_or_a_required_new_one_is_found(monkeypatch):
    chat = program.commands["chat"]
    kept = [each for each in chat.params if each.name != "save"]
    new = [click.Option(["--optional"]), click.Option(["--new"], required=True)]
    monkeypatch.setattr(chat, "params", kept + new)
    monkeypatch.setattr(public_api, "_command_line", public_api._command_line.__wrapped__)
    assert broken("$ pyllama chat") == {
        "$ pyllama chat": "was `command()`, and is `command(new)`",
        "$ pyllama chat --save": "is gone",
    }


@pytest.mark.parametrize(
    "add",
    [
        lambda self, ids, pos=None, seq=0, logits="last": 0,
        lambda self, tokens, seq=0, pos=None, logits="last": 0,
        lambda self, tokens, pos=None, seq=0, logits="all": 0,
        lambda self, tokens, pos, seq=0, logits="last": 0,
        lambda self, tokens, pos=None, seq=0: 0,
        lambda self, tokens, pos=None, seq=0, *, logits="last": 0,
        lambda self, tokens, /, pos=None, seq=0, logits="last": 0,
        lambda self, tokens, pos=None, seq=0, logits="last", *, new: 0,
        lambda self, tokens, new=0, pos=None, seq=0, logits="last": 0,
        property(lambda self: 0),
    ],
)
def test_a_changed_signature_is_found(monkeypatch, add):
    monkeypatch.setattr(pyllama.Batch, "add", add)
    assert list(broken("pyllama.Batch")) == ["pyllama.Batch.add"]


def test_additions_break_nothing(monkeypatch):
    def add(self, tokens=(), pos=None, seq=0, logits="last", new=0, *, newer=None): ...

    monkeypatch.setattr(pyllama.Batch, "add", add)
    monkeypatch.setattr(pyllama.Batch, "extend", add, raising=False)
    assert broken("pyllama.Batch") == {}


@pytest.mark.parametrize(("keyword", "is_kept"), [("truncate", True), ("shorten", False)])
def test_keywords_may_move_into_a_typed_dict(monkeypatch, keyword, is_kept):
    options = TypedDict("options", {keyword: bool}, total=False)

    def rank(self, query, documents, abort=None, **given: Unpack[options]): ...

    monkeypatch.setattr(pyllama.Context, "rank", rank)
    assert (broken("pyllama.Context") == {}) == is_kept
