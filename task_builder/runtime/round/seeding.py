"""Puts a graph's random ops under the caller's control.

Each op is swapped for its twin that keeps the generator's state in a variable. Setting those variables from a
seed makes a run repeatable; setting them from the operating system gives each op 192 bits of fresh entropy.
"""

import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

Seed = Sequence[int] | None

STATES_INPUT = "random_states"
SET_STATES = "set_random_states"

_TWINS = {
    "RandomUniform": "StatefulUniform",
    "RandomUniformInt": "StatefulUniformInt",
    "RandomStandardNormal": "StatefulStandardNormalV2",
    "TruncatedNormal": "StatefulTruncatedNormal",
}
# These have no such twin, so they become the op that takes a seed, and one of the twins draws that seed.
_SEED_TAKERS = {"Multinomial": "StatelessMultinomial", "RandomShuffle": "StatelessShuffle"}
RANDOM_OPS = frozenset(_TWINS | _SEED_TAKERS)  # Every random op that a model or a round may hold.
_PHILOX = 1
_STATE_WORDS = 3


def generator_states(count: int, seed: Seed) -> np.ndarray:
    """Returns the value to feed to STATES_INPUT, for a graph with `count` random ops."""
    words: np.ndarray
    if seed is None:
        words = np.frombuffer(secrets.token_bytes(8 * _STATE_WORDS * count), np.uint64)
    else:
        # SeedSequence pads with zeros, so the length keeps (1,) and (1, 0) apart.
        words = np.random.SeedSequence([len(seed), *seed]).generate_state(_STATE_WORDS * count, np.uint64)
    return words.view(np.int64).reshape(count, _STATE_WORDS)


def all_nodes(graph_def: Any) -> list[Any]:
    return [*graph_def.node, *(node for function in graph_def.library.function for node in function.node_def)]


def is_random(graph_def: Any) -> bool:
    return any(node.op in RANDOM_OPS for node in all_nodes(graph_def))


def make_seedable(graph_def: Any) -> int:
    """Rewrites the GraphDef in place, and returns how many random ops it has."""
    count = 0
    bodies = [
        (graph_def.node, False),
        *((function.node_def, True) for function in graph_def.library.function),
    ]
    for nodes, in_function in bodies:
        for node in [node for node in nodes if node.op in RANDOM_OPS]:
            _swap(node, nodes, count, in_function)
            count += 1
    if count:
        with tf.Graph().as_default() as setter:
            states = tf.compat.v1.placeholder(tf.int64, [count, _STATE_WORDS], STATES_INPUT)
            with tf.name_scope("seeding"):
                writes = [
                    tf.raw_ops.AssignVariableOp(resource=_handle(index), value=state)
                    for index, state in enumerate(tf.unstack(states))
                ]
            tf.group(writes, name=SET_STATES)
        graph_def.node.extend(setter.as_graph_def().node)
    return count


def _handle(index: int) -> tf.Tensor:
    return tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[_STATE_WORDS], shared_name=f"random_state_{index}")


def _swap(node: Any, nodes: Any, index: int, in_function: bool) -> None:
    def reference(tensor: tf.Tensor) -> str:
        return f"{tensor.op.name}:{tensor.op.op_def.output_arg[0].name}:0" if in_function else tensor.op.name

    with tf.Graph().as_default() as graph, tf.name_scope(f"random_state_{index}"):
        handle, algorithm = _handle(index), tf.constant(_PHILOX, tf.int64)
        if node.op in _TWINS:
            node.input[:] = [reference(handle), reference(algorithm), *node.input]
            dtype, shape_dtype = (
                node.attr["Tout" if "Tout" in node.attr else "dtype"].type,
                node.attr["T"].type,
            )
            node.ClearField("attr")
            node.attr["dtype"].type, node.attr["shape_dtype"].type = dtype, shape_dtype
        else:
            words = tf.raw_ops.StatefulUniformFullInt(
                resource=handle, algorithm=algorithm, shape=[3], dtype=tf.int64
            )
            seeds = [words[:2]]
            if node.op == "RandomShuffle":  # It takes a key, a counter and the algorithm.
                seeds = [
                    tf.bitcast(words[2:], tf.uint64),
                    tf.bitcast(words[:2], tf.uint64),
                    tf.constant(_PHILOX),
                ]
            node.input[:] = sorted(
                [*node.input, *map(reference, seeds)], key=lambda name: name.startswith("^")
            )
            for key in ("seed", "seed2"):
                node.attr.pop(key, None)
    node.op = (_TWINS | _SEED_TAKERS)[node.op]
    for op in graph.get_operations():
        nodes.add().CopyFrom(op.node_def)
        nodes[-1].input[:] = map(reference, op.inputs)
