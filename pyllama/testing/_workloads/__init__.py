"""What `stress()` does by default, with every outcome checked."""

from pyllama.testing._workloads.core import Core


class Everything(Core):
    pass
