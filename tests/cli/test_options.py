"""What all the commands do with their options."""

import json

import click
import pytest
from click.testing import CliRunner

from pyllama.cli.program import program
from pyllama.core.model.footprint import Place
from pyllama.testing.models.vocabulary import control_token


def single_valued(command, path=()):
    for option in command.params:
        if isinstance(option, click.Option) and not (option.multiple or option.is_flag):
            yield path, option.opts
    for name, below in getattr(command, "commands", {}).items():
        yield from single_valued(below, (*path, name))


def test_no_option_that_takes_one_value_may_be_given_twice():
    options = list(single_valued(program))
    assert (("serve",), ["-m", "--model"]) in options
    for path, names in options:
        done = CliRunner().invoke(program, [*path, names[0], "a", f"{names[-1]}=b", "--help"])
        assert (done.exit_code, f"{names[-1]} takes one value" in done.stderr) == (2, True), path


def test_a_model_larger_than_the_memory_runs_from_its_file(cli, tiny_paths, monkeypatch):
    monkeypatch.setattr("pyllama.core.model.footprint.host", lambda: Place(None, 1000))
    monkeypatch.setattr("pyllama.core.context.footprint.host", lambda: Place(None, 1 << 30))
    assert "--mmap" in cli("run", "a", "-n", 1, "--gpu-layers", 0).stderr
    assert cli("run", "a", "-n", 1, "--gpu-layers", 0, "--mmap").exit_code == 0
    assert cli("info", "--model", tiny_paths["plain"]).exit_code == 0


def test_flags_and_repeatable_options_may_be_given_twice(cli):
    assert cli("run", "a", "-n", 1, "--stop", "x", "--stop", "y").exit_code == 0
    assert cli("run", "--help", "--help").exit_code == 0


def test_a_value_that_would_be_ignored_is_a_usage_error(cli, tmp_path):
    done = cli("batch", "-", "--template-variable", "a=1", "--template-variable", "a=2")
    assert done.exit_code == 2 and "a is given twice" in done.stderr
    done = CliRunner().invoke(program, ["bindgen", "-o", "x", "diff", str(tmp_path), str(tmp_path)])
    assert done.exit_code == 2 and "--output would be ignored" in done.stderr


@pytest.mark.parametrize("command", [["run"], ["chat"], ["batch", "-"]], ids=str)
def test_sampling_starts_from_the_models_own_defaults(tiny_with, command):
    path = tiny_with(metadata={"general.sampling.temp": 0.0}).path

    def output(*options):
        line = [*command, "-m", str(path), "-n", "30", "--threads", "1", "--seed", "1", *options]
        return CliRunner().invoke(program, line, "Hello\n", catch_exceptions=False).stdout

    assert output() == output("--temperature", "0") != output("--temperature", "0.8")


def test_the_prompt_of_an_openai_line_is_markup_and_a_plain_one_is_text(cli):
    def line(prompt):
        return {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": prompt}}

    ids = [control_token("<s>"), control_token("<|im_start|>")]
    lines = [line("<|im_start|>"), line(ids), line(["a", "b"]), {"prompt": "<|im_start|>"}]
    done = cli("batch", "-", "-n", 4, input="\n".join(map(json.dumps, lines)))
    spelled, given, several, plain = map(json.loads, done.stdout.splitlines())
    assert spelled["response"]["body"]["choices"] == given["response"]["body"]["choices"]
    assert spelled["response"]["body"]["usage"]["prompt_tokens"] == 2 < plain["prompt_tokens"]
    assert len(several["response"]["body"]["choices"]) == 2  # they are not joined into one
