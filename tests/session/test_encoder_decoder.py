import pytest

from pyllama import Context, ContextFullError, Engine, Sampling, Session, State
from tests.core.support import BOS, EOS, assert_close, feed, noise


@pytest.fixture(scope="module")
def t5(tiny_of):
    return tiny_of("t5")


def by_hand(model, tokens, count):
    ctx, output = Context(model, 1024, n_threads=1), [BOS]
    ctx.encode([*tokens, EOS])
    rows = []
    for _ in range(count):
        rows.append(feed(ctx, output[-1:]))
        output.append(int(rows[-1].argmax()))
    return output[1:], rows


@pytest.mark.parametrize("speculate", [False, True])
def test_the_tokens_are_the_input_and_the_completion_is_the_output(t5, speculate):
    session = Session(t5, 1024, n_threads=1, speculate=speculate)
    for tokens in (noise(20), noise(700, 1), noise(20)[:7]):
        session.set_context(tokens[:3])
        session.advance(tokens[3:])
        wanted, rows = by_hand(t5, tokens, 12)
        first, again = session.complete(12).result(), session.complete(12).result()
        assert first.tokens == again.tokens == wanted
        assert (first.prompt_tokens, first.cached_tokens) == (len(tokens) + 1, 0)
        assert again.cached_tokens == again.prompt_tokens
        assert session.tokens == tokens
        assert_close(session.logits(), rows[0])


def test_editing_saving_and_scoring(t5):
    session, tokens = Session(t5, n_threads=1), noise(20)
    session.advance(tokens)
    session.complete(3).result()
    session.remove(2, 5)
    other = Session(t5, n_threads=1)
    other.restore(State.from_bytes(session.save().to_bytes()))
    wanted, _ = by_hand(t5, tokens[:2] + tokens[5:], 6)
    for each in (session, other, session.deep_copy()):
        result = each.complete(6, Sampling(temperature=0, logprobs=0)).result()
        assert result.tokens == wanted
        total = sum(token.logprob for token in result.logprobs)
        assert each.score([wanted, wanted]) == pytest.approx([total] * 2, abs=0.02)


def test_what_it_cannot_do_is_refused(t5):
    session = Session(t5, 20, n_threads=1)
    session.advance(noise(19))
    with pytest.raises(ContextFullError, match="n_ctx"):
        session.advance([1])
    with pytest.raises(ValueError, match="does not chat"):
        session.chat([{"role": "user", "content": ""}])
    assert session.tokens == noise(19)
    for max_sequences in (None, 1):
        with pytest.raises(ValueError, match="use a Session"):
            Engine(t5, max_sequences=max_sequences)
