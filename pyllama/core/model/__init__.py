"""Models, their vocabularies and adapters, and their files."""

from pyllama.core.model.vocabulary import SpecialTokens as SpecialTokens  # where pickles look
