"""Runs the rounds: with canaries, to score them, and with nobody, to see the noise alone."""

import dataclasses
import itertools
import math

import numpy as np

from task_builder.local.canaries.subjects import Canaries, Subject, unreadable
from task_builder.privacy.plan import PrivacyPlan
from task_builder.runtime.round.seeding import Seed

_CANARY_COUNTS = (8000, 4000, 2000)
_FEWEST_CANARIES = 1000
_WIDEST_CANARY = 256  # Coordinates.
_MOST_ROUNDS = 2048  # The strategy matrix is written out.
_SILENT_ROUNDS = 4
_SILENT_DRAWS = 100_000  # In each of those rounds, over all runs.
_MOST_SILENT_RUNS = 400

# The work is limited by these rough times, in seconds, and not by a clock: a busy machine must do the same test.
_ALLOWANCE = 15
_ROUND_TIME, _ROUND_TIME_PER_WEIGHT = 1.5e-3, 2e-7
_CLIP_TIME, _CLIP_TIME_PER_WEIGHT = 3e-4, 4e-9


@dataclasses.dataclass(frozen=True)
class Attack:
    """Both have an entry for each round."""

    joins: np.ndarray  # 1 where an included canary takes part, and otherwise 0.
    weights: np.ndarray  # Of the released sums, in a canary's score.

    @property
    def sensitivity(self) -> float:
        """In clip norms, for the weights that `best_attack` gives."""
        return float(np.sqrt(self.joins @ self.weights))


def best_attack(plan: PrivacyPlan, rounds: int) -> Attack:
    """Rounds 0, b, 2b and so on are the worst for a Toeplitz matrix. A tree may give more away at a wider step."""
    matrix = plan.strategy.matrix(rounds)
    steps, starts = [max(plan.gap, plan.groups)], [0]
    if lengths := plan.strategy.trees(rounds):
        steps.append(1 << (plan.gap - 1).bit_length())
        starts += itertools.accumulate(lengths[:-1])
    schedules = [
        np.isin(np.arange(rounds), range(start, rounds, step)[: plan.participations]).astype(float)
        for start in starts
        for step in steps
    ]
    joins = max(schedules, key=lambda schedule: float(np.linalg.norm(matrix @ schedule)))
    return Attack(joins, matrix.T @ (matrix @ joins))


@dataclasses.dataclass(frozen=True)
class Chance:
    """Without a seed, the graphs get their noise just as on a real server."""

    generator: np.random.Generator
    is_seeded: bool

    def seed(self) -> Seed:
        return self.generator.integers(2**32, size=4).tolist() if self.is_seeded else None


@dataclasses.dataclass(frozen=True)
class Effort:
    rounds: int
    runs: int  # Of the task from its start, each with canaries and noise of its own.
    canaries_in_a_run: int

    def is_cramped(self, rounds: int) -> bool:
        """Whether some of these rounds are left out because a small model needs many runs."""
        return self.runs > 1 and self.rounds < min(rounds, _MOST_ROUNDS)


def choose_effort(subject: Subject, rounds: int, gap: int, clippings: int) -> Effort:
    """All the rounds if that is affordable, and else the first ones. A canary is clipped up to `clippings` times."""

    def effort(canaries: int, length: int) -> Effort:
        room = max(subject.size // (1 if subject.is_sparse else 2), 1)
        runs = math.ceil(canaries / room)
        return Effort(length, runs, math.ceil(canaries / runs))

    def is_affordable(each: Effort) -> bool:
        clips = each.canaries_in_a_run / 2 * min(clippings, math.ceil(each.rounds / gap))
        time = (each.rounds + 1) * (_ROUND_TIME + _ROUND_TIME_PER_WEIGHT * subject.size)
        time += clips * (_CLIP_TIME + _CLIP_TIME_PER_WEIGHT * subject.size)
        return each.runs * time <= _ALLOWANCE

    longest, shortest = min(rounds, _MOST_ROUNDS), min(rounds, 2)
    choices = [effort(count, longest) for count in _CANARY_COUNTS]
    choices += [effort(_CANARY_COUNTS[-1], length) for length in reversed(range(shortest, longest))]
    return next(filter(is_affordable, choices), effort(_FEWEST_CANARIES, shortest))


def score_canaries(
    subject: Subject, attack: Attack, effort: Effort, chance: Chance
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each canary's score, and whether it was included."""
    scores, included = [], []
    for _ in range(effort.runs):
        canaries = _draw_canaries(subject, effort.canaries_in_a_run, chance.generator)
        included.append(chosen := chance.generator.random(effort.canaries_in_a_run) < 0.5)
        subject.start(chance.seed())
        nobody, evidence = np.zeros(subject.size, np.float32), np.zeros(subject.size)
        total, clipped_at = nobody, None
        for joins, weight in zip(attack.joins, attack.weights, strict=True):
            clip_norm = subject.clip_norm()
            if joins and clip_norm != clipped_at:
                total, clipped_at = subject.clipped_sum(canaries[chosen]), clip_norm
            evidence += weight / clip_norm * subject.release(total if joins else nobody, chance.seed())
        scores.append((evidence[canaries.places] * canaries.values).sum(axis=1))
    return _finite(np.concatenate(scores)), np.concatenate(included)


def _draw_canaries(subject: Subject, count: int, generator: np.random.Generator) -> Canaries:
    width = 1 if subject.is_sparse else min(subject.size // count, _WIDEST_CANARY)
    places = generator.choice(subject.size, (count, width), replace=False)
    values = generator.normal(size=places.shape)
    return Canaries(places, values / np.linalg.norm(values, axis=1, keepdims=True))


def noise_alone(subject: Subject, rounds: int, chance: Chance) -> np.ndarray:
    """What the first rounds release when nobody joins, in clip norms, with a row for each round.

    Neighbours in a row were drawn together, in pairs, as the lattice test needs.
    """
    width = min(subject.size // 2 * 2 or 1, _SILENT_DRAWS)
    runs = []
    for _ in range(min(math.ceil(_SILENT_DRAWS / width), _MOST_SILENT_RUNS)):
        subject.start(chance.seed())
        rows = []
        for _ in range(min(rounds, _SILENT_ROUNDS)):
            # The state holds it in float32, and the lattice is only seen at exactly the scale that was used.
            clip_norm = float(np.float32(subject.clip_norm()))
            rows.append(
                subject.release(np.zeros(subject.size, np.float32), chance.seed())[:width] / clip_norm
            )
        runs.append(rows)
    return _finite(np.concatenate(runs, axis=1))


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise unreadable("a round released an update that is not finite")
    return values
