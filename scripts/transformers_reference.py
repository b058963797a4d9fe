"""Write tests/reference/converted.json: what transformers computes for the converted models.

Run it with the converter's Python, which `make real-models` puts in .cache/converter.
"""

import json
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer

RERANKER, T5 = "cross-encoder/ms-marco-MiniLM-L6-v2", "google/flan-t5-small"
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin had about 3.7 million inhabitants at the last count.",
    "Berlin is known for its museums, cafés and night life.",
    "A sourdough starter wants feeding once a day.",
    "Cities grow when people move to them. " * 40,
]
PROMPTS = [
    "translate English to German: The house is wonderful.",
    "Answer the question. What is the capital of France?",
]


def ranking():
    tokenizer = AutoTokenizer.from_pretrained(RERANKER)
    model = AutoModelForSequenceClassification.from_pretrained(RERANKER)
    # Leave out the token type ids, because llama.cpp does not tell a pair's two segments apart.
    pairs = [
        tokenizer(QUERY, each, return_token_type_ids=False, return_tensors="pt")
        for each in DOCUMENTS
    ]
    scores = [model(**pair).logits.item() for pair in pairs]
    return {"query": QUERY, "documents": DOCUMENTS, "scores": scores}


def answers():
    tokenizer, model = AutoTokenizer.from_pretrained(T5), AutoModelForSeq2SeqLM.from_pretrained(T5)
    for prompt in PROMPTS:
        given = tokenizer(prompt, return_tensors="pt")
        output = model.generate(**given, max_new_tokens=30, do_sample=False)[0, 1:-1]
        loss = model(**given, labels=output[None]).loss.item()
        text = tokenizer.decode(output)
        yield {"prompt": prompt, "text": text, "logprob": -loss * len(output)}


with torch.no_grad():
    reference = {RERANKER: ranking(), T5: list(answers())}
target = Path(__file__).parents[1] / "tests/reference/converted.json"
target.write_text(json.dumps(reference, indent=1, ensure_ascii=False) + "\n", "utf-8")
