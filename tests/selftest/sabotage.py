"""The self-test, in a process where one of pyllama's defences is taken out."""

import contextlib
import types

from pyllama import Model, Mutex
from pyllama.ownership import bound, handle, owner
from pyllama.ownership.mutex import Ticket
from pyllama.selftest.core import Core
from pyllama.selftest.process import Process
from pyllama.testing import operation


class NoAffinity(Core):
    def __init__(self):
        everyone = types.SimpleNamespace(owner=owner.this_thread.owner)
        owner.this_thread = bound.this_thread = handle.this_thread = everyone
        move = owner.Ownership.move
        owner.Ownership.move = lambda self, to: move(self, everyone.owner if to.is_thread else to)
        super().__init__()


class NoLock(Core):
    def __init__(self):
        Ticket.wait = lambda *_: None
        super().__init__()


class NoKeepAlive(Core):
    def __init__(self):
        super().__init__()
        close = Model.close

        def close_under_its_dependents(model):
            if getattr(model, "loaded", False):
                model.__reference__.resource.references.clear()
            close(model)

        def share(model, share=Model.share):
            clone = share(model)
            clone.loaded = False
            return clone

        Model.loaded, Model.close, Model.share = True, close_under_its_dependents, share


class PythonExit(Process):
    def __init__(self):
        Mutex.lock = contextlib.contextmanager(Mutex.lock.__wrapped__)
        super().__init__()

    @operation(weight=1000)
    async def interrupt(self, random):
        await super().interrupt(random)


class NoForkCheck(Process):
    def __init__(self):
        Mutex._check_can_wait = lambda _: None
        super().__init__()

    @operation(weight=10**6)
    def fork(self, random):
        super().fork(random)
