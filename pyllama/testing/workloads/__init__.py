"""What `stress()` does by default, with every outcome checked."""

from pyllama.testing.workloads.checked import CheckedCalls
from pyllama.testing.workloads.other_models import OtherModels
from pyllama.testing.workloads.process import Process


class Everything(Process, CheckedCalls, OtherModels):
    pass
