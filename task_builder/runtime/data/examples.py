"""Makes tf.train.Examples that fit a schema, and checks those made elsewhere."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..schema import ExampleSchema, Feature
from .errors import DataError, listed, quoted

_CHUNK_VALUES = 100_000  # Readers hold about this many at a time.


def size_of(feature: Feature) -> int:
    return math.prod(feature.shape)


def chunk_rows(schema: ExampleSchema) -> int:
    return min(10_000, 1 + _CHUNK_VALUES // sum(map(size_of, schema.features)))


@functools.cache
def limits(dtype: str) -> tuple[float, float]:
    """The lowest and highest number that both the model's type and a tf.train.Feature can hold."""
    if dtype == "bool":
        return 0, 1
    if "float" in dtype:
        highest = float(np.finfo(np.float16 if dtype == "float16" else np.float32).max)
        return -highest, highest
    return int(np.iinfo(dtype).min), min(int(np.iinfo(dtype).max), 2**63 - 1)


def range_of(feature: Feature) -> tuple[float, float]:
    low, high = limits(feature.dtype)
    return low if feature.minimum is None else feature.minimum, high


def why_unfit(feature: Feature, value: float) -> str:
    """Completes "the value ...", or is empty if the number fits."""
    low, high = limits(feature.dtype)
    if value != value:
        return "is missing (NaN); fill it in or drop the example"
    if feature.minimum is not None and value < feature.minimum:
        return f"is below {feature.minimum:g}, the least that {feature.name!r} may be; correct it"
    if not low <= value <= high:
        return f"is outside the range of the model's {feature.dtype}, {low:.10g} to {high:.10g}; correct it"
    if feature.stored_as == "int64_list" and value != int(value):
        return f"is not a whole number, and the model takes {feature.name!r} as {feature.dtype}; correct it"
    return ""


def encode_examples(schema: ExampleSchema, arrays: Mapping[str, Any]) -> list[bytes]:
    """Serializes each row of the arrays, which are given by feature name."""
    tables = [_table(feature, arrays) for feature in schema.features]
    require_equal_lengths({f.name: len(table) for f, table in zip(schema.features, tables, strict=True)})
    return serialize(schema.features, tables)


def require_equal_lengths(lengths: Mapping[str, int], place: str = "") -> int:
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{name!r} has {length}" for name, length in lengths.items())
        raise DataError(f"{place and f'{place}: '}every array needs one row for each example, but {found}")
    return max(lengths.values())


def fits_shape(given: Sequence[int], wanted: Sequence[int]) -> bool:
    """Flat rows are welcome, but channels-first images for a channels-last model would be scrambled."""
    given, wanted = ([size for size in shape if size != 1] for shape in (given, wanted))
    return math.prod(given) == math.prod(wanted) and (given == wanted or min(len(given), len(wanted)) <= 1)


def stored_type(feature: Feature) -> str:
    return "<f4" if feature.stored_as == "float_list" else "<i8"


@functools.cache
def _packed_header(size: int) -> bytes:
    return tf.train.FloatList(value=[0.0] * size).SerializeToString()[: -4 * size]


def _table(feature: Feature, arrays: Mapping[str, Any]) -> np.ndarray:
    """The feature's values as they are stored, in the shape [examples, values]."""
    if feature.name not in arrays:
        raise DataError(f"there is no array {feature.name!r}, only {listed(list(arrays))}")
    is_text = feature.dtype == "string"
    array = np.asarray(arrays[feature.name], dtype=object if is_text else None)
    if not array.ndim or not fits_shape(array.shape[1:], feature.shape):
        raise DataError(
            f"each row of {feature.name!r} has shape {array.shape[1:]}, but the model takes "
            f"{feature.shape}; give an array with one such row for each example"
        )
    table = array.reshape(len(array), size_of(feature))
    if is_text:
        return _text_table(feature, table)
    if table.dtype.kind not in "biuf":
        raise DataError(f"{feature.name!r} holds {table.dtype}, but the model takes numbers; convert it")
    if fault := first_unfit(feature, table):
        row, column, reason = fault
        index = f"{row}, {column}" if table.shape[1] > 1 else row
        raise DataError(f"{feature.name}[{index}]: the value {table[row, column]} {reason}")
    return table.astype(stored_type(feature), copy=False)


def _text_table(feature: Feature, table: np.ndarray) -> np.ndarray:
    encoded = np.empty(table.shape, object)
    for index, value in np.ndenumerate(table):
        if not isinstance(value, str | bytes):
            raise DataError(f"{feature.name}[{index[0]}] is {value!r}, but the model takes text; convert it")
        encoded[index] = value.encode(errors="surrogatepass") if isinstance(value, str) else bytes(value)
    return encoded


