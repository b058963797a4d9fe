"""Speculative decoding: guessing the next tokens, so that one decode can check several of them.

The guess that is sent to the model is a *draft*. Every token is still drawn by the sampler from
the model's own logits, so a right draft saves steps and a wrong one changes nothing but the time.

    speculator.py      the `speculate` argument, and the choice of each step's draft
    drafters.py        drafts from a function: the user's, or the built-in n-gram lookup
    draft_model.py     drafts from a smaller model, and the policy for when that pays
    draft_context.py   the smaller model's context
    step_costs.py      how much longer a step takes with a draft of each size
"""
