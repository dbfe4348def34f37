"""A round whose draws of noise are all zero. It still samples, clips, and rounds as it would after the noise."""

import dataclasses

import tensorflow as tf

from task_builder.compiler.graph.internals import GraphDef
from task_builder.compiler.graph.nodes import node_name
from task_builder.runtime.round import graphs


def without_noise(round_: graphs.Round) -> graphs.Round | None:
    """None if it takes no draws: the task adds no noise, or its bundle is of format 1 and draws its own."""
    steps = round_.steps and dataclasses.replace(round_.steps, step=_silenced(round_.steps.step))
    quiet = dataclasses.replace(round_, result=_silenced(round_.result), steps=steps)
    return None if quiet == round_ else quiet


def _silenced(graph: graphs.Graph) -> graphs.Graph:
    if not (draws := graphs.with_role(graph.inputs, graphs.Role.NOISE)):
        return graph
    graph_def = GraphDef.FromString(graph.graph_def)
    nodes = {node.name: node for node in graph_def.node}
    for port in draws:
        node = nodes[node_name(port.tensor)]
        node.op = "Const"
        node.attr.pop("shape", None)
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(0, port.dtype, port.fixed_shape))
    inputs = tuple(port for port in graph.inputs if port not in draws)
    return graphs.Graph(graph_def.SerializeToString(), inputs, graph.outputs)
