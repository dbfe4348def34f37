"""Whose each example is, where the unit of privacy is a person."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from .schema import Feature


def rows_by_person(examples: Sequence[bytes] | np.ndarray, person: Feature) -> list[np.ndarray]:
    """Each person's positions, in order of first appearance. An example with no person is nobody's."""
    if not len(examples):
        return []
    wanted = {person.name: tf.io.FixedLenFeature((), tf.string, b"")}
    rows: dict[bytes, list[int]] = {}
    with tf.device("/CPU:0"):
        names = tf.io.parse_example(np.asarray(examples, object), wanted)[person.name].numpy()
    for row, name in enumerate(names.tolist()):
        rows.setdefault(name, []).append(row)
    rows.pop(b"", None)
    return list(map(np.array, rows.values()))
