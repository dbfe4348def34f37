"""Turns a traced graph into a PureGraph: calls inlined, weights read from arguments, dead ops dropped."""

import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from task_builder.diagnostics import InputError, error
from task_builder.models import op_rules
from task_builder.models.pure_graph import PureGraph, op_definition, split_tensor_name

MAX_OPS = 500_000
_MAX_CALL_DEPTH = 100


def trace(
    function: Callable[..., Sequence[tf.Tensor]],
    specs: Sequence[tf.TensorSpec],
    variables: Sequence[tf.Variable] = (),
    root_scope: str = "",
) -> tuple[PureGraph, list[tf.TensorSpec]]:
    """Traces a function of tensors. The graph's arguments are the variables' values, then those tensors.

    Returns the graph and the specs of its results. Node names lose the prefix root_scope.
    """
    graph = tf.__internal__.FuncGraph("model")
    with graph.as_default():
        inputs = [tf.compat.v1.placeholder(spec.dtype, spec.shape, name="input") for spec in specs]
        results = [tf.identity(result) for result in function(*inputs)]
        handles = [graph.capture(variable.handle) for variable in variables]
    graph_def = graph.as_graph_def()
    arguments = {
        tensor.op.name: tf.TensorSpec(like.shape, like.dtype)
        for tensor, like in zip([*handles, *inputs], [*variables, *specs], strict=True)
    }
    constants = {
        inner.op.name: outer.numpy()
        for outer, inner in graph.captures
        if outer.dtype not in (tf.resource, tf.variant)
    }
    nodes = [
        constant(node.name, constants[node.name]) if node.name in constants else node
        for node in graph_def.node
    ]
    flat = flatten(nodes, graph_def.library, arguments, [result.name for result in results], root_scope)
    return flat, [tf.TensorSpec(result.shape, result.dtype) for result in results]


def constant(name: str, value: Any) -> NodeDef:
    node = NodeDef(name=name, op="Const")
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
    node.attr["dtype"].type = node.attr["value"].tensor.dtype
    return node


def flatten(
    nodes: Sequence[NodeDef],
    library: Any,
    arguments: Mapping[str, tf.TensorSpec],
    results: Sequence[str],
    root_scope: str = "",
) -> PureGraph:
    """Arguments are keyed by the name that the nodes know them by; results are tensor names."""
    functions = {function.signature.name: function for function in library.function}
    op_rules.refuse_impure_ops(nodes, functions)
    inliner = _Inliner(functions, root_scope)
    graph_def = tf.compat.v1.GraphDef()
    graph_def.versions.producer = tf.version.GRAPH_DEF_VERSION
    for index, (name, spec) in enumerate(arguments.items()):
        placeholder = graph_def.node.add(name=inliner.unique_name(f"argument_{index}"), op="Placeholder")
        placeholder.attr["dtype"].type = spec.dtype.as_datatype_enum
        placeholder.attr["shape"].shape.CopyFrom(spec.shape.as_proto())
        inliner.aliases[0, name, 0] = placeholder.name
    inliner.add([node for node in nodes if node.name not in arguments])
    outputs = [inliner.resolve((0, *split_tensor_name(name))) for name in results]
    graph_def.node.extend(inliner.nodes_needed_for(outputs))
    graph_def.node.add(name=inliner.unique_name("results"), op="IdentityN", input=outputs)
    graph_def.library.function.extend(op_rules.reachable_functions(graph_def.node, functions))
    for body in (graph_def.node, *(function.node_def for function in graph_def.library.function)):
        for node in body:
            _check_and_unseed(node)
    return PureGraph(graph_def)


def _check_and_unseed(node: NodeDef) -> None:
    if node.op in op_rules.WEIGHT_READS:
        raise InputError(
            error(
                f"the model reads a weight inside a loop or a condition (at {node.name!r})",
                "read it before, with tf.convert_to_tensor(weight), and use that tensor inside",
            )
        )
    if node.op in op_rules.RANDOM_DRAWS:
        # With a seed, every device would draw the same dropout mask in every round.
        node.attr["seed"].i = node.attr["seed2"].i = 0


# A tensor before inlining: the number of the call that it is in (0 outside any), its node, and its index.
_Reference = tuple[int, str, int]


