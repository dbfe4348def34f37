"""Makes, names and walks NodeDefs. Working on the protos is much quicker than building a tf.Graph."""

import enum
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from task_builder.compiler.graph.internals import FunctionDef, GraphDef, NodeDef, op_definition, set_attribute
from task_builder.runtime.round.seeding import RANDOM_OPS

Library = Mapping[str, FunctionDef]

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
_MARK = "_task_builder_mark"


class Mark(enum.StrEnum):
    """What a node's result is. Tracing sets it as an attribute, which copies of the node keep."""

    UPDATE = enum.auto()  # A vector of a device's update, before it is screened and clipped.
    DRAW = enum.auto()  # Standard normal draws.
    RELEASED = enum.auto()  # A vector of the mean update, as the server's optimizer takes it.
    ROWS = enum.auto()  # A part of each record's vector, before the clip.
    BESIDE_ROWS = enum.auto()  # What else that clip takes for each record.
    EXCESS = enum.auto()
    RECORD_SUM = enum.auto()
    NOISED_RECORD_SUM = enum.auto()
    LOOKED_UP = enum.auto()  # What a vocabulary gives, which a device's own code computes.

    def on(self, tensor: tf.Tensor, *label: str | int) -> tf.Tensor:
        if tf.is_symbolic_tensor(tensor):
            set_attribute(tensor.op, _MARK, json.dumps([self, *label]).encode())
        return tensor

    def is_attribute(self, key: str, value: Any) -> bool:
        return key == _MARK and value.s.startswith(f'["{self}"'.encode())

    def among(self, nodes: Iterable[NodeDef]) -> list[tuple[list[Any], NodeDef]]:
        """Each node that has it, after its label, in the order of labels and then of names."""
        marked = (node for node in nodes if _MARK in node.attr and self.is_attribute(_MARK, node.attr[_MARK]))
        found = [(json.loads(node.attr[_MARK].s)[1:], node) for node in marked]
        return sorted(found, key=lambda pair: (pair[0], pair[1].name))


def node_name(reference: str) -> str:
    """The node behind "name", "name:1" or "^name"."""
    return reference.lstrip("^").partition(":")[0]


def tensor_name(reference: str) -> str:
    """Spells out the ":0" that a GraphDef may leave off."""
    return reference if ":" in reference else f"{reference}:0"


def make_node(name: str, op: str, inputs: Sequence[str] = (), **attributes: Any) -> NodeDef:
    """An attribute is a DType or a list of them, a TensorShape, a str, an int or a TensorProto."""
    node = NodeDef(name=name, op=op, input=inputs)
    for key, value in attributes.items():
        if isinstance(value, tf.DType):
            node.attr[key].type = value.as_datatype_enum
        elif isinstance(value, list):
            node.attr[key].list.type.extend(dtype.as_datatype_enum for dtype in value)
        elif isinstance(value, tf.TensorShape):
            node.attr[key].shape.CopyFrom(value.as_proto())
        elif isinstance(value, str):
            node.attr[key].s = value.encode()
        elif isinstance(value, int):
            node.attr[key].i = value
        else:
            node.attr[key].tensor.CopyFrom(value)
    return node


def constant(name: str, value: Any, dtype: Any = None, shape: Any = None) -> NodeDef:
    tensor = tf.make_tensor_proto(value, dtype, shape)
    return make_node(name, "Const", dtype=tf.as_dtype(tensor.dtype), value=tensor)


def placeholder(name: str, dtype: Any, shape: Any) -> NodeDef:
    return make_node(name, "Placeholder", dtype=tf.as_dtype(dtype), shape=tf.TensorShape(shape))


def library_of(graph: GraphDef) -> dict[str, FunctionDef]:
    return {function.signature.name: function for function in graph.library.function}


def function_references(node: NodeDef) -> Iterator[Any]:
    """Yields the NameAttrLists through which a node calls functions, in a fixed order."""
    for key in sorted(node.attr):
        value = node.attr[key]
        if value.HasField("func"):
            yield value.func
        elif value.HasField("list"):
            yield from value.list.func


def reachable_functions(nodes: Iterable[NodeDef], library: Library) -> dict[str, FunctionDef]:
    """The functions that the nodes call, however deep."""
    found: dict[str, FunctionDef] = {}
    pending = list(nodes)
    while pending:
        node = pending.pop()
        for name in (node.op, *(reference.name for reference in function_references(node))):
            if name in library and name not in found:
                found[name] = library[name]
                pending += library[name].node_def
    return found


def with_callees(nodes: Sequence[NodeDef], library: Library) -> list[NodeDef]:
    """The nodes, and those of every function that they can reach."""
    return [
        *nodes,
        *(node for each in reachable_functions(nodes, library).values() for node in each.node_def),
    ]


def needed_nodes(tensors: Sequence[str], inputs_of: Callable[[str], Sequence[str]]) -> list[str]:
    """The names of the nodes that the tensors need, each after its inputs. It asks about each node once."""
    ordered: dict[str, None] = {}
    entered = set()
    pending = [node_name(tensor) for tensor in reversed(tensors)]
    while pending:  # Depth first, but without recursion: an unrolled RNN would pass Python's limit.
        if (name := pending[-1]) in entered:
            ordered.setdefault(pending.pop())
        else:
            entered.add(name)
            pending += map(node_name, reversed(inputs_of(name)))
    return list(ordered)


def draws_entropy(node: NodeDef) -> bool:
    """An op with a fixed seed does not count: it gives the same numbers in every session."""
    return node.op in RANDOM_OPS and not any(
        node.attr[key].i for key in ("seed", "seed2") if key in node.attr
    )


def unseed(node: NodeDef) -> None:
    """With a layer's seed, every device would draw the same Dropout masks in every round."""
    if node.op in RANDOM_OPS:
        node.attr["seed"].i = node.attr["seed2"].i = 0


def outputs_of(node: NodeDef) -> Iterator[tuple[str, int]]:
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
