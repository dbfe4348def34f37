"""Drives a client graph's own parsing and training functions with a plain loop, in place of tf.data.

ReduceDataset optimizes and instantiates its functions again on every run. That takes over 20 ms, many times a
small client's real work, while a While op does it once. The functions stay the same.

The dataset's handle becomes a cursor of the same dtype: the examples, the next one to read, and where to stop.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from task_builder.graph.nodes import library_of, node_name
from task_builder.runtime import graphs
from task_builder.runtime.seeding import all_nodes

_VARIANT, _BOOL = tf.variant.as_datatype_enum, tf.bool.as_datatype_enum
_PIPELINE = ("TensorSliceDataset", "BatchDatasetV2", "MapDataset")
_CONSUMERS = ("TakeDataset", "ReduceDataset")


def with_plain_loops(client: graphs.Graph) -> graphs.Graph:
    """Returns the graph as it is if it uses tf.data in any way but batch, parse, take and reduce."""
    graph = tf.compat.v1.GraphDef.FromString(client.graph_def)
    bodies: list[tuple[Any, Any]] = [(graph.node, {}), *((f.node_def, f.ret) for f in graph.library.function)]
    sources = [n for n in all_nodes(graph) if "Dataset" in n.op and n.op not in _CONSUMERS]
    by_op = {node.op: node for node in graph.node if node.op in _PIPELINE}
    if len(sources) != len(_PIPELINE) or len(by_op) != len(_PIPELINE):
        return client
    records, batches, parsed = (by_op[op] for op in _PIPELINE)
    size = next(node for node in graph.node if node.name == node_name(batches.input[1]))
    cursor = _Cursor(graph.library, int(tf.make_ndarray(size.attr["value"].tensor)))
    parse = library_of(graph)[parsed.attr["f"].func.name].signature

    _become(parsed, cursor.start.name, records.input[:1])
    for nodes, results in bodies:
        renamed = {}
        for node in nodes:
            if node.op == "TakeDataset":
                renamed[f"{node.name}:handle"] = f"{node.name}:{cursor.take.output_arg[0].name}"
                _become(node, cursor.take.name, node.input)
            elif node.op == "ReduceDataset":
                renamed[f"{node.name}:components"] = f"{node.name}:output"
                _become_loop(node, cursor, parse, library_of(graph)[node.attr["f"].func.name].signature)
        for node in nodes:
            node.input[:] = [_renamed(name, renamed) for name in node.input]
        results.update({key: _renamed(name, renamed) for key, name in results.items()})
    return dataclasses.replace(client, graph_def=graph.SerializeToString())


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
    state, captured = values[: len(step.output_arg)], values[len(step.output_arg) : -1]

    def define(role: str) -> Any:
        function = cursor.library.function.add()
        function.signature.name = f"loop_{role}_{len(cursor.library.function)}"
        for name, dtype in zip(values, types, strict=True):
            function.signature.input_arg.add(name=name, type=dtype)
        return function

    def call(function: Any, callee: Any, inputs: Sequence[str]) -> list[str]:
        name = f"call_{len(function.node_def)}"
        function.node_def.add(name=name, op=callee.name, input=inputs)
        return [f"{name}:{output.name}:0" for output in callee.output_arg]

    def give(function: Any, results: Sequence[str], dtypes: Sequence[int]) -> None:
        for index, (result, dtype) in enumerate(zip(results, dtypes, strict=True)):
            function.signature.output_arg.add(name=f"result_{index}", type=dtype)
            function.ret[f"result_{index}"] = result

    condition, body = define("condition"), define("body")
    give(condition, call(condition, cursor.has_more, values[-1:]), [_BOOL])
    records, advanced = call(body, cursor.read, values[-1:])
    batch = call(body, parse, [records])
    give(body, [*call(body, step, [*state, *batch, *captured]), *captured, advanced], types)
    body.signature.is_stateful = True

    _become(node, "While", [*node.input[1 : len(types)], node.input[0], *node.input[len(types) :]])
    node.attr["T"].list.type[:] = types
    node.attr["cond"].func.name, node.attr["body"].func.name = condition.signature.name, body.signature.name


def _renamed(reference: str, outputs: dict[str, str]) -> str:
    """In a function, a tensor is named node:output:index."""
    output, _, index = reference.rpartition(":")
    return f"{outputs[output]}:{index}" if output in outputs else reference
