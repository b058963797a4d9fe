"""A `State` that the first release pickled names this module."""

from pyllama.core.context.state import State as State