class _Inliner:
    def __init__(self, functions: Mapping[str, Any], root_scope: str) -> None:
        self.aliases: dict[_Reference, _Reference | str] = {}
        self._functions = functions
        self._root_scope = re.compile(rf"^{re.escape(root_scope)}/(?=[A-Za-z0-9.])")
        self._names: dict[tuple[int, str], str] = {}
        self._nodes: dict[str, tuple[NodeDef, list[_Reference]]] = {}
        self._uses: dict[str, int] = {}
        self._calls = 0

    def unique_name(self, name: str) -> str:
        unique = name = self._root_scope.sub("", name)
        while unique in self._uses:
            self._uses[name] += 1
            unique = f"{name}_{self._uses[name]}"
        self._uses[unique] = 0
        return unique

    def add(self, nodes: Iterable[NodeDef], call: int = 0, scope: str = "", depth: int = 0) -> None:
        by_name = {node.name: node for node in nodes}
        if depth > _MAX_CALL_DEPTH or len(self._nodes) + len(self.aliases) + self._calls > MAX_OPS:
            raise InputError(
                error(f"the model has more than {MAX_OPS:,} ops, or calls itself", "use a smaller model")
            )
        for node in by_name.values():
            # Control inputs order side effects and assertions, and neither is kept.
            inputs = [(call, *_locate(name, by_name)) for name in node.input if not name.startswith("^")]
            if node.op in ("Identity", "ReadVariableOp"):
                self.aliases[call, node.name, 0] = inputs[0]
            elif node.op in op_rules.CALLS or node.op in self._functions:
                self._inline(node, inputs, call, posixpath.join(scope, posixpath.dirname(node.name)), depth)
            else:
                name = self._names[call, node.name] = self.unique_name(posixpath.join(scope, node.name))
                self._nodes[name] = (node, inputs)

    def _inline(self, node: NodeDef, inputs: list[_Reference], caller: int, scope: str, depth: int) -> None:
        function = self._functions[node.attr["f"].func.name if node.op in op_rules.CALLS else node.op]
        self._calls += 1
        call = self._calls
        for argument, value in zip(function.signature.input_arg, inputs, strict=True):
            self.aliases[call, argument.name, 0] = value
        by_name = {inner.name: inner for inner in function.node_def}
        for index, result in enumerate(function.signature.output_arg):
            self.aliases[caller, node.name, index] = (call, *_locate(function.ret[result.name], by_name))
        self.add(function.node_def, call, scope, depth + 1)

    def resolve(self, reference: _Reference) -> str:
        for _ in range(len(self.aliases) + 1):
            target = self.aliases.get(reference)
            if target is None:
                call, node, index = reference
                return f"{self._names[call, node]}:{index}"
            if isinstance(target, str):
                return target
            reference = target
        raise ValueError("its graph has a cycle")

    def nodes_needed_for(self, tensors: Sequence[str]) -> list[NodeDef]:
        """Returns them in the order of their dependencies. A loop, since an unrolled RNN is too deep to recurse."""
        ordered: list[NodeDef] = []
        seen: set[str] = set()
        stack: list[str | list[NodeDef]] = list(reversed(tensors))
        while stack:
            item = stack.pop()
            if isinstance(item, list):
                ordered += item
                continue
            name, _ = split_tensor_name(item)
            if name in self._nodes and name not in seen:
                seen.add(name)
                source, references = self._nodes[name]
                inputs = [self.resolve(reference) for reference in references]
                stack += [self._copy(source, name, inputs), *reversed(inputs)]
        return ordered

    def _copy(self, source: NodeDef, name: str, inputs: list[str]) -> list[NodeDef]:
        if source.op == "Placeholder":
            raise InputError(
                error(
                    f"the model reads {name!r}, which is neither one of its inputs nor one of its weights",
                    "make each variable an attribute of a layer, so that it is in model.weights",
                )
            )
        # Private attributes hold devices, colocation and shapes of the graph that the node came from.
        attributes = {key: value for key, value in source.attr.items() if not key.startswith("_")}
        node = NodeDef(name=name, op=source.op, input=inputs, attr=attributes)
        if node.op != "ResourceGather":
            return [node]
        axis = constant(self.unique_name(f"{name}/axis"), source.attr["batch_dims"].i)
        gather = NodeDef(name=name, op="GatherV2", input=[*inputs, axis.name])
        gather.attr["Tparams"].type = source.attr["dtype"].type
        gather.attr["Tindices"].type = source.attr["Tindices"].type
        gather.attr["Taxis"].type = axis.attr["dtype"].type
        gather.attr["batch_dims"].i = source.attr["batch_dims"].i
        return [axis, gather]


def _locate(name: str, nodes: Mapping[str, NodeDef]) -> tuple[str, int]:
    """Reads a tensor's name. Within a function it has the form node:output_argument:index."""
    if name.count(":") < 2:
        return split_tensor_name(name)
    node_name, output, index = name.split(":")
    node = nodes[node_name]
    definition = op_definition(node.op)
    if definition is None:
        raise ValueError(f"it calls the function {node.op!r} in a way that TensorFlow 2 does not write")
    offset = 0
    for argument in definition.output_arg:
        if argument.name == output:
            break
        if argument.number_attr:
            offset += node.attr[argument.number_attr].i
        else:
            offset += len(node.attr[argument.type_list_attr].list.type) if argument.type_list_attr else 1
    return node_name, offset + int(index)
