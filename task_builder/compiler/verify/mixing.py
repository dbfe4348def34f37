"""Refuses a model in which one record's output or loss depends on the others in its batch.

Record-level privacy gives the model one record at a time. Such a model would then compute something else than its
author meant, and whatever it was meant to learn from the batch could not be protected.
"""

import contextlib
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from task_builder.models.model import Model
from task_builder.runtime.round.graphs import Graph, Port
from task_builder.runtime.round.runner import MISFITS, Program, Values
from task_builder.runtime.schema import ExampleSchema, Feature
from task_builder.support.diagnostics import InputError

HALF = 2  # Records in each half of a batch.
_SEED = (0,)
_TOLERANCE = 1e-5
_LOSS, _TERMS = "the loss", "an add_loss term or a regularizer"
_UNIT = "differential_privacy.unit"


def crossed_batches(schema: ExampleSchema) -> Iterator[Values]:
    """Made-up batches with the halves (a, b), (a, b′), (a′, b) and (a′, b′). All have the same labels."""
    random = np.random.default_rng(0)
    fixed = {f.name: _made_up(f, 2 * HALF, random) for f in schema.features if f not in schema.inputs}
    halves = [{f.name: _made_up(f, HALF, random) for f in schema.inputs} for _ in range(4)]
    for first in halves[:2]:
        for second in halves[2:]:
            yield fixed | {name: np.concatenate([first[name], second[name]]) for name in first}


def _made_up(feature: Feature, count: int, random: np.random.Generator) -> np.ndarray:
    shape = (count, *feature.shape)
    if feature.stored_as == "bytes_list":
        return random.choice(np.array([b"", b"a", b"the", b"0", b"1"], object), shape)
    values = (
        random.uniform(0.1, 1, shape) if feature.stored_as == "float_list" else random.integers(0, 2, shape)
    )
    return values.astype(feature.dtype)


def differ(first: np.ndarray, second: np.ndarray) -> bool:
    """By more than rounding. What is not finite shows nothing."""
    with np.errstate(all="ignore"):
        return bool(
            np.abs(first - second).max() > _TOLERANCE * max(np.abs(first).max(), np.abs(second).max())
        )


def refuse_mixing(model: Model) -> None:
    for output in model.outputs:
        if output.divides_by_weights and (output.class_weights or model.schema.weight):
            message = "the loss mixes records: it divides by the sum of the batch's weights"
            raise _refusal(message, "compile it with the reduction sum_over_batch_size")
    with contextlib.closing(Program(_scoring_graph(model))) as program:
        try:
            # One seed gives each batch the same Dropout masks.
            same, other_second, other_first, both = (
                program.run(b, _SEED) for b in crossed_batches(model.schema)
            )
        except MISFITS:  # The model checks its inputs, and these are not real ones.
            return
    for name in [name for name in same if name not in (_LOSS, _TERMS)]:
        first, second = np.split(same[name], 2)
        if differ(first, other_second[name][:HALF]) or differ(second, other_first[name][HALF:]):
            raise _refusal(
                "a layer mixes records: the model's output for one record depends on the others in its batch",
                "remove what reduces, attends or shuffles over the batch axis; "
                "LayerNormalization and GroupNormalization see one record at a time",
            )
    for name in (_LOSS, _TERMS):
        if differ(same[name] + both[name], other_second[name] + other_first[name]):
            raise _refusal(
                f"{name} mixes records: it is not a sum or a mean of a term for each record",
                "use one that compares no record with another, and takes no statistic of the batch",
            )


def _refusal(message: str, help: str) -> InputError:
    return InputError.of(
        f"with unit: RECORD or PERSON each record has a gradient of its own, but {message}", help, field=_UNIT
    )


def _scoring_graph(model: Model) -> Graph:
    random = np.random.default_rng(0)
    with tf.Graph().as_default() as graph:
        features = model.schema.features
        inputs = [tf.compat.v1.placeholder(f.dtype, [2 * HALF, *f.shape]) for f in features]
        # Weights that start at zero would hide what flows through them.
        trainable = [
            tf.constant(w + random.normal(0, 0.05, w.shape).astype(w.dtype)) for w in model.trainable
        ]
        batch = tf.nest.pack_sequence_as(model.batch_spec, inputs)
        score = model.score(trainable, list(map(tf.constant, model.non_trainable)), batch, training=True)
        results = {f"output {index}": each.values for index, each in enumerate(score.outputs)}
        results[_LOSS] = tf.add_n([each.loss * each.count for each in score.outputs])
        results[_TERMS] = tf.convert_to_tensor(score.regularization)
    return Graph(
        graph.as_graph_def().SerializeToString(),
        tuple(Port(f.name, tensor.name, f.dtype, ()) for f, tensor in zip(features, inputs, strict=True)),
        tuple(Port(name, tensor.name, "", ()) for name, tensor in results.items()),
    )
