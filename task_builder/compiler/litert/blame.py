"""Says which part of a model is behind an op that a device lacks, or behind a failure of the converter."""

import collections
import dataclasses
import re
from typing import Any

# Scopes that TensorFlow and the compiler add around the one that names a layer.
_WRAPPER_SCOPE = re.compile(
    r"(gradient_tape|gradients|step|(Stateful)?PartitionedCall|sequential|model)(_\d+)?|call\d+|\."
)
_PLACES_SHOWN = 4
_SCOPES_SHOWN = 3  # A layer may be inside models that have names of their own.


@dataclasses.dataclass(frozen=True)
class TensorFlowOp:
    """An op that a device needs beyond TFLite's built-ins."""

    name: str
    nodes: tuple[str, ...]  # Where it came from: names in the client graph.


def tensorflow_ops(model: Any) -> tuple[TensorFlowOp, ...]:
    nodes: dict[str, list[str]] = collections.defaultdict(list)
    for graph in model.subgraphs:
        for operator in graph.operators or ():
            if code := model.operatorCodes[operator.opcodeIndex].customCode:
                # The converter names a tensor after the nodes it came from, joined by semicolons.
                names = [graph.tensors[index].name.decode() for index in operator.outputs[:1]]
                nodes[code.decode().removeprefix("Flex")] += [name.split(";")[0] for name in names]
    return tuple(TensorFlowOp(op, tuple(nodes[op])) for op in sorted(nodes))


def first_cause(message: str) -> str:
    """Picks the line that matters from the converter's message, which may run to pages of MLIR."""
    lines = [line for line in message.splitlines() if line.strip()] or ["it gave no reason"]
    line = next((line for line in lines if "error:" in line), lines[0])
    place, _, cause = line.rpartition("): ")
    node = re.search(r'"([^",: @]+)(@\w+)?"', place)
    return f"{cause[:300]} (at the node {node[1]!r})" if node else line[:300]


def places(nodes: tuple[str, ...]) -> str:
    found = list(dict.fromkeys(map(_place, nodes))) or ["the device's graph"]
    rest = len(found) - _PLACES_SHOWN
    return ", ".join(found[:_PLACES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def _place(node: str) -> str:
    """Names the layer or the loss that a node belongs to."""
    *scopes, _ = node.split("/")
    named = [scope for scope in scopes if not _WRAPPER_SCOPE.fullmatch(scope)][:_SCOPES_SHOWN]
    if not named:
        return f"the node {node!r}"
    part = "the loss" if "loss" in named else f"the layer {'/'.join(named)!r}"
    return f"the gradient of {part}" if any(scope.startswith("gradient") for scope in scopes) else part
