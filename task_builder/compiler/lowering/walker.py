"""Evaluates a serialized TFF computation symbolically.

A value is a tensor's name, a tuple of values, or a function. Placements fall away, since they matter only where
a value crosses between server and devices; there the walker cuts the graph and records the crossing. It knows a
fixed list of calls and refuses any other, so nothing can cross unrecorded.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from task_builder.compiler.graph.canonical import canonical_graph
from task_builder.compiler.graph.internals import GraphDef
from task_builder.compiler.graph.nodes import constant, node_name
from task_builder.compiler.graph.pool import NodePool
from task_builder.runtime.round import graphs
from task_builder.runtime.round.graphs import Port

_UNCHANGED = {
    "federated_value_at_server",
    "federated_value_at_clients",
    "federated_zip_at_server",
    "federated_zip_at_clients",
}
_MAPS = {"federated_apply", "federated_map", "federated_map_all_equal"}
_EVALS = {"federated_eval_at_server", "federated_eval_at_clients"}
_SECURE_SUMS = {"federated_secure_sum", "federated_secure_sum_bitwidth"}


class UnclassifiedCallError(Exception):
    """The computation does something that cannot be lowered, and so cannot be audited."""


@dataclasses.dataclass(frozen=True)
class Crossing:
    """One tensor that travels. Both ports have the same name, type and shape."""

    sent: Port
    received: Port  # A placeholder.
    secure: bool = False

    def with_role(self, role: graphs.Role) -> "Crossing":
        sent, received = (dataclasses.replace(port, role=role) for port in (self.sent, self.received))
        return Crossing(sent, received, self.secure)


@dataclasses.dataclass(frozen=True)
class Loop:
    """What a site keeps over a reduction of its batches. The three lists have the same names."""

    before: list[Port]
    kept: list[Port]  # Placeholders, which also stand for the values after the last step.
    after_step: list[Port]


def leaves(value: Any) -> Iterator[str]:
    if isinstance(value, tuple):
        for element in value:
            yield from leaves(element)
    else:
        yield value


def _typed_leaves(type_: Any, path: str) -> Iterator[tuple[str, str, tuple[int | None, ...]]]:
    kind = type_.WhichOneof("type")
    if kind == "federated":
        yield from _typed_leaves(type_.federated.member, path)
    elif kind == "struct":
        for index, element in enumerate(type_.struct.element):
            yield from _typed_leaves(element.value, f"{path}{element.name or index}/")
    elif kind == "tensor":
        # TFF numbers its data types as TensorFlow does.
        shape = tuple(None if size < 0 else size for size in type_.tensor.dims)
        yield path.rstrip("/"), tf.as_dtype(type_.tensor.dtype).name, shape
    else:
        raise UnclassifiedCallError(f"{path.rstrip('/')} is a {kind}, not a tensor")


def ports_of(value: Any, type_: Any, prefix: str) -> list[Port]:
    """Names a value's tensors by their paths in its type."""
    typed = zip(leaves(value), _typed_leaves(type_, prefix), strict=True)
    return [Port(name, tensor, dtype, shape) for tensor, (name, dtype, shape) in typed]


def _nest(type_: Any, tensors: Iterator[str]) -> Any:
    if type_.HasField("federated"):
        return _nest(type_.federated.member, tensors)
    if type_.HasField("struct"):
        return tuple(_nest(element.value, tensors) for element in type_.struct.element)
    return next(tensors)


def _bound_names(binding: Any) -> Iterator[str]:
    match binding.WhichOneof("binding"):
        case "struct":
            for element in binding.struct.element:
                yield from _bound_names(element)
        case "tensor":
            yield binding.tensor.tensor_name
        case "sequence":
            yield binding.sequence.variant_tensor_name


