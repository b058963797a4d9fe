import json

import pytest

from pyllama.llama_cpp import Llama, llama_chat_format
from pyllama.llama_cpp.templates import FORMATS
from tests.chatting import user
from tests.components import require_module
from tests.models import write_model
from tests.pictures import data_url, picture
from tests.scripted_model import reply, write_scripted_model

CITY = {"type": "object", "properties": {"city": {"enum": ["Lima", "Oslo"]}}, "required": ["city"]}
FUNCTION = {"name": "weather", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]
FORCED = {"type": "function", "function": {"name": "weather"}}
ASKED = [user("Hi")]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    path = tmp_path_factory.mktemp("scripted") / "model.gguf"
    write_scripted_model(path, reply("", ("weather", {"city": "Oslo"})), reply("It snows."))
    return Llama(path, n_ctx=1024, n_threads=1)


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    path = tmp_path_factory.mktemp("roomy") / "model.gguf"
    write_model(path, metadata={"{arch}.context_length": 2048})
    return Llama(path, n_ctx=0, n_threads=1)


def message(completion):
    return completion["choices"][0]["message"]


def prompt_of(llm):
    return llm.detokenize(llm.input_ids, special=True).decode(errors="replace")


def test_a_plain_chats_content_has_the_reasoning_too(scripted):
    expected = {"role": "assistant", "content": "<think>Let me see.</think>Hello."}
    assert message(scripted.create_chat_completion(ASKED)) == expected


def test_a_call_goes_back_into_the_chat_once(scripted):
    first = scripted.create_chat_completion(ASKED, tools=TOOLS)
    [call] = message(first)["tool_calls"]
    assert first["choices"][0]["finish_reason"] == "tool_calls"
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}
    assert message(first)["function_call"] == call["function"]
    result = {"role": "tool", "tool_call_id": call["id"], "content": "snow"}
    second = scripted.create_chat_completion([*ASKED, message(first), result], tools=TOOLS)
    assert message(second)["content"] == "It snows."
    assert prompt_of(scripted).count("<tool_call>") == 1


