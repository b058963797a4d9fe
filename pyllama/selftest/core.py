"""Contexts that threads use, send, lock, close and drop, also when they do not own them."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from random import Random

from pyllama import Mutex, Parcel, Sampler, Sampling
from pyllama.errors import BusyError, ClosedError, MovedError, WrongThreadError
from pyllama.selftest.base import OnTinyModel, refused
from pyllama.selftest.decoder import Decoder
from pyllama.selftest.oracle import expect
from pyllama.testing import Actor, operation

_MAX_OWNED = 3
_MUTEXES = 2

# Calls that only the owner of the decoder may make.
_USES: list[Callable[[Decoder], object]] = [
    Decoder.check,
    Decoder.send,
    lambda decoder: decoder.ctx.n_ctx,
    lambda decoder: decoder.ctx.logits(),
    lambda decoder: decoder.ctx.memory.clear(),
    lambda decoder: decoder.ctx.pointer().__enter__(),
    lambda decoder: decoder.sampler.reset(),
    Mutex,
]


class _Mine(threading.local):
    """The decoders that a thread owns, and the token that is their `expected_owner`."""

    def __init__(self) -> None:
        self.decoders: list[Decoder] = []
        self.token = object()


class Core(OnTinyModel):
    def __init__(self) -> None:
        super().__init__()
        self._mine = _Mine()
        self._in_transit: deque[Parcel[Decoder]] = deque(maxlen=4)  # older ones are dropped
        # Decoders that all threads can see, whoever owns them, for `use_unowned` to try.
        self._published: list[Decoder] = [self._with_model(Decoder) for _ in range(_MUTEXES)]
        self._mutexes = [Mutex(decoder) for decoder in self._published]

    def _own(self, decoder: Decoder) -> Decoder:
        decoder.expected_owner = self._mine.token
        self._mine.decoders = [*self._mine.decoders[1 - _MAX_OWNED :], decoder]
        return decoder

    def _decoder(self, random: Random) -> Decoder:
        if not self._mine.decoders:
            self.receive(random)
        return random.choice(self._mine.decoders or [self._own(self._with_model(Decoder))])

    def _take_from_mine(self, random: Random) -> Decoder:
        decoder = self._decoder(random)
        self._mine.decoders.remove(decoder)
        decoder.expected_owner = None
        return decoder

    def _refused(
        self, random: Random, decoder: Decoder, what: str, *errors: type[Exception]
    ) -> None:
        refused(lambda: random.choice(_USES)(decoder), f"a context {what}", *errors)

    @operation(weight=0.3)
    def create(self, random: Random) -> None:
        self._own(self._with_model(Decoder))

    @operation(weight=8)
    def decode(self, random: Random) -> None:
        self._decoder(random).decode(random)

    @operation(weight=5)
    def sample(self, random: Random) -> None:
        self._decoder(random).sample(random)

    @operation(weight=10)
    def edit(self, random: Random) -> None:
        self._decoder(random).edit(random)

    @operation(weight=2)
    def look_inside(self, random: Random) -> None:
        self._decoder(random).look_inside(random)

    @operation(weight=2)
    def fork_with_embeddings(self, random: Random) -> None:
        self._decoder(random).fork_with_embeddings(random)

    @operation(weight=2)
    def abort(self, random: Random) -> None:
        self._decoder(random).abort(random)

    @operation(weight=1)
    def reenter(self, random: Random) -> None:
        decoder = self._decoder(random)

        def call_back_in(*_: object) -> int:
            for call in (decoder.ctx.memory.clear, decoder.close, decoder.send):
                refused(call, "a call from a callback", BusyError)
            return 7

        decoder.decode(random)
        with decoder.ctx.model as model, Sampler(model, Sampling(custom=call_back_in)) as sampler:
            expect(sampler.sample(decoder.ctx), 7, "the token from a callback")

    @operation(weight=20)
    def use_unowned(self, random: Random) -> None:
        slot = random.randrange(len(self._published))
        decoder = self._published[slot]
        if decoder.expected_owner is not self._mine.token:
            errors = WrongThreadError, MovedError, ClosedError
            self._refused(random, decoder, "that this thread does not own", *errors)
        self._published[slot] = self._decoder(random)

    @operation(weight=6)
    def send(self, random: Random) -> None:
        decoder = self._take_from_mine(random)
        parcel = decoder.send()
        self._refused(random, decoder, "in transit", MovedError)
        self._in_transit.append(parcel)

    @operation(weight=9)
    def receive(self, random: Random) -> None:
        try:
            parcel = self._in_transit[0]  # left there for now, so that threads race for it
        except IndexError:
            return
        try:
            decoder = parcel.receive()
        except MovedError:
            return
        finally:
            with contextlib.suppress(ValueError, IndexError):
                self._in_transit.remove(parcel)
        refused(parcel.receive, "a second receive()", MovedError)
        self._own(decoder).check()

    @operation(weight=1)
    def reclaim(self, random: Random) -> None:
        decoder = self._decoder(random)
        with Actor() as receiver:
            receiver.do(decoder.send().receive)
            refused(decoder.reclaim, "reclaim() from a living thread", WrongThreadError)
        decoder.reclaim().check()

    @operation(weight=15)
    def lock(self, random: Random) -> None:
        timeout = random.choice([None, None, 0, 0.001])
        work = random.choice([Decoder.decode, Decoder.sample, Decoder.edit, Decoder.edit])
        allowed = [] if timeout is None else [TimeoutError]
        mutex = random.choice(self._mutexes)
        with contextlib.suppress(*allowed):
            with mutex.lock(timeout) as decoder:
                if not decoder.closed:
                    refused(mutex.close, "locking twice", BusyError)
                    work(decoder, random)
            errors = MovedError, WrongThreadError, ClosedError
            self._refused(random, decoder, "after its lock", *errors)

    @operation(weight=0.3)
    def close_mutex(self, random: Random) -> None:
        slot = random.randrange(_MUTEXES)
        old, self._mutexes[slot] = self._mutexes[slot], Mutex(self._take_from_mine(random))
        old.close()

    @operation(weight=0.5)
    def close(self, random: Random) -> None:
        decoder = self._take_from_mine(random)
        for each in random.sample([decoder, decoder, decoder.ctx, decoder.sampler], 4):
            each.close()
        self._refused(random, decoder, "that is closed", ClosedError)

    @operation(weight=0.5)
    def drop(self, random: Random) -> None:
        decoder = self._decoder(random)
        self._mine.decoders.remove(decoder)
        decoder.cycle = random.choice([None, decoder])  # freed by whichever thread collects
