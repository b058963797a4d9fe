"""A harness for the thread safety of what is built on pyllama, or on its ownership layer.

Importing it needs neither pytest nor llama.cpp. The fixtures are in `pyllama.testing.fixtures`.
"""

from pyllama.testing.assertions import assert_sendable, assert_shareable, assert_thread_bound
from pyllama.testing.exploration.explorer import explore, explore_cancellations
from pyllama.testing.exploration.outcomes import CannotExploreError, Exploration, ExplorationFailure
from pyllama.testing.interleaving import Actor, Pause, pause_in_decode
from pyllama.testing.interrupts import explore_interrupts
from pyllama.testing.leaks import assert_no_leaks
from pyllama.testing.models.llama import write_tiny_model
from pyllama.testing.stress.operations import operation
from pyllama.testing.stress.report import StressFailure, StressReport

# The function has the name of its subpackage. Python binds a subpackage to its parent only when it
# first loads it, which the imports here have done by the time that this line binds the function.
# So `pyllama.testing.stress` is always the function. Reach the subpackage's modules with
# `from pyllama.testing.stress.runner import ...`, and not as attributes.
from pyllama.testing.stress.runner import stress

__all__ = [
    "Actor",
    "CannotExploreError",
    "Exploration",
    "ExplorationFailure",
    "Pause",
    "StressFailure",
    "StressReport",
    "assert_no_leaks",
    "assert_sendable",
    "assert_shareable",
    "assert_thread_bound",
    "explore",
    "explore_cancellations",
    "explore_interrupts",
    "operation",
    "pause_in_decode",
    "stress",
    "write_tiny_model",
]
