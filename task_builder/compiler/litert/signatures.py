"""The calls of the device programs, as graphs whose inputs and outputs any app can handle.

begin(broadcast, ticket)                          → next_state, echo
step(state, features…, count, [draws,] ticket)    → next_state, echo
finish(broadcast, state, ticket)                  → upload, echo
predict(weights, features…, ticket)               → outputs…, echo
"""

import math
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from task_builder.compiler.graph import bodies
from task_builder.compiler.graph.internals import GraphDef
from task_builder.compiler.litert.cutting import Pieces
from task_builder.compiler.litert.prediction import Inference
from task_builder.runtime.device import manifest as names
from task_builder.runtime.device.manifest import Feature
from task_builder.runtime.device.prediction import PREDICT, WEIGHTS
from task_builder.runtime.round.graphs import Graph, Port

Tensors = Mapping[str, tf.Tensor]


def flat_size(ports: Sequence[Port]) -> int:
    return sum(math.prod(port.fixed_shape) for port in ports)


def draws_size(pieces: Pieces) -> int:
    return flat_size(pieces.uniform) + 2 * flat_size(pieces.normal)


def signature_graphs(pieces: Pieces, features: Sequence[Feature], batch_size: int) -> dict[str, Graph]:
    """`step` comes first. LiteRT picks its delegate by the first subgraph."""
    broadcast = {names.BROADCAST: tf.TensorSpec([flat_size(pieces.broadcast)])}
    state = {names.STATE: tf.TensorSpec([flat_size(pieces.state)])}
    batch = {each.input: tf.TensorSpec([batch_size, *each.shape], each.dtype) for each in features}
    batch[names.COUNT] = tf.TensorSpec([1], tf.int32)
    if size := draws_size(pieces):
        batch[names.DRAWS] = tf.TensorSpec([size])

    def from_broadcast(given: Tensors) -> dict[str, tf.Tensor]:
        return _unflattened(given[names.BROADCAST], pieces.broadcast)

    def from_state(given: Tensors) -> dict[str, tf.Tensor]:
        return _unflattened(given[names.STATE], pieces.state)

    def from_batch(given: Tensors) -> dict[str, tf.Tensor]:
        rows = {
            port.name: tf.cast(given[feature.input][: given[names.COUNT][0]], port.dtype)
            for feature, port in zip(features, pieces.batch, strict=True)
        }
        return from_state(given) | rows | (_draws(given[names.DRAWS], pieces) if names.DRAWS in given else {})

    return {
        names.STEP: _wrapped(pieces.step, state | batch, from_batch, names.NEXT_STATE),
        names.BEGIN: _wrapped(pieces.begin, broadcast, from_broadcast, names.NEXT_STATE),
        names.FINISH: _wrapped(
            pieces.finish, broadcast | state, lambda g: from_broadcast(g) | from_state(g), names.UPLOAD
        ),
    }


def prediction_graphs(inference: Inference, features: Sequence[Feature]) -> dict[str, Graph]:
    specs = {WEIGHTS: tf.TensorSpec([flat_size(inference.weights)])}
    specs |= {each.input: tf.TensorSpec([1, *each.shape], each.dtype) for each in features}

    def values_of(given: Tensors) -> dict[str, tf.Tensor]:
        pairs = zip(features, inference.batch, strict=True)
        example = {port.name: tf.cast(given[feature.input], port.dtype) for feature, port in pairs}
        return _unflattened(given[WEIGHTS], inference.weights) | example

    return {PREDICT: _wrapped(inference.graph, specs, values_of)}


def _unflattened(vector: tf.Tensor, ports: Sequence[Port]) -> dict[str, tf.Tensor]:
    """An optimizer's count of steps is exact in float32 up to 2²⁴."""
    parts = tf.split(vector, [math.prod(port.fixed_shape) for port in ports]) if len(ports) > 1 else [vector]
    return {
        p.name: tf.cast(tf.reshape(part, p.fixed_shape), p.dtype)
        for p, part in zip(ports, parts, strict=False)
    }


def _draws(uniform: tf.Tensor, pieces: Pieces) -> dict[str, tf.Tensor]:
    """The host gives numbers in [0, 1). Box and Muller's formula makes a normal draw of two of them."""
    size, pairs = flat_size(pieces.uniform), flat_size(pieces.normal)
    radius = tf.sqrt(-2 * tf.math.log(tf.maximum(1 - uniform[size : size + pairs], 1e-30)))
    normal = radius * tf.cos(2 * math.pi * uniform[size + pairs :])
    return _unflattened(uniform[:size], pieces.uniform) | _unflattened(normal, pieces.normal)


def _wrapped(
    piece: Graph,
    specs: Mapping[str, tf.TensorSpec],
    values_of: Callable[[Tensors], Tensors],
    joined_as: str | None = None,
) -> Graph:
    """The piece's outputs become flat, and one vector if that has a name."""
    specs = {**specs, names.TICKET: tf.TensorSpec([1], tf.int32)}
    with tf.Graph().as_default() as graph:
        with tf.name_scope("host"):
            given = {
                name: tf.compat.v1.placeholder(spec.dtype, spec.shape, name) for name, spec in specs.items()
            }
            values = values_of(given)
        results = tf.import_graph_def(
            GraphDef.FromString(piece.graph_def),
            {port.tensor: values[port.name] for port in piece.inputs},
            [port.tensor for port in piece.outputs],
            name="",
        )
        with tf.name_scope("host/"):
            parts = [
                tf.cast(tf.reshape(result, [math.prod(port.fixed_shape)]), tf.float32)
                for result, port in zip(results, piece.outputs, strict=True)
            ]
            vectors = (
                {joined_as: tf.concat(parts, 0)}
                if joined_as
                else {port.name: part for port, part in zip(piece.outputs, parts, strict=True)}
            )
            flat = {name: tf.identity(vector, name) for name, vector in vectors.items()}
            # This adds 0, but only once all else has run. LiteRT.js does not say when a kernel fails.
            zeros = [tf.minimum(tf.cast(vector[:1] > 0, tf.int32), 0) for vector in flat.values()]
            echo = tf.add(given[names.TICKET], sum(zeros[1:], zeros[0]), names.ECHO)

    def ports(tensors: Tensors) -> tuple[Port, ...]:
        return tuple(
            Port(name, each.name, each.dtype.name, tuple(each.shape)) for name, each in tensors.items()
        )

    inputs, outputs = ports(given), ports({**flat, names.ECHO: echo})
    whole = graph.as_graph_def()
    needed = bodies.from_graph(whole.node, [port.tensor for port in (*inputs, *outputs)], {})
    pruned = GraphDef(node=needed.nodes.values(), library=whole.library, versions=whole.versions)
    return Graph(pruned.SerializeToString(deterministic=True), inputs, outputs)
