"""Find a direction in a model's hidden states, and steer requests with it.

    python steering.py MODEL

The direction is the difference between what the model computes for happy texts and for sad ones.
One engine then answers the same prompt in three moods.
"""

import sys

import numpy as np

from pyllama import Context, ControlVector, Engine, Model, Sampling

PROMPT = "I went to the market this morning, and it was"
STARTS = ["I feel so", "The day was", "Everything here is", "She looked", "That story was"]
HAPPY = ["happy and joyful", "wonderful and bright", "delightful and full of love"]
SAD = ["sad and miserable", "terrible and dark", "awful and full of pain"]

model = Model(sys.argv[1])


def mean_state(ctx, endings):
    """Each layer's state at the last token, averaged over the texts."""
    texts = [f"{start} {ending}" for start in STARTS for ending in endings]
    return np.mean([ctx.hidden_states(model.tokenize(text))[:, -1] for text in texts], axis=0)


with Context(model, n_ctx=256) as ctx:
    difference = mean_state(ctx, HAPPY) - mean_state(ctx, SAD)

# A vector's row is added to that layer's output, which is the next layer's hidden state.
layer = model.n_layer // 2
rows = np.zeros_like(difference)
rows[layer] = difference[layer + 1]
mood = ControlVector(model, rows)

sampling = Sampling(temperature=0, repeat_penalty=1.1)
with Engine(model) as engine:
    answers = {
        scale: engine.submit(PROMPT, 24, sampling, stop="\n", adapters={mood: scale})
        for scale in (-1, 0, 1)
    }
    for scale, answer in answers.items():
        print(f"{scale:+}: {PROMPT}{answer.result().text}")
