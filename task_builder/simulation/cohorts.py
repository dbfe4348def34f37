"""Chooses the clients of each round."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable

import numpy as np

from task_builder.diagnostics import InputError, error
from task_builder.runtime.participation import Attendance
from task_builder.simulation.scenario import Participation

_HANDY_COHORT = 10


@dataclasses.dataclass(frozen=True)
class Selector:
    """Counting a client's examples may mean reading them, so it asks about no more clients than it must."""

    rules: Participation
    clients: int
    count_examples: Callable[[int], int]

    def choose(self, attendance: Attendance, round_number: int, random: np.random.Generator) -> list[int]:
        """Fills the cohort, given that `require_enough` passed. A Poisson cohort has any size."""
        rules = self.rules
        order = random.permutation(rules.until(round_number).free(attendance, round_number))
        size = rules.cohort
        if (groups := rules.groups_among(self.clients)) > 1:
            due = order[order % groups == (round_number - 1) % groups]
            order = due[random.random(len(due)) < rules.cohort * groups / self.clients]
            size = len(order)
        elif rules.poisson:  # A binomial number of clients, drawn evenly, is a coin toss for each client.
            size = random.binomial(self.clients, rules.cohort / self.clients)
        elif rules.most_rounds:  # Clients take turns: drawn at random, the last few could not fill a round.
            order = attendance.in_turn(order)
        return sorted(self._eligible(map(int, order), size))

    def fitted(self, rounds: int) -> Participation:
        """The rules, scaled to the data if the cohort is a stand-in and the clients are too few to keep them."""
        rules = self.rules
        if not rules.stand_in:
            return rules
        needed = rules.fewest_participants(rules.cohort, rounds)
        found = len(self._eligible(range(self.clients), min(needed, self.clients)))
        return dataclasses.replace(rules, few_clients=found) if rules.cohort <= found < needed else rules

    def require_enough(self, rounds: int) -> None:
        rules = self.rules
        if rules.stand_in:
            rules = dataclasses.replace(rules, gap=1, most_rounds=None)
        by_gap = min(rules.gap, rounds)
        by_limit = rounds / rules.most_rounds if rules.most_rounds else 0
        needed = rules.fewest_participants(rules.cohort, rounds)
        if by_limit > by_gap:
            reason = f" for {rounds:,} rounds, with max_participations {rules.most_rounds:,},"
        else:
            reason = f", with a minimum separation of {rules.gap:,}," if by_gap > 1 else ""
        found = len(self._eligible(range(self.clients), min(needed, self.clients)))
        if found >= needed:
            return
        has = f"{found:,}"
        if found < self.clients:
            has += f" with {rules.min_examples:,} or more examples, of {self.clients:,} in all"
        ways = []
        if cohort := math.floor(found / max(by_gap, by_limit)) or min(found, rules.cohort - 1, _HANDY_COHORT):
            ways.append(f"pass --cohort {cohort} to let fewer clients stand in for the report goal")
        elif found:
            most = found * rules.most_rounds if rules.most_rounds and found >= rules.gap else found
            ways.append(f"pass --cohort 1 --rounds {most}")
        examples = sum(map(self.count_examples, range(self.clients)))
        if examples >= needed * rules.min_examples:
            ways.append(f"deal the examples out anew with --split {needed}")
        ways.append("give more data")
        message = (
            f"rounds of {rules.cohort:,} clients{reason} need {needed:,} clients, and the data has {has}"
        )
        raise InputError(error(message, "; or ".join(ways)))

    def _eligible(self, candidates: Iterable[int], most: int) -> list[int]:
        large_enough = (
            index for index in candidates if self.count_examples(index) >= self.rules.min_examples
        )
        return list(itertools.islice(large_enough, most))
