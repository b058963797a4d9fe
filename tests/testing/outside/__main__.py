"""Runs one scenario on one release under one tool, and prints the tool's report.

python -m tests.testing.outside urllib3 before
python -m tests.testing.outside sqlparse after --tool frontrun-dpor --seed 2
"""

import argparse
import faulthandler
import importlib
import importlib.metadata
import json
import os
import sys
import time

from tests.testing.outside.bugs import BUGS, PACKAGES
from tests.testing.outside.tools import FRONTRUN_SECONDS, TOOLS


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bug", choices=BUGS)
    parser.add_argument("release", choices=["before", "after"], help="before or after the fix")
    parser.add_argument("--tool", choices=TOOLS, default="explore")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--json", action="store_true", help="print all that the table needs")
    args = parser.parse_args()

    packages = PACKAGES / args.release
    if not (packages / ".installed").exists():
        parser.error(f"{packages} is not there; `make test-outside-races` installs it")
    sys.path.insert(0, str(packages))
    if args.tool != "explore":
        from frontrun import cli

        if not cli.is_active():  # It must be started by its own command, which preloads a library.
            sys.exit(cli.main([sys.executable, "-m", __package__, *sys.argv[1:]]))

    faulthandler.dump_traceback_later(FRONTRUN_SECONDS + 90, exit=True)
    search = TOOLS[args.tool]()
    scenario = importlib.import_module(f"{__package__}.scenarios.{args.bug}")
    start = time.perf_counter()
    verdict = search(scenario, args.seed)
    seconds = time.perf_counter() - start

    version = importlib.metadata.version(BUGS[args.bug].distribution)
    if args.json:
        print(json.dumps(verdict._asdict() | {"seconds": seconds, "version": version}))
    else:
        print(f"{verdict.report}\n\n{args.bug} {version} {verdict.result} in {seconds:.2f} s")
    sys.stdout.flush()
    os._exit(0)  # A tool that gave up may have left threads blocked for ever.


if __name__ == "__main__":
    main()
