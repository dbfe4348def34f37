"""A site's own account of what its records have paid for. With it, no server can ask for more than was accounted."""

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
    budget: Budget | None  # Without one, the site serves only the first task that it is given.

    def charge(self, name: str, rules: RecordRules, phase: str) -> None:
        """Counts one round, durably, or raises JobError. The round's number and the server's word play no part."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with locked(self.folder / ".lock", wait=True):
            tasks = self._read()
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
            record = {"format_version": FORMAT_VERSION, "tasks": tasks}
            write_private(self.folder / LEDGER, json.dumps(record, indent=2).encode())

    def refuse_unprotected_task(self) -> None:
        if self.budget or (self.folder / LEDGER).exists():
            why = f"{BUDGET_SETTING} is set" if self.budget else f"it has a ledger in {self.folder}"
            raise JobError(
                f"this site protects each record, since {why}, and this task has no unit: RECORD. "
                "To run it all the same, the site's operator must give it another ledger folder and no budget"
            )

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

    def _read(self) -> dict[str, Any]:
        path = self.folder / LEDGER
        try:
            record = json.loads(path.read_bytes())
            if record["format_version"] > FORMAT_VERSION:
                raise JobError(f"a newer task_builder's job wrote {path}; build this job with that release")
            for task in record["tasks"].values():
                if not all(
                    number >= 0 for number in (task["epsilon"], task["delta"], *task["charged"].values())
                ):
                    raise ValueError("a count is negative")
            return record["tasks"]
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError, TypeError, AttributeError) as cause:
            raise JobError(
                f"{path} is damaged; restore it, since without it the budget would be spent again"
            ) from cause
