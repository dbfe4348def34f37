"""Areas under the ROC and precision-recall curves, from counts at evenly spaced thresholds.

Counts have shape [thresholds, labels]: how many examples score above each threshold. The first threshold is
below every score, so the first row holds the totals.
"""

import numpy as np
import tensorflow as tf

_divide = tf.math.divide_no_nan


def counts_above(
    probabilities: tf.Tensor, positive: tf.Tensor, negative: tf.Tensor, thresholds: int
) -> tf.Tensor:
    """From [rows, labels] tables, the true and the false positives, stacked. Padding is in neither class."""
    cuts = np.arange(thresholds, dtype=np.float32).reshape(-1, 1, 1)
    cuts[0] = -1
    scaled = tf.clip_by_value(probabilities, 0.0, 1.0) * (thresholds - 1.0)
    above = tf.cast(scaled > cuts, tf.float32)
    return tf.stack([tf.reduce_sum(above * each, axis=1) for each in (positive, negative)])


def roc_area(true_positives: tf.Tensor, false_positives: tf.Tensor) -> tf.Tensor:
    """Each label's area, by trapezoids."""
    height = _divide(true_positives, true_positives[0])
    position = _divide(false_positives, false_positives[0])
    return tf.reduce_sum((position[:-1] - position[1:]) * (height[:-1] + height[1:]) / 2, axis=0)


def precision_recall_area(true_positives: tf.Tensor, false_positives: tf.Tensor) -> tf.Tensor:
    """Each label's area, taking the counts (not the precision) as linear between thresholds.

    On a segment where hits = slope * flagged + offset, the integral of (hits / flagged) d(hits) is
    slope * (gain in hits + offset * log(ratio of flagged)).
    """
    flagged = true_positives + false_positives
    more, fewer = flagged[:-1], flagged[1:]
    gain = true_positives[:-1] - true_positives[1:]
    slope = _divide(gain, more - fewer)
    offset = true_positives[1:] - slope * fewer
    log_ratio = tf.math.log1p(_divide(more - fewer, fewer))  # Where nothing is flagged the offset is 0 too.
    return _divide(tf.reduce_sum(slope * (gain + offset * log_ratio), axis=0), true_positives[0])
