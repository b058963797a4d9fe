"""The options of `pyllama serve` for its model and its answers, and what it says at start-up."""

import json
import re

import numpy as np
import pytest
from click.testing import CliRunner

from pyllama import Engine, Model, Sampling
from pyllama.cli.program import program
from pyllama.generation.speculation.draft_model import DraftModelProposer
from tests.chatting import user
from tests.components import require_module
from tests.models import write_gguf, write_lora
from tests.scripted_model import reply, write_scripted_model
from tests.server.serving import on_a_thread

create_app = require_module("pyllama.server.app").create_app

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
BODIES = {CHAT: {"messages": [user("Hi")]}, RESPONSES: {"input": "Hi"}}
BODIES |= {MESSAGES: BODIES[CHAT], TEXT: {"prompt": "Hi"}}
THOUGHT = "The table will know, so I had better look it up before I answer."
WHEN_SET = "{{ note | default('') }}{% for each in messages %}{{ each.content }}{% endfor %}"


@pytest.fixture(scope="module")
def tides_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("tides") / "tides.gguf"
    return write_scripted_model(path, without_tools=reply("At six.", reasoning=THOUGHT))


@pytest.fixture
def serve(tiny_paths, monkeypatch):
    """Runs the command in this process. `use` gets its server, and what it returns is `found`."""

    def run(*options, use=None, model=tiny_paths["plain"]):
        found = []

        def serving(app, *_):
            if use:
                with on_a_thread(app) as server:
                    found.append(use(server))

        monkeypatch.setattr("pyllama.server.listening.serve", serving)
        arguments = ["serve", "--port", 0, "--threads", 1, *(["-m", model] if model else [])]
        done = CliRunner().invoke(
            program, [*map(str, [*arguments, *options])], catch_exceptions=False
        )
        done.found = found[0] if found else None
        return done

    return run


def answer(server, path, **fields):
    return server.http.post(path, json=BODIES[path] | fields).raise_for_status().json()


def greedy(server, **fields):
    return answer(server, TEXT, temperature=0, **fields)["choices"][0]


def test_start_up_names_each_model_with_its_context_and_memory(serve, tiny_paths, reranker_path):
    others = ["--model-draft", tiny_paths["plain"], "--embedder", tiny_paths["encoder"]]
    others += ["--reranker", reranker_path]
    said = serve(*others, "-c", 200, "--max-sequences", 3, "--name", "tiny").stderr
    roles = re.findall(
        r"^(\w[\w ]*): .*gguf\n  Context: .*\n  Memory on CPU .* of weights", said, re.M
    )
    assert roles == ["Model", "Draft model", "Embedder", "Reranker"]
    assert "Model: tiny, " in said and "200 tokens a request, 3 requests at once" in said


def test_the_caches_type_changes_its_memory(serve, tiny_paths):
    def cache(*options):
        said = serve("-c", 65536, *options).stderr
        return float(re.search(r"([\d.]+) MB of cache", said)[1])

    usual = cache()
    assert cache("--cache-type-k", "f32") == pytest.approx(1.5 * usual, rel=0.05)
    assert cache("--cache-type-k", "f32", "--cache-type-v", "f32") == pytest.approx(
        2 * usual, rel=0.05
    )


def test_speculation_is_on_by_default_and_changes_no_answer(serve, tiny_paths, drafts, monkeypatch):
    asked, propose = [], DraftModelProposer.propose
    monkeypatch.setattr(DraftModelProposer, "propose", lambda *a: asked.append(1) or propose(*a))

    def use(server):
        drafts.drafted = 0
        fields = {"prompt": "abcd", "max_tokens": 40, "logit_bias": {"97": 100}}
        return greedy(server, **fields)["text"], drafts.drafted > 0, bool(asked)

    assert serve("--no-speculate", use=use).found == ("a" * 40, False, False)
    for options in [], ["--spec-default"]:
        assert serve(*options, use=use).found == ("a" * 40, True, False)
    assert serve("--model-draft", tiny_paths["plain"], use=use).found[::2] == ("a" * 40, True)


def scores(server):
    choice = greedy(server, echo=True, logprobs=0, max_tokens=0, prompt="abcdef")
    return choice["logprobs"]["token_logprobs"][1:]


def test_control_vectors_add_up(serve, tmp_path):
    path = write_gguf(tmp_path / "v.gguf", "controlvector", {}, {"direction.1": np.ones(64, "f")})
    plain, steered = serve(use=scores).found, serve("--control-vector", path, use=scores).found
    both = serve("--control-vector", path, "--control-vector-scaled", f"{path}:-1", use=scores)
    assert both.found == pytest.approx(plain, abs=0.02)
    assert steered != pytest.approx(plain, abs=0.02)


@pytest.mark.parametrize(("option", "scale"), [("--lora", 1), ("--lora-scaled", 0.5)])
def test_an_adapter_equals_the_model_with_it_merged_in(serve, tiny_paths, tmp_path, option, scale):
    merged = tmp_path / "merged.gguf"
    lora = write_lora(tmp_path / "a:b.gguf", tiny_paths["plain"], merged_path=merged, scale=scale)
    adapted = serve(option, lora if scale == 1 else f"{lora}:{scale}", use=scores).found
    assert adapted == pytest.approx(serve(use=scores, model=merged).found, abs=0.02)
    assert adapted != pytest.approx(serve(use=scores).found, abs=0.02)


