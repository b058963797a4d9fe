"""What pyllama raises, beside Python's own errors for a bad argument or a missing file."""


class Error(Exception):
    """The base of every error that is particular to pyllama."""


class OwnershipError(Error):
    """An object was used against the rules of who may use it, and when."""


class WrongThreadError(OwnershipError):
    """The object belongs to another thread."""


class MovedError(OwnershipError):
    """The object was given away, to a parcel or a mutex."""


class BusyError(OwnershipError):
    """The object is in the middle of something that this call would disturb or wait for."""


class ClosedError(OwnershipError):
    """The object was closed."""


class ForkError(OwnershipError):
    """The object was made before `fork()`, and the child process cannot use it."""


class NativeError(Error):
    """llama.cpp failed: it threw, asserted, or computed something unusable."""


class ModelLoadError(Error):
    """A model or an adapter could not be fetched or loaded."""


class ContextFullError(Error):
    """The tokens do not fit in the context."""


class StateError(Error):
    """A saved state is damaged, or belongs to another model."""


class GrammarError(Error):
    """A grammar or JSON schema is invalid, or cannot be enforced."""


class OverloadedError(Error):
    """The engine's queue is full."""


class AbortedError(Error):
    """A decode was stopped through its `Abort`; the context is as it was before the call."""
