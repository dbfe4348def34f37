"""The head of the client graph: from serialized tf.train.Examples to the model's batches."""

from typing import Any

import tensorflow as tf

from task_builder.compiler.graph.canonical import canonical_graph
from task_builder.compiler.graph.nodes import node_name
from task_builder.models.model import Model
from task_builder.runtime.round import graphs
from task_builder.runtime.schema import ExampleSchema

DATASET_OUTPUT = "batches:0"

_STORED_TYPES = {"bytes_list": tf.string, "float_list": tf.float32, "int64_list": tf.int64}


def parse_stored(schema: ExampleSchema, serialized: tf.Tensor) -> dict[str, tf.Tensor]:
    """By feature name, in the types that an Example stores."""
    stored = {f.name: tf.io.FixedLenFeature(f.shape, _STORED_TYPES[f.stored_as]) for f in schema.features}
    return tf.io.parse_example(serialized, stored)


def _parsed(schema: ExampleSchema, serialized: tf.Tensor) -> list[tf.Tensor]:
    parsed = parse_stored(schema, serialized)
    return [tf.cast(parsed[feature.name], feature.dtype) for feature in schema.features]


def batching_graph(model: Model, batch_size: int) -> bytes:
    """Takes the tensor graphs.EXAMPLES, and gives the dataset DATASET_OUTPUT."""

    @tf.autograph.experimental.do_not_convert
    def parse(serialized: tf.Tensor) -> Any:
        return tf.nest.pack_sequence_as(model.batch_spec, _parsed(model.schema, serialized))

    with tf.Graph().as_default() as graph:
        examples = tf.compat.v1.placeholder(tf.string, [None], graphs.EXAMPLES)
        variant = tf.raw_ops.TensorSliceDataset(
            components=[examples], output_shapes=[[]], name=graphs.EXAMPLES_DATASET
        )
        records = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))
        batches = records.batch(batch_size).map(parse)
        tf.identity(tf.data.experimental.to_variant(batches), name="batches")
    return _serialized(graph)


def parsing_graph(schema: ExampleSchema) -> bytes:
    """Takes the tensor graphs.EXAMPLES, and gives all of them as one batch: the tensors of `feature_outputs`."""
    with tf.Graph().as_default() as graph:
        features = _parsed(schema, tf.compat.v1.placeholder(tf.string, [None], graphs.EXAMPLES))
        for feature, output in zip(features, feature_outputs(schema), strict=True):
            tf.identity(feature, name=node_name(output))
    return _serialized(graph)


def feature_outputs(schema: ExampleSchema) -> list[str]:
    return [f"feature_{index}:0" for index in range(len(schema.features))]


def _serialized(graph: tf.Graph) -> bytes:
    graph_def = graph.as_graph_def()
    canonical_graph(graph_def)
    return graph_def.SerializeToString(deterministic=True)
