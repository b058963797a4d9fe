r"""The Lark terminal for a string argument, in a template that does not write it as JSON.

>>> bare_string('{"pattern": "^a", "maxLength": 3}').terminal
'(/^a(?s:.*)/ & /(?s:.{0,3})/)'
"""

from functools import partial
from typing import NamedTuple

from pyllama.constraints.cache import cached
from pyllama.constraints.json_schema.joint_patterns import TRIAL_LENGTH
from pyllama.constraints.json_schema.loosening import loosened
from pyllama.constraints.json_schema.parts import Schema, quoted, refusal
from pyllama.constraints.json_schema.patterns import as_lark_terminal
from pyllama.constraints.json_schema.prepare import finish, without_known_gaps
from pyllama.constraints.json_schema.reading import MAX_LENGTH
from pyllama.constraints.json_schema.values import Resolver, own_types, own_values
from pyllama.constraints.trial import compile_error

_NOTHING = r"/[^\s\S]/"  # a terminal that no text matches
_ESCAPES = str.maketrans(
    {"\\": r"\\", "'": r"\'", '"': r"\"", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
)


class BareString(NamedTuple):
    terminal: str | None
    """None allows any text."""
    is_loosened: bool
    """Whether it leaves out a rule that llguidance cannot follow in this form."""


@cached
def bare_string(schema_json: str, escapes: bool = False) -> BareString:
    """The terminal for the schema's strings, without quotes.

    With `escapes` the text has Python's backslash escapes, and a pattern sees those as written.
    """
    root, _ = without_known_gaps(schema_json)
    terminal, gaps = loosened(root, partial(_compiled_terminal, escapes))
    return BareString(terminal, bool(gaps))


def not_starting_with(terminal: str) -> str:
    """A terminal for the texts that do not start with a match of this one.

    What follows the match is any bytes, and not any text. The lexer then sees at once that a text
    which does start so is lost. Otherwise it tries every way to go on, up to any limit of length.
    """
    return rf"~({terminal} (~/[^\s\S]/))"


def _compiled_terminal(escapes: bool, root: Schema) -> str | None:
    own = partial(_own_terminal, escapes)
    terminal = Resolver(finish(root)).fold(root, own, _all_terminals, _any_terminal)
    if terminal:
        # A template's own markers add to the work of matching, so the trial has the costliest kind.
        without_tag = not_starting_with('/(?s:.*)/ "</parameter>"')
        text = rf'TEXT: (({terminal}) & {without_tag}) "\n</parameter>"'
        if cause := compile_error(f'start: text "."\ntext[lazy]: TEXT\n{text}', TRIAL_LENGTH):
            raise refusal("#", cause)
    return terminal


def _own_terminal(escapes: bool, part: Schema) -> str | None:
    """The terminal for one part alone. Here and below, None stands for any text."""
    if "string" not in own_types(part):
        return _NOTHING
    terminals: list[str | None] = []
    if (values := own_values(part)) is not None:
        texts = [value for value in values.values() if isinstance(value, str)]
        written = [text.translate(_ESCAPES) for text in texts] if escapes else texts
        terminals.append(_any_terminal([quoted(text) for text in written]))
    if "pattern" in part:
        terminals.append(as_lark_terminal(part["pattern"]))
    if part.get("minLength") or "maxLength" in part:
        character = r"(?:[^\\]|\\.)" if escapes else "."
        bounds = f"{part.get('minLength', 0)},{part.get('maxLength', '')}"
        terminals.append(f"/(?s:{character}{{{bounds}}})/")
    return _all_terminals(terminals)


def _all_terminals(terminals: list[str | None]) -> str | None:
    given = [terminal for terminal in terminals if terminal is not None]
    return _NOTHING if _NOTHING in given else _joined(" & ", given) or None


def _any_terminal(terminals: list[str | None]) -> str | None:
    if None in terminals:
        return None
    return _joined(" | ", [t for t in terminals if t and t != _NOTHING]) or _NOTHING


def _joined(operator: str, terminals: list[str]) -> str:
    if sum(map(len, terminals)) > MAX_LENGTH:
        problem = f"written out, a string's rules are past the limit of {MAX_LENGTH:,} characters"
        raise refusal("#", f"{problem}; use fewer values and patterns")
    text = operator.join(dict.fromkeys(terminals))
    return f"({text})" if len(terminals) > 1 else text