class Walker:
    def __init__(self) -> None:
        self.pool = NodePool()
        self.broadcasts: list[Crossing] = []
        self.sums: list[Crossing] = []
        self.loop: Loop | None = None
        self._calls = 0

    def placeholders(self, type_: Any, prefix: str) -> tuple[Any, list[Port]]:
        ports = [self.pool.placeholder(*leaf) for leaf in _typed_leaves(type_, prefix)]
        return _nest(type_, (port.tensor for port in ports)), ports

    def call(self, computation: Any, argument: Any = None) -> Any:
        return self._evaluate(computation, {})(argument)

    def _evaluate(self, computation: Any, scope: Mapping[str, Any]) -> Any:
        match kind := computation.WhichOneof("computation"):
            case "reference":
                return scope[computation.reference.name]
            case "selection":
                return self._evaluate(computation.selection.source, scope)[computation.selection.index]
            case "struct":
                return tuple(self._evaluate(element.value, scope) for element in computation.struct.element)
            case "block":
                for local in computation.block.local:
                    scope = {**scope, local.name: self._evaluate(local.value, scope)}
                return self._evaluate(computation.block.result, scope)
            case "lambda":
                body = getattr(computation, "lambda")
                return lambda argument: self._evaluate(body.result, {**scope, body.parameter_name: argument})
            case "call":
                call = computation.call
                function = self._evaluate(call.function, scope)
                return function(self._evaluate(call.argument, scope) if call.HasField("argument") else None)
            case "literal":
                return self._literal(computation)
            case "tensorflow":
                return functools.partial(self._tensorflow, computation)
            case "intrinsic":
                return functools.partial(self._intrinsic, computation)
        raise UnclassifiedCallError(f"a computation of the kind {kind}")

    def _literal(self, computation: Any) -> str:
        array = computation.literal.value
        ((_, dtype, shape),) = _typed_leaves(computation.type, "")
        values = list(getattr(array, array.WhichOneof("kind")).value)
        return self.pool.put(constant("literal", values, dtype, shape))

    def _tensorflow(self, computation: Any, argument: Any) -> Any:
        block = computation.tensorflow
        if block.initialize_op:
            raise UnclassifiedCallError("a TensorFlow computation that holds variables or tables")
        feeds = dict(
            zip(_bound_names(block.parameter), leaves(() if argument is None else argument), strict=True)
        )
        self._calls += 1
        results = self.pool.splice(
            block.graph_def.value, f"call{self._calls}/", feeds, _bound_names(block.result)
        )
        return _nest(computation.type.function.result, iter(results))

    def _intrinsic(self, computation: Any, argument: Any) -> Any:
        uri, result_type = computation.intrinsic.uri, computation.type.function.result
        if uri in _UNCHANGED:
            return argument
        if uri in _MAPS:
            return argument[0](argument[1])
        if uri in _EVALS:
            return argument(None)
        if uri == "sequence_reduce" and not self.loop and isinstance(argument[0], tuple):
            batch, start, step = argument  # Here a sequence is given as the tensors of one batch.
            kept, ports = self.placeholders(result_type, graphs.LOCAL)
            before, after = (
                ports_of(value, result_type, graphs.LOCAL) for value in (start, step((kept, batch)))
            )
            self.loop = Loop(before, ports, after)
            return kept
        if uri == "federated_broadcast":
            ports = [
                self._named_for_state(port) for port in ports_of(argument, result_type, graphs.BROADCAST)
            ]
            crossings = [self._cross(port) for port in ports]
            self.broadcasts += crossings
        elif uri == "federated_sum" or uri in _SECURE_SUMS:
            secure = uri in _SECURE_SUMS
            ports = ports_of(argument[0] if secure else argument, result_type, graphs.UPLOAD)
            crossings = [self._cross(port, secure=secure) for port in ports]
            self.sums += crossings
        else:
            raise UnclassifiedCallError(f"a call of {uri}")
        return _nest(result_type, (crossing.received.tensor for crossing in crossings))

    def _named_for_state(self, port: Port) -> Port:
        """A part of the state that is broadcast as it is keeps its name."""
        source = node_name(self.pool.source(port.tensor))
        if source.startswith(graphs.STATE):
            return dataclasses.replace(port, name=graphs.BROADCAST + source.removeprefix(graphs.STATE))
        return port

    def _cross(self, port: Port, *, secure: bool = False) -> Crossing:
        name = port.name if "/" in port.name else f"{port.name}/unnamed"
        received = self.pool.placeholder(name, port.dtype, port.shape)
        return Crossing(dataclasses.replace(port, name=received.name), received, secure)


def _children(computation: Any) -> list[Any]:
    match computation.WhichOneof("computation"):
        case "lambda":
            return [getattr(computation, "lambda").result]
        case "block":
            return [*(local.value for local in computation.block.local), computation.block.result]
        case "call":
            return [computation.call.function, computation.call.argument]
        case "struct":
            return [element.value for element in computation.struct.element]
        case "selection":
            return [computation.selection.source]
    return []


def serialize(computation: tff.Computation) -> Any:
    """Returns the computation's proto with every graph in it canonical."""
    proto = tff.framework.serialize_computation(computation)
    pending = [proto]
    while pending:
        part = pending.pop()
        pending.extend(_children(part))
        if part.HasField("tensorflow"):
            graph_def = GraphDef.FromString(part.tensorflow.graph_def.value)
            canonical_graph(graph_def)
            part.tensorflow.graph_def.value = graph_def.SerializeToString(deterministic=True)
    return proto
