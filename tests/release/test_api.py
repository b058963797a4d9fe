"""No released name, argument, default, field, command or flag goes or changes."""

import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path
from typing import TypedDict, Unpack

import click
import pytest

import pyllama
from pyllama.cli.program import program
from tests.components import missing
from tests.release.public_api import breaks, describe, parse

ROOT = Path(__file__).parents[2]
RELEASES = sorted((ROOT / "tests" / "fixtures").glob("*/api.txt"))
FIRST = parse(RELEASES[0].read_text("utf-8"))


def broken():
    """What of the first release is broken in this process, which must not import Ray."""
    released = {name: what for name, what in FIRST.items() if not name.startswith("pyllama.ray")}
    return list(breaks(released, describe()))


def test_the_released_api_is_kept():
    command = [sys.executable, "-m", "tests.release.public_api"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if "pyllama.ray needs the package" in done.stderr:
        assert broken() == []
        missing("the package ray is not installed")
    assert done.returncode == 0, done.stderr
    for release in RELEASES:
        assert list(breaks(parse(release.read_text("utf-8")), parse(done.stdout))) == []


def test_a_removed_name_is_found(monkeypatch):
    monkeypatch.setattr(pyllama, "__all__", [n for n in pyllama.__all__ if n != "quantize"])
    assert broken() == ["pyllama.quantize is gone"]


def test_a_removed_inherited_member_is_found(monkeypatch):
    monkeypatch.delattr(pyllama.ThreadBound, "reclaim")
    assert "pyllama.Sampler.reclaim is gone" in broken()


def test_a_removed_field_is_found(monkeypatch):
    fields = [field.name for field in dataclasses.fields(pyllama.Performance)]
    smaller = dataclasses.make_dataclass("Performance", fields[:-1])
    smaller.__module__ = "pyllama"
    monkeypatch.setattr(pyllama, "Performance", smaller)
    assert "pyllama.Performance.generated_seconds is gone" in broken()


def test_a_changed_default_of_a_field_is_found(monkeypatch):
    init = inspect.unwrap(pyllama.Sampling.__init__)
    monkeypatch.setattr(init, "__defaults__", (0.7, *init.__defaults__[1:]))
    (reason,) = broken()
    assert reason.startswith("pyllama.Sampling was `class(temperature=0.8, ")


def test_a_keyword_that_is_no_longer_taken_is_found(monkeypatch):
    construct = pyllama.Model.__init__

    def without_mlock(self, path, *, progress=None, **params):
        if "use_mlock" in params:
            raise TypeError("use_mlock")
        construct(self, path, progress=progress, **params)

    monkeypatch.setattr(pyllama.Model, "__init__", without_mlock)
    assert broken() == ["pyllama.Model(use_mlock=) is gone"]


def test_a_removed_flag_or_command_is_found(monkeypatch):
    chat = program.commands["chat"]
    monkeypatch.setattr(chat, "params", [each for each in chat.params if each.name != "save"])
    assert broken() == ["$ pyllama chat --save is gone"]
    monkeypatch.delitem(program.commands, "info")
    assert "$ pyllama info is gone" in broken()


def test_a_new_flag_breaks_only_if_it_is_required(monkeypatch):
    chat, params = program.commands["chat"], program.commands["chat"].params
    monkeypatch.setattr(chat, "params", [*params, click.Option(["--new"])])
    assert broken() == []
    monkeypatch.setattr(chat, "params", [*params, click.Option(["--new"], required=True)])
    assert broken() == ["$ pyllama chat was `command()`, and is `command(new)`"]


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
    (reason,) = broken()
    assert reason.startswith("pyllama.Batch.add was ")


def test_additions_and_types_break_nothing(monkeypatch):
    class Params(TypedDict, total=False):
        use_mmap: bool

    def from_hub(cls, repo, filename=None, quantize="q8_0", **typed: Unpack[Params]): ...

    def add(self, tokens=(), pos=None, seq=0, logits="last", new=0, *, newer=None): ...

    monkeypatch.setattr(pyllama.Model, "from_hub", classmethod(from_hub))
    monkeypatch.setattr(pyllama.Batch, "add", add)
    monkeypatch.setattr(pyllama.Batch, "extend", add, raising=False)
    monkeypatch.setattr(pyllama, "Handle", pyllama.ownership.Handle, raising=False)
    monkeypatch.setattr(pyllama, "__all__", [*pyllama.__all__, "Handle"])
    assert broken() == []
