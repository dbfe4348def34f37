"""Products, embeddings, normalization, dropout, attention and recurrent layers."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from task_builder.models.torch.ops import arithmetic, shapes
from task_builder.models.torch.ops.table import (
    LOWEST,
    OPS,
    fixed_size,
    moved,
    op,
    refuse_too_many_ops,
    require,
    reshaped,
    sizes_of,
    times_matrix,
)

Weight: TypeAlias = tf.Tensor | None
State = Sequence[tf.Tensor]
Cell = Callable[[tf.Tensor, tf.Tensor, State], State]  # From the input's part and the state's, and the state.


@op("linear")
def linear(x: tf.Tensor, weight: tf.Tensor, bias: Weight = None) -> tf.Tensor:
    product = matmul(x, weight) if weight.shape.rank == 1 else times_matrix(x, weight, transposed=True)
    return product if bias is None else product + bias


@op("matmul", "mm", "bmm")
def matmul(x: tf.Tensor, other: Weight = None, mat2: Weight = None) -> tf.Tensor:
    other = other if mat2 is None else mat2
    assert other is not None
    if other.shape.rank == 1:
        return arithmetic.total(x * other, -1)
    if other.shape.rank == 2:
        return times_matrix(x, other)
    return (
        tf.squeeze(tf.matmul(tf.expand_dims(x, 0), other), -2) if x.shape.rank == 1 else tf.matmul(x, other)
    )


@op("addmm", "baddbmm")
def add_product(x: tf.Tensor, beta: float = 1, alpha: float = 1, **factors: tf.Tensor) -> tf.Tensor:
    return arithmetic.add(x if beta == 1 else beta and beta * x, matmul(*factors.values()), alpha)


@op("outer")
def outer(x: tf.Tensor, vec2: tf.Tensor) -> tf.Tensor:
    return arithmetic.mul(tf.expand_dims(x, 1), vec2)


@op("einsum")
def einsum(equation: str, tensors: Sequence[tf.Tensor], path: Any = None) -> tf.Tensor:
    """As transposes and batched products, since LiteRT has no such op."""
    listed, has_result, result = equation.replace(" ", "").partition("->")
    terms = [
        term.replace("...", "".join(map(chr, range(x.shape.rank - len(term) + 3)))[::-1])
        for term, x in zip(listed.split(","), tensors, strict=True)
    ]
    every = "".join(terms)
    dots = "".join(sorted({each for each in every if not each.isalpha()}, reverse=True))
    result = (
        result.replace("...", dots)
        if has_result
        else dots + "".join(sorted(a for a in every if a.isalpha() and every.count(a) == 1))
    )
    require(all(len(set(term)) == len(term) for term in terms), "a repeated index")
    x, own = tensors[0], terms[0]
    for number, (other, term) in enumerate(zip(tensors[1:], terms[1:], strict=True), 2):
        x, own = _contracted(x, own, other, term, result + "".join(terms[number:]))
    if summed := [axis for axis, letter in enumerate(own) if letter not in result]:
        x = arithmetic.total(x, summed)
    return shapes.permute(x, [[letter for letter in own if letter in result].index(each) for each in result])


def _contracted(x: tf.Tensor, own: str, other: tf.Tensor, term: str, needed: str) -> tuple[tf.Tensor, str]:
    shared = [letter for letter in own if letter in term]
    require(
        all((x.shape[own.index(a)] == 1) == (other.shape[term.index(a)] == 1) for a in shared),
        "an index that is broadcast",
    )
    kept, summed = ([letter for letter in shared if (letter in needed) == wanted] for wanted in (True, False))
    left, right = ([letter for letter in each if letter not in shared] for each in (own, term))
    sizes: dict[str, Any] = dict(zip(own + term, sizes_of(x) + sizes_of(other), strict=True))

    def grouped(tensor: tf.Tensor, letters: str, *groups: Sequence[str]) -> tf.Tensor:
        ordered = shapes.permute(tensor, [letters.index(letter) for group in groups for letter in group])
        return reshaped(ordered, [math.prod(sizes[letter] for letter in group) for group in groups])

    batch = [kept] * bool(kept)
    product = tf.matmul(grouped(x, own, *batch, left, summed), grouped(other, term, *batch, summed, right))
    return reshaped(product, [sizes[letter] for letter in kept + left + right]), "".join(kept + left + right)


@op("embedding")
def embedding(
    weight: tf.Tensor, indices: tf.Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False
) -> tf.Tensor:
    require(not scale_grad_by_freq, "scale_grad_by_freq")
    rows = tf.gather(weight, indices)
    if padding_idx < 0:
        return rows
    is_padding = tf.expand_dims(tf.cast(tf.equal(indices, padding_idx), tf.float32), -1)
    return (1 - is_padding) * rows + is_padding * tf.stop_gradient(rows)


def _affine(x: tf.Tensor, weight: Weight, bias: Weight, shape: Sequence[int]) -> tf.Tensor:
    x = x if weight is None else x * tf.reshape(weight, shape)
    return x if bias is None else x + tf.reshape(bias, shape)


def _by_channel(x: tf.Tensor) -> list[int]:
    return [-1] + [1] * (x.shape.rank - 2)


def _standardized(x: tf.Tensor, axes: Sequence[int], eps: float) -> tf.Tensor:
    centered = x - arithmetic.mean(x, axes, keepdim=True)
    return centered * tf.math.rsqrt(arithmetic.mean(centered * centered, axes, keepdim=True) + eps)


@op("layer_norm")
def layer_norm(
    x: tf.Tensor,
    normalized_shape: Sequence[int],
    weight: Weight = None,
    bias: Weight = None,
    eps: float = 1e-5,
) -> tf.Tensor:
    return _affine(_standardized(x, range(-len(normalized_shape), 0), eps), weight, bias, normalized_shape)


@op("rms_norm")
def rms_norm(
    x: tf.Tensor, normalized_shape: Sequence[int], weight: Weight = None, eps: float | None = None
) -> tf.Tensor:
    square = arithmetic.mean(x * x, range(-len(normalized_shape), 0), keepdim=True)
    return _affine(
        x * tf.math.rsqrt(square + (2**-23 if eps is None else eps)), weight, None, normalized_shape
    )


@op("group_norm")
def group_norm(
    x: tf.Tensor, num_groups: int, weight: Weight = None, bias: Weight = None, eps: float = 1e-5
) -> tf.Tensor:
    groups = tf.reshape(x, [-1, num_groups, math.prod(x.shape[1:]) // num_groups])
    return _affine(reshaped(_standardized(groups, [2], eps), sizes_of(x)), weight, bias, _by_channel(x))


@op("batch_norm")
def batch_norm(
    x: tf.Tensor,
    weight: Weight,
    bias: Weight,
    running_mean: tf.Tensor,
    running_var: tf.Tensor,
    training: bool,
    eps: float,
) -> tf.Tensor:
    """One that is in training has been refused."""
    scale = tf.math.rsqrt(running_var + eps) * (1 if weight is None else weight)
    return moved(
        _affine(moved(x, 1, -1), scale, (0 if bias is None else bias) - running_mean * scale, [-1]), -1, 1
    )


@op("instance_norm")
def instance_norm(
    x: tf.Tensor,
    weight: Weight,
    bias: Weight,
    running_mean: Weight,
    running_var: Weight,
    use_input_stats: bool,
    eps: float,
) -> tf.Tensor:
    if not use_input_stats:
        return batch_norm(x, weight, bias, running_mean, running_var, False, eps)
    require(running_mean is None, "track_running_stats, in training mode")
    return group_norm(x, fixed_size(x, 1), weight, bias, eps)


@op("dropout")
def dropout(
    x: tf.Tensor, p: float, train: bool, in_training: bool, shape: Sequence[Any] | None = None
) -> tf.Tensor:
    if not (p and train and in_training):
        return x
    is_kept = tf.random.uniform(sizes_of(x) if shape is None else shape) >= p
    return x * tf.cast(is_kept, tf.float32) * (1 / (1 - p) if p < 1 else 0.0)


@op("feature_dropout")
def feature_dropout(x: tf.Tensor, p: float, train: bool, in_training: bool) -> tf.Tensor:
    return dropout(x, p, train, in_training, sizes_of(x)[:2] + [1] * (x.shape.rank - 2))


@op("scaled_dot_product_attention")
def attention(
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    in_training: bool,
    attn_mask: Weight = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tf.Tensor:
    """A query that may attend to nothing gives zeros."""
    if enable_gqa and query.shape[-3] != key.shape[-3]:
        key, value = (
            shapes.repeat_interleave(each, query.shape[-3] // each.shape[-3], -3) for each in (key, value)
        )
    scores = tf.matmul(query, key, transpose_b=True) * (
        fixed_size(query, -1) ** -0.5 if scale is None else scale
    )
    if is_causal:
        scores += LOWEST * OPS["triu"](tf.ones(sizes_of(scores)[-2:]), 1)
    if attn_mask is None:
        weights = tf.nn.softmax(scores)
    else:
        is_seen = tf.cast(attn_mask if attn_mask.dtype == tf.bool else attn_mask >= LOWEST, tf.float32)
        bias = LOWEST * (1 - is_seen)
        if attn_mask.dtype != tf.bool:  # The lowest number must still win over −∞.
            bias += is_seen * tf.maximum(attn_mask, LOWEST / 2)
        weights = tf.nn.softmax(scores + bias) * tf.reduce_max(is_seen, -1, keepdims=True)
    return tf.matmul(dropout(weights, dropout_p, True, in_training), value)


def _lstm(own: tf.Tensor, carried: tf.Tensor, state: State) -> State:
    entering, kept, new, leaving = tf.split(own + carried, 4, 1)
    cell = tf.sigmoid(kept) * state[1] + tf.sigmoid(entering) * tf.tanh(new)
    return tf.sigmoid(leaving) * tf.tanh(cell), cell


def _gru(own: tf.Tensor, carried: tf.Tensor, state: State) -> State:
    reset, update, new = zip(tf.split(own, 3, 1), tf.split(carried, 3, 1), strict=True)
    kept = tf.sigmoid(update[0] + update[1])
    return [(1 - kept) * tf.tanh(new[0] + tf.sigmoid(reset[0] + reset[1]) * new[1]) + kept * state[0]]


def _add_recurrent(name: str, cell: Cell) -> None:
    def step(
        x: tf.Tensor, hx: Any, w_ih: tf.Tensor, w_hh: tf.Tensor, b_ih: Weight = None, b_hh: Weight = None
    ) -> State:
        state = tf.nest.flatten(hx)
        return cell(linear(x, w_ih, b_ih), linear(state[0], w_hh, b_hh), state)

    def layers(
        x: tf.Tensor,
        hx: Any,
        params: Sequence[tf.Tensor],
        has_biases: bool,
        num_layers: int,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
        in_training: bool,
        **rate: float,
    ) -> list[tf.Tensor]:
        """Unrolled."""
        directions, each = 1 + bidirectional, 4 if has_biases else 2
        require(len(params) == num_layers * directions * each, "proj_size")
        x, ends = x if batch_first else moved(x, 0, 1), []
        for layer in range(num_layers):
            x, outputs = dropout(x, rate["dropout"] if layer else 0, train, in_training), []
            for number in range(layer * directions, (layer + 1) * directions):
                w_ih, w_hh, b_ih, b_hh, *_ = *params[number * each : (number + 1) * each], None, None
                state: State = [shapes.select(start, 0, number) for start in tf.nest.flatten(hx)]
                order, steps = -1 if number % directions else 1, []
                for own in shapes.unbind(linear(x, w_ih, b_ih), 1)[::order]:
                    steps.append((state := cell(own, linear(state[0], w_hh, b_hh), state))[0])
                outputs.append(tf.stack(steps[::order], 1))
                ends.append(state)
                refuse_too_many_ops()
            x = shapes.cat(outputs, 2)
        return [x if batch_first else moved(x, 1, 0), *map(tf.stack, zip(*ends, strict=True))]

    OPS[name], OPS[f"{name}_cell"] = layers, step


_add_recurrent("lstm", _lstm)
_add_recurrent("gru", _gru)
_add_recurrent("rnn_tanh", lambda own, carried, _: [tf.tanh(own + carried)])
_add_recurrent("rnn_relu", lambda own, carried, _: [tf.nn.relu(own + carried)])
