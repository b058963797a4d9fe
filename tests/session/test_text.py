import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyllama.generation.prefix import common_prefix
from pyllama.generation.text import TextFilter, stop_strings


def released(pieces, *stops):
    text = TextFilter(stops)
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
        stop_strings(stop)


@settings(derandomize=True, database=None)
@given(st.lists(st.integers(0, 1)), st.lists(st.integers(0, 1)))
def test_common_prefix(first, second):
    length = common_prefix(first, second)
    assert first[:length] == second[:length]
    assert length == min(len(first), len(second)) or first[length] != second[length]