def test_a_streamed_call_is_one_chunk_that_the_openai_package_accepts(scripted):
    require_module("openai")
    chunks = list(scripted.create_chat_completion_openai_v1(ASKED, tools=TOOLS, stream=True))
    [[call]] = [each for chunk in chunks if (each := chunk.choices[0].delta.tool_calls)]
    assert (call.index, call.function.name) == (0, "weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == "tool_calls"
    whole = scripted.create_chat_completion_openai_v1(ASKED, tools=TOOLS, logprobs=True)
    assert len(whole.choices[0].logprobs.content) == whole.usage.completion_tokens


@pytest.mark.parametrize(
    "arguments",
    [
        {"tools": TOOLS, "tool_choice": FORCED},
        {"tools": TOOLS, "tool_choice": "weather"},
        {"functions": [FUNCTION], "function_call": {"name": "weather"}},
    ],
)
def test_any_model_can_be_made_to_call(roomy, arguments):
    call = message(roomy.create_chat_completion(ASKED, **arguments))["function_call"]
    assert json.loads(call["arguments"])["city"] in ("Lima", "Oslo")


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_keeps_every_message_and_takes_tools(roomy, monkeypatch, name):
    monkeypatch.setattr(roomy, "chat_format", name)
    turns = [("system", "R1"), ("user", "R2"), ("assistant", "R3"), ("user", "R4")]
    messages = [{"role": role, "content": content} for role, content in turns]
    answer = roomy.create_chat_completion(
        messages, tools=TOOLS, tool_choice="required", max_tokens=200
    )
    assert message(answer)["tool_calls"]
    assert sorted(places := [prompt_of(roomy).index(text) for _, text in turns]) == places


def test_a_named_tools_arguments_stream_in_pieces(llm):
    chunks = llm.create_chat_completion(ASKED, tools=TOOLS, tool_choice=FORCED, stream=True)
    _, *pieces, last = (chunk["choices"][0] for chunk in chunks)
    functions = [piece["delta"]["tool_calls"][0]["function"] for piece in pieces]
    assert "city" in json.loads("".join(function["arguments"] for function in functions))
    name = "".join(function["name"] for function in functions)
    assert (name, last["finish_reason"]) == ("weather", "tool_calls") and len(functions) > 1


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_the_function_calling_format_shows_a_named_tool(roomy, monkeypatch, system):
    monkeypatch.setattr(roomy, "chat_format", "chatml-function-calling")
    roomy.create_chat_completion([*system, *ASKED], tools=TOOLS, tool_choice=FORCED)
    prompt = prompt_of(roomy)
    assert json.dumps(FUNCTION) in prompt and prompt.count("system") == 1
    assert ("Be brief." in prompt) == bool(system)


def test_other_roles_are_understood_or_become_names(llm):
    def prompt(*messages):
        llm.create_chat_completion([{"role": r, "content": c} for r, c in messages], max_tokens=1)
        return prompt_of(llm)

    odd = prompt(("Human", "a"), ("model", "b"), ("Ines", "c"))
    assert odd == prompt(("user", "a"), ("assistant", "b"), ("user", "Ines: c"))


def own_formatter(messages, **_):
    return llama_chat_format.ChatFormatterResponse(messages[-1]["content"])


@pytest.mark.parametrize("formatter", [None, own_formatter])
@pytest.mark.parametrize(
    "form",
    [
        {"type": "json_object", "schema": CITY},
        {"type": "json_schema", "json_schema": {"schema": CITY}},
    ],
)
def test_a_response_format(llm, monkeypatch, form, formatter):
    handler = formatter and llama_chat_format.chat_formatter_to_chat_completion_handler(formatter)
    monkeypatch.setattr(llm, "chat_handler", handler)
    chunks = llm.create_chat_completion(ASKED, response_format=form, stream=True)
    content = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert json.loads(content)["city"] in ("Lima", "Oslo")


def test_a_registered_format_and_a_handler_of_ones_own(tiny_paths, monkeypatch):
    monkeypatch.setattr(llama_chat_format, "_handlers", {})
    llama_chat_format.register_chat_format("bare")(own_formatter)
    llm = Llama(tiny_paths["plain"], chat_format="bare")
    llm.create_chat_completion(ASKED, max_tokens=1)
    assert prompt_of(llm).endswith("Hi")
    called = message(llm.create_chat_completion(ASKED, tools=TOOLS, tool_choice=FORCED))
    assert list(json.loads(called["tool_calls"][0]["function"]["arguments"])) == ["city"]
    with pytest.raises(ValueError, match="tool_choice='required'"):
        llm.create_chat_completion(ASKED, tools=TOOLS, tool_choice="required")
    llm.chat_handler = lambda *, llama, messages, temperature, **_: (llama, messages, temperature)
    assert llm.create_chat_completion(ASKED) == (llm, ASKED, 0.2)


def test_refusals(llm, monkeypatch):
    with pytest.raises(ValueError, match=r"Requested tokens \(\d+\) exceed context window of 256"):
        llm.create_chat_completion([user("q" * 300)], response_format={"type": "json_object"})
    monkeypatch.setattr(llm, "chat_format", "functionary-v2")
    with pytest.raises(ValueError, match=r"functionary-v2.*choose from alpaca, chatml"):
        llm.create_chat_completion(ASKED)


def test_the_templates_in_the_file_and_the_fallback(tmp_path):
    short = "{% for message in messages %}({{ message.content }}){% endfor %}"
    templates = {"tokenizer.chat_template": None, "tokenizer.chat_template.short": short}
    llm = Llama(write_model(tmp_path / "model.gguf", metadata=templates))
    assert llm.chat_format == "llama-2"
    for name, expected in {"llama-2": "[/INST]", "chat_template.short": "(Hi)"}.items():
        llm.chat_format = name
        llm.create_chat_completion(ASKED, max_tokens=1)
        assert prompt_of(llm).endswith(expected)


def test_a_vision_handler_shows_pictures_from_data_and_from_files(vision_paths, tmp_path):
    path, projector = next(iter(vision_paths.values()))
    handler = llama_chat_format.Llava15ChatHandler(clip_model_path=str(projector))
    llm = Llama(path, chat_handler=handler, n_threads=1)
    require_module("PIL.Image").fromarray(picture(1)).save(tmp_path / "1.png")

    def first_logprob(url, llm=llm):
        asked = [user([{"type": "image_url", "image_url": {"url": url}}])]
        answer = llm.create_chat_completion(asked, temperature=0, max_tokens=1, logprobs=True)
        return answer["choices"][0]["logprobs"]["content"][0]["logprob"]

    expected = pytest.approx(first_logprob((tmp_path / "1.png").as_uri()), abs=1e-3)
    assert first_logprob(data_url(picture(1))) == expected != first_logprob(data_url(picture(2)))
    without = Llama(path)
    without.chat_handler = handler
    with pytest.raises(ValueError, match="give this chat_handler to Llama"):
        first_logprob("data:,", without)
