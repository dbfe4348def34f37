"""Finds inputs that are far out of scale. A model then trains to the base rate, and nothing fails."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from task_builder.compiler.graph.nodes import node_name
from task_builder.compiler.graph.pure_graph import PureGraph
from task_builder.runtime.data.errors import listed
from task_builder.runtime.data.records import values_of
from task_builder.runtime.schema import ExampleSchema

_LARGE, _TINY = 20, 1e-3  # As a root mean square, and as the largest size.
_ONLY_MOVE = {
    "Identity",
    "Cast",
    "Reshape",
    "Squeeze",
    "ExpandDims",
    "Transpose",
    "ConcatV2",
    "StridedSlice",
    "Pad",
}
_WEIGH = ("MatMul", "Conv", "Einsum")


def reads_unscaled(inference: PureGraph, inputs: int) -> list[bool]:
    """For each of the model's inputs: whether weights multiply it as it comes."""
    found = []
    for placeholder in [node.name for node in inference.graph_def.node if node.op == "Placeholder"][-inputs:]:
        unchanged, is_weighed = {placeholder}, False
        for node in inference.graph_def.node:
            data = node.input if node.op == "ConcatV2" or node.op not in _ONLY_MOVE else node.input[:1]
            if not unchanged.isdisjoint(map(node_name, data)):
                is_weighed |= any(word in node.op for word in _WEIGH)
                if node.op in _ONLY_MOVE:
                    unchanged.add(node.name)
        found.append(is_weighed)
    return found


def scale_warnings(
    examples: Sequence[bytes], schema: ExampleSchema, unscaled: Sequence[bool], columns: Sequence[str]
) -> Iterator[str]:
    """`columns` are the table's inputs, if each holds one value."""
    large: dict[str, float] = {}
    tiny: dict[str, float] = {}
    ends = np.cumsum([math.prod(feature.shape) for feature in schema.inputs])
    for feature, end, is_unscaled in zip(schema.inputs, ends, unscaled, strict=True):
        if not (examples and is_unscaled and feature.dtype != "string"):
            continue
        values, names = values_of(examples, feature).astype(float), [feature.name]
        if len(columns) == ends[-1]:
            names = list(columns[end - values.shape[1] : end])
        for name, column in zip(names, values.reshape(-1, len(names)).T, strict=True):
            if (size := math.sqrt(np.mean(column**2))) > _LARGE:
                large[name] = size
            elif 0 < (size := np.abs(column).max()) < _TINY:
                tiny[name] = size
    for sizes, word, extreme in ((large, "large", max), (tiny, "small", min)):
        if sizes:
            yield (
                f"the values of {listed(list(sizes))} are far too {word} (about {extreme(sizes.values()):.2g}) for "
                "a model that does not scale them, so it may learn only the base rate; give their ranges in "
                "data.columns, or start the model with a Rescaling layer"
            )
