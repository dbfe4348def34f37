"""The model that `export` writes, cut so that a device can run it with the weights of any round."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping

import numpy as np

from task_builder.compiler.graph import bodies
from task_builder.compiler.graph.internals import GraphDef
from task_builder.compiler.graph.nodes import constant, library_of
from task_builder.compiler.graph.pool import NodePool
from task_builder.compiler.litert.cutting import given_by_host, port_of
from task_builder.compiler.litert.rewrite import prepare
from task_builder.models import saving
from task_builder.models.losses.known import LOSSES, Label
from task_builder.models.metrics.outputs import MisfitError, Outputs
from task_builder.models.model import Model
from task_builder.models.scoring import Output
from task_builder.runtime.data_settings import DataSettings
from task_builder.runtime.device import prediction as names
from task_builder.runtime.device.prediction import ModelOutput
from task_builder.runtime.round.graphs import Graph, Port
from task_builder.runtime.round.runner import Program


@dataclasses.dataclass(frozen=True)
class Inference:
    weights: tuple[Port, ...]  # The trainable ones. The frozen ones are constants now.
    batch: tuple[Port, ...]  # The schema's inputs, in order, and then what the host computes of them.
    graph: Graph  # From those to each output, for one example.
    output_names: tuple[str, ...]


def exported_graph(model: Model) -> Graph:
    """As TensorFlow runs it: it takes the trainable weights, the frozen ones and the inputs, in that order."""
    graph = GraphDef.FromString(model.source_files[saving.INFERENCE_FILE])
    results = graph.node.pop().input[: len(_output_names(model))]
    inputs = tuple(port_of(node) for node in graph.node if node.op == "Placeholder")
    outputs = tuple(Port(f"output_{i}", tensor, "float32", ()) for i, tensor in enumerate(results))
    return Graph(graph.SerializeToString(deterministic=True), inputs, outputs)


def cut_inference(model: Model, exported: Graph, shapes: Mapping[str, tuple[int, ...]]) -> Inference:
    """The graph that comes out is rewritten for LiteRT. `shapes` has that of each output, for one example."""
    graph, results = prepare(
        GraphDef.FromString(exported.graph_def),
        [port.tensor for port in exported.outputs],
        takes_a_batch=True,
    )
    trained, held = len(model.trainable), len(model.trainable) + len(model.non_trainable)
    body = bodies.from_graph(graph.node, results, {})
    body = given_by_host(body, {each.node: each.shape for each in model.lookups})
    pool = NodePool()
    pool.nodes, pool.library = dict(body.nodes), library_of(graph)
    for port, value in zip(exported.inputs[trained:held], model.non_trainable, strict=True):
        pool.nodes[port.name] = constant(port.name, value)
    weights, batch = exported.inputs[:trained], (*exported.inputs[held:], *map(port_of, body.arguments))
    outputs = [
        dataclasses.replace(port, tensor=tensor, shape=shapes[port.name])
        for port, tensor in zip(exported.outputs, body.results, strict=True)
    ]
    return Inference(weights, batch, pool.cut([*weights, *batch], outputs), _output_names(model))


def _output_names(model: Model) -> tuple[str, ...]:
    """Those that have no loss are among them."""
    return tuple(json.loads(model.source_files[saving.DESCRIPTION_FILE]).get("outputs", [""]))


def describe_outputs(model: Model, inference: Inference, data: DataSettings) -> tuple[ModelOutput, ...]:
    trained, found = {each.name: each for each in model.outputs}, []
    for name, port in zip(inference.output_names, inference.graph.outputs, strict=True):
        gives = _gives(trained[name]) if name in trained else names.VALUES
        class_names = data.of_label(name).class_names
        is_named = gives != names.VALUES and trained[name].class_count == len(class_names)
        found.append(
            ModelOutput(name, port.name, port.fixed_shape, tuple(class_names if is_named else ()), gives)
        )
    return tuple(found)


def _gives(output: Output) -> str:
    """Classes are read as the metrics read them."""
    kind = LOSSES.get(output.loss_name or "")
    if output.logits is None:
        return names.VALUES
    if kind and kind.label is Label.SYMBOLS:
        return names.LOGITS if output.logits else names.PROBABILITIES
    # A regression may end in a sigmoid too.
    is_regression = kind and kind.label in (Label.VALUES, Label.GROUP) and not kind.takes_probabilities
    try:
        view = Outputs(output)
    except MisfitError:
        return names.VALUES
    if is_regression or (output.last_op == "Sigmoid" and view.width > 1):
        return names.VALUES
    if view.width == 1:
        return names.LOGIT if output.logits else names.PROBABILITY
    if not view.one_class_per_row:
        return names.VALUES
    return names.LOGITS if output.logits else names.PROBABILITIES


def in_tensorflow(model: Model, exported: Graph, examples: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each output of the model as it starts, by its tensor's name."""
    values = [*model.trainable, *model.non_trainable, *(examples[each.name] for each in model.schema.inputs)]
    with contextlib.closing(Program(exported)) as program:
        return program.run({port.name: value for port, value in zip(exported.inputs, values, strict=True)})
