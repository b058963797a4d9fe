"""`run` and `info`, and what all commands share."""

import json
import signal
import subprocess
import sys

import pytest

from pyllama import hub
from tests.components import require_module

ENDLESS = ["-c", 60_000, "-n", 60_000]


def test_the_real_model_gives_the_reference(cli, f16_path, reference):
    case = reference["continuations"][0]
    result = cli("run", "--model", f16_path, "--max-tokens", 16, case["prompt"])
    assert (result.exit_code, result.stdout, result.stderr) == (0, case["greedy_text"], "")


def test_input_is_read_as_saved_and_written_as_utf8_in_any_locale(spawn, alone):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    expected = (alone("é\n猫", 20).encode(), b"")
    assert not expected[0].isascii()
    piped, given = (spawn("run", "-n", 20, *more, env=ascii_only) for more in ([], ["é\n猫"]))
    assert piped.communicate("\ufeffé\r\n猫\r\n".encode()) == expected
    assert given.communicate() == expected


def test_input_in_another_encoding_is_an_error_that_gives_the_way_out(cli, tmp_path):
    (file := tmp_path / "grammar").write_text('root ::= "a"', "utf-16")
    for result in cli("run", input="a".encode("utf-16")), cli("run", "--grammar", file, "a"):
        assert (bool(result.exit_code), result.stdout) == (True, "")
        assert "is not UTF-8 text (it has the byte 0xff); save it as UTF-8" in result.stderr


def test_a_seed_repeats(cli):
    a, b, c = (cli("run", "--temperature", 1, "--seed", s, "-n", 20, "a").stdout for s in (1, 1, 2))
    assert a == b != c


def test_grammar_schema_and_stop(cli, tmp_path):
    file = tmp_path / "rules"
    file.write_bytes('\ufeffroot ::= "one two"\r\n'.encode())
    assert cli("run", "--grammar", file, "a").stdout == "one two"
    assert cli("run", "--grammar", file, "--stop", "x", "--stop", " t", "a").stdout == "one"
    require_module("llguidance")
    file.write_text('{"enum": ["yes"]}')
    assert json.loads(cli("run", "--json-schema", file, "a").stdout) == "yes"


def test_an_answer_cut_off_by_a_default_limit_or_the_context_gets_a_note(cli):
    assert "--max-tokens" in cli("run", "a").stderr
    assert "--context-size" in cli("run", "-c", 16, "a").stderr


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([""], "empty"),
        (["caf\udce9"], "not UTF-8"),
        (["--temperature", "nan", "a"], "temperature"),
        (["-c", 4, "x" * 50], "--context-size"),
        (["--model", __file__, "a"], "not a GGUF file"),
        (["--grammar", "absent.gbnf", "a"], "absent.gbnf"),
        (["--filename", "a.gguf", "a"], "local path"),
    ],
)
def test_an_error_is_one_message(cli, args, cause):
    result = cli("run", *args)
    assert result.exit_code
    assert cause in result.stderr
    assert not result.stdout


def test_only_a_repository_name_goes_to_the_hub(cli, tiny_paths, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        hub, "fetch", lambda *names, **_: asked.append(names[:2]) or tiny_paths["plain"]
    )
    monkeypatch.setattr(hub, "fetch_projector", lambda *_, **__: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for path in ("a", "a.gguf", "modles/a.gguf", "modles/a.guf", "models/a", "./a/b", "a/b/c"):
        assert "no model file" in cli("run", "--model", path, "a").stderr
    assert cli("info").exit_code == 0
    assert not asked
    assert cli("run", "-n", 1, "--model", "owner/Name-v0.1", "a").exit_code == 0
    assert cli("info", "--model", "models/a", "--filename", "b.gguf").exit_code == 0
    assert asked == [("owner/Name-v0.1", None), ("models/a", "b.gguf")]


def test_info_shows_the_system_and_the_model(cli, tiny_paths):
    rows = [line.split() for line in cli("info", "-m", tiny_paths["plain"]).stdout.splitlines()]
    assert ["general.architecture", "llama"] in rows
    assert {"llama.cpp", "Device", "Parameters"} <= {row[0] for row in rows if row}


def test_ctrl_c_ends_it_quietly(spawn):
    child = spawn("run", *ENDLESS, "a")
    child.stdout.read(1)
    child.send_signal(signal.SIGINT)
    assert (child.communicate()[1], child.returncode) == (b"", 130)


def test_a_closed_pipe_ends_it_quietly(spawn):
    child = spawn("run", *ENDLESS, "a")
    child.stdout.close()
    assert (child.stderr.read(), child.wait()) == (b"", 141)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_one_message(spawn):
    with open("/dev/full", "wb") as full:
        child = spawn("run", "a", stdout=full)
    assert (child.communicate()[1], child.returncode) == (b"Error: No space left on device\n", 1)


def test_help_needs_no_native_library():
    code = """
import sys
sys.modules["pyllama.raw"] = None
from pyllama.cli.program import program
for command in [[], *([name] for name in program.commands)]:
    program([*command, "--help"], standalone_mode=False)
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.count("Usage:") == 8
