"""Ops on each value, and reductions."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from task_builder.models.torch.ops.table import (
    LOWEST,
    OPS,
    Size,
    computed_as,
    elementwise,
    fixed_size,
    floats,
    moved,
    op,
    promoted,
    require,
    size_of,
)

Dims = int | Sequence[int] | None
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _of_floats(function: Callable[[tf.Tensor], tf.Tensor]) -> Callable[[tf.Tensor], tf.Tensor]:
    return lambda x: elementwise(function, floats(x))


def _of_two(function: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]) -> Callable[[Any, Any], tf.Tensor]:
    return lambda x, other: function(*promoted(x, other))


def _of_sizes(function: Callable[[Size, Size], Any]) -> Callable[..., Any]:
    def translated(a: Size, b: Size) -> Any:
        require(
            all(
                tf.is_tensor(each) or (isinstance(each, int | float) and abs(each) < 2**63) for each in (a, b)
            ),
            "an operand that is no size",
        )
        return function(a, b)

    return translated


def _rounding(function: Callable[[tf.Tensor], tf.Tensor]) -> Callable[[tf.Tensor], tf.Tensor]:
    return lambda x: tf.stop_gradient(function(x)) if x.dtype.is_floating else x


def _truth(x: Any) -> tf.Tensor:
    x, zero = promoted(x, False)
    return x if x.dtype == tf.bool else tf.not_equal(x, zero)


def _whole(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.int64) if x.dtype == tf.bool else x


def _sign(x: tf.Tensor) -> tf.Tensor:
    """LiteRT has neither this op nor the next for int64."""
    return tf.cast(x > 0, x.dtype) - tf.cast(x < 0, x.dtype)


def _magnitude(x: tf.Tensor) -> tf.Tensor:
    return tf.abs(x) if x.dtype.is_floating else tf.maximum(x, -x)


def _logical(function: Callable[..., tf.Tensor], *, of_bits: bool) -> Callable[..., tf.Tensor]:
    def translated(x: tf.Tensor, other: Any = None) -> tf.Tensor:
        operands = promoted(x, *([] if other is None else [other]))
        require(not of_bits or operands[0].dtype == tf.bool, "operands that are not booleans")
        return function(*map(_truth, operands))

    return translated


OPS |= {
    name: _of_floats(function)
    for name, function in {
        **{
            name: getattr(tf.math, name)
            for name in ("exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf")
        },
        "log1p": lambda x: tf.math.log(1 + x),
        "expm1": lambda x: tf.exp(x) - 1,
        "reciprocal": lambda x: 1 / x,
        "relu": tf.nn.relu,
        "relu6": tf.nn.relu6,
        "silu": lambda x: x * tf.sigmoid(x),
        "mish": lambda x: x * tf.tanh(tf.nn.softplus(x)),
        "log_sigmoid": lambda x: -tf.nn.softplus(-x),
        "hardsigmoid": lambda x: tf.nn.relu6(x + 3) / 6,
        "hardswish": lambda x: x * tf.nn.relu6(x + 3) / 6,
        "isnan": lambda x: tf.not_equal(x, x),
        "isinf": tf.math.is_inf,
    }.items()
}
OPS |= {
    "sigmoid": lambda x: tf.sigmoid(floats(x)),  # After any transpose, since a loss looks for it there.
    "neg": lambda x: -x,
    "abs": _magnitude,
    "square": lambda x: x * x,
    "sign": _sign,
}
OPS |= {name: _rounding(getattr(tf.math, name)) for name in ("floor", "ceil", "round")}
OPS |= {
    name: _of_two(lambda x, other, compare=compare: compare(_whole(x), _whole(other)))  # type: ignore[misc]
    for name, compare in {
        "eq": tf.equal,
        "ne": tf.not_equal,
        "lt": tf.less,
        "le": tf.less_equal,
        "gt": tf.greater,
        "ge": tf.greater_equal,
    }.items()
}
OPS |= {"remainder": _of_two(tf.math.floormod), "floor_divide": _of_two(tf.math.floordiv)}
for _name, _function in {
    "and": tf.logical_and,
    "or": tf.logical_or,
    "xor": tf.math.logical_xor,
    "not": tf.logical_not,
}.items():
    OPS |= dict.fromkeys((f"bitwise_{_name}", f"__{_name}__"), _logical(_function, of_bits=True))
    OPS[f"logical_{_name}"] = _logical(_function, of_bits=False)
for _name in ("add", "sub", "mul", "floordiv", "mod", "eq", "ne", "lt", "le", "gt", "ge"):
    OPS[f"_operator.{_name}"] = _of_sizes(getattr(operator, _name))


@op("add")
def add(x: Any, other: Any, alpha: float = 1) -> tf.Tensor:
    x, other = map(_whole, promoted(x, other))
    return x + (other if alpha == 1 else alpha * other)


@op("sub")
def sub(x: Any, other: Any, alpha: float = 1) -> tf.Tensor:
    x, other = promoted(x, other)
    return x - (other if alpha == 1 else alpha * other)


@op("rsub")
def rsub(x: Any, other: Any, alpha: float = 1) -> tf.Tensor:
    return sub(other, x, alpha)


@op("mul")
def mul(x: Any, other: Any) -> tf.Tensor:
    return tf.multiply(*map(_whole, promoted(x, other)))


@op("div", "true_divide")
def div(x: Any, other: Any, rounding_mode: str | None = None) -> tf.Tensor:
    if rounding_mode is None:
        return floats(x) / floats(other)
    x, other = promoted(x, other)
    if rounding_mode == "floor":
        return tf.stop_gradient(x // other)
    return tf.stop_gradient(_sign(x) * _sign(other) * (_magnitude(x) // _magnitude(other)))


@op("pow")
def power(x: Any, exponent: Any) -> tf.Tensor:
    if not tf.is_tensor(exponent) and exponent == 0:
        return tf.ones_like(x)
    if not tf.is_tensor(exponent) and exponent in (1, 2, 3, 4):
        return functools.reduce(operator.mul, [x] * int(exponent))
    return tf.pow(*promoted(x, exponent))


@op("where")
def where(condition: tf.Tensor, self: Any, other: Any) -> tf.Tensor:
    return tf.where(condition, *promoted(self, other))


@op("masked_fill")
def masked_fill(x: tf.Tensor, mask: tf.Tensor, value: Any) -> tf.Tensor:
    return tf.where(mask, tf.cast(promoted(value)[0], x.dtype), x)


@op("clamp", "clip", "clamp_min", "clamp_max")
def clamp(x: tf.Tensor, min: Any = None, max: Any = None) -> tf.Tensor:
    if tf.is_tensor(min) and tf.is_tensor(max):  # Where they are equal, PyTorch gives `min` no gradient.
        min = tf.where(tf.less(*promoted(min, max)), min, tf.stop_gradient(min))
    x = x if min is None else tf.maximum(*promoted(x, min))
    return x if max is None else tf.minimum(*promoted(x, max))


def _shared_at_a_tie(
    choose: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], x: tf.Tensor, other: tf.Tensor
) -> tf.Tensor:
    x, other = map(_whole, promoted(x, other))
    return choose(x, other) / 2 + choose(other, x) / 2 if x.dtype.is_floating else choose(x, other)


OPS["maximum"], OPS["minimum"] = (
    functools.partial(_shared_at_a_tie, each) for each in (tf.maximum, tf.minimum)
)


@op("hardtanh")
def hardtanh(x: tf.Tensor, min_val: float = -1, max_val: float = 1) -> tf.Tensor:
    x = floats(x)
    return tf.where(x <= min_val, float(min_val), tf.where(x >= max_val, float(max_val), x))


@op("leaky_relu")
def leaky_relu(x: tf.Tensor, negative_slope: Any = 0.01) -> tf.Tensor:
    return tf.where(x > 0, x, negative_slope * x)


@op("prelu")
def prelu(x: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    return leaky_relu(x, tf.reshape(weight, [-1] + [1] * (x.shape.rank - 2)))


@op("elu")
def elu(x: tf.Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> tf.Tensor:
    return scale * tf.where(x > 0, x, alpha * (tf.exp(input_scale * tf.minimum(x, 0.0)) - 1))


OPS["selu"] = functools.partial(elu, alpha=_SELU_ALPHA, scale=_SELU_SCALE)


@op("celu")
def celu(x: tf.Tensor, alpha: float = 1) -> tf.Tensor:
    return elu(x, alpha, 1, 1 / alpha)


@op("softplus")
def softplus(x: tf.Tensor, beta: float = 1, threshold: float = 20) -> tf.Tensor:
    return tf.where(x * beta > threshold, x, tf.nn.softplus(x * beta) / beta)


@op("gelu")
def gelu(x: tf.Tensor, approximate: str = "none") -> tf.Tensor:
    if approximate == "tanh":
        return 0.5 * x * (1 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + tf.math.erf(x * math.sqrt(0.5)))


@op("glu")
def glu(x: tf.Tensor, dim: int = -1) -> tf.Tensor:
    values, gates = tf.split(x, 2, dim)
    return values * tf.sigmoid(gates)


@op("softmax", "_softmax")
def softmax(x: tf.Tensor, dim: int, dtype: Any = None, half_to_float: bool = False) -> tf.Tensor:
    return moved(tf.nn.softmax(moved(floats(x), dim, -1)), -1, dim)


@op("log_softmax", "_log_softmax")
def log_softmax(x: tf.Tensor, dim: int, dtype: Any = None, half_to_float: bool = False) -> tf.Tensor:
    return moved(tf.nn.log_softmax(moved(floats(x), dim, -1)), -1, dim)


def _axes(x: tf.Tensor, dim: Dims) -> list[int]:
    listed = [dim] if isinstance(dim, int) else dim or range(x.shape.rank)
    return [each % x.shape.rank for each in listed if x.shape.rank]


def _summed(x: tf.Tensor, dtype: Any) -> tf.Tensor:
    return _whole(x if dtype is None else tf.cast(x, computed_as(dtype)))


@op("sum")
def total(x: tf.Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> tf.Tensor:
    return tf.reduce_sum(_summed(x, dtype), _axes(x, dim), keepdim)


@op("cumsum")
def cumsum(x: tf.Tensor, dim: int, dtype: Any = None) -> tf.Tensor:
    return tf.cumsum(_summed(x, dtype), dim % x.shape.rank)


def _count(x: tf.Tensor, dim: Dims) -> tf.Tensor:
    return floats(math.prod(size_of(x, axis) for axis in _axes(x, dim)))


@op("mean")
def mean(x: tf.Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> tf.Tensor:
    return total(floats(x), dim, keepdim) / _count(x, dim)


@op("var")
def variance(
    x: tf.Tensor,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float | None = None,
) -> tf.Tensor:
    centered = x - mean(x, dim, keepdim=True)
    return total(centered * centered, dim, keepdim) / (
        _count(x, dim) - (int(unbiased) if correction is None else correction)
    )


def _root(x: tf.Tensor) -> tf.Tensor:
    """With a gradient of 0 at 0."""
    return tf.where(x > 0, tf.sqrt(tf.where(x > 0, x, 1.0)), x * 0)


@op("std")
def deviation(x: tf.Tensor, **settings: Any) -> tf.Tensor:
    return _root(variance(x, **settings))


@op("linalg_vector_norm")
def norm(
    x: tf.Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> tf.Tensor:
    require(ord in (1, 2), "an order other than 1 or 2")
    return total(tf.abs(x), dim, keepdim) if ord == 1 else _root(total(x * x, dim, keepdim))


@op("cosine_similarity")
def cosine_similarity(x1: tf.Tensor, x2: tf.Tensor, dim: int = 1, eps: float = 1e-8) -> tf.Tensor:
    pair = (x1, x2) if x1.shape.as_list() == x2.shape.as_list() else (x1 + 0 * x2, x2 + 0 * x1)
    first, second = (each / tf.maximum(norm(each, 2, dim, keepdim=True), eps) for each in pair)
    return total(first * second, dim)


@op("logsumexp")
def logsumexp(x: tf.Tensor, dim: Dims, keepdim: bool = False) -> tf.Tensor:
    largest = tf.stop_gradient(tf.maximum(tf.reduce_max(x, _axes(x, dim), keepdims=True), LOWEST))
    return total(largest + tf.math.log(total(tf.exp(x - largest), dim, keepdim=True)), dim, keepdim)


def _reduction(
    reduce: Callable[..., tf.Tensor], cast: Callable[[tf.Tensor], tf.Tensor]
) -> Callable[..., tf.Tensor]:
    return lambda x, dim=None, keepdim=False: reduce(cast(x), _axes(x, dim), keepdim)


OPS |= {"amax": _reduction(tf.reduce_max, _whole), "amin": _reduction(tf.reduce_min, _whole)}
OPS |= {"any": _reduction(tf.reduce_any, _truth), "all": _reduction(tf.reduce_all, _truth)}


def _place_of(largest: bool, x: tf.Tensor, dim: int | None = None, keepdim: bool = False) -> tf.Tensor:
    """The first, at a tie."""
    if dim is None:
        return tf.reshape(_place_of(largest, tf.reshape(x, [-1]), 0), [1] * x.shape.rank * keepdim)
    # LiteRT has this op for no int64.
    found = (tf.argmax if largest else tf.argmin)(
        x if x.dtype.is_floating else tf.cast(x, tf.int32), dim % x.shape.rank
    )
    return tf.expand_dims(found, dim) if keepdim else found


def _extreme(
    largest: bool, x: tf.Tensor, dim: int | None = None, keepdim: bool = False, other: Any = None
) -> Any:
    """Along one axis, the gradient goes to one place alone."""
    if other is not None:
        return OPS["maximum" if largest else "minimum"](x, other)
    if dim is None:
        return OPS["amax" if largest else "amin"](x)
    place = _place_of(largest, x, dim, keepdim=True)
    places = tf.reshape(
        tf.range(fixed_size(x, dim), dtype=tf.int64), [-1] + [1] * ((-dim - 1) % x.shape.rank)
    )
    value = total(tf.where(tf.equal(places, place), _whole(x), tf.zeros([], _whole(x).dtype)), dim, keepdim)
    return value, place if keepdim else tf.squeeze(place, dim)


OPS |= {"argmax": functools.partial(_place_of, True), "argmin": functools.partial(_place_of, False)}
OPS |= {"max": functools.partial(_extreme, True), "min": functools.partial(_extreme, False)}
