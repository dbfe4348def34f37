"""A growing set of TensorFlow nodes, from which graphs are cut."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from task_builder.compiler.graph.internals import GraphDef, NodeDef
from task_builder.compiler.graph.nodes import (
    library_of,
    make_node,
    needed_nodes,
    node_name,
    placeholder,
    reachable_functions,
    tensor_name,
)
from task_builder.runtime.round.graphs import Graph, Port, Role


class NodePool:
    def __init__(self) -> None:
        self.nodes: dict[str, Any] = {}
        self.library: dict[str, Any] = {}

    def put(self, node: NodeDef) -> str:
        """Adds a node, with a number after its name if that is taken, and returns its first output."""
        name, attempts = node.name, 0
        while node.name in self.nodes:
            attempts += 1
            node.name = f"{name}_{attempts}"
        self.nodes[node.name] = node
        return f"{node.name}:0"

    def add(self, name: str, op: str, inputs: Sequence[str] = (), **attributes: Any) -> str:
        return self.put(make_node(name, op, inputs, **attributes))

    def placeholder(
        self, name: str, dtype: str, shape: Sequence[int | None], role: Role = Role.OTHER
    ) -> Port:
        tensor = self.put(placeholder(name, dtype, shape))
        return Port(node_name(tensor), tensor, dtype, tuple(shape), role)

    def splice(
        self, graph_def: bytes, scope: str, feeds: Mapping[str, str], fetches: Iterable[str]
    ) -> list[str]:
        """Copies a canonical graph in under `scope`, with its `feeds` wired to tensors of this pool."""
        graph = GraphDef.FromString(graph_def)
        fed = {node_name(name): tensor for name, tensor in feeds.items()}

        def renamed(reference: str) -> str:
            name = node_name(reference)
            if reference.startswith("^"):
                return f"^{node_name(fed[name])}" if name in fed else f"^{scope}{name}"
            return fed[name] if name in fed else tensor_name(scope + reference)

        for node in graph.node:
            if node.name not in fed:
                node.name = scope + node.name
                node.input[:] = [renamed(reference) for reference in node.input]
                self.nodes[node.name] = node
        self.library |= library_of(graph)
        return [renamed(fetch) for fetch in fetches]

    def node(self, tensor: str) -> Any:
        return self.nodes[node_name(tensor)]

    def source(self, tensor: str) -> str:
        """Looks through Identity nodes."""
        while (node := self.node(tensor)).op == "Identity":
            tensor = node.input[0]
        return tensor

    def ancestors(self, tensors: Iterable[str], stop_at: Iterable[str] = ()) -> list[str]:
        """The nodes that the tensors need, each after its inputs. It does not look behind `stop_at`."""
        leaves = {node_name(tensor) for tensor in stop_at}
        # Last input first. The order numbers the random ops, and so decides what a seed gives.
        return needed_nodes(
            [*tensors][::-1], lambda name: () if name in leaves else self.nodes[name].input[::-1]
        )

    def cut(self, inputs: Sequence[Port], outputs: Sequence[Port]) -> Graph:
        """The graph that computes `outputs`, and takes those of `inputs` that it needs."""
        ports = {node_name(port.tensor): port for port in inputs}
        needed = dict.fromkeys(self.ancestors((port.tensor for port in outputs), ports))
        used = {name: port for name, port in ports.items() if name in needed}
        nodes = [placeholder(n, used[n].dtype, used[n].shape) if n in used else self.nodes[n] for n in needed]
        if unfed := [node.name for node in nodes if node.op == "Placeholder" and node.name not in ports]:
            raise ValueError(f"it needs {', '.join(unfed)}, which that step of a round does not have")
        return Graph(self.graph_def(nodes), tuple(used.values()), tuple(outputs))

    def graph_def(self, nodes: Sequence[Any]) -> bytes:
        functions = reachable_functions(nodes, self.library)
        graph = GraphDef(node=nodes, library={"function": [functions[name] for name in sorted(functions)]})
        graph.versions.producer = tf.version.GRAPH_DEF_VERSION
        return graph.SerializeToString(deterministic=True)


def shaped_port(node: NodeDef, name: str, role: Role = Role.OTHER) -> Port:
    """For an EnsureShape node."""
    shape = tuple(None if dim.size < 0 else dim.size for dim in node.attr["shape"].shape.dim)
    return Port(name, f"{node.name}:0", tf.as_dtype(node.attr["T"].type).name, shape, role)


def released_ports(tensors: Iterable[str]) -> tuple[Port, ...]:
    """For Round.released. With the role of state, they come out of the runtime's own round."""
    return tuple(
        Port(f"released/{i}", tensor_name(each), "float32", (), Role.STATE) for i, each in enumerate(tensors)
    )


def pool_of(graph: Graph) -> NodePool:
    pool = NodePool()
    pool.splice(graph.graph_def, "", {}, [])
    return pool