def test_a_requests_own_sampling_wins_in_every_protocol(serve, tmp_path):
    (grammar := tmp_path / "a.gbnf").write_text('root ::= "~"{50}')

    def use(server):
        for path in BODIES:
            assert re.findall("~+", json.dumps(answer(server, path))) == ["~~~"]
            own = answer(server, path, max_tokens=5, grammar='root ::= "^"{50}')
            assert re.findall("[~^]+", json.dumps(own)) == ["^^^^^"]
        echoed = answer(server, RESPONSES, top_p=0.25)
        return echoed["temperature"], echoed["top_p"]

    options = ["-n", 3, "--grammar", grammar, "--temperature", 0.5, "--top-p", 0.75]
    assert serve(*options, use=use).found == (0.5, 0.25)


@pytest.mark.parametrize(
    "option",
    [
        ("--reasoning-effort", "none"),
        ("--reasoning-budget", 0),
        ("--template-variable", "enable_thinking=false"),
    ],
)
def test_any_way_to_ask_for_reasoning_beats_any_default_against_it(serve, tides_path, option):
    asks = [{"reasoning_effort": "low"}, {"reasoning": {"effort": "high"}}]
    asks += [
        {"thinking": {"type": "adaptive"}},
        {"chat_template_kwargs": {"enable_thinking": True}},
    ]

    def use(server):
        for path in (CHAT, RESPONSES, MESSAGES):
            assert THOUGHT not in str(answer(server, path))
            assert all(THOUGHT in str(answer(server, path, **ask)) for ask in asks)

    assert serve(*option, use=use, model=tides_path).exit_code == 0


@pytest.mark.parametrize(
    "option", [("--reasoning-effort", "high"), ("--template-variable", "enable_thinking=true")]
)
def test_any_way_to_turn_it_off_beats_any_default_for_it(serve, tides_path, option):
    asks = [
        {"reasoning_effort": "none"},
        {"reasoning_budget": 0},
        {"thinking": {"type": "disabled"}},
    ]
    asks += [{"chat_template_kwargs": {"enable_thinking": False}}]

    def use(server):
        for path in (CHAT, RESPONSES, MESSAGES):
            assert THOUGHT in str(answer(server, path))
            assert not any(THOUGHT in str(answer(server, path, **ask)) for ask in asks)

    assert serve(*option, use=use, model=tides_path).exit_code == 0


def test_a_request_may_lift_the_default_budget(serve, tides_path):
    def use(server):
        asks = ({}, {"reasoning_budget": -1})
        return [THOUGHT in str(answer(server, CHAT, max_tokens=50, **each)) for each in asks]

    assert serve("--reasoning-budget", 1, use=use, model=tides_path).found == [False, True]


def test_a_default_variable_is_in_the_prompt_that_is_counted_too(tiny_paths):
    defaults = {"template_variables": {"note": "Be brief. "}, "max_tokens": 1}
    with (
        Engine(Model(tiny_paths["plain"], chat_template=WHEN_SET), 256) as engine,
        on_a_thread(create_app(engine, defaults=defaults)) as server,
    ):
        for own, prompt in (({}, "Be brief. Hi"), ({"note": "No. "}, "No. Hi")):
            body = BODIES[CHAT] | {"chat_template_kwargs": own}
            assert server.http.post("/apply-template", json=body).json() == {"prompt": prompt}
            counted = server.http.post(f"{MESSAGES}/count_tokens", json=body).json()["input_tokens"]
            assert counted == answer(server, CHAT, **body)["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--top-p", 7], "top_p"),
        (["--stop", ""], "stop string"),
        (["--grammar", __file__], "grammar"),
        (["--template-variable", "no_such=1"], "no_such"),
        (["--reasoning-effort", "lots"], "minimal"),
        (["--cache-type-k", "q3"], "q8_0"),
        (["--lora", "missing.gguf"], "missing.gguf"),
        (["--lora-scaled", "a.gguf"], "FILE:SCALE"),
        (["--model-draft", "a.gguf", "--no-speculate"], "keep one"),
    ],
)
def test_a_bad_option_stops_the_start(serve, options, words):
    done = serve(*options)
    assert done.exit_code and words in done.stderr and "Serving" not in done.stderr


def test_an_option_for_answers_needs_a_model(serve, tiny_paths):
    done = serve("--embedder", tiny_paths["encoder"], "--temperature", 0, model=None)
    assert "--temperature needs --model" in done.stderr


def test_an_application_refuses_a_bad_default(tiny_paths):
    with Engine(Model(tiny_paths["plain"]), 256) as engine:
        with pytest.raises(TypeError, match="reasoning_effort"):
            create_app(engine, defaults={"reasoning_efort": "low"})
        with pytest.raises(ValueError, match="max_tokens"):
            create_app(engine, defaults={"max_tokens": -1})
        with pytest.raises(ValueError, match="token"):
            create_app(engine, sampling=Sampling(logit_bias={10**6: 1}))
