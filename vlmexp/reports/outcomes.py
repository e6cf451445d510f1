"""What run folders hold, finished or not, gathered by settings."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from vlmexp.config.schema import Config, validate
from vlmexp.errors import VlmexpError
from vlmexp.runs import Run, read_steps, runs_in

# These say where or how a run is recorded, which no comparison is about.
IGNORED = ("output_dir", "seed", "logger.", "cache.", "checkpoint.")


class Outcome:
    """A training run, a job that failed before it began, or the output of `vlmexp eval`."""

    def __init__(self, run: Run) -> None:
        self.run, self.result, self.failure = run, run.result(), run.failure()
        if run.config_file.exists():
            self.config = run.config()
        else:
            self.config = validate((self.result or self.failure or {})["settings"])
        self.settings = self.config.flat()
        if self.result and "model" in self.result:  # an evaluation knows nothing of training
            kept = {key: value for key, value in self.settings.items() if key.startswith(("model.", "data.", "eval."))}
            self.settings = kept | {"scored": self.result["model"]}

    @cached_property
    def steps(self) -> list[dict[str, float]]:
        return _read_log(self.run.metrics_file)

    @cached_property
    def evaluations(self) -> list[dict[str, float]]:
        return _read_log(self.run.evaluations_file)

    @property
    def status(self) -> str:
        if self.result:
            return "finished"
        reached = f" at step {self.steps[-1]['step']:.0f}" if self.steps else ""
        return ("failed" if self.failure else "unfinished") + reached

    def records(self, split: str) -> list[dict[str, Any]]:
        return [record for record in self._records if record["split"] == split]

    @cached_property
    def _records(self) -> list[dict[str, Any]]:
        return self.run.predictions() if self.result and self.run.predictions_file.exists() else []


@dataclass(frozen=True)
class Group:
    """Runs that differ in nothing but their seed."""

    settings: dict[str, Any]  # only those in which some groups differ
    members: list[Outcome]

    @property
    def finished(self) -> list[Outcome]:
        return [member for member in self.members if member.result]

    @property
    def config(self) -> Config:
        return self.members[0].config

    @property
    def status(self) -> str:
        if len(self.members) == 1 or len(self.finished) == len(self.members):
            return self.members[0].status
        others = dict.fromkeys(member.status for member in self.members if not member.result)
        return f"{len(self.finished)} finished; {', '.join(others)}"


def find_outcomes(folders: Iterable[str | Path]) -> list[Outcome]:
    """Each folder is a run, or has runs in it."""
    runs = {}
    for folder in map(Run, folders):
        if not (found := [folder] if folder.exists() else runs_in(folder.folder)):
            raise VlmexpError(f"{folder.folder} {'holds no run' if folder.folder.exists() else 'does not exist'}.")
        runs.update({run.folder.resolve(): run for run in found})
    return list(map(Outcome, runs.values()))


def group_seeds(outcomes: Sequence[Outcome]) -> list[Group]:
    keys = dict.fromkeys(key for outcome in outcomes for key in outcome.settings if not key.startswith(IGNORED))
    trained = [outcome for outcome in outcomes if "scored" not in outcome.settings]

    def differs(key: str) -> bool:
        among = outcomes if key.startswith(("model.", "data.", "eval.", "scored")) else trained
        return len({json.dumps(outcome.settings.get(key)) for outcome in among}) > 1

    differing = list(filter(differs, keys))
    groups: dict[str, list[Group]] = {}
    for outcome in outcomes:
        own = {key: outcome.settings.get(key) for key in differing}
        data = outcome.run.inputs().get("data_fingerprint")
        # Runs on different content, or with one seed twice, are no seeds of one experiment.
        fitting = (
            group
            for group in groups.setdefault(json.dumps(own), [])
            if all(
                member.config.seed != outcome.config.seed
                and (not data or member.run.inputs().get("data_fingerprint", data) == data)
                for member in group.members
            )
        )
        if group := next(fitting, None):
            group.members.append(outcome)
        else:
            groups[json.dumps(own)].append(Group(own, [outcome]))
    return [group for alike in groups.values() for group in alike]


def _read_log(path: Path) -> list[dict[str, float]]:
    return [{name: float(value) for name, value in row.items() if value} for row in read_steps(path)]
