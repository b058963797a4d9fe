"""Runs the trials, the contenders taking turns in processes of their own, and prints ratios."""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.plan import Setup, Trial, trials
from benchmarks.report import Row, chart, table
from benchmarks.workloads import Figures
from pyllama import hub, system_info
from pyllama.raw import build
from pyllama.testing.tiny_model import write_tiny_model

HERE = Path(__file__).parent


def compile_floor(program: Path) -> str:
    command = ["cc", "-O2", "-Wno-deprecated-declarations", f"-I{build.include_dir}", "-o", program]
    command += [HERE / "floor.c", *build.libraries, f"-Wl,-rpath,{build.library_dir}"]
    subprocess.run(list(map(str, command)), check=True)
    return str(program)


def measure(trial: Trial, rounds: int) -> list[Row]:
    turns = [
        (name, setting, command)
        for name, settings in trial.contenders.items()
        for setting, command in settings.items()
    ]
    runs: dict[tuple[str, str], list[Figures]] = defaultdict(list)
    for _ in range(rounds):
        for name, setting, command in turns:
            figures = json.loads(subprocess.check_output(command, cwd=HERE.parent))
            runs[name, setting].append(figures)
            print(f"{trial.name}: {name} ({setting}): {figures}", file=sys.stderr)
        turns.reverse()  # so that a machine that drifts favours no one

    def best(name: str, figure: str) -> list[float]:
        series = ([run[figure] for run in runs[name, each]] for each in trial.contenders[name])
        return min(series, key=statistics.median)

    return [
        Row(each, best(each.ours, each.figure), best(each.rival, each.rival_figure or each.figure))
        for each in trial.comparisons
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", help="those to run, by the start of their names")
    parser.add_argument("--peer-python", required=True, help="one that has llama-cpp-python")
    parser.add_argument("--server", required=True, help="the llama-server program")
    parser.add_argument("--server-python", required=True, help="one with pyllama on its prefix")
    parser.add_argument("--threads", type=int, default=system_info().default_threads)
    parser.add_argument("--rounds", type=int, help="instead of each trial's own number")
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    options = parser.parse_args()

    with TemporaryDirectory() as folder:
        setup = Setup(
            str(hub.fetch(hub.DEFAULT_MODEL)),
            str(write_tiny_model(Path(folder, "tiny.gguf"))),
            options.threads,
            compile_floor(Path(folder, "floor")),
            options.peer_python,
            options.server,
            options.server_python,
        )
        chosen = [t for t in trials(setup) if t.name.startswith(tuple(options.trials or [""]))]
        if not chosen:
            parser.error(f"the trials are {', '.join(trial.name for trial in trials(setup))}")
        rows = [row for trial in chosen for row in measure(trial, options.rounds or trial.rounds)]
    processor = system_info().devices[-1].description
    print(f"{processor}, {options.threads} threads, llama.cpp {build.version}\n\n{table(rows)}")
    if options.chart:
        options.chart.write_text(chart(rows), "utf-8")


if __name__ == "__main__":
    main()
