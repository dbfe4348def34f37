"""Noise seeds. tensorflow-privacy takes them from the clock; ours are drawn each time a state is made."""

from typing import Any

import tensorflow as tf

from task_builder.graph.internals import flat_paths

_MAX_SEED = 1 << 62  # Leaves room for the generator to count upwards.


def fresh_seed() -> tf.Tensor:
    return tf.raw_ops.RandomUniformInt(shape=[2], minval=tf.constant(0, tf.int64), maxval=_MAX_SEED)


def reseed(tree_query: Any, state: Any) -> Any:
    """Gives each tree in the state a seed of its own, and draws its first noise again from that seed."""

    def replace(path: tuple[Any, ...], value: tf.Tensor) -> tf.Tensor:
        return fresh_seed() if path[-1] == "seeds" else value

    paths = flat_paths(state)
    leaves = [replace(path, value) for path, value in zip(paths, tf.nest.flatten(state), strict=True)]
    return tree_query.reset_state(None, tf.nest.pack_sequence_as(state, leaves))
