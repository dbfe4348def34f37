"""A graph or a function as a flat list of nodes, edited as protobufs because that is quick.

Tensors are always named "node:index" here. A device's work holds no state, so control edges only ever lead
to assertions, which TFLite drops: they are left out.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from task_builder.device.internals import FunctionDef, GraphDef, NodeDef, op_definition

Library = Mapping[str, FunctionDef]

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
SHAPES = "_output_shapes"
# Comes between a call's name and those of the nodes inlined for it. A plain slash could repeat a name.
CALL_SEPARATOR = "/./"


@dataclasses.dataclass(frozen=True)
class Body:
    nodes: dict[str, NodeDef]  # Each comes after its inputs.
    results: tuple[str, ...]
    arguments: tuple[NodeDef, ...] = ()  # A function's, as Placeholders. Those in use are among the nodes.

    def reconnected(self, nodes: Mapping[str, NodeDef], aliases: Mapping[str, str]) -> "Body":
        """Returns the same function over other nodes. It edits them, so this body is not to be used again."""
        return dataclasses.replace(_connect(nodes, self.results, aliases), arguments=self.arguments)


def node_name(tensor: str) -> str:
    return tensor.rpartition(":")[0]


def tensor_name(reference: str) -> str:
    """Spells out the ":0" that a GraphDef may leave off."""
    return reference if ":" in reference else f"{reference}:0"


def from_graph(nodes: Iterable[NodeDef], target: str, library: Library) -> Body:
    """Returns what a target node needs, with function calls inlined."""
    inliner = _Inliner(library)
    for node in nodes:
        inliner.add(node, node.name, [tensor_name(name) for name in node.input if name[0] != "^"])
    return _connect(inliner.nodes, [f"{target}:0"], inliner.aliases)


def from_function(function: FunctionDef, library: Library) -> Body:
    """Returns what a function's results need, with function calls inlined."""
    arguments = []
    for index, argument in enumerate(function.signature.input_arg):
        placeholder = NodeDef(name=argument.name, op="Placeholder")
        placeholder.attr["dtype"].type = argument.type
        if index in function.arg_attr and SHAPES in function.arg_attr[index].attr:
            placeholder.attr["shape"].shape.CopyFrom(function.arg_attr[index].attr[SHAPES].list.shape[0])
        else:
            placeholder.attr["shape"].shape.unknown_rank = True
        arguments.append(placeholder)
    inliner = _Inliner(library)
    inliner.nodes.update({node.name: node for node in arguments})
    results = inliner.expand(function, "", [f"{node.name}:0" for node in arguments])
    return dataclasses.replace(_connect(inliner.nodes, results, inliner.aliases), arguments=tuple(arguments))


def _connect(nodes: Mapping[str, NodeDef], results: Sequence[str], aliases: Mapping[str, str]) -> Body:
    """Points each use of an aliased tensor at what it stands for, and keeps only what the results need."""

    def resolve(tensor: str) -> str:
        while tensor in aliases:
            tensor = aliases[tensor]
        return tensor

    results = tuple(map(resolve, results))
    kept: dict[str, NodeDef] = {}
    entered = set()
    pending = [node_name(tensor) for tensor in reversed(results)]
    while pending:  # Depth first, but without recursion: a deep model would pass Python's limit.
        node = nodes[pending[-1]]
        if node.name in entered:
            kept.setdefault(pending.pop(), node)
        else:
            entered.add(node.name)
            node.input[:] = [resolve(tensor) for tensor in node.input]
            pending += [node_name(tensor) for tensor in reversed(node.input)]
    return Body(kept, results)


def to_graph(nodes: Mapping[str, NodeDef]) -> tf.Graph:
    """Imports nodes, which infers their shapes."""
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(GraphDef(node=nodes.values(), versions=graph.graph_def_versions), name="")
    return graph


def to_function(body: Body) -> FunctionDef:
    """Returns a function with no name yet."""
    function = FunctionDef()
    references, types = {}, {}
    for index, node in enumerate(body.arguments):
        references[f"{node.name}:0"], types[f"{node.name}:0"] = node.name, node.attr["dtype"].type
        function.signature.input_arg.add(name=node.name, type=node.attr["dtype"].type)
        function.arg_attr[index].attr[SHAPES].list.shape.append(node.attr["shape"].shape)
    for node in body.nodes.values():
        if f"{node.name}:0" in references:
            continue
        for index, (output, dtype) in enumerate(_outputs(node)):
            references[f"{node.name}:{index}"], types[f"{node.name}:{index}"] = f"{node.name}:{output}", dtype
        function.node_def.append(node)
        function.node_def[-1].input[:] = [references[tensor] for tensor in node.input]
        function.signature.is_stateful |= op_definition(node.op).is_stateful
    for index, tensor in enumerate(body.results):
        function.signature.output_arg.add(name=f"device_result_{index}", type=types[tensor])
        function.ret[f"device_result_{index}"] = references[tensor]
    return function


class _Inliner:
    def __init__(self, library: Library) -> None:
        self._library = library
        self.nodes: dict[str, NodeDef] = {}
        self.aliases: dict[str, str] = {}

    def add(self, node: NodeDef, name: str, inputs: Sequence[str]) -> None:
        if callee := self._callee(node):
            results = self.expand(callee, f"{name}{CALL_SEPARATOR}", inputs)
            self.aliases.update({f"{name}:{index}": tensor for index, tensor in enumerate(results)})
            return
        self.nodes[name] = copy = NodeDef(name=name, op=node.op, input=inputs)
        for key in node.attr:
            if key == SHAPES or not key.startswith("_"):  # The rest place nodes, or name their gradients.
                copy.attr[key].CopyFrom(node.attr[key])

    def expand(self, function: FunctionDef, scope: str, inputs: Sequence[str]) -> list[str]:
        """Adds a function's nodes, and returns its results."""
        tensors = dict(zip((argument.name for argument in function.signature.input_arg), inputs, strict=True))
        for node in function.node_def:
            if callee := self._library.get(node.op):
                outputs = [f"{argument.name}:0" for argument in callee.signature.output_arg]
            else:
                outputs = [output for output, _ in _outputs(node)]
            for index, output in enumerate(outputs):
                tensors[f"{node.name}:{output}"] = f"{scope}{node.name}:{index}"
        for node in function.node_def:
            self.add(node, scope + node.name, [tensors[name] for name in node.input if name[0] != "^"])
        return [tensors[function.ret[argument.name]] for argument in function.signature.output_arg]

    def _callee(self, node: NodeDef) -> FunctionDef | None:
        return self._library.get(node.attr["f"].func.name if node.op in _CALLS else node.op)


def _outputs(node: NodeDef) -> Iterator[tuple[str, int]]:
    """Yields each output's name inside a function, such as "values:1", and its type."""
    definition = op_definition(node.op)

    def attribute(name: str) -> Any:
        if name in node.attr:
            return node.attr[name]
        return next(attr.default_value for attr in definition.attr if attr.name == name)

    for output in definition.output_arg:
        if output.type_list_attr:
            types = list(attribute(output.type_list_attr).list.type)
        else:
            count = attribute(output.number_attr).i if output.number_attr else 1
            types = [output.type or attribute(output.type_attr).type] * count
        yield from ((f"{output.name}:{index}", dtype) for index, dtype in enumerate(types))
