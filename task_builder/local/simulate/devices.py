"""The runtimes that can play a device. Each takes a broadcast, examples and a seed, and gives uploads."""

import contextlib
import pathlib
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.compiler.graph.internals import bound_run, quietly
from task_builder.compiler.lowering.examples import parse_stored
from task_builder.local.simulate.loops import EXECUTOR, with_plain_loops
from task_builder.runtime.data import Clients
from task_builder.runtime.device.client import load_program, play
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
from task_builder.runtime.round.runner import MISFITS, Program, Values, session_config
from task_builder.runtime.round.seeding import Seed
from task_builder.runtime.schema import ExampleSchema

_UNLISTED = "\x01"  # No spec can list it.
_MOST_PARSED_BYTES = 256 << 20
_ARRAY_BYTES = 500  # What an array takes beside its values.
_ALIGNMENT = 64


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


def aligned(values: Values) -> Values:
    """TensorFlow reads such arrays where they are. It would copy any other for each client."""
    copies = dict(values)
    for name, value in values.items():
        if isinstance(value, np.ndarray) and value.dtype == np.float32:
            room = np.empty(value.nbytes + _ALIGNMENT, np.uint8)
            start = -room.ctypes.data % _ALIGNMENT
            copies[name] = room[start : start + value.nbytes].view(np.float32).reshape(value.shape)
            copies[name][...] = value
    return copies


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


class _QuickProgram(Program):
    """Runs on the caller's thread, and skips Session.run's Python, which is a tenth of a small client's time."""

    def __init__(self, graph: graphs.Graph) -> None:
        config = session_config()
        config.inter_op_parallelism_threads = -1
        config.experimental.executor_type = EXECUTOR
        super().__init__(graph, config)
        self._runs: dict[tf.compat.v1.Session, Callable[..., list[Any]]] = {}
        self._feeds = [(port.name, tf.as_dtype(port.dtype).as_numpy_dtype) for port in graph.inputs]

    def _fetch(self, session: tf.compat.v1.Session, values: Mapping[str, np.ndarray]) -> Values:
        inputs, outputs = self._ports.inputs, self._ports.outputs
        if session not in self._runs:
            self._runs[session] = bound_run(session, [p.tensor for p in inputs], [p.tensor for p in outputs])
        found = self._runs[session](*(np.asarray(values[name], dtype) for name, dtype in self._feeds))
        return {port.name: value for port, value in zip(outputs, found, strict=True)}

    def close(self) -> None:
        self._runs.clear()  # Each frees its handle in its session.
        super().close()


class GraphDevice:
    """Runs the client graph in TensorFlow, on the caller's thread: each core has a client of its own."""

    def __init__(self, client: graphs.Graph) -> None:
        self._client, plain = client, with_plain_loops(client)
        self._parse = plain and _QuickProgram(plain.parse)
        self._work = _QuickProgram(plain.work if plain else client)
        self._parsed: weakref.WeakKeyDictionary[Clients, dict[int, Values]] = weakref.WeakKeyDictionary()
        self._room = _MOST_PARSED_BYTES

    def run(self, broadcast: Values, examples: Sequence[bytes], seed: Seed) -> Values:
        return self._work.run(broadcast | self._read(examples), seed)

    def run_client(self, broadcast: Values, clients: Clients, index: int, seed: Seed) -> Values:
        try:
            return self._work.run(broadcast | self._arrays(clients, index), seed)
        except MISFITS:
            pass
        # The quick executor does not say which op failed, and the message for the user goes by that.
        with contextlib.closing(Program(self._client)) as built:
            return built.run(broadcast | {graphs.EXAMPLES: np.array(clients.examples(index), object)}, seed)

    def _arrays(self, clients: Clients, index: int) -> Values:
        """It keeps those of the first clients that it meets, for the next time that they take part."""
        kept = self._parsed.setdefault(clients, {})
        if (arrays := kept.get(index)) is None:
            arrays = self._read(examples := clients.examples(index))
            size = sum(each.nbytes + _ARRAY_BYTES for each in arrays.values())
            if any(each.dtype == object for each in arrays.values()):  # These hold only the texts' addresses.
                size += sum(map(len, examples))
            if size <= self._room:
                kept[index], self._room = arrays, self._room - size
        return arrays

    def _read(self, examples: Sequence[bytes]) -> Values:
        serialized = {graphs.EXAMPLES: np.array(examples, object)}
        return self._parse.run(serialized) if self._parse else serialized

    def close(self) -> None:
        self._work.close()
        if self._parse:
            self._parse.close()


class LiteRtDevice:
    """Runs the litert target's program as the Python device client does. Threads may share it."""

    def __init__(self, folder: pathlib.Path, schema: ExampleSchema) -> None:
        self._folder, self._own = folder, threading.local()
        self._schema = schema
        with quietly():  # A process's first interpreter announces its delegate.
            load_program(folder)

    def run(self, broadcast: Values, examples: Sequence[bytes], seed: Seed) -> Values:
        if not hasattr(self._own, "program"):
            self._own.program = load_program(self._folder)
        manifest, call = self._own.program
        arrays = as_arrays(
            examples, self._schema, {f.name: f.columns for f in manifest.features if f.columns}
        )
        number = None if seed is None else int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
        vector, random = manifest.broadcast.pack(broadcast), np.random.default_rng(number)
        return manifest.upload.unpack(play(manifest, call, vector, arrays, random))
