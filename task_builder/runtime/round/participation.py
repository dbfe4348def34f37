"""Who may join a training round. The simulator shares `Attendance` and `Limits` with our servers."""

import dataclasses
import hmac
import secrets
from collections.abc import Iterable
from typing import Self

import numpy as np


@dataclasses.dataclass(frozen=True)
class Attendance:
    """For each participant: how many rounds it has joined, and the last of them. Rounds count from 1."""

    joined: np.ndarray
    last_round: np.ndarray

    @classmethod
    def empty(cls, participants: int) -> Self:
        return cls(np.zeros(participants, np.int32), np.zeros(participants, np.int32))

    def after(self, round_number: int, cohort: list[int]) -> Self:
        joined, last_round = self.joined.copy(), self.last_round.copy()
        joined[cohort] += 1
        last_round[cohort] = round_number
        return type(self)(joined, last_round)

    def in_turn(self, candidates: np.ndarray) -> np.ndarray:
        """Least used first, which keeps the most participants free for later rounds. Ties keep their order."""
        return candidates[np.lexsort((self.last_round[candidates], self.joined[candidates]))]


@dataclasses.dataclass(frozen=True)
class Limits:
    gap: int = 1  # A participant that joins round x may next join round x + gap.
    most_rounds: int | None = None  # For one participant.

    def free(self, attendance: Attendance, round_number: int) -> np.ndarray:
        """The indices of those that may join this round."""
        free = (attendance.joined == 0) | (round_number - attendance.last_round >= self.gap)
        if self.most_rounds:
            free &= attendance.joined < self.most_rounds
        return np.flatnonzero(free)

    def fewest_participants(self, cohort: int, rounds: int, invited: int | None = None) -> int:
        """That can fill every round, if they take turns. A round needs `cohort`, and uses up `invited` if it can."""
        invited = invited or cohort
        resting = invited * (min(self.gap, rounds) - 1)
        if not self.most_rounds or self.most_rounds * self.gap >= rounds:  # The gap alone keeps that limit.
            return resting + cohort
        return max(resting + cohort, -(-(invited * (rounds - 1) + cohort) // self.most_rounds))


@dataclasses.dataclass(frozen=True)
class Groups:
    """With banded noise, round t samples only from group t − 1 modulo the count.

    A participant must stay in one group for the whole task. Which one need not be secret.
    """

    count: int = 1
    key: str = ""

    def has_turn(self, name: str, round_number: int) -> bool:
        if self.count == 1:
            return True
        group = int.from_bytes(hmac.digest(self.key.encode(), name.encode(), "sha256"))
        return (group - (round_number - 1)) % self.count == 0


def poisson_sample(names: Iterable[str], odds: tuple[int, int]) -> list[str]:
    """One draw for each, from the operating system's entropy.

    The caller must use whatever comes out, even nobody: drawing again, or capping the size, would make one's
    chance depend on the others, and the accountant's ε would not hold.
    """
    chosen, population = odds
    return [name for name in names if secrets.randbelow(population) < chosen]


def is_evaluated(number: int, every_rounds: int, last: int) -> bool:
    """Whether an evaluation follows this round of training."""
    return number == last or number % every_rounds == 0
