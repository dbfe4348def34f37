"""Independent noise, which every other strategy overrides."""

import dataclasses
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from task_builder.privacy.server_steps import ServerSteps, round_weights

if TYPE_CHECKING:
    from task_builder.privacy.plan import Parameters, PrivacyRequest, Sampling


@dataclasses.dataclass(frozen=True)
class Strategy:
    """How noise is correlated across rounds: round t's sum gets row t of C⁻¹, applied to independent draws.

    C is the strategy matrix, here the identity. Variances are those of one coordinate, when a draw's is 1. A
    subclass's fields are its parameters, and have the names of the spec's fields.
    """

    zeroes_above: ClassVar[float | None] = (
        None  # An update with an element over so many clip norms is zeroed.
    )

    @classmethod
    def fitted(cls, request: "PrivacyRequest", sampling: "Sampling") -> Self:
        """With the parameters that the request states, or else the best for it."""
        return cls()

    @classmethod
    def stated(cls, parameters: "Parameters") -> Self | None:
        """None unless all of its own are among them."""
        given, names = dict(parameters), [field.name for field in dataclasses.fields(cls)]
        return cls(*(given[name] for name in names)) if given.keys() >= set(names) else None

    @classmethod
    def problems(cls, parameters: "Parameters", bands: int) -> Iterator[tuple[str, str, str]]:
        """For each fault in what a spec states: the field, what is wrong with it, and the way out."""
        yield from ()

    @property
    def parameters(self) -> "Parameters":
        return tuple(vars(self).items())

    @property
    def bands(self) -> int:
        """If not 0, rounds so far apart share no noise, and with sampling so many groups take turns."""
        return 0

    def trees(self, rounds: int) -> tuple[int, ...]:
        """The rounds in each tree, in order. An adaptive clip norm changes only between two."""
        return ()

    def sensitivity_squared(self, rounds: int, gap: int, participations: int) -> float:
        """The most that ‖C·x‖² can be, where x has a 1 for each round that one participant joins."""
        return participations

    def why_only_a_bound(self, rounds: int, gap: int, participations: int) -> str:
        """Empty if that figure is exact."""
        return ""

    def round_variances(self, rounds: int) -> np.ndarray:
        return np.ones(rounds)

    def prefix_variances(self, rounds: int) -> np.ndarray:
        """Of each running total."""
        return np.arange(1.0, rounds + 1)

    def final_variance(self, rounds: int, server: ServerSteps) -> float:
        """Of what the server's momentum and schedule leave in the last model."""
        weights = round_weights(server, rounds)
        return float(weights @ weights)

    @property
    def first_coefficient(self) -> float:
        """`correlate` gives this times the noise, so that a round's own draw has a factor of 1."""
        return 1

    def correlate(self, tf: ModuleType, draw: Any, memory: Any, rounds_done: Any) -> tuple[Any, Any]:
        """The round's noise and the next memory, as float64 tensors in standard deviations.

        A memory has any number of rows, each the shape of the draw. It starts as one row of zeros.
        """
        return draw, memory

    def ends_a_tree(self, tf: ModuleType, rounds_done: Any) -> Any:
        """Whether a new tree starts after the round that follows these."""
        raise NotImplementedError

    def matrix(self, rounds: int) -> np.ndarray:
        """C, for the canaries. Write it from the definition, with no code from `correlate`, which it tests."""
        return np.eye(rounds)


def per_row(tf: ModuleType, factors: Any, rows: Any) -> Any:
    return tf.reshape(factors, [-1] + [1] * (rows.shape.rank - 1))


def combined(tf: ModuleType, factors: Any, rows: Any) -> Any:
    return tf.reduce_sum(per_row(tf, factors, rows) * rows, axis=0)
