"""Runs a client's work as a phone would: the flatbuffer, with files in and out."""

import pathlib
import tempfile
from collections.abc import Sequence

import numpy as np

from task_builder.bundle import layout
from task_builder.bundle.reading import Bundle
from task_builder.device.runner import DeviceRunner
from task_builder.proto import plan_pb2
from task_builder.runtime.checkpoints import decode_checkpoint, encode_checkpoint
from task_builder.runtime.data import write_records
from task_builder.runtime.runner import Values
from task_builder.runtime.seeding import Seed


class Phone:
    """Its `client` is Runner's. Threads may share it."""

    def __init__(self, bundle: Bundle, phase: str) -> None:
        plan = (bundle.path / "odp" / phase / layout.ODP_CLIENT_PLAN).read_bytes()
        self._device = DeviceRunner(plan_pb2.ClientOnlyPlan.FromString(plan).tflite_graph)

    def client(self, broadcast: Values, examples: Sequence[bytes], seed: Seed = None) -> Values:
        number = None if seed is None else int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
        with tempfile.TemporaryDirectory() as folder:
            checkpoint, records, update = (pathlib.Path(folder, name) for name in ("in", "examples", "out"))
            checkpoint.write_bytes(encode_checkpoint(broadcast))
            write_records(records, examples)
            self._device.run(checkpoint, records, update, number)
            return decode_checkpoint(update.read_bytes())
