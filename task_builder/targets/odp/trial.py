"""Runs the device's flatbuffer once on made-up examples, so that a plan that cannot run is never shipped."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from task_builder.diagnostics import Diagnostic, InputError, error, warning
from task_builder.runtime import graphs
from task_builder.runtime.data import encode_examples
from task_builder.runtime.graphs import Port, Role
from task_builder.runtime.runner import Runner, Values
from task_builder.runtime.schema import Feature
from task_builder.runtime.seeding import is_random
from task_builder.targets.odp.phone import DeviceRunner

_MOST_EXAMPLES = 8
_TOLERANCE = 0.02
_ROUNDING = 1e-5


def _made_up(feature: Feature, count: int) -> np.ndarray:
    """Zero is a valid id and class in any model, and a number between 0 and 1 is a valid probability."""
    shape = (count, *feature.shape)
    if feature.stored_as == "float_list":
        return np.random.default_rng(0).uniform(0.1, 0.9, shape).astype(np.float32)
    return np.full(shape, b"a", object) if feature.stored_as == "bytes_list" else np.zeros(shape, np.int64)


def try_on_device(flatbuffer: bytes, runner: Runner, state: Values, batch_size: int) -> list[Diagnostic]:
    """Raises InputError if it cannot run, and returns a warning if its numbers are not TensorFlow's."""
    round_, broadcast = runner.round, runner.broadcast(state)
    count = min(batch_size + 1, _MOST_EXAMPLES)  # Where that is cheap, a full batch and then a short one.
    examples = encode_examples(round_.schema, {f.name: _made_up(f, count) for f in round_.schema.features})
    try:
        uploads = DeviceRunner(flatbuffer).run_on(broadcast, examples)
    except InputError as failure:
        raise _refusal(" ".join(str(failure.__cause__).split())[:400]) from failure
    for port in round_.client.outputs:
        value = np.asarray(uploads.get(port.name))
        if (value.dtype.name, value.shape) != (port.dtype, port.shape) or not np.isfinite(value).all():
            raise _refusal(f"it did not write {port.name} as finite {port.dtype} of shape {port.shape}")
    if is_random(tf.compat.v1.GraphDef.FromString(round_.client.graph_def)):
        return []
    return _disagreements(round_.client.outputs, uploads, runner.client(broadcast, examples))


def _disagreements(ports: Sequence[Port], found: Values, expected: Values) -> list[Diagnostic]:
    """TFLite has faults that give finite, wrong numbers. But unstable training does too, so this only warns."""
    # Metrics that count, such as accuracy, can flip on a tie.
    compared = (port.name for port in ports if port.role is Role.UPDATE or port.name == graphs.LOSS)
    for name in compared:
        distance, size = np.linalg.norm(found[name] - expected[name]), np.linalg.norm(expected[name])
        if distance > _TOLERANCE * size + _ROUNDING:
            message = (
                f"on made-up examples, a phone's {name} is {distance:.3g} away from TensorFlow's, "
                f"whose norm is {size:.3g}"
            )
            help = (
                "either TFLite computes this model wrongly, or its training is unstable; "
                "compare `build_task simulate` with and without --device_runtime=tflite before you upload"
            )
            return [warning(message, help, field="model")]
    return []


def _refusal(reason: str) -> InputError:
    return InputError(
        error(
            f"the device's program failed its trial run on made-up examples: {reason}",
            "replace that part of the model (docs/android.md lists what runs), or leave odp out of --targets",
            field="model",
        )
    )
