"""Two threads make a program's first calls of `sqlparse.parse` (sqlparse's issue 730).

The first stores the lexer that all threads share, and only then gives it its keywords. The second
can find it in between.
"""

import sqlparse
from sqlparse.lexer import Lexer


def setup():
    # Each run must start with no lexer, as a new process does. The fix also corrected the spelling.
    for name in "_default_intance", "_default_instance":
        if hasattr(Lexer, name):
            setattr(Lexer, name, None)
    return {}


def parse_select(types):
    types["select"] = sqlparse.parse("select 1")[0].get_type()


def parse_commit(types):
    types["commit"] = sqlparse.parse("commit")[0].get_type()


threads = parse_select, parse_commit


def check(types):
    assert types == {"select": "SELECT", "commit": "COMMIT"}, f"wrong type in {types}"
