"""Runs the device's flatbuffer once on made-up examples, so that a plan that cannot run is never shipped."""

import pathlib
import tempfile

import numpy as np

from task_builder.device.runner import DeviceRunner
from task_builder.diagnostics import InputError, error
from task_builder.runtime.checkpoints import decode_checkpoint, encode_checkpoint
from task_builder.runtime.data import encode_examples, write_records
from task_builder.runtime.graphs import Round
from task_builder.runtime.runner import Values
from task_builder.runtime.schema import Feature

_MOST_EXAMPLES = 8


def _made_up(feature: Feature, count: int) -> np.ndarray:
    """Zero is a valid id and class in any model, and a number between 0 and 1 is a valid probability."""
    shape = (count, *feature.shape)
    if feature.stored_as == "float_list":
        return np.random.default_rng(0).uniform(0.1, 0.9, shape).astype(np.float32)
    return np.full(shape, b"a", object) if feature.stored_as == "bytes_list" else np.zeros(shape, np.int64)


def try_on_device(flatbuffer: bytes, round_: Round, broadcast: Values, batch_size: int) -> None:
    count = min(batch_size + 1, _MOST_EXAMPLES)  # Where that is cheap, a full batch and then a short one.
    examples = encode_examples(round_.schema, {f.name: _made_up(f, count) for f in round_.schema.features})
    with tempfile.TemporaryDirectory() as folder:
        checkpoint, records, update = (pathlib.Path(folder, name) for name in ("in", "examples", "out"))
        checkpoint.write_bytes(encode_checkpoint(broadcast))
        write_records(records, examples)
        try:
            DeviceRunner(flatbuffer).run(checkpoint, records, update)
        except InputError as failure:
            raise _refusal(" ".join(str(failure.__cause__).split())[:400]) from failure
        uploads = decode_checkpoint(update.read_bytes())
    for port in round_.client.outputs:
        value = np.asarray(uploads.get(port.name))
        if (value.dtype.name, value.shape) != (port.dtype, port.shape) or not np.isfinite(value).all():
            raise _refusal(f"it did not write {port.name} as finite {port.dtype} of shape {port.shape}")


def _refusal(reason: str) -> InputError:
    return InputError(
        error(
            f"the device's program failed its trial run on made-up examples: {reason}",
            "replace that part of the model (docs/android.md lists what runs), or leave odp out of --targets",
            field="model",
        )
    )
