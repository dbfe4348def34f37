"""What devices measure while they train or evaluate, and how the server turns it into metrics."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from task_builder.compiler.processes.finite import has_finite_norm, zero_unless
from task_builder.models.metrics.fitting import Metric

Totals = collections.OrderedDict[str, tf.Tensor]


def batch_size(label: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.shape(label)[0], tf.float32)


@dataclasses.dataclass(frozen=True)
class Meter:
    metrics: Sequence[Metric]

    def zeros(self) -> Totals:
        statistics = {metric.key: tf.zeros([metric.size]) for metric in self.metrics}
        return collections.OrderedDict(loss=tf.zeros([]), num_examples=tf.zeros([]), **statistics)

    def add_batch(self, totals: Totals, loss: tf.Tensor, output: tf.Tensor, label: tf.Tensor) -> Totals:
        count = batch_size(label)
        batch = {"loss": loss * count, "num_examples": count}
        for metric in self.metrics:
            with tf.name_scope(f"metric_{metric.key}"):
                batch[metric.key] = metric.statistics(output, label)
        return collections.OrderedDict((name, total + batch[name]) for name, total in totals.items())

    def to_upload(self, totals: Totals) -> Any:
        """A device whose numbers are not finite reports only that."""
        finite = has_finite_norm(totals)
        upload = zero_unless(finite, totals)
        upload["non_finite_devices"] = 1.0 - tf.cast(finite, tf.float32)
        return collections.OrderedDict(metrics=upload)

    def initial_state(self) -> tff.Value:
        return tff.federated_value((), tff.SERVER)

    def aggregate(self, state: tff.Value, uploads: tff.Value) -> tuple[tff.Value, tff.Value]:
        """Returns the next state and the metrics."""

        @tff.tensorflow.computation(uploads.type_signature.member)
        def finalize(sums: collections.OrderedDict[str, Totals]) -> Totals:
            totals = sums["metrics"]
            return collections.OrderedDict(
                loss=tf.math.divide_no_nan(totals["loss"], totals["num_examples"]),
                **{metric.key: metric.finalize(totals[metric.key]) for metric in self.metrics},
                num_examples=totals["num_examples"],
                non_finite_devices=totals["non_finite_devices"],
            )

        return state, tff.federated_map(finalize, tff.federated_sum(uploads))
