"""Contexts: where a model computes, and the sequences that it holds."""

from pyllama.core.context.context import Performance as Performance  # where pickles look
