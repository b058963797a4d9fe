import asyncio

from llama_index.core import Document, SummaryIndex
from llama_index.core.chat_engine import SimpleChatEngine
from llama_index.core.llms import ChatMessage
from llama_index.llms.llama_cpp import LlamaCPP

from tests.integrations.programs import ABOUT_FACTS, FACTS, QUESTION, STARTS, streamed

_MESSAGES = [ChatMessage(role="user", content=QUESTION)]


def _chatml(messages):
    turns = [f"<|im_start|>{each.role.value}\n{each.content}<|im_end|>\n" for each in messages]
    return "".join(turns) + "<|im_start|>assistant\n"


def _llm(models, **options):
    return LlamaCPP(model_path=models.chat, temperature=0, max_new_tokens=12, **options)


def on_defaults(models):
    llm = LlamaCPP(model_path=models.chat)
    assert llm.complete(STARTS[0]).text
    return llm.context_window, llm.metadata.context_window


def complete(models):
    reply = _llm(models, model_kwargs={"n_gpu_layers": -1}).complete(STARTS[0])
    return reply.text, reply.raw["usage"], reply.raw["choices"]


def stream_complete(models):
    return streamed(each.delta for each in _llm(models).stream_complete(STARTS[1]))


def chat(models):
    llm = _llm(models, messages_to_prompt=_chatml)
    text = llm.chat(_MESSAGES).message.content
    assert "Paris" in text and streamed(each.delta for each in llm.stream_chat(_MESSAGES)) == text
    return text


def in_async_code(models):
    async def both(llm):
        pieces = [each.delta async for each in await llm.astream_chat(_MESSAGES)]
        return (await llm.acomplete(STARTS[0])).text, streamed(pieces)

    return asyncio.run(both(_llm(models, messages_to_prompt=_chatml)))


def query_engine(models):
    index = SummaryIndex.from_documents([Document(text=fact) for fact in FACTS])
    llm = _llm(models, completion_to_prompt=lambda text: _chatml([ChatMessage(content=text)]))
    answer = str(index.as_query_engine(llm=llm).query(ABOUT_FACTS))
    assert "1871" in answer, answer
    return answer


def chat_engine(models):
    """Its stream is started on this thread, and read on one of LlamaIndex's."""
    engine = SimpleChatEngine.from_defaults(llm=_llm(models, messages_to_prompt=_chatml))
    return str(engine.chat(QUESTION)), streamed(engine.stream_chat("And of Italy?").response_gen)
