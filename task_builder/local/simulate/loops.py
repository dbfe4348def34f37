"""Drives a client graph's own parsing and training functions with a plain loop, in place of tf.data.

ReduceDataset optimizes and instantiates its functions again on every run. That takes over 20 ms, many times a
small client's real work, while a While op does it once.

The dataset's handle becomes a cursor of the same dtype: the examples, the next one to read, and where to stop.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from task_builder.compiler.graph import bodies
from task_builder.compiler.graph.internals import GraphDef, NodeDef
from task_builder.compiler.graph.nodes import Library, library_of, make_node, node_name, reachable_functions
from task_builder.local.simulate.rewrites import IN_PLACE, quicker_ends, quicker_step
from task_builder.runtime.round import graphs
from task_builder.runtime.round.runner import session_config
from task_builder.runtime.round.seeding import all_nodes

EXECUTOR = "SINGLE_THREADED_EXECUTOR"

_VARIANT, _BOOL = tf.variant.as_datatype_enum, tf.bool.as_datatype_enum
_PIPELINE = ("TensorSliceDataset", "BatchDatasetV2", "MapDataset")
_CONSUMERS = ("TakeDataset", "ReduceDataset")


def with_plain_loops(client: graphs.Graph) -> graphs.Graph:
    """Also applies `rewrites`. Returns the graph as it is if tf.data does more than batch, parse, take and reduce."""
    graph = GraphDef.FromString(client.graph_def)
    library = library_of(graph)
    sources = [n.op for n in all_nodes(graph) if "Dataset" in n.op and n.op not in _CONSUMERS]
    main = bodies.from_graph(graph.node, [port.tensor for port in client.outputs], library)
    by_op = {node.op: node for node in main.nodes.values() if node.op in _PIPELINE}
    if len(sources) != len(_PIPELINE) or len(by_op) != len(_PIPELINE):
        return client
    records, batches, parsed = (by_op[op] for op in _PIPELINE)
    size = main.nodes[node_name(batches.input[1])].attr["value"].tensor
    parse = library[parsed.attr["f"].func.name].signature
    main = quicker_ends(main)
    nodes = dict(main.nodes)
    for name in {node.attr["f"].func.name for node in nodes.values() if node.op == "ReduceDataset"}:
        _quicken(library[name], library)

    cursor = _Cursor(graph.library, int(tf.make_ndarray(size)))
    _become(nodes[parsed.name], cursor.start.name, records.input[:1])
    for node in main.nodes.values():
        if node.op == "TakeDataset":
            _become(node, cursor.take.name, node.input)
        elif node.op == "ReduceDataset":
            step = library[node.attr["f"].func.name]
            _become_loop(node, cursor, parse, step)
            nodes |= _start_from_copies(node, step)
    used = reachable_functions(nodes.values(), library_of(graph))
    functions = [each for each in graph.library.function if each.signature.name in used]
    plain = GraphDef(node=nodes.values(), library={"function": functions}, versions=graph.versions)
    return graphs.Graph(
        plain.SerializeToString(),
        tuple(port for port in client.inputs if node_name(port.tensor) in nodes),
        tuple(dataclasses.replace(p, tensor=r) for p, r in zip(client.outputs, main.results, strict=True)),
    )


class _Cursor:
    """Adds the functions that work a cursor to a library, and holds their signatures."""

    def __init__(self, library: Any, batch_size: int) -> None:
        self.library = library
        handle, count = tf.TensorSpec([], tf.variant), tf.TensorSpec([], tf.int64)

        def pack(*parts: tf.Tensor) -> tf.Tensor:
            return tf.raw_ops.OptionalFromValue(components=parts)

        def unpack(cursor: tf.Tensor) -> list[tf.Tensor]:
            types = [tf.string, tf.int64, tf.int64]
            return tf.raw_ops.OptionalGetValue(
                optional=cursor, output_types=types, output_shapes=[[None], [], []]
            )

        def start(examples: tf.Tensor) -> tf.Tensor:
            return pack(examples, tf.constant(0, tf.int64), tf.size(examples, tf.int64))

        def take(cursor: tf.Tensor, batches: tf.Tensor) -> tf.Tensor:
            examples, first, stop = unpack(cursor)
            return pack(
                examples, first, tf.where(batches < 0, stop, tf.minimum(stop, first + batches * batch_size))
            )

        def has_more(cursor: tf.Tensor) -> tf.Tensor:
            _, first, stop = unpack(cursor)
            return first < stop

        def read(cursor: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            examples, first, stop = unpack(cursor)
            return examples[first : first + batch_size], pack(examples, first + batch_size, stop)

        self.start = self._add(start, tf.TensorSpec([None], tf.string))
        self.take = self._add(take, handle, count)
        self.has_more = self._add(has_more, handle)
        self.read = self._add(read, handle)

    def _add(self, function: Callable[..., Any], *specs: tf.TensorSpec) -> Any:
        definition = tf.function(function, autograph=False).get_concrete_function(*specs).function_def
        self.library.function.append(definition)
        return definition.signature


def _become(node: Any, op: str, inputs: Sequence[str]) -> None:
    node.op, node.input[:] = op, list(inputs)
    for field in ("attr", "experimental_type"):
        node.ClearField(field)


def _become_loop(node: Any, cursor: _Cursor, parse: Any, step: Any) -> None:
    """The loop's values are the reduction's state, what its step captures, and the cursor."""
    types = [*node.attr["Tstate"].list.type, *node.attr["Targuments"].list.type, _VARIANT]
    values = [f"value_{index}" for index in range(len(types))]
    carried = len(step.signature.output_arg)
    state, captured = values[:carried], values[carried:-1]

    def define(role: str) -> Any:
        function = cursor.library.function.add()
        function.signature.name = f"loop_{role}_{len(cursor.library.function)}"
        function.signature.is_stateful = True
        for name, dtype in zip(values, types, strict=True):
            function.signature.input_arg.add(name=name, type=dtype)
        return function

    condition, body = define("condition"), define("body")
    _give(condition, _call(condition, cursor.has_more, values[-1:]), [_BOOL])
    records, advanced = _call(body, cursor.read, values[-1:])
    batch = _call(body, parse, [records])
    call_step = _call_as_graph if any("Conv" in each.op for each in step.node_def) else _call
    _give(body, [*call_step(body, step.signature, [*state, *batch, *captured]), *captured, advanced], types)

    _become(node, "While", [*node.input[1 : len(types)], node.input[0], *node.input[len(types) :]])
    node.attr["T"].list.type[:] = types
    node.attr["cond"].func.name, node.attr["body"].func.name = condition.signature.name, body.signature.name


def _start_from_copies(loop: Any, step: Any) -> dict[str, NodeDef]:
    """Of the values that the step overwrites, since other clients read the same broadcast. Returns the new nodes."""
    overwritten, copies = {node.name for node in step.node_def if node.op == IN_PLACE}, {}
    for index, output in enumerate(step.signature.output_arg):
        if node_name(step.ret[output.name]) in overwritten:
            name = f"{loop.name}/copy_{index}"
            copies[name] = make_node(name, "DeepCopy", [loop.input[index]], T=tf.as_dtype(output.type))
            loop.input[index] = name
    return copies


def _call(function: Any, callee: Any, inputs: Sequence[str]) -> list[str]:
    name = f"call_{len(function.node_def)}"
    function.node_def.add(name=name, op=callee.name, input=inputs)
    return [f"{name}:{output.name}:0" for output in callee.output_arg]


def _call_as_graph(function: Any, callee: Any, inputs: Sequence[str]) -> list[str]:
    """It costs more than a plain call, but only in such a call does TensorFlow choose oneDNN's convolutions."""
    node = function.node_def.add(name="step", op="StatefulPartitionedCall", input=inputs)
    node.attr["f"].func.name = callee.name
    node.attr["Tin"].list.type[:] = [each.type for each in callee.input_arg]
    node.attr["Tout"].list.type[:] = [each.type for each in callee.output_arg]
    node.attr["config_proto"].s = session_config().SerializeToString()
    node.attr["executor_type"].s = EXECUTOR.encode()
    return [f"step:output:{index}" for index in range(len(callee.output_arg))]


def _give(function: Any, results: Sequence[str], dtypes: Sequence[int]) -> None:
    for index, (result, dtype) in enumerate(zip(results, dtypes, strict=True)):
        function.signature.output_arg.add(name=f"result_{index}", type=dtype)
        function.ret[f"result_{index}"] = result


def _quicken(step: Any, library: Library) -> None:
    name, places = step.signature.name, {node.name: place for place, node in enumerate(step.node_def)}
    step.CopyFrom(bodies.to_function(quicker_step(bodies.from_function(step, library))))
    step.signature.name = name
    # The order numbers the random ops, and so decides what a seed gives.
    step.node_def.sort(key=lambda node: places.get(node.name, len(places)))
