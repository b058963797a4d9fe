"""A harness for the thread safety of what is built on pyllama, or on its ownership layer.

Importing it needs neither pytest nor llama.cpp. The fixtures are in `pyllama.testing.fixtures`.
"""

from pyllama.testing._assertions import assert_sendable, assert_shareable, assert_thread_bound
from pyllama.testing._interleaving import Actor, Pause, pause_in_decode
from pyllama.testing._leaks import assert_no_leaks
from pyllama.testing._stress.report import StressFailure, StressReport
from pyllama.testing._stress.runner import stress
from pyllama.testing._stress.workload import operation
from pyllama.testing.tiny_model import write_tiny_model

__all__ = [
    "Actor",
    "Pause",
    "StressFailure",
    "StressReport",
    "assert_no_leaks",
    "assert_sendable",
    "assert_shareable",
    "assert_thread_bound",
    "operation",
    "pause_in_decode",
    "stress",
    "write_tiny_model",
]
