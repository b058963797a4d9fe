"""Embed, rerank, and answer as an object: `python retrieval.py EMBEDDER RERANKER MODEL`.

`make test-real` converts all-MiniLM-L6-v2, ms-marco-MiniLM-L6-v2 and SmolLM2-1.7B, and runs this.
"""

import sys

import pydantic

from pyllama import Embedder, Model, Session

QUESTION = "In which year was the lighthouse built?"
DOCUMENTS = [
    "The lighthouse is forty metres tall, and has a broad red band.",
    "The village hall was built in 1902.",
    "Work on the lighthouse at Karn Point was finished in 1871.",
    "Puffins nest on the cliffs from April to August.",
    "The ferry leaves at nine, and takes two hours.",
]


class Answer(pydantic.BaseModel):
    year: int


embedding_model, reranker, writer = map(Model, sys.argv[1:4])

# Embeddings are cheap, and the documents' can be kept. They narrow the field.
with Embedder(embedding_model) as embedder:
    similarity = embedder.embed(DOCUMENTS, truncate=True) @ embedder.embed([QUESTION])[0]
candidates = [DOCUMENTS[index] for index in similarity.argsort()[-3:]]

# A reranker reads the question together with each candidate, and so judges better.
with Embedder(reranker) as ranker:
    best = candidates[ranker.rank(QUESTION, candidates, truncate=True).argmax()]

with Session(writer, n_ctx=512) as session:
    messages = [{"role": "user", "content": f"{best}\n\n{QUESTION} Answer in JSON."}]
    answer = session.chat(messages, response_format=Answer, max_tokens=32).result().parsed
print(best, repr(answer), sep="\n")
