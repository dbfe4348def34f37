"""Rules for the fused cross-entropy ops, which give each example's loss and its gradient."""

import tensorflow as tf

from task_builder.device.rules import Outputs


def softmax_cross_entropy(op: tf.Operation) -> Outputs:
    logits, labels = op.inputs
    return _loss_and_gradient(logits, labels)


def sparse_softmax_cross_entropy(op: tf.Operation) -> Outputs:
    logits, labels = op.inputs
    classes = op.outputs[1].shape[1] or tf.shape(logits)[1]
    labels = tf.cast(labels, tf.int32)
    # This adds zero. It is here to fail, as the op does, on a label that is not a class.
    labels += tf.gather([0], labels // classes)
    return _loss_and_gradient(logits, tf.one_hot(labels, classes, dtype=logits.dtype))


def _loss_and_gradient(logits: tf.Tensor, labels: tf.Tensor) -> Outputs:
    return [-tf.reduce_sum(labels * tf.nn.log_softmax(logits), axis=1), tf.nn.softmax(logits) - labels]
