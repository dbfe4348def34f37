"""Buffered linear Toeplitz noise (McMahan, Xu and Zhang 2024) as a tensorflow-privacy query."""

import collections
from typing import Any, NamedTuple

import dp_accounting
import tensorflow as tf
import tensorflow_privacy as tfp

from task_builder.compiler.processes.seeds import fresh_seed
from task_builder.privacy.plan import BltBuffers


class BltState(NamedTuple):
    clip_norm: Any
    generator: Any
    buffers: (
        Any  # For each vector of the record, row j is Σₛ decays[j]^(t−1−s) · noise of round s, over s < t.
    )


class BltSumQuery(tfp.SumAggregationDPQuery):
    """Adds C⁻¹z to the stream of sums, where C is the strategy matrix and z is independent Gaussian noise.

    Row t of C·n = z reads nₜ + Σⱼ scales[j]·buffers[j] = zₜ, which gives nₜ without inverting anything.
    """

    def __init__(self, clip_norm: float, noise_multiplier: float, blt: BltBuffers, specs: Any) -> None:
        self._clip_norm, self._blt, self._specs = clip_norm, blt, specs
        self._stddev = clip_norm * noise_multiplier
        self._generator = tfp.tree_aggregation.GaussianNoiseGenerator(self._stddev, specs)

    def initial_global_state(self) -> BltState:
        buffers = tf.nest.map_structure(
            lambda spec: tf.zeros([len(self._blt.decays), *spec.shape]), self._specs
        )
        return BltState(
            tf.constant(self._clip_norm), self._generator.make_state(fresh_seed(), self._stddev), buffers
        )

    def derive_sample_params(self, global_state: BltState) -> tf.Tensor:
        return global_state.clip_norm

    def preprocess_record(self, params: tf.Tensor, record: Any) -> Any:
        clipped, _ = tf.clip_by_global_norm(tf.nest.flatten(record), params)
        return tf.nest.pack_sequence_as(record, clipped)

    def get_noised_result(self, sample_state: Any, global_state: BltState) -> tuple[Any, BltState, Any]:
        scales = tf.constant(self._blt.scales, tf.float32)[tf.newaxis, :]
        decays = tf.constant(self._blt.decays, tf.float32)[:, tf.newaxis]
        draws, generator = self._generator.next(global_state.generator)
        noise = tf.nest.map_structure(lambda z, rows: z - (scales @ rows)[0], draws, global_state.buffers)
        buffers = tf.nest.map_structure(lambda rows, n: decays * rows + n, global_state.buffers, noise)
        noised = tf.nest.map_structure(tf.add, sample_state, noise)
        # The guarantee covers the whole stream, so no event describes one round.
        return (
            noised,
            BltState(global_state.clip_norm, generator, buffers),
            dp_accounting.UnsupportedDpEvent(),
        )

    def derive_metrics(self, global_state: BltState) -> collections.OrderedDict[str, tf.Tensor]:
        return collections.OrderedDict(clip=global_state.clip_norm)
