"""How a model's output relates to its label."""

import functools
import math

import numpy as np
import tensorflow as tf

from task_builder.models.scoring import Output, Scored


class MisfitError(Exception):
    """Its str() is the reason that a metric does not fit the model."""


class Outputs:
    """Views a batch's output and label as float32 tables with a column for each class or predicted value.

    There is a row for each example, or for each position of each example when the output is a sequence.
    """

    def __init__(self, output: Output) -> None:
        self._output = output
        self.logits = output.logits
        shape = output.spec.shape
        if not shape.rank or not shape[1:].is_fully_defined() or output.spec.dtype == tf.string:
            raise MisfitError(
                f"the model's output, of shape {shape}, is not a fixed set of numbers per example"
            )
        self._shape = tuple(shape[1:])
        self.width: int = self._shape[-1] if self._shape else 1
        label = output.label
        numeric = label.dtype != "string"
        # Whether the label holds one value for each output, or else one class index for each row.
        self.elementwise = numeric and _squeezed(label.shape) == _squeezed(self._shape)
        self.indexed = numeric and self.width > 1 and _squeezed(label.shape) == _squeezed(self._shape[:-1])

    def misfit(self, need: str, way_out: str = "") -> MisfitError:
        label = self._output.label
        found = f"the output has shape {self._shape} and the {label.dtype} label {tuple(label.shape)}"
        return MisfitError(f"it needs {need}, but {found}" + (f"; {way_out}" if way_out else ""))

    def real_only(self, table: tf.Tensor, scored: Scored) -> tf.Tensor:
        """With zeros in the rows of padding."""
        return (
            table
            if scored.real is None
            else table * tf.reshape(scored.real, [-1] + [1] * (table.shape.rank - 1))
        )

    def scores(self, output: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.cast(output, tf.float32), [-1, self.width])

    def probabilities(self, output: tf.Tensor) -> tf.Tensor:
        scores = self.scores(output)
        if not self.logits:
            return scores
        return tf.nn.softmax(scores) if self.one_class_per_row else tf.sigmoid(scores)

    def targets(self, label: tf.Tensor) -> tf.Tensor:
        """The label in the shape of scores(); class indices become one-hot rows."""
        values = tf.cast(label, tf.float32)
        if not self.indexed:
            return tf.reshape(values, [-1, self.width])
        classes = np.arange(self.width, dtype=np.float32)
        return tf.cast(tf.equal(tf.reshape(values, [-1, 1]), classes), tf.float32)

    @functools.cached_property
    def one_class_per_row(self) -> bool:
        """Whether the columns are rival classes (softmax) rather than separate yes/no labels (sigmoid)."""
        if self.width == 1 or not self.elementwise:
            return self.indexed
        if self._output.loss_name in ("dice", "tversky"):  # They score overlaps, whichever it is.
            return False
        # One-hot and multi-label targets have the same shape, so only the loss can tell them apart.
        at_quarter, at_half = self._loss_on_constant_outputs(0.25, 0.5)
        if self.logits:
            return math.isclose(at_quarter, at_half, rel_tol=1e-5)  # Softmax ignores a shift of every logit.
        binary_crossentropy = -(math.log(0.25) + (self.width - 1) * math.log(0.75)) / self.width
        return not math.isclose(at_quarter, binary_crossentropy, rel_tol=1e-4)

    def _loss_on_constant_outputs(self, *values: float) -> list[float]:
        first_class = np.zeros((1, *self._shape))
        first_class[..., 0] = 1
        label = self._output.label
        # In a graph of its own, as the caller may be tracing another.
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            target = tf.cast(first_class.reshape(1, *label.shape), label.dtype)
            outputs = [tf.constant(value, self._output.spec.dtype, first_class.shape) for value in values]
            losses = session.run([self._output.losses(each, target) for each in outputs])
        return [float(np.mean(each)) for each in losses]


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
