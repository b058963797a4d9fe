"""Runs `pyllama stress` and the differential test on a binding that was built with a sanitizer.

    python scripts/sanitize.py .venv/sanitized/address [PYTEST_ARGUMENT...]

`make test-asan` and `make test-tsan` build that folder, whose name says which sanitizer it has.

Python itself is not instrumented, so the sanitizer's runtime is preloaded. Every process writes
its reports to files, and any such file fails the run. An exit status would not do, since nobody may
be looking at that of a child process.
"""

import os
import shlex
import subprocess
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

# The stress test hardly ever sets an abort flag in the middle of a graph, so a test does that.
TESTS = ["tests/test_differential.py", "tests/core/context/test_abort_race.py"]

# Mistakes that only instrumented code can notice, since neither calls into the C library.
USE_AFTER_FREE = """
flag = ffi.new("struct pyllama_flag[8]")
dangling = ffi.cast("struct pyllama_flag *", flag)
del flag
lib.pyllama_query_flag(dangling)
"""
NULL_POINTER = "lib.pyllama_query_set_flag(ffi.NULL, True)"


@dataclass(frozen=True)
class Sanitizer:
    runtime: str
    options: dict[str, str]
    """By the environment variable that takes them."""
    mistakes: dict[str, str]
    """Programs that it must report, by what the report says."""
    environment: dict[str, str] = field(default_factory=dict)


SANITIZERS = {
    "address": Sanitizer(
        "libasan.so",
        {
            # Python does not free everything at exit. A failed allocation is ours to report, as
            # MemoryError. An abort is reported since libstdc++'s assertions end in one.
            "ASAN_OPTIONS": "detect_leaks=0 allocator_may_return_null=1 handle_abort=1",
            "UBSAN_OPTIONS": "print_stacktrace=1",
        },
        {"heap-use-after-free": USE_AFTER_FREE, "runtime error: member access": NULL_POINTER},
    ),
    "thread": Sanitizer(
        "libtsan.so",
        {
            # The stress test starts threads in forked children.
            "TSAN_OPTIONS": "die_after_fork=0 allocator_may_return_null=1 "
            f"suppressions='{Path(__file__).absolute().with_name('tsan.supp')}'"
        },
        {"heap-use-after-free": USE_AFTER_FREE},
        # OpenMP's barriers are not instrumented, so what ggml's workers share would look racy.
        {"OMP_THREAD_LIMIT": "1"},
    ),
}


def compilers_library(name: str) -> str:
    compiler = shlex.split(os.environ.get("CXX") or sysconfig.get_config_var("CXX"))
    path = subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
    if not os.path.isabs(path):
        sys.exit(f"{compiler[0]} has no {name}. The sanitizers need GCC on Linux.")
    return path


def run(build: Path, *arguments: str, quiet: bool = False) -> tuple[int, str]:
    """Run Python on the binding in `build`. Returns its status, and all its processes' reports."""
    sanitizer = SANITIZERS[build.name]
    # The runtime looks for libstdc++'s `throw` as it starts, and Python alone would not load that.
    preloaded = map(compilers_library, [sanitizer.runtime, "libstdc++.so"])
    with TemporaryDirectory(prefix="pyllama-sanitizer-") as reports:
        environment = os.environ | {
            **sanitizer.environment,
            "LD_PRELOAD": " ".join(preloaded),
            "PYTHONPATH": str(build),
            "PYTHONMALLOC": "malloc",  # Python's own allocator would hide where small objects end
            "OMP_WAIT_POLICY": "passive",
            "PYTHONDONTWRITEBYTECODE": "",
        }
        for name, options in sanitizer.options.items():
            environment[name] = f"{options} log_path='{reports}/{name}' {os.environ.get(name, '')}"
        done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=quiet)
        texts = [path.read_text(errors="replace") for path in sorted(Path(reports).iterdir())]
    return done.returncode, "\n".join(texts)


def check_instrumented(build: Path) -> None:
    for expected, mistake in SANITIZERS[build.name].mistakes.items():
        program = f"from pyllama.raw import ffi, lib\n{mistake}"
        status, reports = run(build, "-c", program, quiet=True)
        if expected not in reports or "pyllama_query_" not in reports:
            sys.exit(
                f"{reports}\nThe binding in {build} is not instrumented, or did not load: this "
                f"program ended with status {status} and no report of {expected!r}.\n\n{program}"
            )


def main(folder: str, *pytest_arguments: str) -> None:
    build = Path(folder).absolute()
    check_instrumented(build)
    commands = {
        "pyllama stress": ["-c", "from pyllama.cli import main; main()", "stress", "--seconds=20"],
        "pytest": ["-m", "pytest", *TESTS, *pytest_arguments],
    }
    failed = []
    for name, command in commands.items():
        status, reports = run(build, *command)
        if status or reports:
            print(reports, flush=True)
            failed.append(name)
    if failed:
        sys.exit(f"Failed under the {build.name} sanitizer: {', '.join(failed)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
