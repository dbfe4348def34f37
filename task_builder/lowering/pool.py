"""A growing set of TensorFlow nodes, from which graphs are cut.

It works on the protos alone: building a tf.Graph would make a Python object for every op and tensor.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from task_builder.lowering.canonical import GraphDef, called_functions
from task_builder.runtime.graphs import Graph, Port

NodeDef = tf.compat.v1.NodeDef


def node_of(reference: str) -> str:
    """The node behind "name", "name:1" or "^name"."""
    return reference.lstrip("^").partition(":")[0]


def _tensor(reference: str) -> str:
    return reference if ":" in reference else f"{reference}:0"


def _attribute(value: Any) -> Any:
    attribute = tf.compat.v1.AttrValue()
    if isinstance(value, tf.DType):
        attribute.type = value.as_datatype_enum
    elif isinstance(value, tf.TensorShape):
        attribute.shape.CopyFrom(value.as_proto())
    elif isinstance(value, str):
        attribute.s = value.encode()
    elif isinstance(value, list):
        attribute.list.type.extend(dtype.as_datatype_enum for dtype in value)
    else:
        attribute.tensor.CopyFrom(value)
    return attribute


class NodePool:
    def __init__(self) -> None:
        self.nodes: dict[str, Any] = {}
        self._functions: dict[str, Any] = {}

    def add(self, name: str, op: str, inputs: Sequence[str] = (), **attributes: Any) -> str:
        """Adds a node, with a number after its name if that is taken, and returns its first output."""
        unique, attempts = name, 0
        while unique in self.nodes:
            attempts += 1
            unique = f"{name}_{attempts}"
        values = {key: _attribute(value) for key, value in attributes.items()}
        self.nodes[unique] = NodeDef(name=unique, op=op, input=inputs, attr=values)
        return f"{unique}:0"

    def constant(self, name: str, tensor_proto: Any) -> str:
        return self.add(name, "Const", dtype=tf.as_dtype(tensor_proto.dtype), value=tensor_proto)

    def placeholder(self, name: str, dtype: str, shape: Sequence[int | None]) -> Port:
        tensor = self.add(name, "Placeholder", dtype=tf.as_dtype(dtype), shape=tf.TensorShape(shape))
        return Port(node_of(tensor), tensor, dtype, tuple(shape))

    def splice(
        self, graph_def: bytes, scope: str, feeds: Mapping[str, str], fetches: Iterable[str]
    ) -> list[str]:
        """Copies a canonical graph in under `scope`, with its `feeds` wired to tensors of this pool."""
        graph = GraphDef.FromString(graph_def)
        fed = {node_of(placeholder): tensor for placeholder, tensor in feeds.items()}

        def renamed(reference: str) -> str:
            name = node_of(reference)
            if reference.startswith("^"):
                return f"^{node_of(fed[name])}" if name in fed else f"^{scope}{name}"
            return fed[name] if name in fed else _tensor(scope + reference)

        for node in graph.node:
            if node.name not in fed:
                node.name = scope + node.name
                node.input[:] = [renamed(reference) for reference in node.input]
                self.nodes[node.name] = node
        self._functions.update((function.signature.name, function) for function in graph.library.function)
        return [renamed(fetch) for fetch in fetches]

    def node(self, tensor: str) -> Any:
        return self.nodes[node_of(tensor)]

    def source(self, tensor: str) -> str:
        """Looks through Identity nodes."""
        while (node := self.node(tensor)).op == "Identity":
            tensor = node.input[0]
        return tensor

    def ancestors(self, tensors: Iterable[str], stop_at: Iterable[str] = ()) -> list[str]:
        """The nodes that the tensors need, each after its inputs. It does not look behind `stop_at`."""
        leaves = {node_of(tensor) for tensor in stop_at}
        ordered: dict[str, None] = {}
        entered = set()
        pending = [(node_of(tensor), False) for tensor in tensors]
        while pending:
            name, inputs_done = pending.pop()
            if inputs_done:
                ordered[name] = None
            elif name not in entered:
                entered.add(name)
                pending.append((name, True))
                if name not in leaves:
                    pending.extend((node_of(reference), False) for reference in self.nodes[name].input)
        return list(ordered)

    def functions_called(self, nodes: Iterable[Any]) -> dict[str, Any]:
        """The functions that the nodes call, however deep."""
        found: dict[str, Any] = {}
        pending = list(nodes)
        while pending:
            node = pending.pop()
            for name in (node.op, *(call.name for call in called_functions(node))):
                if name in self._functions and name not in found:
                    found[name] = self._functions[name]
                    pending.extend(found[name].node_def)
        return found

    def cut(self, inputs: Sequence[Port], outputs: Sequence[Port]) -> Graph:
        """The graph that computes `outputs`, and takes those of `inputs` that it needs."""
        ports = {node_of(port.tensor): port for port in inputs}
        names = self.ancestors((port.tensor for port in outputs), ports)
        feeds = NodePool()
        for name in ports.keys() & names:
            feeds.placeholder(name, ports[name].dtype, ports[name].shape)
        nodes = [feeds.nodes[name] if name in ports else self.nodes[name] for name in names]
        if unfed := [node.name for node in nodes if node.op == "Placeholder" and node.name not in ports]:
            raise ValueError(f"it needs {', '.join(unfed)}, which that step of a round does not have")
        used = tuple(port for name, port in ports.items() if name in feeds.nodes)
        return Graph(self.graph_def(nodes), used, tuple(outputs))

    def graph_def(self, nodes: Sequence[Any]) -> bytes:
        functions = self.functions_called(nodes)
        graph = GraphDef(node=nodes, library={"function": [functions[name] for name in sorted(functions)]})
        graph.versions.producer = tf.version.GRAPH_DEF_VERSION
        return graph.SerializeToString(deterministic=True)
