"""A site's own account of what its data has paid for. With it, no server can ask for more than was accounted."""

import contextlib
import dataclasses
import hashlib
import io
import json
import math
import pathlib
import zipfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..accounting.cost import ROUNDING_SLACK, Cost
from ..files import locked, remove, write_private
from ..round.graphs import TRAINING
from ..server.errors import JobError, needing_scipy, reading_ledger
from ..server.replies import Arrays
from ..server.rules import RecordRules
from ..stored import versioned

FORMAT_VERSION = 1
LEDGER = "site_ledger.json"
BUDGET_SETTING = "TASK_BUILDER_SITE_BUDGET"
_REQUEST = "request"  # In a stored reply, beside the uploads.


@dataclasses.dataclass(frozen=True)
class Budget:
    """For all of a site's tasks together, each counted in full."""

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
class Spending:
    """Each ε is at the budget's δ, with every task counted in full."""

    budget: Budget
    spent: float
    with_task: float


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

    def require_room(self, rules: RecordRules) -> None:
        """Raises JobError if the task is new, and does not fit the budget."""
        self._admit(_read(self.folder / LEDGER), rules)

    def spending_with(self, rules: RecordRules, earlier: pathlib.Path) -> Spending:
        """Raises JobError as `require_room` would after `take_over`, and changes nothing."""
        assert self.budget is not None
        tasks = _read(earlier / LEDGER) | _read(self.folder / LEDGER)
        after = tasks | {rules.key: _spending(rules)} if self._admit(tasks, rules) else tasks
        spent, with_task = (_total(list(each.values()), self.budget, tight=True) for each in (tasks, after))
        return Spending(self.budget, spent, with_task)

    def answer(
        self, name: str, rules: RecordRules, phase: str, request: str, compute: Callable[[], Arrays]
    ) -> Arrays:
        """The uploads for a request, which is a hash of all that they depend on but the data. Or raises JobError.

        The phase's latest reply is given again at no cost, since the same bytes tell nothing new. Any other is
        counted and then stored, both durably, before it is given.
        """
        task = hashlib.sha256(rules.key.encode()).hexdigest()[:32]  # The server chooses the key.
        path = self.folder / f"reply_{task}_{phase}.npz"
        with self._locked():
            tasks = _read(self.folder / LEDGER)
            if (uploads := _stored_reply(path, request)) is not None:
                return uploads
            self._count(tasks, name, rules, phase)
            try:
                uploads = compute()
            finally:  # A job that is killed meanwhile has sent nothing. A failure is seen, so it counts.
                self._write(tasks)
            remove(*self.folder.glob(".reply_*"))
            np.savez(stored := io.BytesIO(), **uploads, **{_REQUEST: np.array(request)})
            write_private(path, stored.getvalue())
            return uploads

    def _count(self, tasks: dict[str, Any], name: str, rules: RecordRules, phase: str) -> None:
        """The round's number and the server's word play no part."""
        charged = tasks.get(rules.key, {}).get("charged", {})
        if self._admit(tasks, rules):
            tasks[rules.key] = {"name": name, **_spending(rules), "charged": charged}
        if charged.get(phase, 0) >= (most := rules.rounds if phase == TRAINING else rules.evaluations):
            raise JobError(
                f"this site has run all {most} {phase} rounds that the task's privacy budget allows it, "
                "counting those that the server did not use"
            )
        charged[phase] = charged.get(phase, 0) + 1

    def _locked(self) -> contextlib.AbstractContextManager[Any]:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return locked(self.folder / ".lock", wait=True)

    def _write(self, tasks: dict[str, Any]) -> None:
        record = {"format_version": FORMAT_VERSION, "tasks": tasks}
        write_private(self.folder / LEDGER, json.dumps(record, indent=2).encode())

    def _admit(self, tasks: dict[str, Any], rules: RecordRules) -> bool:
        """Whether the task is new, or is a rebuild that spends more, as by evaluations with less noise."""
        if rules.key in tasks and rules.epsilon <= tasks[rules.key]["epsilon"] * ROUNDING_SLACK:
            return False
        others = [task for key, task in tasks.items() if key != rules.key]
        if units := {task.get("unit", "record") for task in others} - {rules.unit}:
            raise JobError(
                f"this task protects each {rules.unit}, and the site's ledger counts tasks that protect each "
                f"{min(units)}; the two do not add up, so its operator must give it a ledger and a budget of its own"
            )
        if not self.budget:
            if not others:
                return True
            raise JobError(
                f"this site has run another task; its operator may allow a second with {BUDGET_SETTING}"
            )
        epsilon = _total([*others, _spending(rules)], self.budget)
        if epsilon == math.inf:
            raise JobError(
                f"the tasks that an earlier release counted have used up the δ of {BUDGET_SETTING}, "
                f"which is {self.budget.delta:g}"
            )
        if epsilon > self.budget.epsilon * ROUNDING_SLACK:
            raise JobError(
                f"this task would bring the site's total to ε = {epsilon:.6g} at δ = {self.budget.delta:g}, "
                f"over its {BUDGET_SETTING} of {self.budget.epsilon:g}"
            )
        return True


def _spending(rules: RecordRules) -> dict[str, Any]:
    return {
        "epsilon": rules.epsilon,
        "delta": rules.delta,
        "unit": rules.unit,
        "cost": rules.cost and dataclasses.asdict(rules.cost),
    }


def _total(tasks: Sequence[dict[str, Any]], budget: Budget, *, tight: bool = False) -> float:
    """An upper bound on ε at the budget's δ. Unless `tight`, it needs SciPy only if the plain sum does not fit."""
    plain = sum(task["epsilon"] for task in tasks)
    if sum(task["delta"] for task in tasks) > budget.delta * ROUNDING_SLACK:
        plain = math.inf
    # The second release recorded only an ε and a δ, which can only be added.
    earlier = [task for task in tasks if not task.get("cost")]
    delta = budget.delta - sum(task["delta"] for task in earlier)
    if plain <= (0 if tight else budget.epsilon * ROUNDING_SLACK) or delta <= 0:
        return plain
    cost = sum((Cost.from_json(task["cost"]) for task in tasks if task.get("cost")), Cost())
    with needing_scipy():
        return min(plain, cost.epsilon(delta) + sum(task["epsilon"] for task in earlier))


def _stored_reply(path: pathlib.Path, request: str) -> Arrays | None:
    try:
        with np.load(io.BytesIO(path.read_bytes())) as file:
            uploads = dict(file)
    except (FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError):  # Losing one only costs a round.
        return None
    return uploads if str(uploads.pop(_REQUEST, "")) == request else None


def _read(path: pathlib.Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    with reading_ledger(path):
        record = versioned(path.read_bytes(), FORMAT_VERSION)
        for task in record["tasks"].values():
            if not all(number >= 0 for number in (task["epsilon"], task["delta"], *task["charged"].values())):
                raise ValueError("a count is negative")
            if task.get("cost"):
                Cost.from_json(task["cost"])
        return record["tasks"]
