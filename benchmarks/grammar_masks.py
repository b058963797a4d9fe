"""Time to mask a whole vocabulary: our GBNF matcher and llama.cpp's, along the same text."""

import argparse
import statistics
import time

import numpy as np

import pyllama
from pyllama.raw import ffi, lib

JSON = r"""
    root  ::= "{" gap (pair ("," gap pair)*)? "}"
    pair  ::= text ":" gap value gap
    value ::= root | text | "[" (value ("," gap value)*)? "]" | "-"? [0-9]+ | "null"
    text  ::= "\"" ([^"\\\n] | "\\" ["\\nt])* "\""
    gap   ::= ([ \n] gap)?
"""
CASES = {
    "JSON": (JSON, '{"name": "Ada Lovelace", "born": 1815, "notes": ["engines", {"a": null}]}'),
    "letters and spaces": ("root ::= [a-z ]*", "the quick brown fox jumps over the lazy dog"),
    "bounded line": (r"root ::= [^\n]{0,2000}", "The quick brown fox jumps over the lazy dog."),
    "shared prefixes": ('root ::= "(" root ")a" | "(" root ")b" | "x"', "(" * 8 + "x" + ")a" * 8),
}
CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


def ours(model, grammar, tokens):
    with pyllama.Sampler(model, pyllama.Sampling(grammar=grammar)) as sampler:
        for token in tokens:
            start = time.perf_counter()
            sampler.allowed()
            yield time.perf_counter() - start
            sampler.accept(token)


def theirs(model, grammar, tokens):
    with model.pointer() as pointer:
        vocab = lib.llama_model_get_vocab(pointer)
        sampler = lib.llama_sampler_init_grammar(vocab, grammar.encode(), b"root")
        for token in tokens:
            candidates = np.zeros(model.n_vocab, CANDIDATE)
            candidates["id"] = np.arange(model.n_vocab)
            data = ffi.from_buffer("llama_token_data[]", candidates)
            array = ffi.new("llama_token_data_array *", [data, model.n_vocab, -1, False])
            start = time.perf_counter()
            lib.llama_sampler_apply(sampler, array)
            yield time.perf_counter() - start
            lib.llama_sampler_accept(sampler, token)
        lib.llama_sampler_free(sampler)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    with pyllama.Model(parser.parse_args().model) as model:
        print("| Grammar | pyllama, ms | llama.cpp, ms |\n|---|---|---|")
        for name, (grammar, text) in CASES.items():
            tokens = model.tokenize(text, add_special=False)
            means = [statistics.mean(run(model, grammar, tokens)) for run in (ours, theirs)]
            print(f"| {name} | {means[0] * 1000:.1f} | {means[1] * 1000:.1f} |")


if __name__ == "__main__":
    main()
