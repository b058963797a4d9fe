"""What pyllama raises, beside Python's own errors for a bad argument or a missing file."""

from collections.abc import Mapping, Sequence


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
    """The tokens do not fit in the context.

    Its message is made from its fields, so that a server or a command line can give the same
    advice in the terms that its own users know.
    """

    problem: str
    """What does not fit, with the numbers."""
    remedies: tuple[str, ...]
    """What any caller can do, such as "shorten it"."""
    arguments: tuple[str, ...]
    """The arguments that would make it fit, such as `n_ctx` or `drop_oldest`."""

    def __init__(
        self, problem: str = "", remedies: Sequence[str] = (), arguments: Sequence[str] = ()
    ) -> None:
        self.problem, self.remedies, self.arguments = problem, tuple(remedies), tuple(arguments)
        in_python = {name: _PYTHON_ADVICE.get(name, f"raise {name}") for name in arguments}
        super().__init__(self.explain(in_python))

    def explain(self, advice: Mapping[str, str]) -> str:
        """The message, with `advice[name]` for each of `arguments`. The others are left out."""
        ways = [*self.remedies, *(advice[name] for name in self.arguments if name in advice)]
        if len(ways) > 1:
            ways[-1] = f"or {ways[-1]}"
        return f"{self.problem}; {', '.join(ways)}" if ways else self.problem


_PYTHON_ADVICE = {
    "drop_oldest": "pass drop_oldest=True",
    "max_input_tokens": "pass a max_input_tokens that leaves room",
    "truncate": "pass truncate=True",
}


class StateError(Error):
    """A saved state is damaged, or belongs to another model."""


class GrammarError(Error):
    """A grammar or JSON schema is invalid, or cannot be enforced."""


class OverloadedError(Error):
    """The engine's queue is full."""


class AbortedError(Error):
    """A decode was stopped through its `Abort`; the context is as it was before the call."""
