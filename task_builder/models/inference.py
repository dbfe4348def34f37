"""A bundle's model for prediction only, from its traced graph."""

import dataclasses
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.compiler.graph.pure_graph import PureGraph
from task_builder.models import saving

Arrays = Sequence[np.ndarray]


@dataclasses.dataclass(frozen=True)
class Predictor:
    graph: PureGraph  # It takes the weights and then the inputs. Its first results are the outputs.
    weights: Sequence[Any]
    inputs: Sequence[tf.TensorSpec]  # Each has its feature's name.
    output_names: Sequence[str]  # Empty if there is only one.

    @property
    def output_count(self) -> int:
        return len(self.output_names) or 1

    def function(self, narrowed: Sequence[str] = ()) -> Any:
        """A tf.function that takes the features by name, and those in `narrowed` as int32. It names several outputs."""

        def predict(*inputs: tf.Tensor) -> Any:
            inputs = tuple(
                tf.cast(x, spec.dtype) if spec.name in narrowed else x
                for x, spec in zip(inputs, self.inputs, strict=True)
            )
            results = self.graph([*self.weights, *inputs])
            return dict(zip(self.output_names, results, strict=False)) if self.output_names else results[0]

        signature = [
            tf.TensorSpec(spec.shape, tf.int32, spec.name) if spec.name in narrowed else spec
            for spec in self.inputs
        ]
        return tf.function(predict, input_signature=signature, autograph=False)


def read_predictor(folder: pathlib.Path, weights: Sequence[Any]) -> Predictor:
    x_spec, _ = saving.read_description(folder)[1]
    named = x_spec if isinstance(x_spec, Mapping) else {"x": tf.nest.flatten(x_spec)[0]}
    inputs = [tf.TensorSpec(named[name].shape, named[name].dtype, name) for name in sorted(named)]
    graph = saving.read_graph(folder / saving.INFERENCE_FILE)
    return Predictor(graph, weights, inputs, saving.read_output_names(folder))


def has_recurrent_loop(graph: PureGraph) -> bool:
    return any(node.op.startswith("TensorList") for node in graph.graph_def.node)


def write_saved_model(
    folder: pathlib.Path, trainable: Arrays, non_trainable: Arrays, output: pathlib.Path
) -> None:
    """For a model with Python code of its own, which cannot be built again as a Keras model."""
    module = tf.Module()
    module.weights = [tf.Variable(value) for value in (*trainable, *non_trainable)]
    module.__call__ = read_predictor(folder, module.weights).function()
    tf.saved_model.save(module, str(output), signatures=module.__call__)
