"""Runs the trials in plan/, each measurement in a process of its own, and prints a table."""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.plan import trials
from benchmarks.report import Row, chart, table
from benchmarks.results import Results
from benchmarks.trial import Setup, Trial
from pyllama import hub, system_info
from pyllama.raw import build

HERE = Path(__file__).parent


def compile_floor(program: Path) -> str:
    command = ["cc", "-O2", "-Wno-deprecated-declarations", f"-I{build.include_dir}", "-o", program]
    command += [HERE / "floor.c", *build.libraries, f"-Wl,-rpath,{build.library_dir}"]
    subprocess.run(list(map(str, command)), check=True)
    return str(program)


def measure(trial: Trial, names: list[str], rounds: int, results: Results) -> bool:
    """Run each named contender once a round with each of its settings.

    Runs that `results` already has are skipped. Returns whether all the others succeeded.
    """
    runs = [(name, *setting) for name in names for setting in trial.contenders[name].items()]
    succeeded = True
    for done in range(rounds):
        for name, setting, command in runs:
            # More results mean that this round is recorded, and fewer that an earlier one failed.
            if len(results.runs(trial, name, setting)) != done:
                continue
            run = subprocess.run(command, cwd=HERE.parent, stdout=subprocess.PIPE, text=True)
            if run.returncode == 0:
                results.add(trial, name, setting, json.loads(run.stdout))
            else:
                succeeded = False
            outcome = "failed" if run.returncode else run.stdout.strip()
            print(f"{trial.name}: {name} ({setting}): {outcome}", file=sys.stderr)
        runs.reverse()  # so that a slow change in the machine's speed favours no contender
    return succeeded


def rows_of(trial: Trial, results: Results) -> Iterator[Row]:
    def series(name: str | None, figure: str) -> list[float]:
        return [run[figure] for run in results.fastest(trial, name)] if name else []

    for each in trial.comparisons:
        rival = series(each.rival, each.rival_figure or each.figure)
        yield Row(each, series(each.ours, each.figure), rival)


def existing_file(text: str) -> str:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {text}")
    return str(Path(text).absolute())  # not resolved: a virtual environment's Python is a link


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("trials", nargs="*", default=[""], help="those to run, by the start of their names")
    add("--server", type=existing_file, help="the llama-server program")
    add("--peer-python", type=existing_file, help="a Python that has llama-cpp-python")
    add("--wheel-python", type=existing_file, help="a Python that has the portable wheel")
    add("--models", type=Path, help="the folder that `make real-models` fills")
    add("--threads", type=int, default=system_info().default_threads)
    add("--rounds", type=int, help="instead of each trial's own number; 0 only prints the table")
    add("--scale", type=float, default=1.0, help="shrink the work by this factor, to try it out")
    add("--results", type=Path, help="write each figure to this JSON file, and resume from it")
    add("--only", default="", help="measure only the contenders whose names start so")
    add("--again", action="store_true", help="replace what --results has for those measured")
    add("--chart", type=Path, help="write an SVG chart here")
    return parser


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    if not 0 < options.scale <= 1:
        parser.error("--scale must be above 0 and at most 1")
    processor = system_info().devices[-1].description
    conditions = f"{processor}, {options.threads} threads, llama.cpp {build.version}"
    if options.scale != 1:
        conditions += f", work scaled by {options.scale}"
    try:
        results = Results(options.results, conditions)
    except ValueError as error:
        parser.error(str(error))

    with TemporaryDirectory() as folder:
        setup = Setup(
            str(hub.fetch(hub.DEFAULT_MODEL)),
            options.models,
            options.threads,
            options.scale,
            compile_floor(Path(folder, "floor")),
            options.server,
            options.peer_python,
            options.wheel_python,
        )
        known = [trial.name for trial in trials(setup)]
        if not all(any(name.startswith(start) for name in known) for start in options.trials):
            parser.error(f"the trials are {', '.join(known)}")
        chosen = [trial for trial in trials(setup) if trial.name.startswith(tuple(options.trials))]
        contenders = sorted({name for trial in chosen for name in trial.contenders})
        if not any(name.startswith(options.only) for name in contenders):
            parser.error(f"the contenders are {'; '.join(contenders)}")
        succeeded = True
        for trial in chosen:
            names = [name for name in trial.contenders if name.startswith(options.only)]
            if options.again:
                for name in names:
                    results.forget(trial, name)
            rounds = trial.rounds if options.rounds is None else options.rounds
            succeeded &= measure(trial, names, rounds, results)

    rows = [row for trial in chosen for row in rows_of(trial, results)]
    print(f"{conditions}\n\n{table(rows)}")
    for miss in filter(None, (row.missed_target() for row in rows)):
        print(miss, file=sys.stderr)
    if options.chart:
        options.chart.write_text(chart(rows), "utf-8")
    if not succeeded:
        sys.exit("Some runs failed; their errors are above.")


if __name__ == "__main__":
    main()
