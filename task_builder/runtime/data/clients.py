"""What a simulation asks of its data: the clients, and what reading them found."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

_MOST_CLASSES = 1000


@dataclasses.dataclass
class LabelTally:
    """Counts classes, for as long as the labels look like classes."""

    classes: collections.Counter | None = dataclasses.field(default_factory=collections.Counter)
    count: int = 0
    total: float = 0.0
    lowest: float = math.inf
    highest: float = -math.inf

    def add(self, labels: np.ndarray) -> None:
        """Takes an array of shape [examples, values]."""
        if not labels.size:
            return
        if labels.dtype != object:
            is_one_hot = labels.shape[1] > 1 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()
            labels = labels.argmax(1) if is_one_hot else labels
            self.total += labels.sum(dtype=float)
            self.lowest, self.highest = min(self.lowest, labels.min()), max(self.highest, labels.max())
            if (labels != np.floor(labels)).any():
                self.classes = None
        self.count += labels.size
        if self.classes is not None:
            self.classes.update(labels.ravel().tolist())
            if len(self.classes) > _MOST_CLASSES:
                self.classes = None


@dataclasses.dataclass
class Findings:
    """Readers fill it in as they go. It quotes the data, so it stays on the machine that holds the data."""

    inputs: Sequence[str] = ()  # Names of columns. There are none in TFRecord files.
    by_position: bool = False  # Nothing but their order says which input is which.
    label: Sequence[str] = ()
    weight: str = ""
    person: str = ""
    client: str = ""
    ignored: dict[str, None] = dataclasses.field(default_factory=dict)  # An ordered set.
    filled: collections.Counter = dataclasses.field(default_factory=collections.Counter)  # By column.
    rows: int = 0
    # By raw column: the numbers outside its range, and the values that are none of its categories.
    clamped: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    unlisted: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    # By column whose words are looked for: those that are not listed, and those of them that cannot be spelt.
    words: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    unspelt: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    labels: LabelTally = dataclasses.field(default_factory=LabelTally)  # Of the first label.
    warnings: dict[str, str] = dataclasses.field(default_factory=dict)  # The first of each kind.

    def warn(self, kind: str, message: str) -> None:
        self.warnings.setdefault(kind, message)


class Clients(Protocol):
    """Clients by index. Any thread may call it. count() and examples() may raise DataError."""

    ids: Sequence[str]  # In an order that depends on the data alone.
    fingerprint: str  # Changes when the data, or the way it is split, does.
    findings: Findings  # Empty for a folder of TFRecord files, which is read a client at a time.

    def count(self, index: int) -> int: ...

    def examples(self, index: int) -> list[bytes]:
        """Serialized tf.train.Examples that fit the schema."""

    def close(self) -> None:
        """Frees any temporary file now, rather than when the process ends."""
