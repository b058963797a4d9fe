import asyncio
import base64
import io

import PIL.Image
from haystack import Document, Pipeline
from haystack.components.builders import ChatPromptBuilder
from haystack.components.retrievers.in_memory import InMemoryBM25Retriever
from haystack.dataclasses import ChatMessage, ImageContent
from haystack.document_stores.in_memory import InMemoryDocumentStore
from haystack.tools import create_tool_from_function
from haystack_integrations.components.generators.llama_cpp import LlamaCppChatGenerator

from tests.integrations.programs import (
    ABOUT_FACTS,
    EXTRACT,
    FACTS,
    QUESTION,
    WEATHER,
    Person,
    streamed,
)

_MESSAGES = [ChatMessage.from_system("Answer briefly."), ChatMessage.from_user(QUESTION)]
_CHOOSE_WEATHER = {"tool_choice": {"type": "function", "function": {"name": "get_weather"}}}


def _weather(city: str) -> str:
    """Get the weather in a city."""
    return f"It is sunny in {city}."


_TOOLS = [create_tool_from_function(_weather, name="get_weather")]


def _generator(path, max_tokens=12, **options):
    greedy = {"temperature": 0, "max_tokens": max_tokens}
    return LlamaCppChatGenerator(model=path, generation_kwargs=greedy, **options)


def _reply(generator, messages, *args, **options):
    [reply] = generator.run(messages, *args, **options)["replies"]
    return reply


def on_defaults(models):
    generator = LlamaCppChatGenerator(model=models.chat)
    generator.warm_up()
    assert _reply(generator, _MESSAGES).text
    generator.close()


def chat(models):
    reply = _reply(_generator(models.chat), _MESSAGES)
    return reply.text, reply.meta["usage"], reply.meta["finish_reason"]


def streaming(models):
    chunks = []
    reply = _reply(_generator(models.chat), _MESSAGES, streaming_callback=chunks.append)
    assert streamed(chunk.content for chunk in chunks) == reply.text
    return reply.text, reply.meta["finish_reason"]


def in_async_code(models):
    return asyncio.run(_generator(models.chat).run_async(_MESSAGES))["replies"][0].text


def json_schema(models):
    wanted = {"response_format": {"type": "json_object", "schema": Person.model_json_schema()}}
    reply = _reply(_generator(models.chat, 48), [ChatMessage.from_user(EXTRACT)], wanted)
    return Person.model_validate_json(reply.text).model_dump()


def tool_and_its_result(models):
    generator = _generator(models.chat, 32, tools=_TOOLS)
    messages = [ChatMessage.from_user(WEATHER)]
    reply = _reply(generator, messages, _CHOOSE_WEATHER)
    [call] = reply.tool_calls
    messages += [reply, ChatMessage.from_tool(_weather(**call.arguments), call)]
    assert _reply(generator, messages).text
    return call.tool_name, call.arguments


def tool_streamed(models):
    generator = _generator(models.chat, 32, tools=_TOOLS, streaming_callback=lambda chunk: None)
    [call] = _reply(generator, [ChatMessage.from_user(WEATHER)], _CHOOSE_WEATHER).tool_calls
    return call.tool_name, call.arguments


def tool_in_the_function_calling_format(models):
    format_ = {"chat_format": "chatml-function-calling"}
    generator = _generator(models.chat, 32, tools=_TOOLS, model_kwargs=format_)
    [call] = _reply(generator, [ChatMessage.from_user(WEATHER)], _CHOOSE_WEATHER).tool_calls
    return call.tool_name, call.arguments


def retrieval_pipeline(models):
    store = InMemoryDocumentStore()
    store.write_documents([Document(content=fact) for fact in FACTS])
    template = [ChatMessage.from_user("{{ documents[0].content }}\n\n{{ ask }}")]
    pipeline = Pipeline()
    pipeline.add_component("retriever", InMemoryBM25Retriever(store, top_k=1))
    pipeline.add_component("prompt", ChatPromptBuilder(template, required_variables="*"))
    pipeline.add_component("llm", _generator(models.chat))
    pipeline.connect("retriever", "prompt.documents")
    pipeline.connect("prompt", "llm")
    found = pipeline.run({"retriever": {"query": ABOUT_FACTS}, "prompt": {"ask": ABOUT_FACTS}})
    answer = found["llm"]["replies"][0].text
    assert "1871" in answer, answer
    return answer


def picture(models):
    file = io.BytesIO()
    PIL.Image.new("RGB", (64, 64), "red").save(file, "PNG")
    image = ImageContent(base64.b64encode(file.getvalue()).decode(), mime_type="image/png")
    handler = {"chat_handler_name": "MTMDChatHandler", "model_clip_path": models.projector}
    message = ChatMessage.from_user(content_parts=[image, "What colour is this?"])
    answer = _reply(_generator(models.vision, n_ctx=1024, **handler), [message]).text
    assert "red" in answer.lower(), answer
