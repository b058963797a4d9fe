"""Modules that have moved, under the names that stored pickles know them by."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_PLACES = {
    **{f"core.{name}": f"core.context.{name}" for name in ("batch", "state", "step")},
    "core.logprobs": "core.sampling.logprobs",
    "stores._directory": "stores.directory",
    "testing._stress": "testing.stress",
    "testing._stress.report": "testing.stress.report",
}


class _Finder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if not name.startswith("pyllama.") or name.removeprefix("pyllama.") not in _PLACES:
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        place = _PLACES[module.__name__.removeprefix("pyllama.")]
        sys.modules[module.__name__] = importlib.import_module(f"pyllama.{place}")


sys.meta_path.insert(0, _Finder())
