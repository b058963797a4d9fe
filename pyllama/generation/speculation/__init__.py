"""Speculative decoding: guessing the next tokens, so that one decode can check several of them.

The guess that is sent to the model is a *draft*. Every token is still drawn by the sampler from
the model's own logits, so a right draft saves steps and a wrong one changes nothing but the time.

The native step chooses each draft, and has the prompt lookup, a grammar's forced tokens and the
cost model (`llama_cpp_src/native/speculation/`). This package offers it two more kinds of guesses.

    speculator.py      the `speculate` argument, and what it means for each request
    draft_function.py  guesses from a user's function
    draft_model.py     guesses from a smaller model, and the policy for when it runs
    draft_context.py   the smaller model's context
"""
