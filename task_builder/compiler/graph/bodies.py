"""A graph or a function as a flat list of nodes, edited as protobufs because that is quick.

Tensors are always named "node:index" here. Neither a model nor a device's work holds state, so control edges
only ever lead to assertions: they are left out.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import tensorflow as tf

from task_builder.compiler.graph.internals import FunctionDef, GraphDef, NodeDef, op_definition
from task_builder.compiler.graph.nodes import CALLS, Library, Mark, needed_nodes, outputs_of, tensor_name

SHAPES = "_output_shapes"
# Comes between a call's name and those of the nodes inlined for it. A plain slash could repeat a name.
CALL_SEPARATOR = "/./"
_MAX_CALL_DEPTH = 100

Outputs = list[tf.Tensor] | None  # A tensor for each of an op's outputs, or None to leave the op alone.
Rule = Callable[[tf.Operation], Outputs]


class TooLargeError(Exception):
    """Inlining would pass its limit, or never end."""


@dataclasses.dataclass(frozen=True)
class Body:
    nodes: dict[str, NodeDef]  # Each comes after its inputs.
    results: tuple[str, ...]
    arguments: tuple[NodeDef, ...] = ()  # A function's, as Placeholders. Those in use are among the nodes.

    def reconnected(self, nodes: Mapping[str, NodeDef], aliases: Mapping[str, str]) -> "Body":
        """Returns the same function over other nodes. It edits them, so this body is not to be used again."""
        return dataclasses.replace(_connect(nodes, self.results, aliases), arguments=self.arguments)

    def bypassing(self, ops: Collection[str]) -> "Body":
        """The same, less the nodes of these ops, each of which gives back its inputs."""
        skipped = (node for node in self.nodes.values() if node.op in ops)
        return self.reconnected(
            self.nodes,
            {f"{node.name}:{i}": tensor for node in skipped for i, tensor in enumerate(node.input)},
        )


def from_graph(
    nodes: Iterable[NodeDef], results: Sequence[str], library: Library, most_ops: float = math.inf
) -> Body:
    """Returns what the results need, with function calls inlined."""
    inliner = _Inliner(library, most_ops)
    for node in nodes:
        inliner.add(node, node.name, [tensor_name(name) for name in node.input if name[0] != "^"])
    return _connect(inliner.nodes, [tensor_name(name) for name in results], inliner.aliases)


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
        for _ in range(len(aliases) + 1):
            if tensor not in aliases:
                return tensor
            tensor = aliases[tensor]
        raise ValueError("its graph has a cycle")

    def resolved_inputs(name: str) -> Sequence[str]:
        nodes[name].input[:] = [resolve(tensor) for tensor in nodes[name].input]
        return nodes[name].input

    results = tuple(map(resolve, results))
    return Body({name: nodes[name] for name in needed_nodes(results, resolved_inputs)}, results)


def to_graph(nodes: Mapping[str, NodeDef]) -> tf.Graph:
    """Imports nodes, which infers their shapes."""
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(GraphDef(node=nodes.values(), versions=graph.graph_def_versions), name="")
    return graph


def with_rules(body: Body, rules: Mapping[str, Rule]) -> Body:
    """Replaces each op by what the rule for its type makes of it. The new ops go through the rules too."""
    if not any(node.op in rules for node in body.nodes.values()):
        return body
    nodes, aliases = dict(body.nodes), {}
    with to_graph(nodes).as_default() as graph:
        pending = [graph.get_operation_by_name(name) for name in nodes]
        while pending:
            for op in pending:
                if op.type not in rules:
                    continue
                with graph.name_scope(f"{op.name}.rewritten/"):
                    outputs = rules[op.type](op)
                if outputs is not None:
                    aliases.update({old.name: new.name for old, new in zip(op.outputs, outputs, strict=True)})
            pending = graph.get_operations()[len(nodes) :]
            for op in pending:
                nodes[op.name] = node = op.node_def
                node.input[:] = [tensor_name(name) for name in node.input]
    return body.reconnected(nodes, aliases)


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
        for index, (output, dtype) in enumerate(outputs_of(node)):
            references[f"{node.name}:{index}"], types[f"{node.name}:{index}"] = f"{node.name}:{output}", dtype
        function.node_def.append(node)
        function.node_def[-1].input[:] = [references[tensor] for tensor in node.input]
        function.signature.is_stateful |= op_definition(node.op).is_stateful
    for index, tensor in enumerate(body.results):
        function.signature.output_arg.add(name=f"device_result_{index}", type=types[tensor])
        function.ret[f"device_result_{index}"] = references[tensor]
    return function


class _Inliner:
    def __init__(self, library: Library, most_ops: float = math.inf) -> None:
        self._library, self._room = library, most_ops
        self.nodes: dict[str, NodeDef] = {}
        self.aliases: dict[str, str] = {}

    def add(self, node: NodeDef, name: str, inputs: Sequence[str]) -> None:
        self._room -= 1
        if self._room < 0 or name.count(CALL_SEPARATOR) > _MAX_CALL_DEPTH:
            raise TooLargeError
        if callee := self._callee(node):
            results = self.expand(callee, f"{name}{CALL_SEPARATOR}", inputs)
            self.aliases.update({f"{name}:{index}": tensor for index, tensor in enumerate(results)})
            return
        self.nodes[name] = copy = NodeDef(name=name, op=node.op, input=inputs)
        for key, value in node.attr.items():
            # The rest place nodes or name their gradients. No other mark may come in with a user's model.
            if key == SHAPES or not key.startswith("_") or Mark.LOOKED_UP.is_attribute(key, value):
                copy.attr[key].CopyFrom(value)

    def expand(self, function: FunctionDef, scope: str, inputs: Sequence[str]) -> list[str]:
        """Adds a function's nodes, and returns its results."""
        tensors = dict(zip((argument.name for argument in function.signature.input_arg), inputs, strict=True))
        for node in function.node_def:
            if callee := self._library.get(node.op):
                outputs = [f"{argument.name}:0" for argument in callee.signature.output_arg]
            else:
                outputs = [output for output, _ in outputs_of(node)]
            for index, output in enumerate(outputs):
                tensors[f"{node.name}:{output}"] = f"{scope}{node.name}:{index}"
        for node in function.node_def:
            self.add(node, scope + node.name, [tensors[name] for name in node.input if name[0] != "^"])
        return [tensors[function.ret[argument.name]] for argument in function.signature.output_arg]

    def _callee(self, node: NodeDef) -> FunctionDef | None:
        return self._library.get(node.attr["f"].func.name if node.op in CALLS else node.op)
