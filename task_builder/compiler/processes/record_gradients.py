"""Each record's own gradient, and the sum of those once each record's, or each person's mean, is clipped.

The model sees every record as a batch of one, so no layer or loss can carry one record into another's gradient.
"""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.compiler.graph.nodes import Mark
from task_builder.runtime.round.graphs import CLIP_MARGIN, CLIP_SHARE, PERSON

# The labels of a sum and of its rows. What is marked must not be an Identity, which the verifier looks through.
GRADIENT, STATISTICS = "record_gradient", "record_statistics"

# A row for each record. Two factors stand for the outer product of their rows, which is never written out.
Factors = Sequence[tf.Tensor]
# Rounding moves a sum of products of a person's rows by less than this share of their largest possible sum.
_CANCELLING = 2.0**-30


@dataclasses.dataclass(frozen=True)
class Lookup:
    """An embedding's gradients, with a row for each record: the ids that it read, and what it adds to those rows."""

    ids: tf.Tensor
    values: tf.Tensor
    table_rows: int


Part = Factors | Lookup


@dataclasses.dataclass(frozen=True)
class Piece:
    """One record's part of a tensor, in a form that is cheap to compute for many records at once."""

    tensors: Sequence[tf.Tensor]
    finish: Callable[..., Part] = lambda *tensors: tensors  # Takes them stacked over the records.


def gradient_piece(gradient: Any, shape: Sequence[int]) -> Piece:
    if isinstance(gradient, tf.IndexedSlices) and 0 < (reads := gradient.indices.shape[0] or 0) < shape[0]:
        values = tf.reshape(gradient.values, [reads * math.prod(shape[1:])])
        return Piece([gradient.indices, values], functools.partial(Lookup, table_rows=shape[0]))
    gradient = tf.convert_to_tensor(gradient)
    op = gradient.op
    if op.type == "MatMul" and op.get_attr("transpose_a") and not op.get_attr("transpose_b"):
        if op.inputs[0].shape[0] == 1:  # A dense layer's: its input times its output's gradient.
            return Piece([tf.reshape(factor, [size]) for factor, size in zip(op.inputs, shape, strict=True)])
    elif op.type == "Conv2DBackpropFilter" and _is_plain_convolution(op, gradient):
        return Piece([op.inputs[0][0], op.inputs[2][0]], lambda *stacked: _filter_gradients(op, *stacked))
    return Piece([tf.reshape(gradient, [math.prod(shape)])])


def _is_plain_convolution(op: tf.Operation, gradient: tf.Tensor) -> bool:
    image = op.inputs[0].shape
    return (
        gradient.shape.is_fully_defined()
        and image.is_fully_defined()
        and (image[0], image[3]) == (1, gradient.shape[2])
        and op.get_attr("data_format") == b"NHWC"
        and op.get_attr("padding") != b"EXPLICIT"
    )


def _filter_gradients(op: tf.Operation, images: tf.Tensor, slopes: tf.Tensor) -> Factors:
    """TensorFlow would loop over the records for this op."""
    height, width, channels, filters = op.outputs[0].shape
    pixels = images.shape[1] * images.shape[2]
    # Cutting patches is slow, so it is done once, to the pixels' numbers. Padding gets the number 0.
    numbers = tf.reshape(tf.range(1, pixels + 1), [1, *images.shape[1:3], 1])
    window = [op.get_attr(name) for name in ("strides", "dilations", "padding")]
    numbers = tf.image.extract_patches(numbers, [1, height, width, 1], *window)
    places = numbers.shape[1] * numbers.shape[2]
    by_pixel = tf.pad(
        tf.transpose(tf.reshape(images, [-1, pixels, channels]), [1, 0, 2]), [[1, 0], [0, 0], [0, 0]]
    )
    patches = tf.transpose(tf.gather(by_pixel, tf.reshape(numbers, [-1])), [1, 0, 2])
    patches = tf.reshape(patches, [-1, places, height * width * channels])
    gradients = tf.matmul(patches, tf.reshape(slopes, [-1, places, filters]), transpose_a=True)
    return [tf.reshape(gradients, [-1, height * width * channels * filters])]


