"""What all of a population's tasks have spent on one server, and the total that they may."""

import dataclasses
import json
import math
import pathlib
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from ..accounting.cost import ROUNDING_SLACK, Cost
from ..files import write_private
from ..stored import versioned
from .errors import JobError, needing_scipy, reading_ledger, shown
from .rules import Rules, Terms

FORMAT_VERSION = 1
# In the population's folder. The job writes the first, and the operator the second.
ACCOUNT, TOTAL = "population.json", "total_epsilon.txt"


@dataclasses.dataclass(frozen=True)
class Entry:
    """One task's part."""

    identity: str
    began: float  # It tells a task from a second run of it, after its folder was removed.
    terms: Terms | None  # None if the task has no guarantee.
    rounds_done: int = 0
    cost: Cost = dataclasses.field(default_factory=Cost)
    inherited_rounds: int = 0  # Those that an earlier release's job ran. It replaced dropouts.

    @classmethod
    def of(cls, rules: Rules, before: "Entry | None", rounds_done: int | None = None) -> Self:
        """After so many rounds, or after all. `before` may be from another build that shares the ledger."""
        if rounds_done is None:
            rounds_done = rules.training.rounds if rules.training else 0
        terms, cost = rules.terms, rules.cost_after(rounds_done)
        if not before:
            return cls(rules.identity, time.time(), terms, rounds_done, cost)
        if terms and before.terms:
            terms = dataclasses.replace(
                before.terms,
                ids=sorted({*before.terms.ids, *terms.ids}),
                earlier={**before.terms.earlier, **terms.earlier},
                has_exact_metrics=before.terms.has_exact_metrics or terms.has_exact_metrics,
            )
        # With sampling, a rebuild's evaluations can have more noise than those that have run.
        cost = dataclasses.replace(cost, mu=max(cost.mu, before.cost.mu))
        return cls(rules.identity, before.began, terms, rounds_done, cost, before.inherited_rounds)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        terms = fields["terms"] and Terms.from_json(fields["terms"])
        rounds_done, inherited = int(fields["rounds_done"]), int(fields["inherited_rounds"])
        cost = Cost.from_json(fields["cost"])
        return cls(str(fields["identity"]), float(fields["began"]), terms, rounds_done, cost, inherited)

    def is_same_run(self, other: "Entry") -> bool:
        return (self.identity, self.began) == (other.identity, other.began)


@dataclasses.dataclass(frozen=True)
class Population:
    tasks: tuple[Entry, ...] = ()  # In the order in which they began.
    # Each total that the operator has set, after the time at which a job first saw it. The last one holds.
    totals: tuple[tuple[str, float], ...] = ()

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        totals = tuple((str(seen), float(total)) for seen, total in fields["totals"])
        return cls(tuple(map(Entry.from_json, fields["tasks"])), totals)

    def is_ahead_of(self, task: Entry) -> bool:
        """As when the task's folder has been restored from a backup."""
        return any(each.is_same_run(task) and each.rounds_done > task.rounds_done for each in self.tasks)

    def with_task(self, task: Entry) -> Self:
        tasks = [task if task.is_same_run(each) else each for each in self.tasks]
        return dataclasses.replace(self, tasks=tuple(tasks) if task in tasks else (*tasks, task))

    @property
    def terms(self) -> Terms | None:
        """Those of the first task with a guarantee. They fix the unit of privacy and δ."""
        return next((task.terms for task in self.tasks if task.terms), None)

    @property
    def total(self) -> float:
        return self.totals[-1][1] if self.totals else self.terms.total if self.terms else math.inf

    def counts(self, task: Entry) -> bool:
        return bool(task.terms and self.terms and task.terms.unit == self.terms.unit)

    @property
    def _cost(self) -> Cost:
        """An earlier task that a spec lists counts in full, unless it had run here before that spec's task."""
        cost, seen = Cost(), set[str]()
        for task in self.tasks:
            if task.terms and self.counts(task):
                elsewhere = (each for key, each in task.terms.earlier.items() if key not in seen)
                cost = sum(elsewhere, cost + task.cost)
                seen |= {*task.terms.ids, *task.terms.earlier}
        return cost

    def gaps(self) -> Iterator[str]:
        """What the population's tasks have released, and `spent` does not cover."""
        for task in self.tasks:
            if not (task.terms and self.counts(task)):
                yield f"task {task.identity}, which has {'another unit of privacy' if task.terms else 'no guarantee'}"
                continue
            if task.terms.has_exact_metrics:
                yield f"the exact metrics of task {task.identity}"
            if task.inherited_rounds and task.terms.unit == "participant":
                yield f"the replacing of dropouts up to round {task.inherited_rounds} of task {task.identity}"

    def spent(self) -> float:
        with needing_scipy():
            return self._cost.epsilon(self.terms.delta) if self.terms else 0.0

    def left(self) -> float:
        """The largest ε of one more task without sampling that fits, rounded down. It is more than total − spent."""
        if not self.terms or self.total == math.inf:
            return self.total
        with needing_scipy():
            return math.floor(1000 * self._cost.room(self.total, self.terms.delta)) / 1000

    def why_not(self, task: Entry) -> str:
        """Why the task may not run to its end. Empty if it may.

        A first task is held only to a total that the operator has set: `upload` judges it by its own budget.
        """
        after = self.with_task(task)
        has_others = any(each.terms and not each.is_same_run(task) for each in self.tasks)
        if after.total == math.inf or not (has_others or self.totals):
            return ""
        if not after.counts(task):
            lack = (
                "protects another unit than the population's first task" if task.terms else "has no guarantee"
            )
            return f"this task {lack}, so it would pass the population's total of ε = {after.total:g}"
        if (spent := after.spent()) <= after.total * ROUNDING_SLACK:
            return ""
        assert after.terms
        return (
            f"this task would bring the population to ε = {spent:.6g} at δ = {after.terms.delta:.6g}, over its total "
            f"of {after.total:g}. Its tasks have spent ε = {self.spent():.6g}, and what is left is "
            + (f"enough for a new task of ε = {left:g}" if (left := self.left()) else "nothing")
        )


def read_population(folder: pathlib.Path, in_ledgers: Iterable[Entry]) -> Population:
    """The account outlasts a task's folder. The ledgers are right where a kill has left it a round behind."""
    path, population = folder / ACCOUNT, Population()
    if path.exists():
        with reading_ledger(path):
            population = Population.from_json(versioned(path.read_bytes(), FORMAT_VERSION))
    for task in sorted(in_ledgers, key=lambda task: task.began):
        if not population.is_ahead_of(task):
            population = population.with_task(task)
    total = _operators_total(folder / TOTAL)
    if total and total != (population.totals[-1][1] if population.totals else None):
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        population = dataclasses.replace(population, totals=(*population.totals, (now, total)))
    return population


def write_population(folder: pathlib.Path, population: Population) -> None:
    fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(population)}
    write_private(folder / ACCOUNT, json.dumps(fields).encode())


def _operators_total(path: pathlib.Path) -> float | None:
    if not path.exists():
        return None
    text = path.read_text("utf-8-sig", errors="replace").strip()
    try:
        total = float(text)
    except ValueError:
        total = math.nan
    if not total > 0:
        raise JobError(
            f"{path} holds {shown(text)}; write one ε above 0 in UTF-8, as in 12.5, or inf for no limit"
        )
    return total
