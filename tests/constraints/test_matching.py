"""What a GBNF grammar allows."""

import itertools
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyllama.errors import GrammarError
from tests.constraints.driving import (
    ENDINGS,
    EOS,
    IM_END,
    IM_START,
    TINY_TEXTS,
    allowed,
    allowed_texts,
    generate,
    matches,
    sampler_after,
)


def random_expression(rng, depth):
    """The same language as GBNF and as a regular expression."""
    if depth == 0:
        return rng.choice([('"a"', "a"), ('"ab"', "ab"), ('""', ""), ("[ab]", "[ab]"), (".", ".")])
    (one, one_regex), (other, other_regex) = (random_expression(rng, depth - 1) for _ in range(2))
    joint = rng.choice([" ", "|"])
    count = rng.choice(["", "", "?", "*", "+", "{2}", "{0,2}", "{2,}", "{0}"])
    return f"({one}{joint}{other}){count}", f"(?:{one_regex}{joint.strip()}{other_regex}){count}"


def texts_up_to(length, letters):
    return [
        "".join(text) for n in range(length + 1) for text in itertools.product(letters, repeat=n)
    ]


def test_random_grammars_agree_with_regular_expressions(tiny):
    rng = random.Random(0)
    for _ in range(60):
        expression, regex = random_expression(rng, rng.randint(1, 3))
        sampler = sampler_after(tiny, grammar=f"root ::= {expression}")
        for text in texts_up_to(4, "ab"):
            assert matches(sampler, text) == bool(re.fullmatch(regex, text)), (expression, text)


@pytest.mark.parametrize(
    ("grammar", "is_member"),
    [
        ('root ::= "a" root "a" | "b" root "b" | [ab]?', lambda text: text == text[::-1]),
        (
            'root ::= ("a" root "b" root | "b" root "a" root)?',
            lambda text: text.count("a") == text.count("b"),
        ),
        ('root ::= "a" | "ab" | "abb" root | "ab" "a"', re.compile("(abb)*(a|ab|aba)").fullmatch),
    ],
)
def test_recursive_and_ambiguous_grammars(tiny, grammar, is_member):
    sampler = sampler_after(tiny, grammar=grammar)
    for text in texts_up_to(6, "ab"):
        assert matches(sampler, text) == bool(is_member(text)), text


def test_a_repetition_gives_back_the_text_that_must_follow_it(tiny):
    """llguidance's greedy lexer reads the end of "helloEND" as more `text`, and never finishes."""
    sampler = sampler_after(tiny, grammar='root ::= text "END"\ntext ::= [a-zA-Z]*')
    for text in ("END", "helloEND", "helloENDEND"):
        assert matches(sampler, text), text
    for text in ("", "hello", "helloENDx"):
        assert not matches(sampler, text), text


def test_escapes_and_classes(tiny):
    sampler = sampler_after(
        tiny, grammar=r'root ::= "\x41\u00e9\U0001F999\n\"\\#" [+\-a-c\]-] [^猫]'
    )
    assert all(matches(sampler, f'Aé🦙\n"\\#{symbol}犬') for symbol in "+-b]")
    assert not matches(sampler, 'Aé🦙\n"\\#,犬')
    assert not matches(sampler, 'Aé🦙\n"\\#+猫')


def test_tokens_that_are_part_of_a_character(tiny):
    sampler = sampler_after(tiny, grammar='root ::= "€" | " é"')
    assert allowed_texts(sampler) == {b"\xe2", b"\xe2\x82", b" ", b" \xc3"}
    sampler.accept(TINY_TEXTS.index(b"\xe2\x82"))
    assert allowed(sampler) == {0xAC}


@pytest.mark.parametrize("grammar", ["root ::= .*", "root ::= !<|im_start|>*"])
@pytest.mark.parametrize(
    ("lead", "first", "last"),
    [
        (0xC2, 0x80, 0xBF),
        (0xE0, 0xA0, 0xBF),
        (0xED, 0x80, 0x9F),
        (0xF0, 0x90, 0xBF),
        (0xF4, 0x80, 0x8F),
    ],
)
def test_only_valid_utf8_is_allowed(tiny, grammar, lead, first, last):
    sampler = sampler_after(tiny, grammar=grammar)
    assert allowed(sampler) & set(range(0x80, 0x100)) == set(range(0xC2, 0xF5))
    sampler.accept(lead)
    assert allowed_texts(sampler) == {bytes([byte]) for byte in range(first, last + 1)}
    assert not allowed(sampler) & ENDINGS


def test_endings_are_allowed_exactly_when_the_text_is_complete(tiny):
    sampler = sampler_after(tiny, grammar='root ::= "x" "y"?')
    assert allowed(sampler) == {ord("x")}
    sampler.accept(ord("x"))
    assert allowed(sampler) == {ord("y"), *ENDINGS}
    sampler.accept(ord("y"))
    assert allowed(sampler) == ENDINGS


