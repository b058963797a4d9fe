"""What `stress()` does by default, with every outcome checked."""

from pyllama.testing.stress.workloads.checked import CheckedCalls
from pyllama.testing.stress.workloads.embedders import Embedders
from pyllama.testing.stress.workloads.llamas import Llamas
from pyllama.testing.stress.workloads.process import Process


class Everything(Process, CheckedCalls, Embedders, Llamas):
    pass
