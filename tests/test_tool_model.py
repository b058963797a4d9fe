"""SmolLM3-3B, which really reasons and calls tools, with its own template. `make test-tools`."""

import asyncio
import json

import pytest

from pyllama import Engine, Model
from tests.components import converted, require_module
from tests.server.serving import process

pytestmark = [pytest.mark.tools, pytest.mark.timeout(1800)]


def tool(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    tool("find_city", "Find the city in which a person lives.", person={"type": "string"}),
    tool("get_weather", "Get the current weather in a city.", city={"type": "string"}),
]
RESULTS = {"find_city": {"city": "Lisbon"}, "get_weather": {"celsius": 23, "sky": "hail"}}


@pytest.fixture(scope="module")
def engine():
    with Model(converted("smollm3-3b-q4_k_m")) as model, Engine(model) as engine:
        yield engine


def ask(question):
    return {"role": "user", "content": question}


def called(message):
    functions = [call["function"] for call in message.get("tool_calls", [])]
    return [(each["name"], json.loads(each["arguments"])) for each in functions]


@pytest.mark.parametrize("thinks", [False, True])
def test_it_decides_to_call(engine, thinks):
    options = {"tools": TOOLS, "template_variables": {"enable_thinking": thinks}}
    result = engine.chat([ask("What is the weather in Oslo?")], max_tokens=600, **options).result()
    assert called(result.message) == [("get_weather", {"city": "Oslo"})]
    assert result.finish_reason == "tool_calls"
    assert ("reasoning_content" in result.message) == thinks


def loop(engine, thinks):
    """The replies to a question that takes two calls, one after the other."""
    options = {"tools": TOOLS, "template_variables": {"enable_thinking": thinks}}
    messages = [ask("What is the weather like where Maria lives?")]
    while True:
        # When it reasons, it would otherwise guess the city, and make both calls at once.
        completion = engine.chat(
            messages, max_tokens=600, parallel_tool_calls=not thinks, **options
        )
        messages.append(reply := completion.result().message)
        yield reply
        for call in reply["tool_calls"]:
            result = json.dumps(RESULTS[call["function"]["name"]])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


@pytest.mark.parametrize("thinks", [False, True])
def test_a_loop_of_two_steps(engine, thinks):
    replies = loop(engine, thinks)
    assert called(next(replies)) == [("find_city", {"person": "Maria"})]
    assert called(second := next(replies)) == [("get_weather", {"city": "Lisbon"})]
    assert ("reasoning_content" in second) == thinks
    if not thinks:  # after reasoning it writes even its answer as a call, with no grammar too
        answer = next(replies)
        assert "tool_calls" not in answer and "23" in answer["content"]


def test_a_schema_after_reasoning(engine):
    class Sum(require_module("pydantic").BaseModel):
        total: int

    question = [ask("What is 17 + 25? Answer as JSON with the key total.")]
    result = engine.chat(question, response_format=Sum, max_tokens=800, stop="17").result()
    assert result.parsed == Sum(total=42)
    assert "17" in result.message["reasoning_content"], "a stop string is for the content alone"


def test_a_budget_cuts_the_reasoning_and_the_answer_follows(engine):
    result = engine.chat([ask("What is 17 + 25?")], reasoning_budget=20, max_tokens=400).result()
    assert 20 <= result.reasoning_tokens <= 24
    assert (result.finish_reason, "42" in result.text) == ("eos", True)


@pytest.fixture(scope="module")
def server():
    with process("-m", converted("smollm3-3b-q4_k_m")) as server:
        yield server


@pytest.fixture
def get_weather():
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        get_weather.cities.append(city)
        return json.dumps(RESULTS["get_weather"])

    get_weather.cities = []
    return get_weather


def test_a_tool_loop_of_openai_agents(server, get_weather, monkeypatch):
    agents = require_module("agents")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    greedy = agents.ModelSettings(temperature=0)
    agent = agents.Agent(
        name="Guide", tools=[agents.function_tool(get_weather)], model_settings=greedy
    )
    result = asyncio.run(agents.Runner.run(agent, "What is the weather in Oslo?"))
    assert set(get_weather.cities) == {"Oslo"} and "23" in result.final_output


def test_a_tool_loop_of_the_anthropic_sdk(server, get_weather):
    anthropic = require_module("anthropic")
    runner = anthropic.Anthropic(base_url=server.url, api_key="none").beta.messages.tool_runner(
        model="local",
        max_tokens=1024,
        max_iterations=5,
        tools=[anthropic.beta_tool(get_weather)],
        messages=[ask("What is the weather in Oslo?")],
        extra_body={"temperature": 0},
    )
    answer = runner.until_done().content[0].text
    assert set(get_weather.cities) == {"Oslo"} and "23" in answer
