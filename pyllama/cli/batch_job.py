"""What the results of a batch depend on. It is kept beside them, for `--resume` to compare:

    {"version": 1, "input": "9f86d081...", "model": "5be3c1a0...",
     "options": {"format": "jsonl", "max_tokens": 256, "temperature": 0.0}}

docs/architecture.md specifies this format, and a later release must go on reading it.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from pyllama._support.files import write_atomically
from pyllama.cli.batch_file import BatchFile
from pyllama.core.model.model import Model, native_model
from pyllama.protocols.json_text import Json, json_line

SUFFIX = ".pyllama-job"
_VERSION = 1

# These say where the model is, and how to run it on this machine. Someone whose job ran out of
# memory needs to change them. Any option that is not listed here has to stay the same.
_MAY_CHANGE = {"model", "filename", "revision", "mmproj"}
_MAY_CHANGE |= {"context_size", "threads", "gpu_layers", "n_cpu_moe", "mmap", "speculate"}


@dataclass
class Job:
    input: str
    """The hash of its text."""
    options: Json
    """Those that have a value, so that an option which a later release adds changes no job."""
    model: str | None = None
    """The hash of the weights and any projector, or None until they are loaded."""

    @classmethod
    def of(cls, source: BatchFile, options: dict[str, Any]) -> Self:
        kept = {
            name: value
            for name, value in options.items()
            if name not in _MAY_CHANGE and value not in (None, ())
        }
        return cls(source.digest(), {"format": source.format(), **kept})

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            stored = json.loads(path.read_bytes())
            version = stored["version"]
            if version == _VERSION:
                return cls(stored["input"], dict(stored["options"]), str(stored["model"]))
        except (ValueError, LookupError, TypeError, RecursionError):
            raise ValueError(f"{path} is damaged") from None
        raise ValueError(f"{path} is in format {version!r:.20}, which needs a newer pyllama")

    def write(self, path: Path) -> None:
        data = json_line({"version": _VERSION, **asdict(self)})
        partial = path.with_name(f"{path.name}.partial")
        write_atomically(path, lambda file: file.write_bytes(data), partial=partial)

    def set_model(self, model: Model) -> None:
        native = native_model(model)
        self.model = (native.projector or native).fingerprint.whole.hex()

    def check_continues(self, earlier: "Job") -> None:
        """Raise unless this job's results may follow those of the earlier one."""
        if self.input != earlier.input:
            raise ValueError("the input has changed since it was started. Give the same input")
        changes = [
            f"{_flag(name)} was {before:.80}, and is now {now:.80}"
            for name in sorted({*self.options, *earlier.options})
            if (before := _spelled(earlier.options, name)) != (now := _spelled(self.options, name))
        ]
        if changes:
            raise ValueError(f"{'; '.join(changes)}. Give the same options")
        if self.model not in (None, earlier.model):
            raise ValueError("it was started with another model or projector. Give the same files")


def _flag(name: str) -> str:
    return "--template-variable" if name == "template_variables" else f"--{name.replace('_', '-')}"


def _spelled(options: Json, name: str) -> str:
    """As JSON, so that a value is equal to what it becomes when it is stored and read."""
    if name not in options:
        return "not given"
    return json.dumps(options[name], ensure_ascii=False, sort_keys=True)
