"""The built-in workload, in a process where one of pyllama's defences is taken out."""

import types

from pyllama import Model
from pyllama.ownership import bond, bound, handle, owner
from pyllama.ownership.ticket import Ticket
from pyllama.testing._workloads.core import Core


class NoAffinity(Core):
    def __init__(self):
        everyone = types.SimpleNamespace(owner=owner.here.owner)
        bond.here = bound.here = handle.here = everyone
        move = bond.Bond.move
        bond.Bond.move = lambda self, to: move(self, everyone.owner if to.is_thread else to)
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
                model._claim.resource.claims.clear()
            close(model)

        def share(model, share=Model.share):
            twin = share(model)
            twin.loaded = False
            return twin

        Model.loaded, Model.close, Model.share = True, close_under_its_dependents, share
