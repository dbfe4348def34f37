"""Rules for products and norms, which TFLite gets wrong, and for the counts and fused ops that it lacks."""

import tensorflow as tf

from task_builder.compiler.graph.bodies import Outputs

_TERMS_PER_SUM = 16


def matmul(op: tf.Operation) -> Outputs:
    """Makes it a batch of one product.

    The converter fuses a plain product with the ReLU or the reshape after it. Then, finding that the weights
    are not constant, it goes back to the bare product, and the ReLU is silently lost.
    """
    left, right = op.inputs
    product = tf.raw_ops.BatchMatMulV2(
        x=tf.expand_dims(left, 0), y=right, adj_x=op.get_attr("transpose_a"), adj_y=op.get_attr("transpose_b")
    )
    return [tf.squeeze(product, [0])]


def batch_matmul(op: tf.Operation) -> Outputs:
    """The converter takes one in two dimensions for a plain product."""
    left, right = op.inputs
    if left.shape.rank != 2 or right.shape.rank != 2:
        return None
    return [tf.matmul(left, right, op.get_attr("adj_x"), op.get_attr("adj_y"))]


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


def bincount(op: tf.Operation) -> Outputs:
    """Counts the ids of each row. As in the op, one beyond the last bin is passed over, and a negative one fails."""
    ids, size, weights = op.inputs
    if ids.shape.rank != 2 or weights.shape.num_elements() != 0:
        return None
    ones = tf.cast(ids < size, op.outputs[0].dtype)
    ids = tf.cast(tf.minimum(ids, size - 1), tf.int32)
    ids += tf.gather([0], tf.minimum(ids, 0))
    rows, size = tf.shape(ids)[0], op.outputs[0].shape[1] or tf.cast(size, tf.int32)
    places = tf.reshape(ids + tf.expand_dims(tf.range(rows) * size, 1), [-1, 1])
    counts = tf.reshape(tf.scatter_nd(places, tf.reshape(ones, [-1]), [rows * size]), [-1, size])
    return [tf.minimum(counts, 1) if op.get_attr("binary_output") else counts]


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


class _Channels:
    """Goes between a tensor and vectors that have one value for each of its channels."""

    def __init__(self, op: tf.Operation) -> None:
        layout = op.get_attr("data_format").decode()
        self._other_axes = [axis for axis, letter in enumerate(layout) if letter != "C"]
        self._shape = [-1 if letter == "C" else 1 for letter in layout]

    def broadcast(self, vector: tf.Tensor) -> tf.Tensor:
        return tf.reshape(vector, self._shape)

    def sum(self, x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(x, self._other_axes)

    def mean(self, x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(x, self._other_axes)

    def moments(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        mean = self.mean(x)
        return mean, self.mean(tf.square(x - self.broadcast(mean)))


def batch_norm(op: tf.Operation) -> Outputs:
    x, scale, offset, mean, variance = op.inputs
    channels = _Channels(op)
    reported_variance = variance
    if op.get_attr("is_training"):
        if op.get_attr("exponential_avg_factor") != 1:  # It keeps moving averages, which a device cannot.
            return None
        mean, variance = channels.moments(x)
        count = tf.cast(tf.size(x) // tf.size(scale), x.dtype)
        reported_variance = variance * count / tf.maximum(count - 1, 1)
    factor = scale * tf.math.rsqrt(variance + op.get_attr("epsilon"))
    y = (x - channels.broadcast(mean)) * channels.broadcast(factor) + channels.broadcast(offset)
    # The gradient op reads the mean and the variance from the next two. Nothing reads the last on a CPU.
    return [y, mean, reported_variance, mean, variance, mean]


def batch_norm_grad(op: tf.Operation) -> Outputs:
    gradient, x, scale, mean, variance, _ = op.inputs
    channels = _Channels(op)
    inverse_deviation = tf.math.rsqrt(variance + op.get_attr("epsilon"))
    normalized = (x - channels.broadcast(mean)) * channels.broadcast(inverse_deviation)
    aligned = gradient * normalized
    to_x = gradient
    if op.get_attr("is_training"):  # The mean and the variance depend on x too.
        to_x -= channels.broadcast(channels.mean(gradient))
        to_x -= normalized * channels.broadcast(channels.mean(aligned))
    to_x *= channels.broadcast(scale * inverse_deviation)
    return [to_x, channels.sum(aligned), channels.sum(gradient), tf.zeros([0]), tf.zeros([0])]
