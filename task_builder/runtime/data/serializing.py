"""Serializes many tf.train.Examples at once, to the bytes that protobuf's deterministic order gives.

A message's bytes are its fields' bytes, one after another. So protobuf serializes each feature alone, once for each
distinct value or once as a template, and the rows are joined from those pieces.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..schema import Feature


def serialize(features: Sequence[Feature], tables: Sequence[np.ndarray]) -> list[bytes]:
    """Each table has the shape [examples, values], and holds float32, int64 or bytes."""
    entries = {f.name: _entries(f, table) for f, table in zip(features, tables, strict=True)}
    rows = zip(*(entries[name] for name in _stored_order(tuple(entries))), strict=True)
    return [_header(len(body)) + body for body in map(b"".join, rows)]


def _entries(feature: Feature, table: np.ndarray) -> list[bytes]:
    if feature.stored_as == "int64_list" and ((table >= 0) & (table < 128)).all():
        table = table.astype(np.uint8)  # Such a number is stored as that one byte.
    elif feature.stored_as != "float_list":
        rows = list(map(tuple, table.tolist()))
        distinct = {row: _entry(feature, row) for row in set(rows)}
        return list(map(distinct.__getitem__, rows))
    values = np.ascontiguousarray(table).view(np.uint8)
    whole = np.tile(_template(feature, table.shape[1]), (len(table), 1))
    whole[:, whole.shape[1] - values.shape[1] :] = values
    return whole.view(f"V{whole.shape[1]}").ravel().tolist()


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
