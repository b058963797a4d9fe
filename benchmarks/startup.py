"""How long generating and importing take, each in a new process: `python benchmarks/startup.py`."""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from pyllama.raw import build

TIMED = "from time import perf_counter as now; start = now()\n{}\nprint(now() - start)"


def report(label: str, statement: str, *python: str, runs: int = 7) -> None:
    command = [*(python or [sys.executable]), "-c", TIMED.format(statement)]
    best = min(float(subprocess.check_output(command)) for _ in range(runs))
    print(f"{label:<48}{best * 1000:7.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", metavar="PYTHON", help="a Python that has llama-cpp-python")
    peer = parser.parse_args().peer
    print(f"llama.cpp {build.version}; best of several runs")
    with TemporaryDirectory() as folder:
        generate = (
            "from pyllama import bindgen\n"
            f"text = bindgen.generate({str(build.prefix)!r}, 'ctypes').text\n"
            f"open({str(Path(folder, 'llama.py'))!r}, 'w', encoding='utf-8').write(text)"
        )
        report("generate the ctypes module", generate, runs=3)
        load = f"import sys; sys.path.insert(0, {folder!r}); import llama"
        report("import it the first time, with no .pyc", load, sys.executable, "-I", "-S", "-B")
        report("import it", load, sys.executable, "-I", "-S")
    report("from pyllama.raw import lib", "from pyllama.raw import lib")
    if peer:
        report("import llama_cpp", "import llama_cpp", peer)
    report("from pyllama import Model", "from pyllama import Model")


if __name__ == "__main__":
    main()
