"""The figures of a run, written to a JSON file as they come so that it can be resumed."""

import json
from pathlib import Path
from statistics import median

from benchmarks.trial import Trial
from benchmarks.workloads import Figures
from pyllama._support.files import write_atomically


class Results:
    def __init__(self, path: Path | None, conditions: str) -> None:
        self._path, self._conditions = path, conditions
        self._runs: dict[str, dict[str, list[Figures]]] = {}
        if path and path.exists():
            saved = json.loads(path.read_text("utf-8"))
            if saved["conditions"] != conditions:
                raise ValueError(
                    f"{path} was measured with {saved['conditions']}, and this run has "
                    f"{conditions}; name another file"
                )
            self._runs = saved["runs"]

    def runs(self, trial: Trial, contender: str, setting: str) -> list[Figures]:
        return self._runs.get(f"{trial.name}: {contender}", {}).get(setting, [])

    def fastest(self, trial: Trial, contender: str) -> list[Figures]:
        """The contender's runs with its fastest setting.

        The list is empty until every setting has run, so that a slow one is never reported as the
        contender's best.
        """
        settings = [self.runs(trial, contender, each) for each in trial.contenders[contender]]
        if not settings or not all(settings):
            return []
        return min(settings, key=lambda runs: median(run.get("seconds", 0) for run in runs))

    def forget(self, trial: Trial, contender: str) -> None:
        self._runs.pop(f"{trial.name}: {contender}", None)

    def add(self, trial: Trial, contender: str, setting: str, figures: Figures) -> None:
        settings = self._runs.setdefault(f"{trial.name}: {contender}", {})
        settings.setdefault(setting, []).append(figures)
        if self._path:
            text = json.dumps({"conditions": self._conditions, "runs": self._runs}, indent=1)
            partial = Path(f"{self._path}.new")
            write_atomically(self._path, lambda it: it.write_text(text, "utf-8"), partial=partial)
