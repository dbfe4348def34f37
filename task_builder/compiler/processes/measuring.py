"""What devices measure while they train or evaluate, and how the server turns it into metrics."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from task_builder.compiler.processes.packing import has_finite_norm, zero_unless
from task_builder.models.metrics.fitting import Metric
from task_builder.models.model import Score
from task_builder.models.scoring import Output, mean_of

Totals = collections.OrderedDict[str, tf.Tensor]

_COUNTS = "loss_counts"


@dataclasses.dataclass(frozen=True)
class Meter:
    """The total `loss` is a sum over examples. But where outputs are several, or have padding, each is pooled over
    its own positions: `loss` and `loss_counts` then have an entry for each output, and last the regularization."""

    outputs: Sequence[Output]
    metrics: Sequence[Metric]

    @property
    def _pools_by_output(self) -> bool:
        return len(self.outputs) > 1 or self.outputs[0].has_padding or self.outputs[0].divides_by_weights

    def zeros(self) -> Totals:
        totals = collections.OrderedDict(loss=tf.zeros([]), num_examples=tf.zeros([]))
        if self._pools_by_output:
            totals |= {name: tf.zeros([len(self.outputs) + 1]) for name in ("loss", _COUNTS)}
        return totals | {metric.key: tf.zeros([metric.size]) for metric in self.metrics}

    def measure(self, score: Score) -> dict[str, tf.Tensor]:
        """A batch's part of the totals, without the metrics."""
        if not self._pools_by_output:
            return {"loss": score.loss * score.examples, "num_examples": score.examples}
        counts = tf.stack([*(each.count for each in score.outputs), score.examples])
        means = tf.stack([*(each.loss for each in score.outputs), score.regularization])
        return {"loss": means * counts, "num_examples": score.examples, _COUNTS: counts}

    def add_batch(self, totals: Totals, score: Score) -> Totals:
        batch = self.measure(score)
        for metric in self.metrics:
            with tf.name_scope(f"metric_{metric.key}"):
                batch[metric.key] = metric.statistics(score.outputs[metric.output])
        return collections.OrderedDict((name, total + batch[name]) for name, total in totals.items())

    def share_of(self, totals: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """What these examples weigh in a mean over batches. Several outputs share no positions, only examples."""
        return (
            totals[_COUNTS][0] if self._pools_by_output and len(self.outputs) == 1 else totals["num_examples"]
        )

    def mean_loss(self, totals: Totals) -> tf.Tensor:
        if not self._pools_by_output:
            return mean_of(totals["loss"], totals["num_examples"])
        weights = [*(output.loss_weight for output in self.outputs), 1.0]
        return tf.reduce_sum(weights * mean_of(totals["loss"], totals[_COUNTS]))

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
                loss=self.mean_loss(totals),
                **{metric.key: metric.finalize(totals[metric.key]) for metric in self.metrics},
                num_examples=totals["num_examples"],
                non_finite_devices=totals["non_finite_devices"],
            )

        return state, tff.federated_map(finalize, tff.federated_sum(uploads))
