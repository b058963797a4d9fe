"""What `stress()` does by default, with every outcome checked."""

from pyllama.testing.stress.workloads.checked import CheckedCalls
from pyllama.testing.stress.workloads.other_models import OtherModels
from pyllama.testing.stress.workloads.process import Process


class Everything(Process, CheckedCalls, OtherModels):
    pass
