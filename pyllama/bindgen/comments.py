"""The comment that a header attaches to a declaration."""

import re
import textwrap

_STRING_OR_COMMENT = re.compile(r'"(?:\\.|[^"\\])*"|//+(.*)|/\*+(.*?)\*/\s*$')


def comment_for(lines: list[str], first: int, last: int) -> str:
    """The comment directly above line `first`, then any that trail lines `first` to `last`."""
    above = _above(lines, first - 1)
    trailing = [text for line in lines[first - 1 : last] if (text := _trailing(line))]
    trailing += map(_trailing, _continuations(lines, last))
    return "\n".join([textwrap.dedent("\n".join(above)), *trailing]).strip()


def _trailing(line: str) -> str:
    found = (match[1] or match[2] for match in _STRING_OR_COMMENT.finditer(line))
    return next((text.strip() for text in found if text), "")


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("//")


def _continuations(lines: list[str], last: int) -> list[str]:
    """The lines after line `last` that carry on its trailing comment, in the same column."""
    column = lines[last - 1].find("//")
    found = []
    for line in lines[last:]:
        if not _is_comment(line) or line.find("//") != column:
            break
        found.append(line)
    return found


def _above(lines: list[str], end: int) -> list[str]:
    """The lines of the comment that ends on line `end`, without the comment's markers."""
    start = end
    while start and _is_comment(lines[start - 1]):
        start -= 1
    if start < end:
        # The first of these lines may only continue the trailing comment of the line above them.
        start += len(_continuations(lines, start)) if start else 0
        return [line.strip().lstrip("/") for line in lines[start:end]]
    if not end or not lines[end - 1].rstrip().endswith("*/"):
        return []
    start = end - 1
    while start and "/*" not in lines[start]:
        start -= 1
    if not lines[start].lstrip().startswith("/*"):
        return []
    return [re.sub(r"\s*\*+/$|^\s*/?\*+", "", line.rstrip()) for line in lines[start:end]]