def by_record(
    pieces_of: Callable[[list[tf.Tensor]], Sequence[Piece]], features: Sequence[tf.Tensor]
) -> list[Part]:
    """`pieces_of` takes the features as a batch of one."""
    pieces: list[Piece] = []

    def one(record: Sequence[tf.Tensor]) -> list[Sequence[tf.Tensor]]:
        pieces[:] = pieces_of([tf.expand_dims(feature, 0) for feature in record])
        return [piece.tensors for piece in pieces]

    specs = [tf.TensorSpec(feature.shape[1:], feature.dtype) for feature in features]
    traced = tf.function(one, autograph=False).get_concrete_function(specs)
    if _has_fixed_sizes(traced.graph):
        stacked = _side_by_side(one, features)
    else:
        stacked = tf.map_fn(traced, list(features), fn_output_signature=traced.output_dtypes)
    for piece, tensors in zip(pieces, stacked, strict=True):
        for one_record, all_records in zip(piece.tensors, tensors, strict=True):
            all_records.set_shape([None, *one_record.shape])
    return [piece.finish(*tensors) for piece, tensors in zip(pieces, stacked, strict=True)]


def _has_fixed_sizes(graph: tf.Graph) -> bool:
    """In the forward pass. TensorFlow cannot vectorize loops, or values whose size depends on the record."""
    forward = itertools.takewhile(lambda op: "gradient_tape" not in op.name, graph.get_operations())
    return all(
        not op.type.endswith(("While", "If", "Case"))
        and all(tensor.shape.is_fully_defined() and tensor.dtype != tf.variant for tensor in op.outputs)
        for op in forward
    )


def _side_by_side(one: Callable[[Sequence[tf.Tensor]], Any], features: Sequence[tf.Tensor]) -> Any:
    logger = tf.get_logger()
    level = logger.level
    logger.setLevel(logging.ERROR)  # It warns of each op that it runs in a loop.
    try:
        return tf.vectorized_map(one, list(features))
    finally:
        logger.setLevel(level)


@dataclasses.dataclass(frozen=True)
class _Dense:
    factors: Factors

    @property
    def size(self) -> int:
        return math.prod(factor.shape[1] for factor in self.factors)

    def squares(self) -> tf.Tensor:
        return tf.reduce_prod([tf.reduce_sum(tf.square(factor), 1) for factor in self.factors], 0)

    def only(self, is_kept: tf.Tensor) -> "_Dense":
        return _Dense([tf.where(is_kept, factor, 0.0) for factor in self.factors])

    def squares_of_sums(self, owners: tf.Tensor, people: tf.Tensor) -> tf.Tensor:
        """Of each person's records, added up. No outer product is written out."""
        if len(self.factors) == 1:
            return tf.reduce_sum(tf.square(tf.math.unsorted_segment_sum(self.factors[0], owners, people)), 1)
        # The inner product of a ⊗ b and c ⊗ d is (a · c)(b · d).
        products = math.prod(tf.matmul(factor, factor, transpose_b=True) for factor in self.factors)
        own = tf.where(tf.equal(owners, owners[:, tf.newaxis]), products, 0.0)
        return tf.maximum(tf.math.unsorted_segment_sum(tf.reduce_sum(own, 1), owners, people), 0.0)

    def total(self, scales: tf.Tensor) -> tf.Tensor:
        *left, right = self.factors
        return tf.matmul(left[0] * scales if left else scales, right, transpose_a=True)


