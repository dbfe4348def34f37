"""Runs a program's graph on TensorFlow's tensors, op by op, and follows what its in-place ops change."""

import dataclasses
import functools
import inspect
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.models.failures import summary_of
from task_builder.models.torch.archive import MOST_VALUES, Graph, Name, Node, Recorded
from task_builder.models.torch.ops import OPS
from task_builder.models.torch.ops.shapes import MAY_SHARE_MEMORY, REARRANGING, WRITE_BACK
from task_builder.models.torch.ops.table import Unsupported, computed_as, refuse_too_many_ops, require
from task_builder.support.diagnostics import InputError, error

_WITHOUT_GRADIENT, _AUTOCAST = "wrap_with_set_grad_enabled", "wrap_with_autocast"
_CHECKS = re.compile(r"_assert_|sym_constrain_range")
# They say where and how a result is kept, and not what it is.
_IGNORED = {
    "device",
    "layout",
    "pin_memory",
    "memory_format",
    "non_blocking",
    "copy",
    "implicit",
    "sparse",
    "sparse_grad",
}
_IGNORED |= {"cudnn_enable", "cudnn_enabled", "momentum"}
_OUT_OF_PLACE = "write that step without changing a tensor in place, as with torch.where or clone()"


@dataclasses.dataclass(eq=False)
class Value:
    tensor: Any
    # All the values that may share its memory, itself among them.
    sharing: list["Value"] = dataclasses.field(default_factory=list)
    # Of a view: what it shows, and what gives that with the view's part replaced.
    whole: tuple["Value", Callable[[tf.Tensor, tf.Tensor], tf.Tensor]] | None = None
    is_stale: bool = False  # Its memory may have changed since it was computed.
    why_fixed: str = ""  # Completes "it changes ... in place".

    def __post_init__(self) -> None:
        self.sharing.append(self)

    def read(self) -> Any:
        if self.is_stale:
            raise Unsupported(
                "it reads a tensor that was changed in place through another view", _OUT_OF_PLACE
            )
        if self.tensor is None:
            raise Unsupported("it reads the indices of a pooling", "take the maximum with max(dim)")
        return self.tensor

    def write(self, tensor: tf.Tensor) -> None:
        if reason := next(filter(None, (each.why_fixed for each in self.sharing)), ""):
            raise Unsupported(
                f"it changes {reason} in place", "only gradients may change a model: take that step out"
            )
        written, value = {self: tensor}, self
        while value.whole and not value.whole[0].is_stale:
            value, replace = value.whole
            written[value] = tensor = replace(value.tensor, tensor)
        for each in self.sharing:
            each.tensor, each.is_stale = written.get(each, each.tensor), each not in written


def _function_of(op: str) -> tuple[Callable[..., Any] | None, bool]:
    """And whether the op is its in-place form."""
    if op in OPS:
        return OPS[op], False
    return OPS.get(op[:-1] if op.endswith("_") and not op.endswith("__") else op.replace("__i", "__")), True


def _place(node: Node) -> str:
    return f"the module {node.module!r}" if node.module else "the model's own forward"


def refuse_what_is_lost(graph: Graph) -> None:
    """Names every op that has no translation, and each step whose training would differ, in one go."""
    lacking: dict[str, dict[str, None]] = {}
    own_backward, batch_norms = [], []
    for node in graph.all_nodes():
        if not (
            _function_of(node.op)[0] or _CHECKS.match(node.op) or node.op in (_WITHOUT_GRADIENT, _AUTOCAST)
        ):
            lacking.setdefault(node.op, {})[_place(node)] = None
        if node.has_own_backward:
            own_backward.append(node)
        if node.op == "batch_norm" and dict(node.arguments).get("training"):
            batch_norms.append(repr(node.module))
    found = []
    if lacking:
        listed = "; ".join(
            f"{op} in {next(iter(at))}{f' and {len(at) - 1} more' * (len(at) > 1)}"
            for op, at in lacking.items()
        )
        help = "write those parts with other ops: docs/pytorch.md lists them"
        found.append(error(f"the model uses ops that have no translation: {listed}", help))
    if own_backward:
        message = (
            f"{_place(min(own_backward, key=lambda node: len(node.module)))} calls a custom autograd.Function"
        )
        help = (
            "write it with ordinary ops, and detach(): a reversed gradient is 2 * x.detach() - x. "
            "If it calls none, make each thing with a `forward` a submodule, and call nothing else `apply`"
        )
        found.append(error(f"{message}, whose backward a .pt2 file does not hold", help))
    if batch_norms:
        found.append(
            error(
                f"BatchNorm is in training mode in {', '.join(batch_norms[:5])}: its running mean and variance are "
                "statistics of a device's data, which would be neither trained nor protected",
                "use GroupNorm or LayerNorm; or freeze their statistics with eval() before the export",
            )
        )
    if found:
        raise InputError(*found)


def run(graph: Graph, arguments: Sequence[Value | None], *, training: bool) -> list[Value | None]:
    """There is an argument for each of the graph's inputs, and None stands for what is no tensor."""
    values = {
        name.text: each
        for name, each in zip(graph.inputs, arguments, strict=True)
        if each and isinstance(name, Name)
    }
    for node in graph.nodes:
        if _CHECKS.match(node.op):
            continue
        try:
            with tf.name_scope(re.sub(r"[^\w.]|^(?=_)", ".", node.module, flags=re.ASCII) or "forward"):
                results = _results(node, values, graph, training)
            refuse_too_many_ops()
            values |= {
                name.text: each for name, each in zip(_names(node), results, strict=True) if name and each
            }
        except (Unsupported, TypeError, ValueError) as cause:
            reason, help = cause.args if isinstance(cause, Unsupported) else (summary_of(cause), "")
            message = f"the op {node.op} in {_place(node)} cannot be translated: {reason}"
            raise InputError.of(message, help or "write that part with other ops") from cause
    outputs = [values[each.text] if isinstance(each, Name) else None for each in graph.outputs]
    if any(each.is_stale for each in outputs if each):
        raise InputError.of(
            "the model returns a tensor that was changed in place through another view", _OUT_OF_PLACE
        )
    return outputs


