"""The tensorflow-privacy query that every mechanism is made of: clip, add up, add noise in float64, and round."""

import collections
import dataclasses
from typing import Any, NamedTuple

import dp_accounting
import tensorflow as tf
import tensorflow_privacy as tfp

from task_builder.compiler.graph.nodes import Mark
from task_builder.privacy.mechanisms.independent import Strategy
from task_builder.privacy.plan import STEPS_PER_STDDEV
from task_builder.runtime.normals import LOW_BITS, WORDS
from task_builder.runtime.round.graphs import CLIP_MARGIN

SECRET = "secret"  # The field of SumState that only a graph that draws for itself needs.
_EXPONENT_BITS = 0x7FF << 52


class SumState(NamedTuple):
    clip_norm: Any
    secret: Any
    rounds_done: Any
    memory: Any  # A correlation's, for each tensor of the record. Empty for independent noise.


@dataclasses.dataclass(frozen=True)
class NoisySum(tfp.SumAggregationDPQuery):
    clip_norm: float  # The initial one.
    noise_multiplier: float
    specs: Any  # Of a record.
    correlation: Strategy | None = None
    reports_clip: bool = False
    margin: float = CLIP_MARGIN

    def initial_global_state(self) -> SumState:
        memory = [
            _any_rows(tf.zeros([1, *spec.shape], tf.float64), spec.shape)
            for spec in (tf.nest.flatten(self.specs) if self.correlation else ())
        ]
        return SumState(tf.constant(self.clip_norm, tf.float32), _fresh_words(), tf.constant(0), memory)

    def derive_sample_params(self, global_state: SumState) -> tf.Tensor:
        return global_state.clip_norm

    def preprocess_record(self, params: tf.Tensor, record: Any) -> Any:
        return self.clip(params, record)[0]

    def clip(self, clip_norm: tf.Tensor, record: Any) -> tuple[Any, tf.Tensor]:
        """Also returns the norm that the record had."""
        norm = tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(tensor) for tensor in tf.nest.flatten(record)]))
        limit = clip_norm * (1 - self.margin)
        scale = limit / tf.maximum(norm, limit)
        return tf.nest.map_structure(lambda tensor: tensor * scale, record), norm

    def get_noised_result(self, sample_state: Any, global_state: SumState) -> tuple[Any, SumState, Any]:
        stddev = tf.cast(global_state.clip_norm, tf.float64) * self.noise_multiplier
        noised, memory = [], []
        for index, total in enumerate(tf.nest.flatten(sample_state)):
            unit_noise = self.draw(global_state, index, total.shape)
            if self.correlation:
                unit_noise, rows = self.correlation.correlate(
                    tf, unit_noise, global_state.memory[index], global_state.rounds_done
                )
                memory.append(_any_rows(rows, total.shape))
            noised.append(self.release(tf.cast(total, tf.float64) + stddev * unit_noise, stddev))
        state = global_state._replace(rounds_done=global_state.rounds_done + 1, memory=memory)
        # The guarantee covers the whole task, so no event describes one round.
        return tf.nest.pack_sequence_as(sample_state, noised), state, dp_accounting.UnsupportedDpEvent()

    def draw(self, state: SumState, index: int, shape: tf.TensorShape) -> tf.Tensor:
        """The secret alone would repeat after a restore. Fresh words alone have 32 bits of entropy in a process."""
        place = tf.cast(tf.stack([state.rounds_done, index]), tf.int64)
        seed = tf.bitwise.bitwise_xor(tf.bitwise.bitwise_xor(state.secret, place), _fresh_words())
        words = tf.raw_ops.StatelessRandomUniformFullInt(shape=[WORDS, *shape], seed=seed, dtype=tf.int64)
        return Mark.DRAW.on(tf.ensure_shape(standard_normals(words), shape, name="standard_normal_draw"))

    def release(self, noised: tf.Tensor, stddev: tf.Tensor) -> tf.Tensor:
        """Rounds to a power of two, which hides the gaps between the values that float64 noise can take."""
        bits = tf.bitcast(stddev / STEPS_PER_STDDEV, tf.int64)
        step = tf.bitcast(tf.bitwise.bitwise_and(bits, _EXPONENT_BITS), tf.float64)
        return tf.cast(tf.round(noised / step) * step, tf.float32)

    def derive_metrics(self, global_state: SumState) -> collections.OrderedDict[str, tf.Tensor]:
        return collections.OrderedDict({"clip": global_state.clip_norm} if self.reports_clip else {})


def standard_normals(words: tf.Tensor) -> tf.Tensor:
    """What runtime/normals.py makes of each column of int64 words, for a graph that must draw for itself."""
    high, middle, low = tf.unstack(tf.cast(tf.bitwise.bitwise_and(words, LOW_BITS), tf.float64))
    uniform = (high + (middle + (low + 0.5) * 2.0**-63) * 2.0**-63) * 2.0**-63
    negative = tf.math.ndtri(uniform / 2)
    return tf.where(words[0] < 0, negative, -negative)


def _fresh_words() -> tf.Tensor:
    """The raw op, since tf.random would take a seed that the calling program has set."""
    return tf.raw_ops.RandomUniformInt(shape=[2], minval=tf.constant(0, tf.int64), maxval=tf.int64.max)


def _any_rows(rows: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    """Hides their number, so that the state has one type in every round."""
    return tf.raw_ops.PlaceholderWithDefault(input=rows, shape=[None, *shape])
