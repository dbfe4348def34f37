"""Runs a device's flatbuffer on this machine."""

import glob
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.compiler.graph.internals import quietly, schema
from task_builder.compiler.litert import tflite
from task_builder.compiler.litert.trial import disagreements, made_up_examples
from task_builder.runtime.data import encode_examples, write_records
from task_builder.runtime.round.checkpoints import decode_checkpoint, encode_checkpoint
from task_builder.runtime.round.runner import Runner, Values
from task_builder.runtime.round.seeding import RANDOM_OPS, Seed, is_random
from task_builder.support.diagnostics import Diagnostic, InputError

_RANDOM_BUILTINS = {
    schema.BuiltinOperator.RANDOM_UNIFORM: "RandomUniform",
    schema.BuiltinOperator.RANDOM_STANDARD_NORMAL: "RandomStandardNormal",
}
# Every seed has bit 62 set. All then serialize to the same length, so one can overwrite another in place.
_SEED_BIT = 1 << 62
_PLACEHOLDER_SEED = _SEED_BIT | 0x15EED5EED5EED5EE
# TFLite follows a failure's cause with each node that it passed through.
_CALL_STACK = re.compile(r"\[\[\{\{|Node number")


class DeviceRunner:
    """Plays a phone, with a TFRecord file in place of its example store. Threads may share one runner."""

    def __init__(self, flatbuffer: bytes) -> None:
        model = tflite.unpack(flatbuffer)
        _read_records_instead(model)
        self._unseeded = tflite.pack(model)
        self._seedable = tflite.pack(model) if _make_seedable(model) else None
        with quietly():  # A process's first interpreter announces itself.
            _interpreter(self._unseeded)

    def run(
        self, input_checkpoint: Path, records: Path, output_checkpoint: Path, seed: int | None = None
    ) -> None:
        """Does one device's work for one round. A seed makes random ops, such as Dropout's, repeatable."""
        content = self._unseeded
        if seed is not None and self._seedable:
            mixed = int(np.random.SeedSequence(seed % 2**128).generate_state(1, np.uint64)[0])
            content = self._seedable.replace(_encoded(_PLACEHOLDER_SEED), _encoded(_SEED_BIT | mixed >> 2))
        try:
            interpreter = _interpreter(content)
            # The checkpoint reader takes its path as a pattern.
            paths = (str(records), glob.escape(os.path.abspath(input_checkpoint)), str(output_checkpoint))
            for index, path in enumerate(paths):
                interpreter.set_tensor(index, np.array(os.fsencode(path)))
            interpreter.invoke()
        except (RuntimeError, ValueError) as failure:
            reason = " ".join(_CALL_STACK.split(str(failure))[0].split())
            raise InputError.of(
                f"the device's program failed on the examples in {records}: {reason}",
                "check the examples against the schema in the report, and for a label or id out of range",
            ) from failure

    def run_on(self, broadcast: Values, examples: Sequence[bytes], seed: Seed = None) -> Values:
        """The same from values in memory, through temporary files."""
        number = None if seed is None else int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
        with tempfile.TemporaryDirectory() as folder:
            checkpoint, records, update = (Path(folder, name) for name in ("in", "examples", "out"))
            checkpoint.write_bytes(encode_checkpoint(broadcast))
            write_records(records, examples)
            self.run(checkpoint, records, update, number)
            return decode_checkpoint(update.read_bytes())


def _interpreter(content: bytes) -> tf.lite.Interpreter:
    resolver = tf.lite.experimental.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = tf.lite.Interpreter(
        model_content=content, num_threads=1, experimental_op_resolver_type=resolver
    )
    interpreter.allocate_tensors()
    return interpreter


def _read_records_instead(model: Any) -> None:
    """Swaps ExternalDataset for a TFRecordDataset that takes the token as its file name."""
    main = model.subgraphs[0]
    # A string tensor is a count, the offsets of each string's start and of the end, and then the text.
    uncompressed = _add_scalar(model, schema.TensorType.STRING, np.array([1, 12, 12], "<i4"))
    buffer_size = _add_scalar(model, schema.TensorType.INT64, np.array([1 << 16], "<i8"))
    for operator in main.operators:
        node = tflite.flex_node(model, operator)
        if node and node.op == "ExternalDataset":
            operator.inputs = [operator.inputs[0], uncompressed, buffer_size]
            tflite.set_flex_node(model, operator, tf.compat.v1.NodeDef(op="TFRecordDataset", input=[""] * 3))
    tflite.drop_unused_codes(model)


def _add_scalar(model: Any, tensor_type: int, content: np.ndarray) -> int:
    buffer, tensor = schema.BufferT(), schema.TensorT()
    buffer.data = content.view(np.uint8)
    tensor.type, tensor.shape, tensor.buffer = tensor_type, [], len(model.buffers)
    model.buffers.append(buffer)
    model.subgraphs[0].tensors.append(tensor)
    return len(model.subgraphs[0].tensors) - 1


def _make_seedable(model: Any) -> bool:
    """Swaps random built-ins for TensorFlow's kernels, and says whether there were any.

    A seeded built-in starts its sequence again whenever a tensor is resized, so steps would share a mask.
    """
    count = 0
    for graph in model.subgraphs:
        for operator in graph.operators or ():
            node = tflite.flex_node(model, operator)
            if op := _RANDOM_BUILTINS.get(model.operatorCodes[operator.opcodeIndex].builtinCode):
                is_long = graph.tensors[operator.inputs[0]].type == schema.TensorType.INT64
                node = tf.compat.v1.NodeDef(op=op, input=[""])
                node.attr["T"].type = (tf.int64 if is_long else tf.int32).as_datatype_enum
                node.attr["dtype"].type = tf.float32.as_datatype_enum
            if node and node.op in RANDOM_OPS:
                count += 1
                node.attr["seed"].i, node.attr["seed2"].i = _PLACEHOLDER_SEED, count
                tflite.set_flex_node(model, operator, node)
    return count > 0


def _encoded(seed: int) -> bytes:
    return tf.compat.v1.AttrValue(i=seed).SerializeToString()


def try_on_device(flatbuffer: bytes, runner: Runner, state: Values, batch_size: int) -> list[Diagnostic]:
    """Raises InputError if it cannot run, and returns a warning if its numbers are not TensorFlow's."""
    round_, broadcast = runner.round, runner.broadcast(state)
    examples = encode_examples(round_.schema, made_up_examples(runner, broadcast, batch_size))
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
    return disagreements(round_.client.outputs, uploads, runner.client(broadcast, examples), "tflite")


def _refusal(reason: str) -> InputError:
    return InputError.of(
        f"the device's program failed its trial run on made-up examples: {reason}",
        "replace that part of the model (docs/odp.md lists what runs), or leave odp out of --targets",
        field="model",
    )
