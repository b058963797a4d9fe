"""One conversation with a model."""

from pyllama.session.session import Session

__all__ = ["Session"]
