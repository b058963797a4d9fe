import os
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
_BUILD_SETTINGS = ("LLAMA_CPP_PREFIX", "CMAKE_ARGS", "PYTHONPATH")


def attempt(*command, cwd, **settings):
    """Run a command, with none of the settings that the suite's own build may have had."""
    inherited = {name: value for name, value in os.environ.items() if name not in _BUILD_SETTINGS}
    environment = inherited | {name: str(value) for name, value in settings.items()}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def run(*command, cwd, **settings):
    done = attempt(*command, cwd=cwd, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def refusal(*command, cwd, **settings):
    """The last line from a command that must fail, and not by a signal."""
    done = attempt(*command, cwd=cwd, **settings)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stderr.splitlines()[-1]
