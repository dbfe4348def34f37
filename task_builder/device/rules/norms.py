"""The rule for the sum of squares that clipping rests on."""

import tensorflow as tf

from task_builder.device.rules import Outputs

_TERMS_PER_SUM = 16


def l2_loss(op: tf.Operation) -> Outputs:
    """Adds up in a tree. TFLite adds one term at a time, and over millions of terms finds too small a norm."""
    (x,) = op.inputs
    count = x.shape.num_elements()
    if count is None:
        return None
    terms = tf.reshape(tf.square(x), [-1])
    while count > _TERMS_PER_SUM:
        if missing := -count % _TERMS_PER_SUM:
            terms = tf.pad(terms, [[0, missing]])
        count = (count + missing) // _TERMS_PER_SUM
        terms = tf.reduce_sum(tf.reshape(terms, [_TERMS_PER_SUM, count]), axis=0)
    return [tf.reduce_sum(terms) / 2]
