"""What the audit found, as values that need no TensorFlow."""

import dataclasses
import math

import numpy as np

from task_builder.runtime.round.graphs import Role


@dataclasses.dataclass(frozen=True)
class Transfer:
    name: str
    dtype: str
    shape: tuple[int, ...]
    role: Role

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclasses.dataclass(frozen=True)
class Aggregation(Transfer):
    secure: bool
    clipped: bool
    noised: bool
    reaches: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Traffic:
    broadcasts: tuple[Transfer, ...]
    aggregations: tuple[Aggregation, ...]
