"""Jobs with no model, for the tests of the engine's policies."""

from types import SimpleNamespace

from pyllama.engine.job import Job


class FakeGeneration:
    def __init__(self, tokens, max_length, submitted):
        self.tokens, self.max_length = tokens, max_length
        self.prompt_length = len(tokens)
        self.stopwatch = SimpleNamespace(submitted=submitted)

    @property
    def reusable(self):
        return len(self.tokens) - 1


def make_job(prompt, max_length, fingerprint=b"", group=None, submitted=0.0):
    adapters = SimpleNamespace(fingerprint=fingerprint, sampled_fingerprint=fingerprint)
    return Job(FakeGeneration(list(prompt), max_length, submitted), adapters, group or object())
