"""A harness for the thread safety of what is built on pyllama, or on its ownership layer.

Importing it needs neither pytest nor llama.cpp. The fixtures are in `pyllama.testing.fixtures`.
"""

from pyllama.testing.assertions import assert_sendable, assert_shareable, assert_thread_bound
from pyllama.testing.exploration.explorer import explore
from pyllama.testing.exploration.report import Exploration, ExplorationFailure
from pyllama.testing.interleaving import Actor, Pause, pause_in_decode
from pyllama.testing.interrupts import explore_interrupts
from pyllama.testing.leaks import assert_no_leaks
from pyllama.testing.models.llama import write_tiny_model
from pyllama.testing.stress.report import StressFailure, StressReport
from pyllama.testing.stress.runner import stress
from pyllama.testing.stress.workload import operation

__all__ = [
    "Actor",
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
    "explore_interrupts",
    "operation",
    "pause_in_decode",
    "stress",
    "write_tiny_model",
]