def test_a_control_token_is_not_its_spelling(tiny):
    assert allowed(sampler_after(tiny, grammar='root ::= "<|im_start|>"')) == {ord("<")}


def test_token_references(tiny):
    sampler = sampler_after(tiny, grammar="root ::= <|im_start|> <[97,100-101]> [a-c] <|im_end|>")
    for expected in [{IM_START}, {97, 100, 101}, {98, 99}, {IM_END}]:  # 97 is named, so not text
        assert allowed(sampler) == expected
        sampler.accept(min(expected))


def test_a_token_may_be_read_as_text_and_as_a_reference(tiny):
    grammar = 'root ::= "a" "1" | !<|im_start|> "2"'
    assert allowed(sampler_after(tiny, b"a", grammar=grammar)) == set(b"12")


def test_a_reference_leaves_no_character_unfinished(tiny):
    texts = allowed_texts(sampler_after(tiny, grammar='root ::= !<|im_start|>{2} "x"'))
    assert b"\xc3" in texts
    assert b"\xe2" not in texts


def test_an_alternative_that_cannot_end_is_never_entered(tiny):
    grammar = 'root ::= "a" loop | "b" loop? | "c" loop*\nloop ::= "x" loop'
    assert allowed(sampler_after(tiny, grammar=grammar)) == set(b"bc")
    assert allowed(sampler_after(tiny, b"b", grammar=grammar)) == ENDINGS


def test_text_that_no_token_can_write_is_an_error(tiny):
    sampler = sampler_after(tiny, b"a", grammar='root ::= "a" <|im_end|> "b"')
    with pytest.raises(GrammarError, match="no token can continue"):
        sampler.allowed()


@pytest.mark.parametrize(
    "grammar",
    [
        "root ::= [a-z]{0,2000}",
        'root ::= [a-z] root | ""',
        'root ::= (word " "?)*\nword ::= [a-z]+',
        "root ::= run run run\nrun ::= ([a-z] run)?",
    ],
)
def test_ordinary_grammars_stay_within_the_budget(tiny, grammar):
    assert EOS in allowed(sampler_after(tiny, b"a" * 2000, grammar=grammar))


def test_a_long_list_of_words_stays_within_the_budget(real):
    words = sorted(set(re.findall(r" ([a-z]+)", real.detokenize(range(20_000)))))
    assert len(words) > 5000
    choices = " | ".join(f'"{word}"' for word in words)
    assert sampler_after(real, grammar=f"root ::= ({choices})+").allowed().sum() > 5000


def test_a_long_chain_of_rules_needs_no_recursion(tiny):
    rules = "".join(f'r{n} ::= r{n + 1} "x"?\n' for n in range(5000))
    sampler = sampler_after(tiny, grammar=f'root ::= r0\n{rules}r5000 ::= "a"')
    assert matches(sampler, "axx")


def test_deep_nesting_is_remembered(tiny):
    opening = bytes(random.Random(0).choices(b"([", k=3000))
    sampler = sampler_after(tiny, opening, grammar='root ::= "(" root ")" | "[" root "]" | "x"')
    sampler.accept(ord("x"))
    for bracket in opening[::-1].translate(bytes.maketrans(b"([", b")]")):
        assert allowed(sampler) == {bracket}
        sampler.accept(bracket)
    assert allowed(sampler) == ENDINGS


def test_work_past_the_budget_is_refused_and_changes_nothing(tiny):
    # After the x, each character can be any of 200,000.
    sampler = sampler_after(tiny, b"x", grammar='root ::= "x"' + " .?{2000}" * 100)
    for _ in range(2):
        with pytest.raises(GrammarError, match="limit of 200000000 steps"):
            sampler.allowed()
    sampler.accept(ord("!"))
    sampler.accept(EOS)


def test_clones_are_independent_and_go_to_other_threads(tiny):
    sampler = sampler_after(tiny, b"((", grammar='root ::= "(" root ")" | "x"')

    def finish(parcel, depth):
        clone = parcel.receive()
        for byte in b"(" * depth + b"x" + b")" * (depth + 2):
            clone.accept(byte)
        return allowed(clone)

    with ThreadPoolExecutor(4) as pool:
        parcels = [sampler.clone().send() for _ in range(4)]
        assert list(pool.map(finish, parcels, range(100, 104))) == [ENDINGS] * 4
    assert matches(sampler.clone(), "(x)")
    for byte in b"x))":
        sampler.accept(byte)


def test_the_real_model_answers_within_a_grammar(real):
    prompt = real.tokenize("Q: What is the capital of France?\nA:")
    grammar = 'root ::= " " ("Rome" | "Paris" | "Berlin") " 🦙"'
    endings = set(real.tokenize("<|endoftext|><|im_end|>", False, True))
    assert generate(real, prompt, 12, endings, grammar=grammar, temperature=0) == " Paris 🦙"
