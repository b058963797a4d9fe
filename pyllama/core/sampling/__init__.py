"""Choosing tokens from logits."""

from pyllama.core.sampling.sampling import Sampling as Sampling  # where pickles look
