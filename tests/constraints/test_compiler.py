"""The GBNF compiler's errors and limits."""

import random
import re

import pytest

from pyllama.constraints.gbnf import compile_grammar
from pyllama.constraints.gbnf.parser import MAX_LENGTH, MAX_NESTING
from pyllama.constraints.gbnf.ranges import utf8_sequences
from pyllama.errors import GrammarError


def compiled(text):
    return compile_grammar(text, {"<think>": 7}.get, 100)


@pytest.mark.parametrize(
    ("text", "line", "column", "message"),
    [
        ("", 1, 1, "it is empty"),
        ("# a comment\n", 2, 1, "it is empty"),
        ('start ::= "a"', 1, 1, "no rule 'root'"),
        ('root ::= "a"\r\nx ::= word', 2, 7, "'word' is not defined"),
        ('x ::= "a"\rx ::= root', 2, 7, "'root' is not defined"),
        ('root = "a"', 1, 6, "expected ::="),
        ('root ::= "a', 1, 10, 'never closed; add a "'),
        ("root ::= [a-", 1, 10, "never closed; add a ]"),
        ('root ::= (("a")\n', 1, 10, "group is never closed"),
        ('root ::= "a")', 1, 13, "no group is open"),
        ("root ::= my_rule", 1, 12, "letters, digits and dashes"),
        ('root ::= "a"\n  | "b"', 2, 3, "end the line before with the |"),
        ("root ::= 'a'", 1, 10, "double quotes"),
        ('root ::= "a" |\nx ::= "b"', 2, 3, "must be finished"),
        (r'root ::= "\d"', 1, 11, "unknown escape"),
        (r'root ::= "\x4"', 1, 11, "unknown escape"),
        (r'root ::= "\ud800"', 1, 11, "U+D800 is not a character"),
        ('root ::= "\ud800"', 1, 11, "U+D800 is not a character"),
        (r'root ::= "\U00110000"', 1, 11, "U+110000 is not a character"),
        ('root ::= "a"\0', 1, 13, r"found '\x00'"),
        ("root ::= [z-a]", 1, 11, "backwards"),
        ("root ::= []", 1, 10, "class is empty"),
        ("root ::= *", 1, 10, "nothing to repeat"),
        ('root ::= "a"{,3}', 1, 14, "expected a number"),
        ('root ::= "a"{3,2}', 1, 13, "write {2,3}"),
        ('root ::= "a"{2001,}', 1, 13, "limit of 2000"),
        pytest.param('root ::= "a"{' + "9" * 5000 + "}", 1, 13, "limit of 2000", id="long number"),
        ("root ::= <ponder>", 1, 10, "'<ponder>' is not one token"),
        ("root ::= <[100]>", 1, 12, "ids 0 to 99"),
        ("root ::= <[5-4]>", 1, 12, "write 4-5"),
        ('root ::= !"a"', 1, 11, "expected a token"),
        ('root ::= "a" root', 1, 1, "no text matches 'root'"),
        ("root ::= !<[0-99]>", 1, 1, "no text matches 'root'"),
        (r"root ::= [^\x00-\U0010FFFF]", 1, 1, "no text matches 'root'"),
        ('root ::= root "a" | "b"', 1, 1, "(root -> root)"),
        ('root ::= "x" a\na ::= ("" ("b"* a)+) "c" | "d"', 2, 1, "(a -> a)"),
    ],
)
def test_an_error_says_where_and_why(text, line, column, message):
    with pytest.raises(GrammarError, match=f"^line {line}, column {column} .*{re.escape(message)}"):
        compiled(text)


def test_left_recursion_is_shown_in_calling_order():
    with pytest.raises(GrammarError, match="root -> a") as error:
        compiled('root ::= a | "x"\na ::= b "y"\nb ::= root "z"')
    assert "a -> b" in str(error.value)


def test_a_byte_order_mark_and_any_line_ending_change_nothing():
    text = '# words\nroot ::= a |\n  ( a # inner\n a )\na ::=\n "a"\n'
    assert compiled("\ufeff" + text.replace("\n", "\r\n")) == compiled(text)
    assert compiled(text.replace("\n", "\r")) == compiled(text)


def test_the_limit_on_length():
    text = 'root ::= "a" #'.ljust(MAX_LENGTH, "-")
    compiled(text)
    with pytest.raises(GrammarError, match="limit is 1,000,000"):
        compiled(text + "-")


def test_the_limit_on_nesting():
    compiled("root ::= " + "(" * MAX_NESTING + '"a"' + ")" * MAX_NESTING)
    with pytest.raises(GrammarError, match="limit of 256"):
        compiled("root ::= " + "(" * (MAX_NESTING + 1))


def test_the_limit_on_expansion():
    with pytest.raises(GrammarError, match="limit of 1,000,000 states"):
        compiled("root ::= " + '"a"{0,2000} ' * 1000)


def test_nested_bounds_add_and_do_not_multiply():
    assert len(compiled("root ::= ((.{2000}){2000}){2000}")) < 4 * 6100


def test_utf8_sequences_hold_exactly_their_code_points():
    rng = random.Random(0)
    for edge in [0x80, 0x800, 0x1000, 0x10000, 0x40000, 0x100000] * 5:
        first, last = max(0, edge - rng.randrange(5000)), edge + rng.randrange(5000)
        spelled = []
        for sequence in utf8_sequences(first, last):
            texts = [b""]
            for low, high in sequence:
                texts = [text + bytes([byte]) for text in texts for byte in range(low, high + 1)]
            spelled += texts
        assert b"".join(spelled).decode() == "".join(map(chr, range(first, last + 1)))


def test_damaged_text_compiles_or_is_a_grammar_error():
    rng = random.Random(0)
    text = 'root ::= ("a\\n" | [^b-d\\]] x{1,2})* !<think> <[1,3-4]> # c\nx ::= .? "é"+ root?'
    outcomes = set()
    for _ in range(1000):
        start = rng.randrange(len(text))
        try:
            compiled(text[:start] + rng.choice(text) + text[start + rng.randrange(4) :])
            outcomes.add("compiled")
        except GrammarError:
            outcomes.add("refused")
    assert outcomes == {"compiled", "refused"}
