"""Whose each example is, where the unit of privacy is a person."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from .schema import Feature


def rows_by_person(examples: Sequence[bytes] | np.ndarray, person: Feature) -> list[np.ndarray]:
    """Each person's positions, in order of first appearance. An example with no person is nobody's."""
    rows: dict[bytes, list[int]] = {}
    for row, name in enumerate(_names(np.asarray(examples, object), person)):
        rows.setdefault(name, []).append(row)
    rows.pop(b"", None)
    return list(map(np.array, rows.values()))


def _names(examples: np.ndarray, person: Feature) -> list[bytes]:
    """As the step's own graph reads them. An example that it cannot parse has none: a failure would give it away."""
    if not len(examples):
        return []
    try:
        with tf.device("/CPU:0"):
            found = tf.io.parse_example(examples, {person.name: tf.io.FixedLenFeature((), tf.string, b"")})
    except (tf.errors.InvalidArgumentError, UnicodeDecodeError):  # Its message may quote the bytes.
        halves = np.array_split(examples, 2)
        return [name for half in halves for name in _names(half, person)] if len(examples) > 1 else [b""]
    return found[person.name].numpy().tolist()
