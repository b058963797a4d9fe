"""Agent libraries, set up as docs/clients.md says, through a tool loop against `pyllama serve`."""

import asyncio
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.components import npm_packages, require_module, require_program
from tests.server.tide_model import ANSWER, ARGUMENTS, VALUE

pytestmark = pytest.mark.slow

QUESTION = "When is high tide?"


@pytest.fixture(autouse=True)
def environment(tides, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{tides.url}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", tides.url)
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "none")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


@pytest.fixture
def calls():
    return []


@pytest.fixture
def tide(calls):
    def tide(port: str, note: str) -> str:
        """Look up the time of high tide."""
        calls.append({"port": port, "note": note})
        return "At six."

    return tide


@pytest.fixture
def tide_class():
    return require_module("pydantic").create_model("Tide", hour=int, place=str)


def test_openai_agents(tide, calls, tide_class):
    agents = require_module("agents")
    agent = agents.Agent(name="Pilot", instructions="Help.", tools=[agents.function_tool(tide)])

    async def run():
        assert (await agents.Runner.run(agent, QUESTION)).final_output == ANSWER
        streamed = agents.Runner.run_streamed(agent, QUESTION)
        assert "run_item_stream_event" in {event.type async for event in streamed.stream_events()}
        assert streamed.final_output == ANSWER
        typed = agents.Agent(name="Clerk", output_type=tide_class)
        assert (await agents.Runner.run(typed, QUESTION)).final_output == tide_class(**VALUE)

    asyncio.run(run())
    assert calls == [ARGUMENTS] * 2


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(provider, tide, calls):
    agent = require_module("pydantic_ai").Agent(f"{provider}:local", tools=[tide])

    seen = []

    async def run():
        assert (await agent.run(QUESTION)).output == ANSWER

        async def drain(_, events):
            seen.extend([event.event_kind async for event in events])

        assert (await agent.run(QUESTION, event_stream_handler=drain)).output == ANSWER
        assert "part_delta" in seen

    asyncio.run(run())
    assert calls == [ARGUMENTS] * 2


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_tool_runner(tide, calls, stream):
    anthropic = require_module("anthropic")
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model="local",
        max_tokens=1024,
        tools=[anthropic.beta_tool(tide)],
        messages=[{"role": "user", "content": QUESTION}],
        stream=stream,
    )
    assert runner.until_done().content[0].text == ANSWER
    assert calls == [ARGUMENTS]


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_a_named_langchain_agent(tide, calls, use_responses_api):
    chat = require_module("langchain_openai").ChatOpenAI
    model = chat(model="local", use_responses_api=use_responses_api)
    agent = require_module("langchain.agents").create_agent(model, [tide], name="pilot")
    messages = agent.invoke({"messages": [("user", QUESTION)]})["messages"]
    assert (messages[-1].text, messages[-1].name) == (ANSWER, "pilot")
    chunks = agent.stream({"messages": [*messages, ("user", "Again?")]}, stream_mode="messages")
    assert "".join(chunk.text for chunk, _ in chunks) == ANSWER
    assert calls == [ARGUMENTS]


@pytest.mark.parametrize("provider", ["openai", "anthropic", "compatible"])
def test_the_vercel_ai_sdk(tides, provider):
    done = subprocess.run(
        [require_program("node"), "--input-type=module"],
        input=Path(__file__).with_name("ai_sdk.mjs").read_text(),
        cwd=npm_packages("ai-sdk", "test-slow"),
        env={"PATH": os.environ["PATH"], "URL": tides.url, "PROVIDER": provider},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert found == {"calls": [ARGUMENTS] * 2, "texts": [ANSWER] * 2, "output": VALUE}
