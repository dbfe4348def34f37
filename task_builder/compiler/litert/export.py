"""Converts a trained model to a .tflite file for prediction, with the rewrites and repairs of a device program."""

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.compiler.graph import internals
from task_builder.compiler.graph.canonical import canonical_graph
from task_builder.compiler.graph.internals import GraphDef
from task_builder.compiler.graph.nodes import make_node, node_name
from task_builder.compiler.graph.pure_graph import PureGraph
from task_builder.compiler.litert import blame, export_check, tflite
from task_builder.compiler.litert.repairs import protect_shared_buffers
from task_builder.compiler.litert.rewrite import prepare
from task_builder.models.failures import summary_of
from task_builder.models.inference import Predictor, has_recurrent_loop
from task_builder.support.diagnostics import TaskBuilderError

# Each gives values of its first input, in another arrangement.
_REARRANGING = (
    "ExpandDims",
    "Identity",
    "Reshape",
    "Slice",
    "Squeeze",
    "StridedSlice",
    "Transpose",
    "Unpack",
)
# The input of each that holds indices.
_INDEXING = {"DenseBincount": 0, "GatherV2": 1, "OneHot": 0}


def checked_tflite(predictor: Predictor) -> bytes:
    """Raises TaskBuilderError unless the file gives the model's predictions."""
    trials = export_check.make_trials(predictor)
    rewritten = dataclasses.replace(predictor, graph=_rewritten(predictor))
    model = _converted(rewritten, narrowed := _wide_ids(predictor))
    if narrowed and blame.tensorflow_ops(model):  # LiteRT.js cannot run it either way.
        model = _converted(rewritten, ())
    protect_shared_buffers(model)
    _declare_one_example(model, trials[0].expected)
    flatbuffer = tflite.pack(model)
    export_check.check(flatbuffer, trials, needs_tensorflow=bool(blame.tensorflow_ops(model)))
    return flatbuffer


def _placeholders(graph: PureGraph) -> list[Any]:
    return [node for node in graph.graph_def.node if node.op == "Placeholder"]


def _rewritten(predictor: Predictor) -> PureGraph:
    original = predictor.graph.graph_def
    outputs = original.node[-1].input[: predictor.output_count]
    prepared, results = prepare(original, outputs, takes_a_batch=True)
    nodes = [
        *_placeholders(predictor.graph),
        *(node for node in prepared.node if node.op != "Placeholder"),
        make_node(original.node[-1].name, "IdentityN", results),
    ]
    graph = GraphDef(node=nodes, library=prepared.library, versions=prepared.versions)
    if graph.library.function:
        canonical_graph(graph)
    return PureGraph(graph)


def _wide_ids(predictor: Predictor) -> list[str]:
    """The int64 inputs that index a table, and so fit in int32. LiteRT.js loads no file that takes int64 or text."""
    if any(spec.dtype == tf.string for spec in predictor.inputs):
        return []
    readers = collections.defaultdict(list)
    for node in predictor.graph.graph_def.node:
        for place, tensor in enumerate(node.input):
            readers[node_name(tensor)].append((node, place))

    def is_index(name: str) -> bool:
        return any(
            _INDEXING.get(node.op) == place
            or (node.op == "Cast" and node.attr["DstT"].type == tf.int32.as_datatype_enum)
            or (node.op in _REARRANGING and place == 0 and is_index(node.name))
            for node, place in readers[name]
        )

    arguments = _placeholders(predictor.graph)[len(predictor.weights) :]
    pairs = zip(predictor.inputs, arguments, strict=True)
    return [spec.name for spec, node in pairs if spec.dtype == tf.int64 and is_index(node.name)]


def _converted(predictor: Predictor, narrowed: Sequence[str]) -> Any:
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [predictor.function(narrowed).get_concrete_function()], tf.Module()
    )
    # TensorFlow's ops are used only where TFLite has none of its own, as for hashing strings.
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
    if has_recurrent_loop(predictor.graph):
        internals.keep_tensor_lists(converter)
    try:
        with internals.quietly():
            return tflite.unpack(converter.convert())
    except Exception as cause:  # The converter's error has no public class.
        missing = re.search(r"^Custom ops: (.*)", str(cause), re.MULTILINE)
        reason = f"it has no op for {missing[1]}" if missing else summary_of(cause)
        raise TaskBuilderError.of(
            f"TFLite cannot convert the model: {reason}", "export it in another form"
        ) from cause


def _declare_one_example(model: Any, outputs: Mapping[str, np.ndarray]) -> None:
    """LiteRT.js loads no file that declares an unknown size. The ops still take any batch, once an input is resized."""
    (signature,) = model.signatureDefs
    tensors = model.subgraphs[signature.subgraphIndex].tensors
    for entry in signature.outputs:  # The converter may not know the other sizes either.
        tensors[entry.tensorIndex].shape = [1, *outputs[entry.name.decode()].shape[1:]]
    for entry in (*signature.inputs, *signature.outputs):
        tensors[entry.tensorIndex].shapeSignature = None
