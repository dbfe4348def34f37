"""Deals pooled examples out to clients."""

import dataclasses
import math
from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from ..schema import Feature
from .errors import DataError

MAX_CLASSES = 10_000


@dataclasses.dataclass(frozen=True)
class Split:
    """Every example goes to one client, and the clients' sizes differ by at most one."""

    clients: int
    # The α of the Dirichlet distribution that gives each client's mix of classes. None deals at random.
    label_skew: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.clients < 1:
            raise DataError(f"cannot split data into {self.clients} clients; ask for 1 or more")
        if self.label_skew is not None and not 1e-6 <= self.label_skew <= 1e6:
            raise DataError(
                f"the label skew is {self.label_skew}, but must be from 1e-6 to 1e6: "
                "0.1 gives each client few classes, and 100 nearly the pooled mix"
            )
        if self.seed < 0:
            raise DataError(f"the seed is {self.seed}, but must be 0 or more")


def classes_of(examples: Iterable[bytes], label: Feature, place: str) -> np.ndarray:
    """Numbers the distinct labels, in order of appearance, and returns each example's number."""
    numbers: dict[tuple[object, ...], int] = {}

    def number(example: bytes) -> int:
        stored = tf.train.Example.FromString(example).features.feature[label.name]
        value = tuple(getattr(stored, label.stored_as).value)
        if value not in numbers:
            if len(numbers) == MAX_CLASSES or any(isinstance(v, float) and not v.is_integer() for v in value):
                raise DataError(
                    f"{place}: label skew needs classes, but the label {label.name!r} has fractions or over "
                    f"{MAX_CLASSES:,} different values; split without it"
                )
            numbers[value] = len(numbers)
        return numbers[value]

    return np.fromiter(map(number, examples), np.int16)


def deal(split: Split, classes: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the positions of each client's examples, shuffled. An even split has only class 0."""
    random = np.random.default_rng(split.seed)
    shuffled = random.permutation(len(classes))
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    left = np.bincount(classes)
    ends = np.cumsum(left)
    size, larger = divmod(len(classes), split.clients)
    for client in range(split.clients):
        taken = _draw_counts(random, left, size + (client < larger), split.label_skew or 1.0)
        starts = ends - left
        left -= taken
        parts = [by_class[starts[k] : starts[k] + taken[k]] for k in np.flatnonzero(taken)]
        yield random.permutation(np.concatenate(parts))


def _draw_counts(random: np.random.Generator, left: np.ndarray, wanted: int, alpha: float) -> np.ndarray:
    """How many of each class one client takes. When a class runs out, its share goes to the others."""
    # Centred on the mix that is left; with balanced classes this is the symmetric Dirichlet(α).
    shape = alpha * len(left) * np.maximum(left, 1) / left.sum()
    # Gamma(a) is Gamma(a + 1) * U^(1/a). In logarithms, a small α does not round every weight to zero.
    log_weights = np.log(random.gamma(shape + 1)) - random.exponential(size=len(left)) / shape
    taken = np.zeros_like(left)
    while missing := wanted - taken.sum():
        available = np.where(taken < left, log_weights, -math.inf)
        weights = np.exp(available - available.max())
        taken = np.minimum(taken + random.multinomial(missing, weights / weights.sum()), left)
    return taken
