r"""The regular expressions of `pattern` and `patternProperties`.

Their dialect is JavaScript's, and this module rewrites them for the engines that run them.
llguidance has no look-around, but a look-ahead at the start of a pattern is only one more condition
on the whole string, so it can become a pattern of its own:

    >>> split_look_aheads(r"^(?=.*\d)(?!0)\w{8}$")
    ['^\\w{8}$', '^.*\\d', '^(?:[^0](?s:.*))?$']

The three say: eight word characters, with a digit among them, and no 0 in front.
"""

import itertools
import re
from collections.abc import Iterator

_ANY_TEXT = "(?s:.*)"
_MAX_EXCLUDED_TEXT = 30  # each character nests the pattern deeper, and llguidance limits that

# An escape, the opening of a character class, or any other character.
_TOKEN = re.compile(r"\\[pPxu]\{[^}]*\}|\\.|\[\^?\]?|.", re.DOTALL)
# A character that stands for itself, both inside and outside a character class.
_LITERAL = re.compile(r"""[\w "#%&',/:;=@~-]|\\[\\^$.*+?()\[\]{}|/-]""")
# In Lark, \d and \w would take in all of Unicode, and a pattern is one line between slashes.
_IN_LARK = {
    **{r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9a-zA-Z_]", r"\W": "[^0-9a-zA-Z_]"},
    **{"/": r"\/", "\n": r"\n", "\r": r"\r", "\0": r"\x00"},
}
# In Python, \d and \w take in all of Unicode too. These are written to stand inside a class.
_ASCII_CLASSES = {
    **{r"\d": "0-9", r"\D": r"\x00-/:-\U0010ffff"},
    **{r"\w": "0-9A-Z_a-z", r"\W": r"\x00-/:-@\[-\^`{-\U0010ffff"},
}
_IN_PYTHON = {
    **{name: f"[{members}]" for name, members in _ASCII_CLASSES.items()},
    **{r"\b": r"(?a:\b)", r"\B": r"(?a:\B)", "$": r"\Z", r"\z": r"\Z"},
}
# A whole class as JavaScript reads it, a repetition count, a reference to a group, the start of a
# look-around, an escape, or any other character.
_ATOM = re.compile(
    r"(?P<set>\[(?:\\.|[^\\\]])*+\]?)|\{(?P<least>\d*+)(?:,\d*+)?\}|(?P<back>\\[1-9]\d*|\\k<\w+>)"
    r"|(?P<look>\(\?<?[=!])|\\c[A-Za-z]|\\[pPu]\{[\w=]*\}|\\.|.",
    re.DOTALL,
)
# What only `regex` has, and what would hide work from `unrolled_length`: recursion, verbose mode...
_OTHER_GROUP = re.compile(r"\((?:\*|\?(?![:=!]|<[=!]|P?<\w+>|[ims]+[:)]))")


def anchored(pattern: str) -> str:
    """The pattern, made to match only a whole string."""
    return f"^(?:{pattern})$"


def escape(text: str) -> str:
    """A pattern for just this text. `re.escape` also escapes characters that llguidance cannot."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def as_lark_terminal(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, but a Lark terminal must match it all."""
    options = []
    for option in _alternatives(pattern):
        tokens = {token[0] for token, _ in _outside_classes(option)}
        before = _ANY_TEXT if tokens.isdisjoint(("^", r"\A")) else ""
        after = _ANY_TEXT if tokens.isdisjoint(("$", r"\z")) else ""
        options.append(before + _TOKEN.sub(lambda t: _IN_LARK.get(t[0], t[0]), option) + after)
    return f"/{'|'.join(options)}/"


def split_look_aheads(pattern: str) -> list[str]:
    """Patterns that together mean the same as this one, without the look-aheads that begin it.

    The first is what follows the look-aheads. A pattern that cannot be split comes back whole.
    """
    if not pattern.startswith(("^(?=", "^(?!")) or len(_alternatives(pattern)) > 1:
        return [pattern]
    conditions, start = [], 1
    for token, depth in _outside_classes(pattern):
        if token[0] == ")" and depth == 0 and pattern.startswith(("(?=", "(?!"), start):
            body = pattern[start + 3 : token.start()]
            if pattern.startswith("(?=", start):
                conditions.append("|".join(f"^{option}" for option in _alternatives(body)))
            elif opposite := _not_starting_with(body):
                conditions.append(opposite)
            else:
                return [pattern]
            start = token.end()
    has_quantifier = pattern.startswith(("?", "*", "+", "{"), start)
    return [pattern] if has_quantifier else [f"^{pattern[start:]}", *conditions]


