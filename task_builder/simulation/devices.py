"""The two ways to run one client's work. Threads may share either."""

import pathlib
import tempfile
from collections.abc import Sequence

import numpy as np

from task_builder.bundle import layout
from task_builder.bundle.reading import Bundle
from task_builder.device.runner import DeviceRunner
from task_builder.proto import plan_pb2
from task_builder.runtime import graphs
from task_builder.runtime.checkpoints import decode_checkpoint, encode_checkpoint
from task_builder.runtime.data import write_records
from task_builder.runtime.runner import Program, Values, session_config
from task_builder.runtime.seeding import Seed
from task_builder.simulation.loops import with_plain_loops


class GraphDevice:
    """Runs the client graph in TensorFlow, on the caller's thread: each core has a client of its own."""

    def __init__(self, client: graphs.Graph) -> None:
        config = session_config()
        config.inter_op_parallelism_threads = -1
        config.experimental.executor_type = "SINGLE_THREADED_EXECUTOR"
        self._program = Program(with_plain_loops(client), config)

    def run(self, broadcast: Values, examples: Sequence[bytes], seed: Seed) -> Values:
        return self._program.run({**broadcast, graphs.EXAMPLES: np.array(examples, object)}, seed)

    def close(self) -> None:
        self._program.close()


class Phone:
    """Runs the flatbuffer as a phone would, with files in and out."""

    def __init__(self, bundle: Bundle, phase: str) -> None:
        plan = (bundle.path / "odp" / phase / layout.ODP_CLIENT_PLAN).read_bytes()
        self._device = DeviceRunner(plan_pb2.ClientOnlyPlan.FromString(plan).tflite_graph)

    def run(self, broadcast: Values, examples: Sequence[bytes], seed: Seed) -> Values:
        number = None if seed is None else int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
        with tempfile.TemporaryDirectory() as folder:
            checkpoint, records, update = (pathlib.Path(folder, name) for name in ("in", "examples", "out"))
            checkpoint.write_bytes(encode_checkpoint(broadcast))
            write_records(records, examples)
            self._device.run(checkpoint, records, update, number)
            return decode_checkpoint(update.read_bytes())

    def close(self) -> None:
        """Nothing outlives a run."""
