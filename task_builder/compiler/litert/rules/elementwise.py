"""Rules for elementwise ops: activations, their gradients, tests for infinity, and ops in over four dimensions."""

import itertools
import math

import tensorflow as tf

from task_builder.compiler.graph.bodies import Outputs

_SELU_SCALE = 1.0507009873554805
_SELU_ALPHA = 1.6732632423543772
# erf(x) ≈ 1 − P(t)·exp(−x²) for x ≥ 0, with t = 1/(1 + _ERF_SCALE·x). The error is under 2e-7.
_ERF_SCALE = 0.3275911
_ERF_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_LARGEST_SAFE_RANK = 4

# Those of several operands, and those that the converter makes of such ops.
OPS = (
    *("AddV2", "Sub", "Mul", "RealDiv", "DivNoNan", "MulNoNan", "Pow", "SquaredDifference", "Xdivy", "Xlogy"),
    *("Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual", "Maximum", "Minimum", "SelectV2"),
    *("RsqrtGrad", "SigmoidGrad", "SqrtGrad", "TanhGrad"),
)


def _where_positive(x: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    # TFLite compares two tensors of one shape many times faster than a tensor and a scalar.
    return values * tf.cast(x > tf.zeros_like(x), values.dtype)


def relu_grad(op: tf.Operation) -> Outputs:
    gradient, x = op.inputs
    return [_where_positive(x, gradient)]


def relu6_grad(op: tf.Operation) -> Outputs:
    gradient, x = op.inputs
    return [_where_positive(x * (6 - x), gradient)]


def leaky_relu_grad(op: tf.Operation) -> Outputs:
    gradient, x = op.inputs
    return [tf.where(x > tf.zeros_like(x), gradient, gradient * op.get_attr("alpha"))]


def elu_grad(op: tf.Operation) -> Outputs:
    gradient, y = op.inputs
    return [gradient * (1 - tf.nn.relu(-y))]


def selu_grad(op: tf.Operation) -> Outputs:
    gradient, y = op.inputs
    return [
        tf.where(y < tf.zeros_like(y), gradient * (y + _SELU_SCALE * _SELU_ALPHA), gradient * _SELU_SCALE)
    ]


def softplus(op: tf.Operation) -> Outputs:
    """The converter's own form, log(1 + exp(x)), overflows from x = 89."""
    (x,) = op.inputs
    return [tf.nn.relu(x) + tf.math.log(1 + tf.exp(-tf.abs(x)))]


def softsign(op: tf.Operation) -> Outputs:
    (x,) = op.inputs
    return [x / (1 + tf.abs(x))]


def softsign_grad(op: tf.Operation) -> Outputs:
    gradient, x = op.inputs
    return [gradient / tf.square(1 + tf.abs(x))]


def reciprocal_grad(op: tf.Operation) -> Outputs:
    y, gradient = op.inputs
    return [-gradient * tf.square(y)]


def erf(op: tf.Operation) -> Outputs:
    (x,) = op.inputs
    t = 1 / (1 + _ERF_SCALE * tf.abs(x))
    polynomial = _ERF_POLYNOMIAL[0] * t
    for coefficient in _ERF_POLYNOMIAL[1:]:
        polynomial = (polynomial + coefficient) * t
    magnitude = 1 - polynomial * tf.exp(-tf.square(x))
    return [tf.where(x < tf.zeros_like(x), -magnitude, magnitude)]


def is_finite(op: tf.Operation) -> Outputs:
    """TFLite's arithmetic gives the largest float in place of infinity, so that one counts as infinite."""
    (x,) = op.inputs
    return [tf.abs(x) < x.dtype.max]


def is_inf(op: tf.Operation) -> Outputs:
    (x,) = op.inputs
    return [tf.abs(x) >= x.dtype.max]


def merge_axes(op: tf.Operation) -> Outputs:
    """Runs the op with neighbouring axes merged, where every operand broadcasts along both or neither.

    With an unknown batch size, the converter broadcasts operands of over four dimensions itself: slowly, and for
    some ops wrongly. GroupNormalization has such ops on images.
    """
    result = op.outputs[0].shape
    if (result.rank or 0) <= _LARGEST_SAFE_RANK or result[0] or not result[1:].is_fully_defined():
        return None
    shapes = [[1] * (result.rank - x.shape.rank) + x.shape.as_list() for x in op.inputs]
    if any(None in shape[1:] for shape in shapes):
        return None
    axes = [axis for axis in range(1, result.rank) if result[axis] != 1]
    runs = [list(run) for _, run in itertools.groupby(axes, lambda axis: [s[axis] == 1 for s in shapes])]
    if 1 + len(runs) > _LARGEST_SAFE_RANK:
        return None
    operands = []
    for x, shape in zip(op.inputs, shapes, strict=True):
        rest = tf.constant([math.prod(shape[axis] for axis in run) for run in runs], tf.int32)
        # Not -1: the converter moves an op back out from between reshapes whose shapes are constants.
        operands.append(tf.reshape(x, tf.concat([[shape[0]] if shape[0] else tf.shape(x)[:1], rest], 0)))
    attributes = {key: value for key, value in op.node_def.attr.items() if not key.startswith("_")}
    merged = op.graph.create_op(op.type, operands, attrs=attributes)
    return [tf.reshape(merged.outputs[0], [-1, *result[1:]])]
