import asyncio

from langchain_community.chat_models import ChatLlamaCpp
from langchain_community.embeddings import LlamaCppEmbeddings
from langchain_community.llms import LlamaCpp
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import HumanMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate, PromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.tools import tool
from langchain_core.vectorstores import InMemoryVectorStore

from tests.integrations.programs import (
    ABOUT_FACTS,
    EXTRACT,
    FACTS,
    QUESTION,
    STARTS,
    WEATHER,
    Person,
    here_only,
    streamed,
)

_CHOOSE_WEATHER = {"type": "function", "function": {"name": "get_weather"}}


@tool("get_weather")
def _weather(city: str) -> str:
    """Get the weather in a city."""
    return f"It is sunny in {city}."


def _llm(models, **options):
    return LlamaCpp(model_path=models.chat, temperature=0, max_tokens=8, **options)


def _chat(models, max_tokens=10, **options):
    return ChatLlamaCpp(model_path=models.chat, temperature=0, max_tokens=max_tokens, **options)


def llm_on_defaults(models):
    assert LlamaCpp(model_path=models.chat).invoke(STARTS[0])


def llm_invoke(models):
    llm = _llm(models)
    chain = PromptTemplate.from_template("{start}") | llm
    return chain.invoke({"start": STARTS[0]}), llm.get_num_tokens(QUESTION)


def llm_whole_with_stop_and_echo(models):
    return _llm(models, streaming=False, echo=True).invoke(STARTS[1], stop=["Friday"])


def llm_stream(models):
    class Collector(BaseCallbackHandler):
        def on_llm_new_token(self, token, **_):
            tokens.append(token)

    tokens = []
    text = streamed(_llm(models, callbacks=[Collector()]).stream(STARTS[0]))
    assert streamed(tokens) == text
    return text


def llm_batch(models):
    return _llm(models).batch(STARTS)


def llm_async(models):
    async def both(llm):
        pieces = [piece async for piece in llm.astream(STARTS[1])]
        return await llm.ainvoke(STARTS[0]), streamed(pieces)

    return asyncio.run(both(_llm(models)))


def llm_grammar(models):
    answer = _llm(models, grammar='root ::= " Paris" | " Rome"').invoke(f"{QUESTION} It is")
    assert answer in (" Paris", " Rome")
    return answer


def llm_logprobs(models):
    chunks = _llm(models, logits_all=True, logprobs=2)._stream(STARTS[0])
    found = [each for chunk in chunks if (each := chunk.generation_info["logprobs"])]
    assert found
    return found


def chat_on_defaults(models):
    assert ChatLlamaCpp(model_path=models.chat).invoke(QUESTION).content


def chat_invoke(models):
    prompt = ChatPromptTemplate([("system", "Answer briefly."), ("human", "{question}")])
    replies = [
        (prompt | _chat(models, streaming=streaming)).invoke({"question": QUESTION})
        for streaming in (True, False)
    ]
    return [(reply.content, reply.response_metadata) for reply in replies]


def chat_stream(models):
    return streamed(chunk.content for chunk in _chat(models).stream(QUESTION))


def chat_async(models):
    async def both(chat):
        pieces = [chunk.content async for chunk in chat.astream(QUESTION)]
        return (await chat.ainvoke(QUESTION)).content, streamed(pieces)

    return asyncio.run(both(_chat(models)))


@here_only
def chat_batch(models):
    chain = _chat(models, max_tokens=7) | StrOutputParser()
    questions = [f"What is the capital of {land}?" for land in ("France", "Italy", "Spain")]
    alone = [chain.invoke(question) for question in questions]
    assert len(set(alone)) == len(questions)
    assert chain.batch(questions * 2) == asyncio.run(chain.abatch(questions * 2)) == alone * 2


def chat_tool_and_its_result(models):
    chat, messages = _chat(models, max_tokens=32), [HumanMessage(WEATHER)]
    reply = chat.bind_tools([_weather], tool_choice=_CHOOSE_WEATHER).invoke(messages)
    [call] = reply.tool_calls
    assert call["name"] == "get_weather" and call["id"]
    messages += [reply, _weather.invoke(call)]
    assert chat.invoke(messages).content
    return call["args"]


def chat_tool_streamed(models):
    chat = _chat(models, max_tokens=32).bind_tools([_weather], tool_choice=_CHOOSE_WEATHER)
    first, *rest = chat.stream(WEATHER)
    return [(call["name"], call["args"]) for call in sum(rest, first).tool_calls]


def chat_tools_left_to_the_model(models):
    return _chat(models).bind_tools([_weather]).invoke(QUESTION).content


def chat_structured_output(models):
    person = _chat(models, max_tokens=48).with_structured_output(Person).invoke(EXTRACT)
    assert isinstance(person, Person)
    return person.model_dump()


def embeddings(models):
    embedder = LlamaCppEmbeddings(model_path=models.embedder)
    query = asyncio.run(embedder.aembed_query(ABOUT_FACTS))
    return embedder.embed_documents(FACTS), embedder.embed_query(ABOUT_FACTS), query


def _retrieval_chain(models):
    store = InMemoryVectorStore.from_texts(FACTS, LlamaCppEmbeddings(model_path=models.embedder))
    retriever = store.as_retriever(search_kwargs={"k": 1})
    return (
        {"fact": retriever | (lambda found: found[0].page_content), "ask": RunnablePassthrough()}
        | ChatPromptTemplate.from_template("{fact}\n\n{ask}")
        | _chat(models, max_tokens=12)
        | StrOutputParser()
    )


def retrieval_chain(models):
    answer = _retrieval_chain(models).invoke(ABOUT_FACTS)
    assert "1871" in answer, answer
    return answer


@here_only
def retrieval_chain_batch(models):
    answers = _retrieval_chain(models).batch([ABOUT_FACTS, "Where do puffins nest?"] * 3)
    assert ["1871" in answer for answer in answers] == [True, False] * 3, answers
