"""The runtimes that can play a device. Each takes a broadcast, serialized examples and a seed, and gives uploads."""

import pathlib
import threading
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from task_builder.compiler.graph.internals import quietly
from task_builder.compiler.lowering.examples import parse_stored
from task_builder.local.simulate.loops import EXECUTOR, with_plain_loops
from task_builder.runtime.device.client import DeviceClient
from task_builder.runtime.round import graphs
from task_builder.runtime.round.runner import Program, Values, session_config
from task_builder.runtime.round.seeding import Seed
from task_builder.runtime.schema import ExampleSchema


def as_arrays(examples: Sequence[bytes], schema: ExampleSchema) -> dict[str, np.ndarray]:
    """By feature name, as a device client takes them."""
    parsed = parse_stored(schema, tf.constant(examples, tf.string))
    return {name: values.numpy() for name, values in parsed.items()}


class GraphDevice:
    """Runs the client graph in TensorFlow, on the caller's thread: each core has a client of its own."""

    def __init__(self, client: graphs.Graph) -> None:
        config = session_config()
        config.inter_op_parallelism_threads = -1
        config.experimental.executor_type = EXECUTOR
        self._program = Program(with_plain_loops(client), config)

    def run(self, broadcast: Values, examples: Sequence[bytes], seed: Seed) -> Values:
        return self._program.run({**broadcast, graphs.EXAMPLES: np.array(examples, object)}, seed)

    def close(self) -> None:
        self._program.close()


class LiteRtDevice:
    """Runs the litert target's program with the Python device client. Threads may share it."""

    def __init__(self, folder: pathlib.Path, schema: ExampleSchema) -> None:
        self._folder, self._own = folder, threading.local()
        self._schema = schema
        with quietly():  # A process's first interpreter announces its delegate.
            DeviceClient(folder)

    def run(self, broadcast: Values, examples: Sequence[bytes], seed: Seed) -> Values:
        if not hasattr(self._own, "client"):
            self._own.client = DeviceClient(self._folder)
        client, manifest = self._own.client, self._own.client.manifest
        arrays = as_arrays(examples, self._schema)
        number = None if seed is None else int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
        return manifest.upload.unpack(client.run(manifest.broadcast.pack(broadcast), arrays, seed=number))
