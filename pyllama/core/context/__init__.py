"""Contexts: where a model computes, and the sequences that it holds."""
