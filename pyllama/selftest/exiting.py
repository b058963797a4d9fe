"""A program that reaches its end while sessions and an engine are generating."""

import importlib.util
import time
from random import Random

from pyllama import Engine, Model, Sampling, Session


def left_open(path: str, seed: str) -> list[object]:
    """Start generating, and return a random choice of the objects, to be kept until the exit."""
    random, model = Random(seed), Model(path)
    samplings = [Sampling(grammar="root ::= [a-z]{200}"), Sampling(seed=1)]
    if importlib.util.find_spec("llguidance"):
        samplings += [Sampling(json_schema={"type": "string", "minLength": 3000})] * 4
    engine, session = Engine(model, 2048, n_threads=1), Session(model, 256, n_threads=1)
    session.advance([1])
    completions = [engine.submit([1], None, random.choice(samplings)) for _ in range(16)]
    completions.append(session.complete(None, random.choice(samplings)))
    next(random.choice(completions).stream_tokens(), None)
    time.sleep(random.uniform(0, 0.02))
    return [each for each in (model, engine, session) if random.random() < 0.8] + [completions]
