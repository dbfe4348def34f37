"""The parts that both server forms are made of."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf
from google.protobuf import any_pb2

from task_builder.compiler.graph.internals import GraphDef
from task_builder.compiler.graph.nodes import constant, make_node, node_name
from task_builder.compiler.graph.pool import NodePool
from task_builder.proto import plan_pb2
from task_builder.runtime.round import graphs
from task_builder.runtime.round.graphs import Graph, Port, Role, Round, with_role
from task_builder.targets.odp.limits import stored_metric_name


def tensor_spec(name: str, dtype: str = "string", shape: Sequence[int | None] = ()) -> plan_pb2.TensorSpec:
    dimensions = [plan_pb2.TensorSpec.Shape.Dimension(size=size) for size in shape]
    return plan_pb2.TensorSpec(
        name=name, dtype=tf.as_dtype(dtype).as_datatype_enum, shape=plan_pb2.TensorSpec.Shape(dim=dimensions)
    )


def full_metric_name(port: Port) -> str:
    """Such as server/eval/loss."""
    return f"server/{port.name.removeprefix(graphs.METRIC)}"


def metric_name(port: Port) -> str:
    """The name under which ODP's server stores the metric."""
    return stored_metric_name(full_metric_name(port))


def with_constant_state(round_: Round, state: Mapping[str, np.ndarray]) -> Round:
    """For a round that changes no state. It then restores only the model's weights."""

    def frozen(graph: Graph) -> Graph:
        fixed = {node_name(port.tensor): port for port in with_role(graph.inputs, Role.STATE, Role.SECRET)}
        graph_def = GraphDef.FromString(graph.graph_def)
        for node in graph_def.node:
            if port := fixed.get(node.name):
                node.CopyFrom(constant(node.name, state[port.name], port.dtype))
        for port in with_role(graph.inputs, Role.SECRET):
            _vary_with(graph_def, node_name(port.tensor), with_role(graph.inputs, Role.WEIGHTS)[0].tensor)
        names = {port.name for port in fixed.values()}
        inputs, outputs = (
            tuple(port for port in ports if port.name not in names) for ports in (graph.inputs, graph.outputs)
        )
        return Graph(graph_def.SerializeToString(deterministic=True), inputs, outputs)

    return dataclasses.replace(round_, prepare=frozen(round_.prepare), result=frozen(round_.result))


def _vary_with(graph_def: GraphDef, secret: str, weight: str) -> None:
    """The count of rounds stands still too, so a hash of the model keeps two checkpoints' noise apart."""
    (own,) = (node for node in graph_def.node if node.name == secret)
    own.name = f"{secret}/own"
    shape, method, row, digest, word = (f"{secret}/{n}" for n in ("shape", "method", "row", "digest", "word"))
    graph_def.node.extend(
        [
            constant(shape, [1, -1], tf.int32),
            constant(method, "farmhash64", tf.string),
            make_node(row, "Reshape", [weight, shape], T=tf.float32, Tshape=tf.int32),
            make_node(digest, "Fingerprint", [row, method], T=tf.float32),
            make_node(word, "Bitcast", [digest], T=tf.uint8, type=tf.int64),
            make_node(secret, "BitwiseXor", [own.name, word], T=tf.int64),
        ]
    )


class ServerGraph(NodePool):
    """Tensors are passed about as mappings from port names to tensors of this graph."""

    def path_input(self, name: str) -> str:
        return self.placeholder(name, "string", ()).tensor

    def _strings(self, name: str, values: Sequence[str]) -> str:
        return self.put(constant(name, values, tf.string))

    def restore(self, path: str, ports: Sequence[Port]) -> dict[str, str]:
        scope = f"{node_name(path)}/restore"
        names = self._strings(f"{scope}/names", [port.name for port in ports])
        slices = self._strings(f"{scope}/slices", [""] * len(ports))
        node = node_name(self.add(scope, "RestoreV2", [path, names, slices], dtypes=_dtypes(ports)))
        return {port.name: f"{node}:{index}" for index, port in enumerate(ports)}

    def save(self, path: str, ports: Sequence[Port], values: Mapping[str, str]) -> str:
        scope = f"{node_name(path)}/save"
        names = self._strings(f"{scope}/names", [port.name for port in ports])
        slices = self._strings(f"{scope}/slices", [""] * len(ports))
        data = [values[port.name] for port in ports]
        return self.add(scope, "SaveSlices", [path, names, slices, *data], T=_dtypes(ports))

    def call(self, graph: Graph, scope: str, values: Mapping[str, str]) -> dict[str, str]:
        feeds = {port.tensor: values[port.name] for port in graph.inputs}
        outputs = self.splice(graph.graph_def, f"{scope}/", feeds, [port.tensor for port in graph.outputs])
        return dict(zip((port.name for port in graph.outputs), outputs, strict=True))

    def group(self, name: str, tensors: Iterable[str]) -> str:
        """Returns the name of a node that runs them all."""
        return node_name(self.add(name, "NoOp", [f"^{node_name(tensor)}" for tensor in tensors]))

    def pack(self) -> any_pb2.Any:
        graph_def = self.graph_def(list(self.nodes.values()))
        return any_pb2.Any(type_url="type.googleapis.com/tensorflow.GraphDef", value=graph_def)


def _dtypes(ports: Iterable[Port]) -> list[tf.DType]:
    return [tf.as_dtype(port.dtype) for port in ports]
