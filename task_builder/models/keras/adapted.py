"""Finds the constants that adapt() may have taken from data. Every participant gets them, and no ε covers them.

Values that were given to a layer count too: a file does not say where they came from.
"""

import posixpath
from collections.abc import Iterator, Sequence

import tensorflow as tf

from task_builder.compiler.graph.internals import all_layers
from task_builder.compiler.graph.nodes import node_name
from task_builder.compiler.graph.pure_graph import PureGraph
from task_builder.models.vocabularies import lookup_layers
from task_builder.runtime.round.seeding import all_nodes
from task_builder.spec.task import ModelSettings
from task_builder.support.diagnostics import InputError, first_few

_MOMENTS, _BINS = "mean and variance", "bin boundaries"


def parts_of_layers(model: tf.keras.Model) -> tuple[str, ...]:
    kinds = {tf.keras.layers.Normalization: _MOMENTS, tf.keras.layers.Discretization: _BINS}
    parts = [("vocabulary", layer) for layer in lookup_layers(model)]
    parts += [
        (part, each) for each in all_layers(model) for kind, part in kinds.items() if isinstance(each, kind)
    ]
    return tuple(f"the {part} of the layer {layer.name!r}" for part, layer in parts)


def parts_of_graph(graph: PureGraph) -> tuple[str, ...]:
    """For layers that only their ops show, as in a FunctionalModel. A table among those is refused earlier."""
    named = ((part, posixpath.basename(posixpath.dirname(op)) or op) for part, op in _adapted_ops(graph))
    return tuple(dict.fromkeys(f"the {part} of the layer {layer!r}" for part, layer in named))


def _adapted_ops(graph: PureGraph) -> Iterator[tuple[str, str]]:
    yield from ((_BINS, node.name) for node in all_nodes(graph.graph_def) if node.op == "Bucketize")
    # Normalization scales by maximum(sqrt(variance), epsilon), and its variance does not come from the batch.
    nodes = {node.name: node for node in graph.graph_def.node}
    for node in nodes.values():
        if node.op == "Maximum" and (root := nodes[node_name(node.input[0])]).op == "Sqrt":
            variance = nodes[node_name(root.input[0])]
            while variance.op in ("Cast", "Reshape"):
                variance = nodes[node_name(variance.input[0])]
            if variance.op in ("Const", "Placeholder"):
                yield _MOMENTS, node.name


def require_public(parts: Sequence[str], settings: ModelSettings) -> None:
    if not parts or settings.adapted_to_public_data:
        return
    raise InputError.of(
        f"the model holds values that may come from private data, as after adapt(): {first_few(parts)}. "
        "Every participant could read them, and ε would not cover them",
        "if they come from public data, or from no data, add model { adapted_to_public_data: true } to the "
        "spec; if not, adapt those layers to public data first",
        field="model.adapted_to_public_data",
    )
