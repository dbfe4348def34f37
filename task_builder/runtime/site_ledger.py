"""A site's own account of what its records have paid for. With it, no server can ask for more than was accounted."""

import contextlib
import dataclasses
import json
import math
import pathlib
from typing import Any

from .files import locked, write_private
from .graphs import TRAINING
from .server.errors import JobError
from .server.rules import RecordRules

FORMAT_VERSION = 1
LEDGER = "site_ledger.json"
BUDGET_SETTING = "TASK_BUILDER_SITE_BUDGET"
_SLACK = 1 + 1e-9  # So that δ = 1e-5 fits three times into 3e-5.


@dataclasses.dataclass(frozen=True)
class Budget:
    """For all of a site's tasks together. Their ε add up, and so do their δ, which is loose but needs no accountant."""

    epsilon: float
    delta: float

    @classmethod
    def parse(cls, text: str) -> "Budget | None":
        if not text.strip():
            return None
        try:
            epsilon, delta = map(float, text.split())
        except ValueError:
            epsilon = delta = math.nan
        if not (0 < epsilon < math.inf and 0 < delta < 1):
            raise JobError(f'{BUDGET_SETTING} is {text!r}; give ε and δ with a space between, as in "3 1e-4"')
        return cls(epsilon, delta)


@dataclasses.dataclass(frozen=True)
class SiteLedger:
    folder: pathlib.Path
    budget: Budget | None  # Only a simulated site has none. It serves the first task that it is given.

    def take_over(self, earlier: pathlib.Path) -> None:
        """Moves in what a ledger in another folder has counted, so that naming a new folder forgets nothing."""
        old, new = earlier / LEDGER, self.folder / LEDGER
        if not old.exists() or (new.exists() and old.samefile(new)):
            return
        with self._locked():
            tasks, moved = _read(new), _read(old)
            if both := [task["name"] for key, task in moved.items() if key in tasks]:
                raise JobError(
                    f"{old} and {new} both count the task {both[0]!r}. If the second began as a copy of the first, "
                    "delete the first; if not, add its tasks and counts to the second, and then delete it"
                )
            if moved:  # Another job may have been quicker.
                self._write(tasks | moved)
                old.replace(old.with_suffix(".moved"))

    def charge(self, name: str, rules: RecordRules, phase: str) -> None:
        """Counts one round, durably, or raises JobError. The round's number and the server's word play no part."""
        with self._locked():
            tasks = _read(self.folder / LEDGER)
            if rules.key not in tasks:
                self._admit(tasks, rules)
                tasks[rules.key] = {
                    "name": name,
                    "epsilon": rules.epsilon,
                    "delta": rules.delta,
                    "charged": {},
                }
            charged = tasks[rules.key]["charged"]
            if charged.get(phase, 0) >= (most := rules.rounds if phase == TRAINING else rules.evaluations):
                raise JobError(
                    f"this site has run all {most} {phase} rounds that the task's privacy budget allows it, "
                    "counting those that the server did not use"
                )
            charged[phase] = charged.get(phase, 0) + 1
            self._write(tasks)

    def _locked(self) -> contextlib.AbstractContextManager[Any]:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return locked(self.folder / ".lock", wait=True)

    def _write(self, tasks: dict[str, Any]) -> None:
        record = {"format_version": FORMAT_VERSION, "tasks": tasks}
        write_private(self.folder / LEDGER, json.dumps(record, indent=2).encode())

    def _admit(self, tasks: dict[str, Any], rules: RecordRules) -> None:
        epsilon = rules.epsilon + sum(task["epsilon"] for task in tasks.values())
        delta = rules.delta + sum(task["delta"] for task in tasks.values())
        spent = f"this task would bring the site's total to ε = {epsilon:.6g} and δ = {delta:.6g}"
        if not self.budget and tasks:
            raise JobError(
                f"this site has run another task, and {spent}; its operator may allow that with {BUDGET_SETTING}"
            )
        if self.budget and not (
            epsilon <= self.budget.epsilon * _SLACK and delta <= self.budget.delta * _SLACK
        ):
            raise JobError(
                f"{spent}, over its {BUDGET_SETTING} of {self.budget.epsilon:g} and {self.budget.delta:g}"
            )


def _read(path: pathlib.Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
        if record["format_version"] > FORMAT_VERSION:
            raise JobError(f"a newer task_builder's job wrote {path}; build this job with that release")
        for task in record["tasks"].values():
            if not all(number >= 0 for number in (task["epsilon"], task["delta"], *task["charged"].values())):
                raise ValueError("a count is negative")
        return record["tasks"]
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError, AttributeError) as cause:
        raise JobError(
            f"{path} is damaged; restore it, since without it the budget would be spent again"
        ) from cause
