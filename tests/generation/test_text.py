import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyllama import Context, Engine, Feed, Sampler, Sampling, Session
from pyllama._support.prefix import common_prefix
from pyllama.generation.request import Request
from pyllama.generation.stops import StopFilter


def released(pieces, *stops):
    text = StopFilter(stops)
    return [*(text.push(piece) for piece in pieces), text.push(b"", final=True)]


def test_a_stop_string_across_pieces_never_leaks():
    assert released([b"a E", b"N", b"D b"], "END") == ["a ", "", "", ""]


def test_held_text_is_released_when_the_text_ends():
    assert released([b"a E", b"N"], "END") == ["a ", "", "EN"]


def test_held_text_is_released_once_it_cannot_be_a_stop():
    assert released([b"a E", b"N", b"T"], "END") == ["a ", "", "ENT", ""]


def test_the_earliest_stop_wins():
    assert released([b"one two three"], "three", "two") == ["one ", ""]


@settings(derandomize=True, database=None, max_examples=300)
@given(st.text("aé猫", max_size=20), st.text("aé猫", min_size=1, max_size=4), st.integers(1, 5))
def test_any_split_gives_the_text_before_the_stop(text, stop, size):
    data = text.encode()
    pieces = [data[start : start + size] for start in range(0, len(data), size)]
    assert "".join(released(pieces, stop)) == text.split(stop)[0]


def naively_released(pieces, stops):
    """A piece in a tuple is a control token. Searches the whole text again after each piece."""
    readings, shown, done, out = [[], []], "", 0, []
    spelling_stops = set()
    for piece in [*pieces, None]:
        if isinstance(piece, tuple):
            if spelling := {stop for stop in stops if piece[0] in stop}:
                spelling_stops |= spelling
                readings[1] += [(character, len(shown)) for character in piece[0]]
        elif piece:
            for reading in readings:
                reading += [(character, len(shown) + at) for at, character in enumerate(piece)]
            shown += piece
        found, possible = [], [len(shown)]
        for reading, wanted in zip(readings, (stops, spelling_stops), strict=True):
            for at, (_, offset) in enumerate(reading):
                rest = "".join(character for character, _ in reading[at:])
                found += [offset for stop in wanted if rest.startswith(stop)]
                possible += [
                    offset for stop in stops if piece is not None and stop.startswith(rest)
                ]
        out.append(shown[done : (done := min(found or possible))])
        if found:
            return out, True
    return out, False


@pytest.mark.parametrize("controls", [[], ["<x>", "<y>"]])
def test_every_piece_is_released_as_a_naive_search_would(controls):
    rng, outcomes = random.Random(0), set()
    for _ in range(2000):
        parts = [*"aab猫>", *controls]
        stops = ["".join(rng.choices(parts, k=rng.randint(1, 6))) for _ in range(rng.randint(1, 5))]
        choices = ["a", "a", "b", "猫", "aa", "ab", "ba猫", "<x>", *((c,) for c in controls * 2)]
        pieces = rng.choices(choices, k=rng.randint(0, 14))
        text, out = StopFilter(tuple(stops)), []
        for piece in pieces:
            is_control = isinstance(piece, tuple)
            out.append(text.push_control(*piece) if is_control else text.push(piece.encode()))
            if text.stopped:
                break
        else:
            out.append(text.push(b"", final=True))
        assert (out, text.stopped) == naively_released(pieces, stops), (pieces, stops)
        outcomes.add(text.stopped)
    assert outcomes == {False, True}


SCRIPTED = Sampling(temperature=0, grammar='root ::= "QZ" <|im_start|> "XY" <|im_end|>')


@pytest.mark.parametrize(
    ("stop", "text", "n_tokens", "reason"),
    [
        ("<|im_start|>", "QZ", 3, "stop"),
        ("Z<|im_start|>X", "Q", 4, "stop"),
        ("ZX", "Q", 4, "stop"),
        (["ZX", "<|im_start|>?"], "Q", 4, "stop"),
        ("Y<|im_end|>", "QZX", 5, "stop"),
        ("<|im_end|>", "QZXY", 5, "eos"),
        (["im_start", ">", "<|im_start|>Y"], "QZXY", 5, "eos"),
    ],
)
def test_a_stop_may_spell_a_control_token(tiny, stop, text, n_tokens, reason):
    with Session(tiny, 64, n_threads=1) as session, Engine(tiny, 64, n_threads=1) as engine:
        session.advance([1])
        for completion in (
            session.complete(9, SCRIPTED, stop),
            engine.submit([1], 9, SCRIPTED, stop),
        ):
            result = completion.result()
            assert (result.text, len(result.tokens)) == (text, n_tokens)
            assert result.finish_reason == reason


def test_a_step_pauses_at_a_control_tokens_spelling(tiny):
    with Context(tiny, 64, n_threads=1) as context:
        # With a draft, the step would go on however slow the machine is.
        draft = [*b"QZ", *tiny.tokenize("<|im_start|>", False, True), *b"XY"]
        [drawn] = context.generate([Feed([1], 0, Sampler(tiny, SCRIPTED), 9, draft, b">")])
    assert drawn.tokens == draft[:3]


@pytest.mark.parametrize(
    ("stop", "error"),
    [
        ("", ValueError),
        (["a", ""], ValueError),
        (b"x", TypeError),
        ([1], TypeError),
        (5, TypeError),
    ],
)
def test_bad_stops_are_refused(stop, error):
    with pytest.raises(error, match="stop"):
        Request([1], stop=stop)


@settings(derandomize=True, database=None)
@given(st.lists(st.integers(0, 1)), st.lists(st.integers(0, 1)))
def test_common_prefix(first, second):
    length = common_prefix(first, second)
    assert first[:length] == second[:length]
    assert length == min(len(first), len(second)) or first[length] != second[length]