def _not_starting_with(body: str) -> str | None:
    """A pattern that means `^(?!body)`, or None if the body has neither of two simple forms.

    They are plain text, as in `(?!www)`, and a run of one character anywhere, as in `(?!.*--)`.
    """
    text = _TOKEN.findall(body.removeprefix(".*"))
    if not 0 < len(text) <= _MAX_EXCLUDED_TEXT or not all(map(_LITERAL.fullmatch, text)):
        return None
    if not body.startswith(".*"):
        # At each character, the string may end, differ from the text, or follow it a step further.
        rest = f"(?:[^{text[-1]}]{_ANY_TEXT})?"
        for character in reversed(text[:-1]):
            rest = f"(?:[^{character}]{_ANY_TEXT}|{character}{rest})?"
        return f"^{rest}$"
    if len(set(text)) > 1:
        return None
    # `.*` stops at a line break, so the run is forbidden only in the first line.
    shorter_run = f"{text[0]}{{0,{len(text) - 1}}}"
    return rf"^{shorter_run}(?:[^\n{text[0]}]{shorter_run})*(?:\n{_ANY_TEXT})?$"


def without_assertions(pattern: str) -> str:
    """A pattern with no look-around, word boundary or back-reference, which matches no less."""
    kept, depth = [], 0  # `depth` counts the open groups inside a look-around
    for atom in _ATOM.finditer(pattern):
        if depth or atom["look"]:
            depth += atom[0].startswith("(") - (atom[0] == ")")
            kept.append("" if depth or not _is_repeated(atom) else "(?:)")
        elif atom[0] not in (r"\b", r"\B"):
            kept.append(_ANY_TEXT if atom["back"] else atom[0])
    return "".join(kept)


def _is_repeated(atom: re.Match[str]) -> bool:
    return atom.string.startswith(("?", "*", "+", "{"), atom.end())


def as_python_pattern(pattern: str) -> str | None:
    """The pattern in the dialect of `regex`, or None if it has a group that JavaScript lacks."""
    translated = []
    for atom in _ATOM.finditer(pattern):
        text = atom[0]
        if text == "(" and _OTHER_GROUP.match(pattern, atom.start()):
            return None
        if atom["set"]:
            text = {"[]": "(?!)", "[^]": "(?s:.)"}.get(text) or _python_class(text)
        elif atom["back"]:  # a group that took no part in the match stands for the empty text
            group = text[1:].removeprefix("k<").removesuffix(">")
            text = rf"(?({group})\g<{group}>)"
        elif text == "{":  # it would begin a fuzzy match
            text = r"\{"
        translated.append(_IN_PYTHON.get(text) or _python_escape(text))
    return "".join(translated)


def _python_class(text: str) -> str:
    members = re.findall(r"\\c[A-Za-z]|\\[pPu]\{[\w=]*\}|\\.|.", text[1:], re.DOTALL)
    translated = ["["]
    for before, member, after in zip(["", *members], members, [*members[1:], ""], strict=False):
        # Beside a class such as \w, a hyphen stands for itself.
        is_hyphen = member == "-" and not _ASCII_CLASSES.keys().isdisjoint((before, after))
        plain = f"\\{member}" if is_hyphen or member == "[" else _python_escape(member)
        translated.append(_ASCII_CLASSES.get(member, plain))
    return "".join(translated)


def _python_escape(text: str) -> str:
    if text.startswith(r"\c") and len(text) == 3:  # \cJ is Ctrl-J
        return rf"\x{ord(text[2]) % 32:02x}"
    return rf"\U{text[3:-1]:0>8}" if text.startswith(r"\u{") else text


def character_sets(pattern: str) -> set[str] | None:
    """Patterns for one character each, among which a matching string has all of its characters.

    None if the pattern is not anchored at both ends, and so allows any text beside its match.
    """
    for option in _alternatives(pattern):
        atoms = [atom[0] for atom in _ATOM.finditer(option)]
        if atoms[:1] != ["^"] or atoms[-1] != "$":
            return None
    return {
        atom[0] if len(atom[0]) > 1 or atom[0] == "." else escape(atom[0])
        for atom in _ATOM.finditer(pattern)
        if atom["least"] is None
    }


def unrolled_length(pattern: str) -> int:
    """About how long the pattern is, with each repetition written out as often as it must match."""
    lengths, last = [0], 0  # of each open group so far, and of what a repetition would repeat
    for atom in _ATOM.finditer(pattern):
        if atom[0].startswith("("):
            lengths.append(0)
            continue
        if atom[0] == ")" and len(lengths) > 1:
            last = lengths.pop()
        elif atom[0] == "+" or atom["least"]:
            last = min(last * (int((atom["least"] or "1").lstrip("0")[:10] or 0) + 1), 10**10)
        else:
            last = len(atom[0])
        lengths[-1] += last
    return sum(lengths)


def _alternatives(pattern: str) -> list[str]:
    """Split the pattern at each `|` that is outside all groups."""
    bars = (t.start() for t, depth in _outside_classes(pattern) if t[0] == "|" and depth == 0)
    edges = itertools.pairwise([-1, *bars, len(pattern)])
    return [pattern[before + 1 : end] for before, end in edges]


def _outside_classes(pattern: str) -> Iterator[tuple[re.Match[str], int]]:
    """Each token that is not in a character class, and the number of groups open after it."""
    groups = classes = 0
    for token in _TOKEN.finditer(pattern):
        if token[0].startswith("["):
            classes += 1
        elif classes:
            classes -= token[0] == "]"
        else:
            groups += (token[0] == "(") - (token[0] == ")")
            yield token, groups
