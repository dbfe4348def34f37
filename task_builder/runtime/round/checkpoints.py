"""Checkpoints in TensorFlow's single-file (V1) format, the one that ODP's server and devices use."""

import contextlib
import dataclasses
import glob
import gzip
import json
import pathlib
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..files import scratch
from .graphs import WEIGHTS

SIMULATION = "simulation/"  # Starts the names of what only a simulation or a rehearsal keeps in a checkpoint.
ORIGIN = "origin"  # The tensor that names a checkpoint's task. The first two releases wrote none.


class CheckpointError(Exception):
    """The bytes are not a checkpoint."""


@dataclasses.dataclass(frozen=True)
class Origin:
    """The task that made a checkpoint."""

    # The privacy record, in its JSON form, of each build that ran some of the rounds.
    builds: Sequence[Mapping[str, Any]]
    key: str = ""  # Shared by all the builds that may go on from the checkpoint's ledger or run folder.

    def tensors(self) -> dict[str, np.ndarray]:
        return {ORIGIN: np.array(json.dumps(dataclasses.asdict(self), sort_keys=True).encode())}

    @classmethod
    def of(cls, values: Mapping[str, np.ndarray]) -> "Origin | None":
        if ORIGIN not in values:
            return None
        try:
            fields = json.loads(np.asarray(values[ORIGIN]).item())
            return cls([dict(each) for each in fields["builds"]], str(fields["key"]))
        except (ValueError, KeyError, TypeError, RecursionError) as cause:
            raise CheckpointError("the name of its task is damaged") from cause


def public_part(state: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The weights and their origin. The rest is secret: with correlated noise it holds earlier rounds' noise."""
    return {name: value for name, value in state.items() if name.startswith(WEIGHTS) or name == ORIGIN}


# Both directions go through a private folder: TensorFlow reads a path as a pattern, and creates files that
# anyone may read, while a server checkpoint holds noise, which must stay secret. The next call clears away a
# folder that a killed process left.


def _private_folder() -> contextlib.AbstractContextManager[pathlib.Path]:
    return scratch(pathlib.Path(tempfile.gettempdir()), "task_builder-checkpoint-")


def encode_checkpoint(values: Mapping[str, np.ndarray]) -> bytes:
    with _private_folder() as folder, tf.device("/CPU:0"):
        path = folder / "checkpoint"
        data = [tf.constant(value) for value in values.values()]
        slices = [""] * len(data)
        tf.raw_ops.SaveSlices(
            filename=str(path), tensor_names=list(values), shapes_and_slices=slices, data=data
        )
        return path.read_bytes()


def decode_checkpoint(data: bytes) -> dict[str, np.ndarray]:
    """Takes gzipped bytes too, as ODP's server writes them."""
    with _private_folder() as folder:
        path = folder / "checkpoint"
        try:
            path.write_bytes(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data)
            reader = tf.compat.v1.train.NewCheckpointReader(glob.escape(str(path)))
            return {name: reader.get_tensor(name) for name in sorted(reader.get_variable_to_shape_map())}
        except (tf.errors.OpError, gzip.BadGzipFile, EOFError, zlib.error, RuntimeError) as cause:
            raise CheckpointError("it is not a single-file TensorFlow checkpoint, or is cut short") from cause