@dataclasses.dataclass(frozen=True)
class _Sparse:
    """Rows to add to a table, each with its id and its owner. An owner has one row for an id, so norms are plain."""

    owners: tf.Tensor
    ids: tf.Tensor
    rows: tf.Tensor
    count: tf.Tensor  # Of owners.
    table_rows: int

    @classmethod
    def of(cls, ids: tf.Tensor, values: tf.Tensor, table_rows: int) -> "_Sparse":
        count, reads = tf.shape(ids)[0], ids.shape[1]
        # An id out of range would get another record's key.
        ids = tf.clip_by_value(tf.reshape(tf.cast(ids, tf.int64), [-1]), 0, table_rows - 1)
        rows = tf.reshape(values, [-1, values.shape[1] // reads])
        records = tf.range(count * reads) // reads
        return cls(records, ids, rows, count, table_rows)._added_up(records, count)

    def _added_up(self, owners: tf.Tensor, count: tf.Tensor) -> "_Sparse":
        keys, places = tf.unique(tf.cast(owners, tf.int64) * self.table_rows + self.ids)
        rows = tf.math.unsorted_segment_sum(self.rows, places, tf.size(keys))
        return _Sparse(keys // self.table_rows, keys % self.table_rows, rows, count, self.table_rows)

    @property
    def size(self) -> int:
        return self.table_rows * self.rows.shape[1]

    def squares(self) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(tf.reduce_sum(tf.square(self.rows), 1), self.owners, self.count)

    def only(self, is_kept: tf.Tensor) -> "_Sparse":
        return dataclasses.replace(self, rows=tf.where(tf.gather(is_kept, self.owners), self.rows, 0.0))

    def squares_of_sums(self, owners: tf.Tensor, people: tf.Tensor) -> tf.Tensor:
        return self._added_up(tf.gather(owners, self.owners), people).squares()

    def total(self, scales: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(
            self.rows * tf.gather(scales, self.owners), self.ids, self.table_rows
        )


def _entering(part: Part, name: str, index: int) -> _Dense | _Sparse:
    """Marks a part where it enters the clip, and takes it to float64."""

    def marked(row: tf.Tensor, side: int, table_rows: int = 0) -> tf.Tensor:
        return Mark.ROWS.on(tf.ensure_shape(row, row.shape), name, index, side, table_rows)

    if isinstance(part, Lookup):
        ids, values = (marked(row, side, part.table_rows) for side, row in enumerate([part.ids, part.values]))
        return _Sparse.of(ids, tf.cast(values, tf.float64), part.table_rows)
    return _Dense([tf.cast(marked(factor, side), tf.float64) for side, factor in enumerate(part)])


def clipped_sum(parts: Sequence[Part], bound: float, name: str, beside: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """One float64 vector. A record's parts are clipped together, and count as zero unless all are finite.

    With a PERSON `beside` each record, a person's records are averaged, and clipped as one. A CLIP_SHARE lowers a
    record's limit.

    In float64 no float32 number's square overflows or vanishes, and adding up loses nothing that matters.
    """
    rows = [_entering(part, name, index) for index, part in enumerate(parts)]
    norms = tf.sqrt(tf.add_n([each.squares() for each in rows]))[:, tf.newaxis]
    is_finite = tf.math.is_finite(norms)
    norms, rows = tf.where(is_finite, norms, 0.0), [each.only(is_finite) for each in rows]
    beside = {
        key: Mark.BESIDE_ROWS.on(tf.ensure_shape(each, [None]), name, key) for key, each in beside.items()
    }
    shares = tf.ones_like(norms)
    if CLIP_SHARE in beside:
        given = tf.cast(beside[CLIP_SHARE], tf.float64)[:, tf.newaxis]
        shares = tf.where(given > 0, tf.minimum(given, 1.0), 0.0)
    if PERSON in beside:
        owners, counts = _owners(beside[PERSON])
        norms, shares = _norms_of_means(rows, norms, owners, counts), _means(shares, owners, counts)
    scales = clip_scales(norms, shares * bound, name)
    if PERSON in beside:
        scales = tf.gather(scales / counts, owners)
    total = tf.concat([tf.reshape(each.total(scales), [-1]) for each in rows], 0)
    return Mark.RECORD_SUM.on(tf.ensure_shape(total, [sum(each.size for each in rows)]), name)


def each_alone(count: int) -> dict[str, np.ndarray]:
    """What a clip may take beside the rows of so many records, if each is another person's and has the whole norm."""
    return {PERSON: np.array([b"%d" % number for number in range(count)], object), CLIP_SHARE: np.ones(count)}


def clip_scales(norms: tf.Tensor, bounds: tf.Tensor, name: str) -> tf.Tensor:
    excess = tf.ensure_shape(tf.math.divide_no_nan(norms, bounds * (1 - CLIP_MARGIN)), [None, 1])
    return tf.sign(bounds) / tf.maximum(Mark.EXCESS.on(excess, name), 1.0)


def _owners(people: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each record's person as a number, and a column with each person's count of records."""
    _, owners, counts = tf.unique_with_counts(people)
    return owners, tf.cast(counts, tf.float64)[:, tf.newaxis]


def _means(rows: tf.Tensor, owners: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    return tf.math.unsorted_segment_sum(rows, owners, tf.shape(counts)[0]) / counts


def _norms_of_means(
    parts: Sequence[_Dense | _Sparse], norms: tf.Tensor, owners: tf.Tensor, counts: tf.Tensor
) -> tf.Tensor:
    """Never too low, even where a person's huge gradients cancel."""
    squares = tf.add_n([each.squares_of_sums(owners, tf.shape(counts)[0]) for each in parts])[:, tf.newaxis]
    return tf.sqrt(squares / tf.square(counts) + _CANCELLING * tf.square(_means(norms, owners, counts)))
