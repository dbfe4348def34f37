"""Metrics inside the privacy budget: each device sends one bounded vector, and the server noises the sum."""

import collections
import dataclasses
import functools
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from task_builder.compiler.processes.measuring import Meter, Totals
from task_builder.compiler.processes.noisy_sum import NoisySum
from task_builder.compiler.processes.packing import has_finite_norm, zero_unless
from task_builder.models.metrics.bounded import Average, Bounded
from task_builder.runtime.round.graphs import PARTICIPANTS, STANDARD_ERROR

_VECTOR = "statistics"


@dataclasses.dataclass(frozen=True)
class NoisedMeter(Meter):
    """The vector holds a 1, and then the loss and each metric in their bounded forms."""

    loss: Average
    cap: float
    bound: float
    noise_multiplier: float

    @property
    def _forms(self) -> dict[str, Bounded]:
        return {"loss": self.loss, **{metric.key: metric.bounded for metric in self.metrics}}

    @property
    def _sizes(self) -> list[int]:
        return [1, *(form.size for form in self._forms.values())]

    @functools.cached_property
    def _process(self) -> tff.templates.AggregationProcess:
        specs = collections.OrderedDict({_VECTOR: tf.TensorSpec([sum(self._sizes)])})
        factory = tff.aggregators.DifferentiallyPrivateFactory(
            NoisySum(self.bound, self.noise_multiplier, specs)
        )
        return factory.create(tff.types.tensorflow_to_type(specs))

    def to_upload(self, totals: Totals) -> Any:
        """A device with no examples, or with numbers that are not finite, sends zeros."""
        examples = totals["num_examples"]
        sums = {**totals, "loss": tf.stack([self.mean_loss(totals), 1.0])}
        parts = [form.encode(sums[key], examples, self.cap) for key, form in self._forms.items()]
        vector = zero_unless(has_finite_norm(totals) & (examples > 0), tf.concat([[1.0], *parts], 0))
        return collections.OrderedDict({_VECTOR: vector})

    def initial_state(self) -> tff.Value:
        return self._process.initialize()

    def aggregate(self, state: tff.Value, uploads: tff.Value) -> tuple[tff.Value, tff.Value]:
        output = self._process.next(state, uploads)
        estimate = tff.tensorflow.computation(lambda sums, bound: self.estimates(sums[_VECTOR], bound))
        return output.state, tff.federated_map(estimate, (output.result, state.query_state.clip_norm))

    def estimates(self, vector: tf.Tensor, bound: tf.Tensor) -> Totals:
        """Each metric, and the standard error that the noise gives it, by the delta method."""
        stddev = bound * self.noise_multiplier
        participants, *parts = tf.split(vector, self._sizes)
        found = collections.OrderedDict()
        for (key, form), part in zip(self._forms.items(), parts, strict=True):
            with tf.GradientTape() as tape:
                tape.watch([part, participants])
                share = form.decode(part, participants[0], stddev)
            slopes = tape.gradient(
                share, [part, participants], unconnected_gradients=tf.UnconnectedGradients.ZERO
            )
            error = stddev * tf.linalg.global_norm(slopes)
            # Where the noise has left nothing to divide by, the metric may be anywhere in its range.
            is_known = tf.math.is_finite(share) & (error > 0)
            share = tf.where(is_known, tf.clip_by_value(share, 0.0, 1.0), 0.0)
            error = tf.where(is_known, tf.minimum(error, 1.0), 1.0)
            found[key] = form.in_own_units(share, self.cap)
            found[key + STANDARD_ERROR] = form.in_own_units(share + error, self.cap) - found[key]
        found[PARTICIPANTS] = participants[0]
        return found
