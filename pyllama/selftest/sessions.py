"""Sessions that all threads use at once.

The harness takes no lock, which would hide the session's own. So each kind of session here has a
rule that holds in whatever order the calls land.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from random import Random

from pyllama import BusyError, ClosedError, ContextFullError, Session, State
from pyllama.selftest.base import (
    SPECULATION,
    Speculate,
    refused,
    some_chat,
    some_tokens,
)
from pyllama.selftest.completions import Completions, Pending
from pyllama.selftest.oracle import check_logits, check_logprob, expect, greedy_text
from pyllama.testing import operation

_TEXT_LENGTH = 20
_WORD = 3


@contextlib.contextmanager
def _unless_closed_or(session: Session, *allowed: type[Exception]) -> Iterator[None]:
    try:
        yield
    except ClosedError:
        expect(session.closed, True, "after a ClosedError, session.closed")
    except allowed:
        pass


def _checked(state: State) -> State:
    if state.logits is not None:
        check_logits(state.logits, state.tokens)
    return state


class Sessions(Completions):
    def __init__(self) -> None:
        super().__init__()
        # The rule for `_shared`: each session always holds a prefix of `_text`. That text is the
        # model's greedy output, so completing keeps the rule, as truncating and restoring do.
        self._text = greedy_text(_TEXT_LENGTH)
        self._shared = [self._new_shared(speculate) for speculate in SPECULATION]
        self._saved = self._shared[0].save()
        # The rule for `_append_only`: it only grows, by *words* of `_WORD` equal tokens, and no
        # word is torn or lost. The list beside the session has the words known to be in it.
        self._append_only: tuple[Session, list[int]] = self._session(6 * _WORD), []
        self._private = threading.local()

    def _session(self, n_ctx: int, speculate: Speculate = SPECULATION[0]) -> Session:
        return self._with_model(lambda m: Session(m, n_ctx, speculate=speculate(m), n_threads=1))

    def _new_shared(self, speculate: Speculate) -> Session:
        session = self._session(_TEXT_LENGTH, speculate)
        session.advance(self._text[:1])
        return session

    def _with_shared(self, random: Random, use: Callable[[Session], object]) -> None:
        session = random.choice(self._shared)
        with _unless_closed_or(session, BusyError):
            use(session)
            tokens = session.tokens
            expect(tokens, self._text[: max(len(tokens), 1)], "a shared session's tokens")

    @operation(weight=2)
    def advance(self, random: Random) -> None:
        (session, written), token = self._append_only, random.choice(b"abc")
        with _unless_closed_or(session):
            try:
                session.advance([token] * _WORD)
            except ContextFullError:
                expect(len(session.tokens), session.n_ctx, "the length of a full session")
                self._append_only = self._session(session.n_ctx), []
                return
            written.append(token)
            known, tokens = written.copy(), _checked(session.save()).tokens
            words = tokens[::_WORD]
            expect(tokens, [word for word in words for _ in range(_WORD)], "a text of whole words")
            if any(words.count(word) < known.count(word) for word in known):
                raise AssertionError(f"a session that was given {known} holds only {words}")

    @operation(weight=3)
    def set_context(self, random: Random) -> None:
        start = self._text[: random.randint(1, _TEXT_LENGTH)]
        self._with_shared(random, lambda session: session.set_context(start))

    @operation(weight=1)
    def truncate(self, random: Random) -> None:
        self._with_shared(random, lambda session: session.truncate(1))

    @operation(weight=4)
    def complete(self, random: Random) -> None:
        def start(session: Session) -> None:
            max_tokens, text = random.randrange(8), self._text
            completion = session.complete(max_tokens)
            self._pending.append(
                Pending(
                    completion, session, max_tokens, lambda result: text[: result.prompt_tokens]
                )
            )

        self._with_shared(random, start)

    @operation(weight=2)
    def save(self, random: Random) -> None:
        def keep(session: Session) -> None:
            self._saved = State.from_bytes(_checked(session.save()).to_bytes())

        self._with_shared(random, keep)

    @operation(weight=2)
    def restore(self, random: Random) -> None:
        self._with_shared(random, lambda session: session.restore(self._saved))

    @operation(weight=0.3)
    def close_session(self, random: Random) -> None:
        slot = random.randrange(len(self._shared))
        old = self._shared[slot]
        with _unless_closed_or(old, BusyError):
            self._shared[slot] = old.deep_copy()
        if self._shared[slot] is old:
            self._shared[slot] = self._new_shared(random.choice(SPECULATION))
        if random.random() < 0.7:  # Otherwise it is only dropped, perhaps while it generates.
            old.close()
            refused(old.save, "a closed session", ClosedError)

    @operation(weight=1)
    def converse(self, random: Random) -> None:
        """Generate on a session that only this thread uses, where the exact outcome is known."""
        if not hasattr(self._private, "session"):
            self._private.session = self._session(32)
        session: Session = self._private.session
        prompt, max_tokens = some_tokens(random, 6), random.randrange(8)
        if is_chat := random.random() < 0.4:
            messages = some_chat(random)
            prompt = self._with_model(lambda model: model.chat_prompt(messages))
            completion = session.chat(messages, max_tokens=max_tokens)
        else:
            session.set_context(prompt)
            completion = session.complete(max_tokens)
        pending = Pending(completion, session, max_tokens, lambda _: prompt, is_chat=is_chat)
        refused(session.logits, "a session with an open completion", BusyError)
        if random.random() < 0.5:
            pending.cancelled = True
            pending.completion.cancel()
            tokens = session.tokens
            result = self._check(pending)
        else:
            result = self._check(pending)
            tokens = session.tokens
        expect(tokens, prompt + result.tokens, "the tokens after a completion")
        check_logits(session.logits(), tokens)

    @operation(weight=1)
    def score(self, random: Random) -> None:
        prompt, rest = some_tokens(random, 4), some_tokens(random, 3)
        with self._session(8) as session:
            session.advance(prompt)
            check_logprob(prompt, rest, *session.score([rest]))
            expect(session.tokens, prompt, "the tokens after scoring")
