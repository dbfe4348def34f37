"""Writes a bundle's model for prediction only, from its traced graph."""

import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.compiler.graph.internals import keep_tensor_lists
from task_builder.compiler.graph.pure_graph import PureGraph
from task_builder.models import saving
from task_builder.models.failures import summary_of
from task_builder.support.diagnostics import TaskBuilderError

Arrays = Sequence[np.ndarray]


def _predictor(folder: pathlib.Path, graph: PureGraph, weights: Sequence[Any]) -> Any:
    """Returns a tf.function that takes the features, each under its own name. It names several outputs."""
    x_spec, _ = saving.read_description(folder)[1]
    named = x_spec if isinstance(x_spec, Mapping) else {"x": tf.nest.flatten(x_spec)[0]}
    signature = [tf.TensorSpec(named[name].shape, named[name].dtype, name) for name in sorted(named)]
    names = saving.read_output_names(folder)

    def predict(*inputs: tf.Tensor) -> Any:
        results = graph([*weights, *inputs])
        return dict(zip(names, results, strict=False)) if names else results[0]

    return tf.function(predict, input_signature=signature, autograph=False)


def has_recurrent_loop(graph: PureGraph) -> bool:
    return any(node.op.startswith("TensorList") for node in graph.graph_def.node)


def write_tflite(folder: pathlib.Path, graph: PureGraph, weights: Arrays, output: pathlib.Path) -> None:
    predict = _predictor(folder, graph, weights)
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [predict.get_concrete_function()], tf.Module()
    )
    # TensorFlow's ops are used only where TFLite has none of its own, as for hashing strings.
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
    if has_recurrent_loop(graph):
        keep_tensor_lists(converter)
    try:
        flatbuffer = converter.convert()
    except Exception as cause:  # The converter's error has no public class.
        missing = re.search(r"^Custom ops: (.*)", str(cause), re.MULTILINE)
        reason = f"it has no op for {missing[1]}" if missing else summary_of(cause)
        raise TaskBuilderError.of(
            f"TFLite cannot convert the model: {reason}", "export it in another form"
        ) from cause
    output.write_bytes(flatbuffer)


def write_saved_model(
    folder: pathlib.Path, trainable: Arrays, non_trainable: Arrays, output: pathlib.Path
) -> None:
    """For a model with Python code of its own, which cannot be built again as a Keras model."""
    module = tf.Module()
    module.weights = [tf.Variable(value) for value in (*trainable, *non_trainable)]
    module.__call__ = _predictor(folder, saving.read_graph(folder / saving.INFERENCE_FILE), module.weights)
    tf.saved_model.save(module, str(output), signatures=module.__call__)
