"""What every trial run of a device's flatbuffer needs: made-up examples, and a comparison with TensorFlow."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from task_builder.runtime.data import encode_examples
from task_builder.runtime.raw_columns import NUMBER, Column
from task_builder.runtime.round import graphs
from task_builder.runtime.round.graphs import Port, Role
from task_builder.runtime.round.runner import MISFITS, Runner, Values
from task_builder.runtime.schema import Feature
from task_builder.support.diagnostics import Diagnostic, warning

_MOST_EXAMPLES = 8
_TOLERANCE = 0.02
_ROUNDING = 1e-5


def made_up_examples(runner: Runner, broadcast: Values, batch_size: int) -> dict[str, np.ndarray]:
    """Whole numbers alternate between 1 and 0, since a batch of zeros may be all padding and try nothing."""
    schema = runner.round.schema
    count = min(batch_size + 1, _MOST_EXAMPLES)  # Where that is cheap, a full batch and then a short one.
    examples = {feature.name: _made_up(feature, count) for feature in schema.features}
    if ids := [feature.name for feature in schema.inputs if feature.stored_as == "int64_list"]:
        try:
            runner.client(broadcast, encode_examples(schema, examples))
        except MISFITS:  # An Embedding of one row takes only 0.
            examples |= {name: 0 * examples[name] for name in ids}
    return examples


def _made_up(feature: Feature, count: int) -> np.ndarray:
    """A number between 0 and 1 is a valid probability."""
    shape = (count, *feature.shape)
    if feature.stored_as == "float_list":
        return np.random.default_rng(0).uniform(0.1, 0.9, shape).astype(np.float32)
    if feature.stored_as == "bytes_list":
        return np.full(shape, b"a", object)
    return np.arange(1, math.prod(shape) + 1).reshape(shape) % 2


def made_up_values(column: Column, count: int) -> list[object]:
    """For a raw column. The second is missing."""
    values: list[object] = list(
        itertools.islice(itertools.cycle([*column.tokens[:1], column.alphabet[:2]]), count)
    )
    if column.kind == NUMBER:
        values = np.random.default_rng(0).uniform(column.minimum, column.maximum, count).tolist()
    return [None if index == 1 else value for index, value in enumerate(values)]


def disagreements(
    ports: Sequence[Port], found: Values, expected: Values, device_runtime: str
) -> list[Diagnostic]:
    """TFLite has faults that give finite, wrong numbers. But unstable training does too, so this only warns."""
    # Metrics that count, such as accuracy, can flip on a tie.
    compared = (port.name for port in ports if port.role is Role.UPDATE or port.name == graphs.LOSS)
    for name in compared:
        distance, size = np.linalg.norm(found[name] - expected[name]), np.linalg.norm(expected[name])
        if distance > _TOLERANCE * size + _ROUNDING:
            message = (
                f"on made-up examples, a device's {name} is {distance:.3g} away from TensorFlow's, "
                f"whose norm is {size:.3g}"
            )
            help = (
                "either the device's runtime computes this model wrongly, or its training is unstable; "
                f"compare `build_task simulate` with and without --device_runtime={device_runtime} before you upload"
            )
            return [warning(message, help, field="model")]
    return []
