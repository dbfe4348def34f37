"""Ops that make tensors, or that move, cut and pick their values."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.models.torch.archive import Recorded
from task_builder.models.torch.ops.table import (
    MOST_PIECES,
    OPS,
    Size,
    Unsupported,
    computed_as,
    count_table,
    fixed_size,
    op,
    promoted,
    require,
    reshaped,
    size_of,
    sizes_of,
)

_CASTS = ("to", "type_as", "contiguous", "alias")
_RESHAPES = ("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")
_SPLITS = ("split", "split_with_sizes", "chunk", "unbind")
_TRANSPOSES = ("permute", "transpose", "swapaxes", "t", "mT", "numpy_T", "movedim")
# They only move or pick values.
REARRANGING = {*_RESHAPES, *_TRANSPOSES, "select", "slice", "narrow"}
# Their result is a view of their first argument, or can be.
MAY_SHARE_MEMORY = {
    *_CASTS,
    *_RESHAPES,
    *_SPLITS,
    *_TRANSPOSES,
    "select",
    "slice",
    "narrow",
    "expand",
    "expand_as",
}
MAY_SHARE_MEMORY |= {"broadcast_to", "detach", "dropout", "feature_dropout"}


@op(*_CASTS, "clone", "lift_fresh_copy", "_to_copy")
def unchanged(x: tf.Tensor, dtype: Any = None, other: Any = None) -> tf.Tensor:
    return x


OPS |= {"detach": tf.stop_gradient, "sym_size": size_of, "sym_numel": lambda x: math.prod(sizes_of(x))}


@op(*_RESHAPES, "_unsafe_view")
def reshape(x: tf.Tensor, recorded: Recorded, **given: Any) -> tf.Tensor:
    require("dtype" not in given, "another type for the same bits")
    if recorded.shape.count(None) < 2:
        return reshaped(x, recorded.shape)
    raise Unsupported("its result has two dimensions that depend on the batch", "treat each example alone")


@op("permute")
def permute(x: tf.Tensor, dims: Sequence[int]) -> tf.Tensor:
    return tf.transpose(x, [dim % x.shape.rank for dim in dims])


@op("transpose", "t", "mT")
def transpose(x: tf.Tensor, dim0: int = -2, dim1: int = -1) -> tf.Tensor:
    order = list(range(x.shape.rank))
    if len(order) > 1:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return tf.transpose(x, order)


OPS |= {
    "numpy_T": lambda x: permute(x, range(x.shape.rank)[::-1]),
    "swapaxes": lambda x, axis0, axis1: transpose(x, axis0, axis1),
}


@op("movedim")
def move(x: tf.Tensor, source: Any, destination: Any) -> tf.Tensor:
    rank = x.shape.rank
    pairs = zip(tf.nest.flatten(destination), tf.nest.flatten(source), strict=True)
    placed = {place % rank: dim % rank for place, dim in pairs}
    rest = (dim for dim in range(rank) if dim not in placed.values())
    return permute(x, [placed[place] if place in placed else next(rest) for place in range(rank)])


def _filled(size: Sequence[Size], value: Any) -> tf.Tensor:
    return tf.fill(tf.stack(size) if size else tf.constant([], tf.int32), promoted(value)[0])


@op("expand", "broadcast_to")
def expand(x: tf.Tensor, size: Sequence[Size]) -> tf.Tensor:
    """By adding zeros: XNNPACK fails on some tiles."""
    own = [1] * (len(size) - x.shape.rank) + x.shape.as_list()
    grown = [
        wanted if has == 1 and not (isinstance(wanted, int) and wanted < 0) else 1
        for has, wanted in zip(own, size, strict=True)
    ]
    if all(isinstance(each, int) and each == 1 for each in grown):
        return x if len(size) == x.shape.rank else reshaped(x, own)
    if x.dtype == tf.bool:
        return tf.cast(x, tf.int32) + tf.zeros(grown, tf.int32) > 0
    return x + tf.zeros(grown, x.dtype)


@op("expand_as")
def expand_as(x: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    return expand(x, sizes_of(other))


@op("copy")
def copy(x: tf.Tensor, src: Any) -> tf.Tensor:
    return expand_as(promoted(src)[0], x)


OPS |= {"fill": lambda x, value: copy(x, value), "zero": lambda x: copy(x, 0)}


@op("repeat_interleave")
def repeat_interleave(x: tf.Tensor, repeats: Any, dim: int, output_size: int | None = None) -> tf.Tensor:
    require(isinstance(repeats, int), "repeats that are not one number")
    return _merged(x, dim % x.shape.rank, repeats, inner=True)


@op("repeat")
def repeat(x: tf.Tensor, repeats: Sequence[Size]) -> tf.Tensor:
    x = reshaped(x, [1] * (len(repeats) - x.shape.rank) + sizes_of(x))
    for dim, count in enumerate(repeats):
        x = x if isinstance(count, int) and count == 1 else _merged(x, dim, count, inner=False)
    return x


def _merged(x: tf.Tensor, dim: int, count: Size, *, inner: bool) -> tf.Tensor:
    """Copies along a new axis beside `dim`, which then joins it."""
    sizes, wanted = sizes_of(x), [-1] * x.shape.rank
    copies = expand(tf.expand_dims(x, dim + inner), [*wanted[: dim + inner], count, *wanted[dim + inner :]])
    return reshaped(copies, [*sizes[:dim], sizes[dim] * count, *sizes[dim + 1 :]])


@op("slice")
def cut(
    x: tf.Tensor, dim: int = 0, start: Size | None = None, end: Size | None = None, step: int = 1
) -> tf.Tensor:
    start, end = (
        min(max(each, -(2**31) + 1), 2**31 - 1) if isinstance(each, int) else each for each in (start, end)
    )
    is_whole = step == 1 and all(
        not tf.is_tensor(a) and a in (None, b) for a, b in ((start, 0), (end, 2**31 - 1))
    )
    if is_whole:
        return x
    place = (slice(None),) * (dim % x.shape.rank) + (slice(start, end, step),)
    if x.shape[dim] is None or tf.is_tensor(start) or tf.is_tensor(end):
        return x[place]
    if not (taken := range(x.shape[dim])[start:end:step]):
        return tf.stop_gradient(x[place])
    if step != 1:
        count_table(len(taken))
        return index_select(x, dim, tf.constant(np.arange(taken.start, taken.stop, step)))
    # LiteRT has a slice's gradient only where the batch comes first, and a split's anywhere.
    sizes = [taken.start, len(taken), x.shape[dim] - taken.stop]
    return tf.split(x, list(filter(None, sizes)), dim % x.shape.rank)[taken.start > 0]


@op("narrow")
def narrow(x: tf.Tensor, dim: int, start: int, length: int) -> tf.Tensor:
    return cut(x, dim, start, start + length or None)


@op("select")
def select(x: tf.Tensor, dim: int, index: int) -> tf.Tensor:
    return tf.squeeze(narrow(x, dim, index, 1), dim)


def _with_slice(
    x: tf.Tensor, part: tf.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> tf.Tensor:
    if cut(x, dim, start, end, step) is x:
        return part
    places = range(fixed_size(x, dim))[start:end:step]
    if step == 1:
        return cat([cut(x, dim, 0, places.start), part, cut(x, dim, places.stop)], dim) if places else x
    count_table(x.shape[dim])
    sources = np.arange(x.shape[dim])
    sources[places] = x.shape[dim] + np.arange(len(places))
    return index_select(tf.concat([x, part], dim), dim, tf.constant(sources))


def _with_selection(x: tf.Tensor, part: tf.Tensor, dim: int, index: int) -> tf.Tensor:
    return _with_slice(x, tf.expand_dims(part, dim), dim, index, index + 1 or None)


# For a view: takes what it shows, its own new values and the op's arguments, and gives the first with those in it.
WRITE_BACK: dict[str, Callable[..., tf.Tensor]] = {"slice": _with_slice, "select": _with_selection}


@op("split", "split_with_sizes")
def split(x: tf.Tensor, split_size: Any = None, dim: int = 0, split_sizes: Any = None) -> list[tf.Tensor]:
    sizes = split_sizes or split_size
    if isinstance(sizes, int):
        whole, rest = divmod(fixed_size(x, dim), sizes)
        require(whole <= MOST_PIECES, "too many pieces")
        sizes = [sizes] * whole + [rest] * (rest > 0)
    require(len(sizes) <= MOST_PIECES + 1, "too many pieces")
    return tf.split(x, sizes, dim)


@op("chunk")
def chunk(x: tf.Tensor, chunks: int, dim: int = 0) -> list[tf.Tensor]:
    return split(x, -(-fixed_size(x, dim) // chunks), dim)


@op("unbind")
def unbind(x: tf.Tensor, dim: int = 0) -> list[tf.Tensor]:
    require(fixed_size(x, dim) <= MOST_PIECES, f"more than {MOST_PIECES} steps")
    return tf.unstack(x, axis=dim)


@op("cat", "concat", "concatenate")
def cat(tensors: Sequence[tf.Tensor], dim: int = 0) -> tf.Tensor:
    parts = [each for each in promoted(*tensors) if 0 not in each.shape.as_list()] or tensors[:1]
    return tf.concat(parts, dim % parts[0].shape.rank) if parts[1:] else parts[0]


@op("stack")
def stack(tensors: Sequence[tf.Tensor], dim: int = 0) -> tf.Tensor:
    return tf.stack(promoted(*tensors), dim)


@op("flip")
def flip(x: tf.Tensor, dims: Sequence[int]) -> tf.Tensor:
    for dim in dims:
        x = tf.reverse(x, [dim % x.shape.rank])
    return x


@op("roll")
def roll(x: tf.Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> tf.Tensor:
    require(len(dims) == len(shifts), "no dims")
    for shift, dim in zip(shifts, dims, strict=True):
        start = -shift % fixed_size(x, dim)
        x = cat([cut(x, dim, start), cut(x, dim, 0, start)], dim)
    return x


@op("pad", "constant_pad_nd")
def pad(x: tf.Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> tf.Tensor:
    for dim, before, after in zip(itertools.count(-1, -1), pad[::2], pad[1::2]):
        require(mode in ("constant", "circular") or min(before, after) >= 0, "a negative width")
        x = cut(x, dim, max(-before, 0), after if after < 0 else None)
        widths = [[0, 0]] * x.shape.rank
        widths[dim] = [max(before, 0), max(after, 0)]
        if not any(widths[dim]):
            continue
        if mode == "constant":
            x = tf.pad(x, widths, constant_values=tf.cast(value, x.dtype) if value else 0)
        else:
            require(max(widths[dim]) <= MOST_PIECES, "too much padding")
            count_table(fixed_size(x, dim) + sum(widths[dim]))
            way: Any = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}[mode]
            x = index_select(x, dim, tf.constant(np.pad(np.arange(fixed_size(x, dim)), widths[dim], way)))
    return x


@op("index")
def index(x: tf.Tensor, indices: Sequence[tf.Tensor | None]) -> tf.Tensor:
    """As one gather, from the indexed axes laid end to end."""
    given = {dim: each for dim, each in enumerate(indices) if each is not None}
    if any(each.dtype == tf.bool for each in given.values()):
        raise Unsupported(
            "its result's size depends on the data", "use torch.where or masked_fill in place of a mask"
        )
    rest, place = [dim for dim in range(x.shape.rank) if dim not in given], tf.constant(0, tf.int64)
    for dim, each in given.items():
        size = tf.cast(size_of(x, dim), tf.int64)
        place = place * size + tf.where(each < 0, each + size, each)
    others = [size_of(x, dim) for dim in rest]
    rows = reshaped(permute(x, [*given, *rest]), [math.prod(size_of(x, dim) for dim in given), *others])
    found = tf.gather(tf.cast(rows, tf.int32) if x.dtype == tf.bool else rows, place)
    first, rank = min(given), place.shape.rank
    if max(given) - first >= len(given):  # Axes that are not side by side give theirs first.
        return found
    return permute(found, [*range(rank, rank + first), *range(rank), *range(rank + first, found.shape.rank)])


@op("index_put")
def put(x: tf.Tensor, indices: Sequence[Any], values: tf.Tensor, accumulate: bool = False) -> tf.Tensor:
    mask = indices[-1]
    require(
        mask.dtype == tf.bool
        and all(each is None for each in indices[:-1])
        and not (values.shape.rank or accumulate),
        "another form than x[mask] = number",
    )
    after = x.shape.rank - mask.shape.rank - len(indices) + 1
    return OPS["masked_fill"](x, reshaped(mask, sizes_of(mask) + [1] * after), values)


def index_select(x: tf.Tensor, dim: int, index: tf.Tensor) -> tf.Tensor:
    return OPS["index"](x, [None] * (dim % x.shape.rank) + [index if index.shape.rank else index[tf.newaxis]])


OPS["index_select"] = index_select


@op("gather")
def gather(x: tf.Tensor, dim: int, index: tf.Tensor) -> tf.Tensor:
    rank = x.shape.rank
    places = [
        reshaped(arange(size_of(index, axis)), [size_of(index, axis)] + [1] * (rank - axis - 1))
        for axis in range(rank)
    ]
    places[dim] = index
    return OPS["index"](x, places)


@op("one_hot")
def one_hot(x: tf.Tensor, num_classes: int) -> tf.Tensor:
    require(num_classes > 0, "no num_classes")
    return tf.equal(tf.expand_dims(x, -1), arange(num_classes))


def _triangle(compare: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]) -> Callable[..., tf.Tensor]:
    def translated(x: tf.Tensor, diagonal: int = 0) -> tf.Tensor:
        is_kept = compare(arange(size_of(x, -1)), arange(size_of(x, -2))[:, tf.newaxis] + diagonal)
        return is_kept & x if x.dtype == tf.bool else tf.where(is_kept, x, tf.zeros([], x.dtype))

    return translated


OPS |= {"triu": _triangle(tf.greater_equal), "tril": _triangle(tf.less_equal)}


@op("arange")
def arange(start: Any, end: Any = None, step: Any = 1, dtype: Any = None) -> tf.Tensor:
    start, end = (0, start) if end is None else (start, end)
    if any(isinstance(each, float) for each in (start, end, step)):
        return tf.cast(
            start + step * tf.cast(tf.range(math.ceil((end - start) / step)), tf.float64), tf.float32
        )
    return tf.cast(tf.range(start, end, step), tf.int64)


def _add_factories(name: str, constant: int | None) -> None:
    """`empty` gives zeros."""

    def made(size: Sequence[Size], fill_value: Any = constant, dtype: Any = None) -> tf.Tensor:
        return _filled(
            size, fill_value if dtype is None else tf.cast(promoted(fill_value)[0], computed_as(dtype))
        )

    OPS[name] = made
    OPS[f"new_{name}"] = lambda x, **given: made(**given)
    OPS[f"{name}_like"] = lambda x, **given: made(sizes_of(x), **given)


for _name, _constant in (("zeros", 0), ("ones", 1), ("empty", 0), ("full", None)):
    _add_factories(_name, _constant)
OPS["scalar_tensor"] = lambda value, dtype=None: promoted(value)[0]
OPS["eye"] = lambda n, m=None, dtype=None: tf.equal(arange(n)[:, tf.newaxis], arange(n if m is None else m))
