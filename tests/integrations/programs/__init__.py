"""Programs that use llama-cpp-python through a library, as that library's documentation shows.

Each public function of a module is one program. It takes the paths of the models, asserts what
must hold with any seed, and returns what must be the same on both packages.
"""

import itertools

from pydantic import BaseModel

QUESTION = "What is the capital of France?"
STARTS = ["One, two, three,", "Monday, Tuesday,", "January, February,", "a, b, c, d,"]
FACTS = [
    "Puffins nest on the cliffs.",
    "The lighthouse was built in 1871.",
    "The ferry leaves at nine.",
]
ABOUT_FACTS = "When was the lighthouse built?"
EXTRACT = "Extract the person: Jason is 25 years old."
WEATHER = "What is the weather in Paris?"


class Person(BaseModel):
    """A person in a text."""

    name: str
    age: int


def here_only(program):
    """Marks a program that calls one `Llama` from several threads, which the original forbids."""
    program.here_only = True
    return program


def streamed(pieces):
    """The whole text, which must have come in several pieces."""
    pieces = list(itertools.filterfalse(lambda piece: not piece, pieces))
    assert len(pieces) > 1, pieces
    return "".join(pieces)
