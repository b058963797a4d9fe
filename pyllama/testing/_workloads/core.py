"""Contexts that threads use, send, lock, close and drop, and touch when they should not."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from random import Random

from pyllama import (
    BusyError,
    ClosedError,
    MovedError,
    Mutex,
    Parcel,
    Sampler,
    Sampling,
    WrongThreadError,
)
from pyllama.testing import Actor, operation
from pyllama.testing._workloads.base import OnTinyModel, refused
from pyllama.testing._workloads.desk import Desk
from pyllama.testing._workloads.oracle import expect

_MOST_OWNED = 3
_MUTEXES = 2

_TOUCHES: list[Callable[[Desk], object]] = [
    Desk.check,
    Desk.send,
    lambda desk: desk.ctx.n_ctx,
    lambda desk: desk.ctx.logits(),
    lambda desk: desk.ctx.memory.clear(),
    lambda desk: desk.ctx.pointer().__enter__(),
    lambda desk: desk.sampler.reset(),
    Mutex,
]


class _Mine(threading.local):
    def __init__(self) -> None:
        self.desks: list[Desk] = []
        self.token = object()


class Core(OnTinyModel):
    def __init__(self) -> None:
        super().__init__()
        self._mine = _Mine()
        self._in_transit: deque[Parcel[Desk]] = deque(maxlen=4)  # older ones are dropped unopened
        self._on_show: list[Desk] = [self._with_model(Desk) for _ in range(_MUTEXES)]
        self._mutexes = [Mutex(desk) for desk in self._on_show]

    def _own(self, desk: Desk) -> Desk:
        desk.keeper = self._mine.token
        self._mine.desks = [*self._mine.desks[1 - _MOST_OWNED :], desk]
        return desk

    def _desk(self, random: Random) -> Desk:
        if not self._mine.desks:
            self.receive(random)
        return random.choice(self._mine.desks or [self._own(self._with_model(Desk))])

    def _given_up(self, random: Random) -> Desk:
        desk = self._desk(random)
        self._mine.desks.remove(desk)
        desk.keeper = None
        return desk

    def _refused(self, random: Random, desk: Desk, what: str, *errors: type[Exception]) -> None:
        refused(lambda: random.choice(_TOUCHES)(desk), f"a context {what}", *errors)

    @operation(weight=0.3)
    def create(self, random: Random) -> None:
        self._own(self._with_model(Desk))

    @operation(weight=8)
    def decode(self, random: Random) -> None:
        self._desk(random).decode(random)

    @operation(weight=5)
    def sample(self, random: Random) -> None:
        self._desk(random).sample(random)

    @operation(weight=10)
    def edit(self, random: Random) -> None:
        self._desk(random).edit(random)

    @operation(weight=2)
    def abort(self, random: Random) -> None:
        self._desk(random).abort(random)

    @operation(weight=1)
    def reenter(self, random: Random) -> None:
        desk = self._desk(random)

        def meddle(*_: object) -> int:
            for call in (desk.ctx.memory.clear, desk.close, desk.send):
                refused(call, "a call from a callback", BusyError)
            return 7

        desk.decode(random)
        with desk.ctx.model as model, Sampler(model, Sampling(custom=meddle)) as sampler:
            expect(sampler.sample(desk.ctx), 7, "the token from a callback")

    @operation(weight=20)
    def trespass(self, random: Random) -> None:
        slot = random.randrange(len(self._on_show))
        desk = self._on_show[slot]
        if desk.keeper is not self._mine.token:
            errors = WrongThreadError, MovedError, ClosedError
            self._refused(random, desk, "that this thread does not own", *errors)
        self._on_show[slot] = self._desk(random)

    @operation(weight=6)
    def send(self, random: Random) -> None:
        desk = self._given_up(random)
        parcel = desk.send()
        self._refused(random, desk, "in transit", MovedError)
        self._in_transit.append(parcel)

    @operation(weight=9)
    def receive(self, random: Random) -> None:
        try:
            parcel = self._in_transit[0]  # left there for now, so that threads race for it
        except IndexError:
            return
        try:
            desk = parcel.receive()
        except MovedError:
            return
        finally:
            with contextlib.suppress(ValueError, IndexError):
                self._in_transit.remove(parcel)
        refused(parcel.receive, "a second receive()", MovedError)
        self._own(desk).check()

    @operation(weight=1)
    def reclaim(self, random: Random) -> None:
        desk = self._desk(random)
        with Actor() as heir:
            heir.do(desk.send().receive)
            refused(desk.reclaim, "reclaim() from a living thread", WrongThreadError)
        desk.reclaim().check()

    @operation(weight=15)
    def lock(self, random: Random) -> None:
        timeout = random.choice([None, None, 0, 0.001])
        work = random.choice([Desk.decode, Desk.sample, Desk.edit, Desk.edit])
        fair = [] if timeout is None else [TimeoutError]
        mutex = random.choice(self._mutexes)
        with contextlib.suppress(*fair):
            with mutex.lock(timeout) as desk:
                if not desk.closed:
                    refused(mutex.close, "locking twice", BusyError)
                    work(desk, random)
            errors = MovedError, WrongThreadError, ClosedError
            self._refused(random, desk, "after its lock", *errors)

    @operation(weight=0.3)
    def close_mutex(self, random: Random) -> None:
        slot = random.randrange(_MUTEXES)
        old, self._mutexes[slot] = self._mutexes[slot], Mutex(self._given_up(random))
        old.close()

    @operation(weight=0.5)
    def close(self, random: Random) -> None:
        desk = self._given_up(random)
        for each in random.sample([desk, desk, desk.ctx, desk.sampler], 4):
            each.close()
        self._refused(random, desk, "that is closed", ClosedError)

    @operation(weight=0.5)
    def drop(self, random: Random) -> None:
        desk = self._desk(random)
        self._mine.desks.remove(desk)
        desk.cycle = random.choice([None, desk])  # a cycle is freed by whichever thread collects
