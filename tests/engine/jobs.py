"""Jobs with no model, for the tests of the engine's policies."""

from types import SimpleNamespace

from pyllama.engine.job import Job


class FakeGeneration:
    def __init__(self, tokens, max_length):
        self.tokens, self.max_length = tokens, max_length

    @property
    def reusable(self):
        return len(self.tokens) - 1


def make_job(prompt, max_length, key=None, fingerprint=b""):
    adapters = SimpleNamespace(fingerprint=fingerprint, sampled_fingerprint=fingerprint)
    return Job(FakeGeneration(list(prompt), max_length), adapters, key, submitted=0.0)
