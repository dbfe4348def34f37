"""Derives all of a run's randomness from its seed, so that a round does not depend on how the run got there."""

import dataclasses
import enum

import numpy as np


class Use(enum.IntEnum):
    """A resumed run relies on these numbers."""

    INITIAL_STATE = 0
    TRAINING_COHORT = 1
    EVALUATION_COHORT = 2
    CLIENT = 3
    SERVER = 4


@dataclasses.dataclass(frozen=True)
class Seeds:
    """Without a seed, everything comes from fresh entropy."""

    seed: int | None = dataclasses.field(default=None, repr=False)

    def of(self, use: Use, round_number: int = 0, client: int = 0) -> tuple[int, ...] | None:
        # The seed is last because it alone may take two of SeedSequence's 32-bit words.
        return None if self.seed is None else (int(use), round_number, client, self.seed)

    def generator(self, use: Use, round_number: int) -> np.random.Generator:
        return np.random.default_rng(self.of(use, round_number))
