"""The figures of a run, written to a JSON file as they come so that it can be resumed."""

import json
from pathlib import Path
from statistics import median

from benchmarks.plan import Trial
from benchmarks.workloads import Figures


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
        """The runs with its best setting. None until all have run, lest a slow one stand for it."""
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
            saved = {"conditions": self._conditions, "runs": self._runs}
            unfinished = self._path.with_name(f"{self._path.name}.new")
            unfinished.write_text(json.dumps(saved, indent=1), "utf-8")
            unfinished.replace(self._path)
