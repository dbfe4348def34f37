"""The runtimes that can play a device. Each takes a broadcast, serialized examples and a seed, and gives uploads."""

import pathlib
import threading
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from task_builder.compiler.graph.internals import quietly
from task_builder.compiler.lowering.examples import parse_stored
from task_builder.local.simulate.loops import EXECUTOR, with_plain_loops
from task_builder.runtime.device.client import DeviceClient
from task_builder.runtime.raw_columns import (
    CATEGORY,
    FIRST_WORD,
    LETTERS,
    NUMBER,
    PADDING,
    START,
    UNKNOWN,
    WORD_IDS,
    Column,
)
from task_builder.runtime.round import graphs
from task_builder.runtime.round.runner import Program, Values, session_config
from task_builder.runtime.round.seeding import Seed
from task_builder.runtime.schema import ExampleSchema

_UNLISTED = "\x01"  # No spec can list it.


def as_arrays(
    examples: Sequence[bytes], schema: ExampleSchema, raw: Mapping[str, Sequence[Column]]
) -> dict[str, np.ndarray]:
    """As a device client takes them: by feature name, but with raw values for a feature in `raw`."""
    parsed = parse_stored(schema, tf.constant(examples, tf.string))
    held = {name: values.numpy() for name, values in parsed.items()}
    tables = {name: held.pop(name) for name in raw}
    for name, columns in raw.items():  # The label comes last, and has a text's last word too.
        ends = np.cumsum([column.width for column in columns])
        parts = np.split(tables[name].reshape(len(examples), ends[-1]), ends[:-1], 1)
        for column, part in zip(columns, parts, strict=True):
            values = [_raw_value(column, row) for row in part.tolist()]
            # Such letters spell some of what the same column's category calls other.
            if column.kind == LETTERS and not column.splits:
                values = [spelt or listed for spelt, listed in zip(values, held[column.name], strict=True)]
            held[column.name] = np.array(values, object)
    return held


def _raw_value(column: Column, row: Sequence[float]) -> float | str | None:
    """One that is prepared to this row. The file's own is not kept."""
    if column.kind == NUMBER:
        return None if row[1] else row[0] * column.scale + column.center
    if column.kind == CATEGORY:
        return None if row[-1] else _UNLISTED if row[-2] else column.tokens[row.index(1)]
    if column.kind == WORD_IDS:
        ids = (int(each) for each in row if each not in (PADDING, START))
        return " ".join(_UNLISTED if each == UNKNOWN else column.tokens[each - FIRST_WORD] for each in ids)
    spellings = (row[start : start + column.longest] for start in range(0, len(row), column.longest))
    return " ".join("".join(column.alphabet[int(i) - 1] for i in each if i) for each in spellings if each[0])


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
        arrays = as_arrays(
            examples, self._schema, {f.name: f.columns for f in manifest.features if f.columns}
        )
        number = None if seed is None else int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
        return manifest.upload.unpack(client.run(manifest.broadcast.pack(broadcast), arrays, seed=number))
