"""Drives a client graph's own training function with a plain loop over arrays, in place of tf.data.

ReduceDataset optimizes and instantiates its functions again on every run. That takes over 20 ms, many times a
small client's real work, while a While op does it once. The graph's parsing is cut off, so that it can run once too.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import tensorflow as tf

from task_builder.compiler.graph import bodies
from task_builder.compiler.graph.bodies import Body
from task_builder.compiler.graph.internals import FunctionDef, GraphDef, NodeDef
from task_builder.compiler.graph.nodes import (
    constant,
    library_of,
    make_node,
    node_name,
    placeholder,
    reachable_functions,
)
from task_builder.local.simulate.rewrites import IN_PLACE, quicker_ends, quicker_step
from task_builder.runtime.round import graphs
from task_builder.runtime.round.runner import session_config
from task_builder.runtime.round.seeding import all_nodes

EXECUTOR = "SINGLE_THREADED_EXECUTOR"

_PIPELINE = ("TensorSliceDataset", "BatchDatasetV2", "MapDataset")
_CONSUMERS = ("TakeDataset", "ReduceDataset")
_LARGE_KERNEL = 1 << 16
_LONG_STEP = 500  # Beside so many ops, the time of a call does not count.


@dataclasses.dataclass(frozen=True)
class PlainClient:
    parse: graphs.Graph  # From all of a client's examples to an array for each feature.
    work: graphs.Graph  # From those arrays and the broadcast to the uploads.


@dataclasses.dataclass(frozen=True)
class _Loop:
    """Its values are the step's arguments, with whole arrays for the batch; the next row; and where to stop."""

    condition: str
    body: str
    types: Sequence[tf.DType]
    carried: int  # So many of the first are the step's results.
    overwritten: Sequence[int]  # Those of them that it changes in place.


def with_plain_loops(client: graphs.Graph) -> PlainClient | None:
    """Also applies `rewrites`. None if tf.data does more than batch, parse, take and reduce."""
    graph = GraphDef.FromString(client.graph_def)
    library = library_of(graph)
    sources = [n.op for n in all_nodes(graph) if "Dataset" in n.op and n.op not in _CONSUMERS]
    main = bodies.from_graph(graph.node, [port.tensor for port in client.outputs], library)
    by_op = {node.op: node for node in main.nodes.values() if node.op in _PIPELINE}
    if len(sources) != len(_PIPELINE) or len(by_op) != len(_PIPELINE):
        return None
    _, batches, parsed = (by_op[op] for op in _PIPELINE)
    size = int(tf.make_ndarray(main.nodes[node_name(batches.input[1])].attr["value"].tensor))
    parse = _parsing(parsed, graph)
    features = [dataclasses.replace(port, tensor=f"plain/{port.name}:0") for port in parse.outputs]

    main = quicker_ends(main.bypassing(["Identity"]))
    nodes = main.nodes | _by_name([placeholder(node_name(p.tensor), p.dtype, p.shape) for p in features])
    loops: dict[str, _Loop] = {}  # Epochs share one.
    for node in [node for node in nodes.values() if node.op == "ReduceDataset"]:
        if (step := node.attr["f"].func.name) not in loops:
            loops[step] = _loop(library[step], library, len(features), size)
        nodes |= _by_name(_while(node, nodes, loops[step], [port.tensor for port in features], size))
    main = main.reconnected(nodes, {})
    used = reachable_functions(main.nodes.values(), library)
    work = GraphDef(node=main.nodes.values(), library={"function": used.values()}, versions=graph.versions)
    inputs = tuple(port for port in (*client.inputs, *features) if node_name(port.tensor) in main.nodes)
    outputs = (dataclasses.replace(p, tensor=r) for p, r in zip(client.outputs, main.results, strict=True))
    return PlainClient(parse, graphs.Graph(work.SerializeToString(), inputs, tuple(outputs)))


def _by_name(nodes: Sequence[NodeDef]) -> dict[str, NodeDef]:
    return {node.name: node for node in nodes}


def _outputs(nodes: Sequence[NodeDef]) -> list[str]:
    return [f"{node.name}:0" for node in nodes]


def _dtype(argument: NodeDef) -> tf.DType:
    return tf.as_dtype(argument.attr["dtype"].type)


def _parsing(mapping: NodeDef, graph: GraphDef) -> graphs.Graph:
    library = library_of(graph)
    function = bodies.from_function(library[mapping.attr["f"].func.name], library)
    types, shapes = mapping.attr["output_types"].list.type, mapping.attr["output_shapes"].list.shape
    outputs = (
        graphs.Port(f"feature_{index}", tensor, tf.as_dtype(dtype).name, tuple(tf.TensorShape(shape)))
        for index, (tensor, dtype, shape) in enumerate(zip(function.results, types, shapes, strict=True))
    )
    return graphs.Graph(
        GraphDef(node=function.nodes.values(), versions=graph.versions).SerializeToString(),
        (graphs.Port(graphs.EXAMPLES, f"{function.arguments[0].name}:0", "string", (None,)),),
        tuple(outputs),
    )


