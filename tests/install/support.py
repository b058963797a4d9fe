import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.components import require_program

CHECKOUT = Path(__file__).parents[2]
PIP = (sys.executable, "-m", "pip")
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
    """Run a command that must exit with status 1, and return the last line of its errors."""
    done = attempt(*command, cwd=cwd, **settings)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stderr.splitlines()[-1]


def commit_working_tree(folder):
    """Make `folder` a repository that holds what `git add -A` would commit in the checkout."""
    git = require_program("git")
    listed = run(git, "ls-files", "-coz", "--exclude-standard", cwd=CHECKOUT)
    for name in listed.split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    run(git, "init", cwd=folder)
    run(git, "add", ".", cwd=folder)
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    run(git, *author, "commit", "--no-gpg-sign", "-m", "Snapshot", cwd=folder)
    return folder


class Installation:
    def __init__(self, folder, requirement, python=sys.executable, **settings):
        self.folder = folder
        self.python = folder / "venv/bin/python"
        run(python, "-m", "venv", "--without-pip", "venv", cwd=folder)
        self.install(requirement, **settings)
        shutil.copy(CHECKOUT / "examples/generate_raw.py", folder)

    def install(self, *arguments, **settings):
        command = (*PIP, "--python", self.python, "install", "--no-compile", *arguments)
        run(*command, cwd=self.folder, **settings)

    def complete(self, model, *emulator, tokens=16):
        """Complete a prompt with `pyllama run`. PATH is empty, so no compiler can be found."""
        options = ("--model", model, "--max-tokens", str(tokens), "--temperature", "0")
        command = (*emulator, self.python, self.folder / "venv/bin/pyllama", "run", *options)
        return run(*command, "The capital of France is", cwd=self.folder, PATH="").strip()
