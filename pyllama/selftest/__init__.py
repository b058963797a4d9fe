"""The workload of `pyllama stress`: uses and misuses of pyllama, with every outcome checked.

It is a user of the harness in `pyllama.testing`, and is not public API.
"""

from pyllama.selftest.checked import CheckedCalls
from pyllama.selftest.embedders import Embedders
from pyllama.selftest.llamas import Llamas
from pyllama.selftest.process import Process


class Everything(Process, CheckedCalls, Embedders, Llamas):
    pass