def first_unfit(feature: Feature, table: np.ndarray) -> tuple[int, int, str] | None:
    if not table.size:
        return None
    low, high = range_of(feature)
    # Python's numbers compare exactly, where NumPy would round an int64. A NaN fails both comparisons.
    in_range = low <= table.min().item() and table.max().item() <= high
    may_have_fractions = feature.stored_as == "int64_list" and table.dtype.kind == "f"
    if in_range and not (may_have_fractions and (table != np.floor(table)).any()):
        return None
    reasons = ((row, column, why_unfit(feature, v.item())) for (row, column), v in np.ndenumerate(table))
    return next(fault for fault in reasons if fault[2])


def why_record_unfit(schema: ExampleSchema, record: bytes) -> str:
    """Empty if the record is an Example that fits. It may hold other features too."""
    try:
        found = tf.train.Example.FromString(record).features.feature
    except Exception:  # protobuf's DecodeError, which TensorFlow does not export.
        return "it is not a tf.train.Example"
    for feature in schema.features:
        name = quoted(feature.name)
        if feature.name not in found:
            return f"it has no feature {name}, only {listed(sorted(found))}"
        kind = found[feature.name].WhichOneof("kind")
        if kind != feature.stored_as:
            return f"its feature {name} is stored as {kind or 'nothing'}, but must be {feature.stored_as}"
        stored = getattr(found[feature.name], kind)
        size = len(stored.value)
        if size != size_of(feature):
            return f"its feature {name} has {size} values, but the model takes {size_of(feature)}"
        if kind == "bytes_list" or feature.dtype == "int64":
            continue
        if kind == "float_list":
            values = np.frombuffer(stored.SerializeToString(), "<f4", size, len(_packed_header(size)))
        else:
            values = np.array(stored.value[:], np.int64)
        if fault := first_unfit(feature, values[None]):
            return f"value {fault[1]} of its feature {name}, {values[fault[1]]}, {fault[2]}"
    return ""


def serialize(features: Sequence[Feature], tables: Sequence[np.ndarray]) -> list[bytes]:
    """Each table has the shape [examples, values], and holds float32, int64 or bytes.

    A message's bytes are its fields' bytes, one after another. So protobuf serializes each feature alone, once for
    each distinct value or once as a template, and the rows are joined in its deterministic order.
    """
    entries = {f.name: _entries(f, table) for f, table in zip(features, tables, strict=True)}
    ordered = [entries[name] for name in _stored_order(tuple(entries))]
    if all(isinstance(each, np.ndarray) for each in ordered):  # Every example then has the same length.
        header = np.frombuffer(_header(sum(np.shape(each)[1] for each in ordered)), np.uint8)
        return _as_bytes(np.hstack([np.tile(header, (len(tables[0]), 1)), *ordered]))
    rows = zip(*(_as_bytes(each) if isinstance(each, np.ndarray) else each for each in ordered), strict=True)
    return [_header(len(body)) + body for body in map(b"".join, rows)]


def _as_bytes(rows: np.ndarray) -> list[bytes]:
    return rows.view(f"V{rows.shape[1]}").ravel().tolist()


def _entries(feature: Feature, table: np.ndarray) -> np.ndarray | list[bytes]:
    """An array, with a row of bytes for each example, if they are of one length."""
    if feature.stored_as == "int64_list" and ((table >= 0) & (table < 128)).all():
        table = table.astype(np.uint8)  # Such a number is stored as that one byte.
    elif feature.stored_as != "float_list":
        rows = list(map(tuple, table.tolist()))
        distinct = {row: _entry(feature, row) for row in set(rows)}
        return list(map(distinct.__getitem__, rows))
    values = np.ascontiguousarray(table).view(np.uint8)
    whole = np.tile(_template(feature, table.shape[1]), (len(table), 1))
    whole[:, whole.shape[1] - values.shape[1] :] = values
    return whole


def _entry(feature: Feature, values: Sequence[Any]) -> bytes:
    """The values come last in it."""
    message = tf.train.Features()
    getattr(message.feature[feature.name], feature.stored_as).value.extend(values)
    return message.SerializeToString()


@functools.cache
def _template(feature: Feature, size: int) -> np.ndarray:
    return np.frombuffer(_entry(feature, [0] * size), np.uint8)


@functools.cache
def _stored_order(names: tuple[str, ...]) -> list[str]:
    empty = tf.train.Feature()
    entries = {tf.train.Features(feature={name: empty}).SerializeToString(): name for name in names}
    whole = tf.train.Features(feature=dict.fromkeys(names, empty)).SerializeToString(deterministic=True)
    return [entries[entry] for entry in sorted(entries, key=whole.index)]


@functools.lru_cache(4096)
def _header(length: int) -> bytes:
    """What starts an Example whose features take so many bytes. A BytesList's one field has the same number."""
    return tf.train.BytesList(value=[bytes(length)]).SerializeToString()[:-length]
