"""Chooses the clients of each round. As on a real server, what a client holds has no say in who is invited."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from task_builder.local.runs.scenario import Participation
from task_builder.runtime.round.participation import Attendance
from task_builder.support.diagnostics import InputError

_HANDY_COHORT = 10


@dataclasses.dataclass(frozen=True)
class Selector:
    """Counting a client's examples may mean reading them, so it asks about no more clients than it must."""

    rules: Participation
    clients: int
    count_examples: Callable[[int], int]

    def choose(self, attendance: Attendance, round_number: int, random: np.random.Generator) -> list[int]:
        """Those who are invited: at least the cohort, given that `require_enough` passed. A sample has any size."""
        rules = self.rules
        order = random.permutation(rules.until(round_number).free(attendance, round_number))
        size = rules.invited
        if (groups := rules.groups_among(self.clients)) > 1:
            due = order[order % groups == (round_number - 1) % groups]
            order = due[random.random(len(due)) < rules.invited * groups / self.clients]
            size = len(order)
        elif rules.poisson:  # A binomial number of clients, drawn evenly, is a coin toss for each client.
            size = random.binomial(self.clients, min(rules.invited / self.clients, 1))
        elif rules.most_rounds:  # Clients take turns: drawn at random, the last few could not fill a round.
            order = attendance.in_turn(order)
        return sorted(map(int, order[:size]))

    def contributing(self, invited: Sequence[int], random: np.random.Generator) -> list[int]:
        """The others count as zeros, and nobody replaces them."""
        stays = random.random(len(invited)) >= self.rules.dropouts
        present = itertools.compress(invited, stays)
        return [index for index in present if self.count_examples(index) >= self.rules.min_examples]

    def fitted(self, rounds: int) -> Participation:
        """The rules, scaled to the data if the cohort is a stand-in and the clients are too few to keep them."""
        rules = self.rules
        is_short = rules.stand_in and rules.cohort <= self.clients < rules.clients_needed(rounds)
        return dataclasses.replace(rules, few_clients=self.clients) if is_short else rules

    def require_enough(self, rounds: int) -> None:
        rules = self.rules
        if rules.stand_in:
            rules = dataclasses.replace(rules, gap=1, most_rounds=None)
        by_gap = min(rules.gap, rounds)
        by_limit = rounds / rules.most_rounds if rules.most_rounds else 0
        needed = rules.clients_needed(rounds)
        if by_limit > by_gap:
            reason = f" for {rounds:,} rounds, with max_participations {rules.most_rounds:,},"
        else:
            reason = f", with a minimum separation of {rules.gap:,}," if by_gap > 1 else ""
        require_examples(self.count_examples, self.clients, rules.min_examples)
        if (found := self.clients) >= needed:
            return
        ways = []
        if cohort := math.floor(found / max(by_gap, by_limit) * rules.cohort / rules.invited) or min(
            found, rules.cohort - 1, _HANDY_COHORT
        ):
            ways.append(f"pass --cohort {cohort} to let fewer clients stand in for the report goal")
        elif found:
            most = found * rules.most_rounds if rules.most_rounds and found >= rules.gap else found
            ways.append(f"pass --cohort 1 --rounds {most}")
        examples = sum(map(self.count_examples, range(self.clients)))
        if examples >= needed * rules.min_examples:
            ways.append(f"deal the examples out anew with --split {needed}")
        ways.append("give more data")
        size = f"{rules.cohort:,} to {rules.invited:,}" if rules.over_selected else f"{rules.cohort:,}"
        message = f"rounds of {size} clients{reason} need {needed:,} clients, and the data has {found:,}"
        raise InputError.of(message, "; or ".join(ways))


def require_examples(count_examples: Callable[[int], int], clients: int, least: int) -> None:
    if not any(count_examples(index) >= least for index in range(clients)):
        message = f"none of the data's {clients:,} clients has {least:,} or more examples"
        raise InputError.of(message, "lower min_example_count, or give fewer and larger clients")
