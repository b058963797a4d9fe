"""Writing a smaller copy of a model file."""

import os
import tempfile
from pathlib import Path

from pyllama._support.checks import choice, flag, integer
from pyllama._support.files import write_atomically
from pyllama._support.system.machine import usable_cpus
from pyllama.core.model.gguf_file import PathLike, open_gguf
from pyllama.core.params import MAX_THREADS
from pyllama.errors import ModelLoadError
from pyllama.raw import ffi, lib

# llama.cpp's smaller types are left out, because they need an importance matrix.
TYPES = (
    *("f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s"),
    *("q4_1", "q4_0", "iq4_nl", "iq4_xs", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k"),
)


def quantize(
    source: PathLike,
    target: PathLike,
    to: str = "q4_k_m",
    *,
    n_threads: int | None = None,
    allow_requantize: bool = False,
) -> Path:
    """Write `source` to `target` in the type `to`. The target appears whole or not at all."""
    params = ffi.new("llama_model_quantize_params *", lib.llama_model_quantize_default_params())
    params.ftype = getattr(lib, "LLAMA_FTYPE_MOSTLY_" + choice("to", to, TYPES).upper())
    threads = usable_cpus() if n_threads is None else n_threads
    params.nthread = integer("n_threads", threads, 1, MAX_THREADS)
    params.allow_requantize = flag("allow_requantize", allow_requantize)
    target = Path(target)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".pyllama-") as folder:
        # llama.cpp always maps the source into memory, and the process crashes if a mapped file is
        # overwritten. So llama.cpp is given a private copy.
        (copies := Path(folder, "source")).mkdir()
        with open_gguf(source) as file:
            copy = file.copy_into(copies)

        def write(partial: Path) -> None:
            lib.pyllama_quantize(os.fsencode(copy), os.fsencode(partial), params)

        try:
            write_atomically(target, write, partial=Path(folder, "model.gguf"))
        except ModelLoadError as error:
            # The message quotes llama.cpp's log, which knows only the path of the copy.
            error.args = (str(error).replace(str(copies), str(file.path.parent)),)
            raise
    return target
