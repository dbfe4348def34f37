"""Turns a traced graph into a PureGraph: calls inlined, weights read from arguments, dead ops dropped."""

import collections
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from task_builder.compiler.graph import bodies
from task_builder.compiler.graph.canonical import canonical_graph
from task_builder.compiler.graph.internals import FuncGraph, GraphDef, NodeDef
from task_builder.compiler.graph.nodes import (
    Library,
    constant,
    library_of,
    make_node,
    node_name,
    placeholder,
    reachable_functions,
    unseed,
)
from task_builder.compiler.graph.pure_graph import PureGraph
from task_builder.models import op_rules
from task_builder.runtime.round.seeding import all_nodes
from task_builder.support.diagnostics import InputError

MAX_OPS = 500_000


def trace(
    function: Callable[..., Sequence[tf.Tensor]],
    specs: Sequence[tf.TensorSpec],
    variables: Sequence[tf.Variable] = (),
    root_scope: str = "",
) -> tuple[PureGraph, list[tf.TensorSpec]]:
    """Traces a function of tensors. The graph's arguments are the variables' values, then those tensors.

    Returns the graph and the specs of its results. Node names lose the prefix root_scope.
    """
    graph = FuncGraph("model")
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
    flat = flatten(nodes, library_of(graph_def), arguments, [result.name for result in results], root_scope)
    return flat, [tf.TensorSpec(result.shape, result.dtype) for result in results]


def flatten(
    nodes: Sequence[NodeDef],
    library: Library,
    arguments: Mapping[str, tf.TensorSpec],
    results: Sequence[str],
    root_scope: str = "",
) -> PureGraph:
    """Arguments are keyed by the name that the nodes know them by; results are tensor names."""
    op_rules.refuse_impure_ops(nodes, library)
    inputs = [placeholder(name, spec.dtype, spec.shape) for name, spec in arguments.items()]
    try:
        body = bodies.from_graph(
            [*inputs, *(n for n in nodes if n.name not in arguments)], results, library, MAX_OPS
        )
    except bodies.TooLargeError:
        message = f"the model has more than {MAX_OPS:,} ops, or calls itself"
        raise InputError.of(message, "use a smaller model") from None
    body = body.bypassing(("Identity", "ReadVariableOp"))
    ops = [new for name, node in body.nodes.items() if name not in arguments for new in _on_values(node)]
    graph = GraphDef(node=[*inputs, *ops, make_node("results:", "IdentityN", body.results)])
    graph.versions.producer = tf.version.GRAPH_DEF_VERSION
    _rename(graph.node, {name: f"argument_{index}" for index, name in enumerate(arguments)}, root_scope)
    graph.library.function.extend(reachable_functions(graph.node, library).values())
    for node in all_nodes(graph):
        _refuse_weight_read(node)
        unseed(node)
    if graph.library.function:
        canonical_graph(graph)
    return PureGraph(graph)


def _on_values(node: NodeDef) -> list[NodeDef]:
    """The node as it must be when weights are tensors, not variables."""
    if node.op == "Placeholder":
        raise InputError.of(
            f"the model reads {node.name!r}, which is neither one of its inputs nor one of its weights",
            "make each variable an attribute of a layer, so that it is in model.weights",
        )
    node.attr.pop(bodies.SHAPES, None)  # They are those of the graph that the node came from.
    if node.op != "ResourceGather":
        return [node]
    batch_dims = node.attr["batch_dims"].i
    axis = constant(f"{node.name}/axis", batch_dims, tf.int32)
    params, indices = (tf.as_dtype(node.attr[key].type) for key in ("dtype", "Tindices"))
    types = {"Tparams": params, "Tindices": indices, "Taxis": tf.int32}
    return [
        axis,
        make_node(node.name, "GatherV2", [*node.input, f"{axis.name}:0"], batch_dims=batch_dims, **types),
    ]


def _rename(nodes: Sequence[NodeDef], chosen: Mapping[str, str], root_scope: str) -> None:
    """Leaves only the layers' scopes in each name, since diagnostics quote them. Inputs come before their readers."""
    root = re.compile(rf"^{re.escape(root_scope)}/(?=[A-Za-z0-9.])")
    uses: collections.Counter[str] = collections.Counter()
    names: dict[str, str] = {}
    for node in nodes:
        *calls, own = chosen.get(node.name, node.name.rstrip(":")).split(bodies.CALL_SEPARATOR)
        unique = name = root.sub("", posixpath.join(*map(posixpath.dirname, calls), own))
        while uses[unique]:
            unique = f"{name}_{uses[name]}"
            uses[name] += 1
        uses[unique] += 1
        node.input[:] = [f"{names[node_name(tensor)]}:{tensor.partition(':')[2]}" for tensor in node.input]
        names[node.name] = node.name = unique


def _refuse_weight_read(node: NodeDef) -> None:
    if node.op in op_rules.WEIGHT_READS:
        raise InputError.of(
            f"the model reads a weight inside a loop or a condition (at {node.name!r})",
            "read it before, with tf.convert_to_tensor(weight), and use that tensor inside",
        )