def _names(node: Node) -> list[Any]:
    return tf.nest.flatten(list(node.results))


def _results(node: Node, values: dict[str, Value], graph: Graph, training: bool) -> Sequence[Value | None]:
    if node.op in (_WITHOUT_GRADIENT, _AUTOCAST):
        return _block(node, values, training)

    def resolved(argument: Any) -> Any:
        if argument is NotImplemented:
            raise Unsupported("it has an argument of an unknown kind", "")
        if isinstance(argument, list):
            return [resolved(each) for each in argument]
        return values[argument.text].read() if isinstance(argument, Name) else argument

    function, is_in_place = _function_of(node.op)
    assert function
    # The first argument has many names: self, input, tensors and so on.
    (_, first), *rest = node.arguments
    given = {name: resolved(each) for name, each in rest if name not in _IGNORED}
    recorded = [graph.recorded.get(name.text) if name else None for name in _names(node)]
    context = {"in_training": training, "recorded": recorded[0]}
    wanted = {name: each for name, each in context.items() if name in inspect.signature(function).parameters}
    # PyTorch 2.9 records an LSTM's state with one dimension too many, and so also what is computed from it.
    is_misrecorded = node.op == "lstm" or _reads_misrecorded(node, values, graph)
    if is_misrecorded and ("recorded" in wanted or node.op == "sym_size"):
        raise Unsupported(
            "PyTorch 2.9 recorded a wrong shape for an LSTM's state", "export with a later PyTorch"
        )
    x = resolved(first)
    if node.op in REARRANGING and tf.is_tensor(x) and x.op.type == "Sigmoid":
        # The sigmoid stays last, where a loss looks for it.
        returned = [tf.sigmoid(function(x.op.inputs[0], **given, **wanted))]
    else:
        returned = tf.nest.flatten(function(x, **given, **wanted))
    tensors = [
        _as_recorded(each, seen, is_misrecorded) for each, seen in zip(returned, recorded, strict=True)
    ]

    source = values[first.text] if isinstance(first, Name) else None
    if source and is_in_place:
        if node.op[:-1] in REARRANGING or node.op == "detach_":  # They change the tensor, and not its memory.
            source.whole = None
        source.write(tensors[0])
        return [source]
    was = graph.recorded.get(first.text) if source else None
    if not (
        source and node.op in MAY_SHARE_MEMORY and was and recorded[0] and was.dtype == recorded[0].dtype
    ):
        return [Value(each) for each in tensors]
    whole = (source, functools.partial(WRITE_BACK[node.op], **given)) if node.op in WRITE_BACK else None
    return [Value(each, source.sharing, whole) for each in tensors]


def _reads_misrecorded(node: Node, values: dict[str, Value], graph: Graph) -> bool:
    names = [
        each.text for each in tf.nest.flatten([each for _, each in node.arguments]) if isinstance(each, Name)
    ]
    return any(
        not values[name].read().shape.is_compatible_with(graph.recorded[name].shape)
        for name in names
        if name in graph.recorded
    )


def _as_recorded(tensor: Any, recorded: Recorded | None, is_misrecorded: bool) -> Any:
    """A shape that differs from the one that PyTorch saw is a fault in the translation."""
    if tf.is_tensor(tensor):
        require(
            math.prod(filter(None, tensor.shape)) <= MOST_VALUES,
            f"more than {MOST_VALUES:,} values for one example",
        )
    if recorded is None or tensor is None:
        return tensor
    tensor = tf.cast(tensor, computed_as(recorded.dtype))
    if recorded.dtype in (np.uint8, np.int8, np.int16):  # They overflow.
        limits = np.iinfo(recorded.dtype)
        tensor = (tensor - limits.min) % 2**limits.bits + limits.min
    if tensor.shape.is_compatible_with(recorded.shape):
        tensor.set_shape(recorded.shape)
    elif not is_misrecorded:
        raise Unsupported(f"it gives the shape {tensor.shape}, and PyTorch gave {recorded.shape}", "")
    return tensor


def _block(node: Node, values: dict[str, Value], training: bool) -> Sequence[Value | None]:
    """The body of `with torch.no_grad()` or `with torch.autocast(...)`."""
    arguments = [each for _, each in node.arguments]
    start = next(index for index, each in enumerate(arguments) if isinstance(each, Graph))
    operands = [
        values[each.text] if isinstance(each, Name) else Value(each) for each in arguments[start + 1 :]
    ]
    if node.op == _AUTOCAST or arguments[0]:
        return run(arguments[start], operands, training=training)
    reasons = [each.why_fixed for each in operands]
    for each in operands:
        each.why_fixed = each.why_fixed or "a tensor from outside its no_grad block"
    results = run(arguments[start], operands, training=training)
    for each, reason in zip(operands, reasons, strict=True):
        each.why_fixed = reason
    return [
        Value(tf.stop_gradient(each.tensor), each.sharing) if each and tf.is_tensor(each.tensor) else each
        for each in results
    ]
