"""What `stress()` does by default, with every outcome checked."""

from pyllama.testing._workloads.core import Core
from pyllama.testing._workloads.engine import Serving
from pyllama.testing._workloads.sessions import Sessions


class Everything(Core, Sessions, Serving):
    pass