def _loop(function: FunctionDef, library: dict[str, FunctionDef], features: int, size: int) -> _Loop:
    """Adds its functions to the library. The step is written into the body: a call would get the slow executor."""
    places = {node.name: place for place, node in enumerate(function.node_def)}

    def define(role: str, body: Body) -> str:
        name = f"{function.signature.name}_{role}"
        library[name] = bodies.to_function(body)
        library[name].signature.name = name
        # The order numbers the random ops, and so decides what a seed gives.
        library[name].node_def.sort(key=lambda node: places.get(node.name, len(places)))
        return name

    step = quicker_step(bodies.from_function(function, library))
    overwritten = [i for i, each in enumerate(step.results) if step.nodes[node_name(each)].op == IN_PLACE]
    if len(step.nodes) > _LONG_STEP or any(_gains_from_onednn(node, step) for node in step.nodes.values()):
        step = _as_call(step, library[define("step", step)])
    carried = len(step.results)
    batch, captured = step.arguments[carried : carried + features], step.arguments[carried + features :]
    own = "loop_"  # Starts each new name, and none of the model's.
    while any(name.startswith(own) for name in step.nodes):
        own += "_"
    wholes = [placeholder(f"{own}all_{n.name}", _dtype(n), n.attr["shape"].shape) for n in batch]
    first, stop = placeholder(f"{own}first_row", tf.int64, []), placeholder(f"{own}stop_row", tf.int64, [])
    arguments = (*step.arguments[:carried], *wholes, *captured, first, stop)
    batch_size = constant(f"{own}batch_size", size, tf.int64)
    next_row = make_node(f"{own}next_row", "AddV2", _outputs([first, batch_size]), T=tf.int64)
    window = [
        make_node(f"{own}begin", "Pack", _outputs([first]), T=tf.int64, N=1),
        make_node(f"{own}end", "Pack", _outputs([next_row]), T=tf.int64, N=1),
        constant(f"{own}stride", [1], tf.int64),
    ]
    slices = (
        make_node(part.name, "StridedSlice", _outputs([whole, *window]), T=_dtype(part), Index=tf.int64)
        for part, whole in zip(batch, wholes, strict=True)
    )
    reading = [batch_size, next_row, *window, *slices]
    results = (*step.results, *_outputs([*wholes, *captured, next_row, stop]))
    body = Body({}, results, arguments).reconnected(step.nodes | _by_name([*arguments, *reading]), {})
    more = make_node("has_more", "Less", _outputs([first, stop]), T=tf.int64)
    condition = Body(_by_name([more]), ("has_more:0",), arguments)
    types = [_dtype(node) for node in arguments]
    return _Loop(define("condition", condition), define("body", body), types, carried, overwritten)


def _gains_from_onednn(node: NodeDef, step: Body) -> bool:
    """TensorFlow's own product reads a large kernel slowly if it is transposed, as all of PyTorch's are."""
    if node.op != "MatMul" or not node.attr["transpose_b"].b:
        return "Conv" in node.op
    kernel = step.nodes[node_name(node.input[1])]
    sizes = kernel.attr["shape"].shape.dim if kernel.op == "Placeholder" else ()
    return math.prod(each.size for each in sizes) >= _LARGE_KERNEL


def _as_call(step: Body, function: FunctionDef) -> Body:
    """This kind of call takes time, but only in it does TensorFlow choose oneDNN's kernels."""
    call = make_node(
        "whole_step",
        "StatefulPartitionedCall",
        _outputs(step.arguments),
        Tin=[tf.as_dtype(each.type) for each in function.signature.input_arg],
        Tout=[tf.as_dtype(each.type) for each in function.signature.output_arg],
        executor_type=EXECUTOR,
    )
    call.attr["f"].func.name = function.signature.name
    call.attr["config_proto"].s = session_config().SerializeToString()
    results = tuple(f"{call.name}:{index}" for index in range(len(step.results)))
    return Body(_by_name([call]), results, step.arguments)


def _while(
    reduce: NodeDef, nodes: Mapping[str, NodeDef], loop: _Loop, features: Sequence[str], size: int
) -> list[NodeDef]:
    """The loop that stands for a ReduceDataset, under its name, and the new nodes that it reads."""
    added: list[NodeDef] = []

    def add(node: NodeDef) -> str:
        node.name = f"{reduce.name}/{node.name}"
        added.append(node)
        return f"{node.name}:0"

    zero = add(constant("zero", 0, tf.int64))
    shape = add(make_node("shape", "Shape", features[:1], T=loop.types[loop.carried], out_type=tf.int64))
    stop = add(make_node("rows", "Gather", [shape, zero], Tparams=tf.int64, Tindices=tf.int64))
    if (dataset := nodes[node_name(reduce.input[0])]).op == "TakeDataset":  # Its count is never negative.
        most = add(
            make_node("most", "Mul", [dataset.input[1], add(constant("size", size, tf.int64))], T=tf.int64)
        )
        stop = add(make_node("stop", "Minimum", [stop, most], T=tf.int64))
    state, captured = reduce.input[1 : 1 + loop.carried], reduce.input[1 + loop.carried :]
    for index in loop.overwritten:  # Other clients read the same broadcast.
        state[index] = add(make_node(f"copy_{index}", "DeepCopy", [state[index]], T=loop.types[index]))
    node = make_node(reduce.name, "While", [*state, *features, *captured, zero, stop], T=list(loop.types))
    node.attr["cond"].func.name, node.attr["body"].func.name = loop.condition, loop.body
    return [*added, node]
