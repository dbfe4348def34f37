"""TFRecord files."""

import inspect
import os
import pathlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from ..files import staged
from ..schema import ExampleSchema, Feature
from . import files
from .errors import DataError, LeftOut, reading, refuse_row
from .examples import why_record_unfit

# The one reader that needs neither eager mode nor a session. Unwrapped, it logs no deprecation notice.
_record_iterator = inspect.unwrap(tf.compat.v1.io.tf_record_iterator)


def write_records(path: str | os.PathLike[str], examples: Iterable[bytes]) -> None:
    """Writes a TFRecord file whole or not at all, gzipped if its name ends in .gz."""
    path = pathlib.Path(path).absolute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            staged(path, durable=False) as new,
            tf.io.TFRecordWriter(os.fsencode(new), "GZIP" if path.suffix == ".gz" else "") as writer,
        ):
            for example in examples:
                writer.write(example)
    except (OSError, tf.errors.OpError) as problem:
        raise DataError(f"cannot write {path}: {problem}") from problem


def raw_records(path: pathlib.Path) -> Iterator[bytes]:
    with reading(path):
        compression = "GZIP" if files.is_gzip(path) else ""
        if not compression and files.unpacker(path):
            raise DataError(f"{path} is compressed, and a TFRecord file may only be gzipped; unpack it")
    count = 0
    try:
        for record in _record_iterator(os.fsencode(path.absolute()), compression):
            yield record
            count += 1
    except tf.errors.DataLossError:
        raise DataError(
            f"{path}: record {count + 1} is damaged or cut short; copy or write the file again"
        ) from None
    except tf.errors.OpError as problem:
        raise DataError(f"cannot read {path}: {problem.message}") from problem


def checked_records(
    path: pathlib.Path, schema: ExampleSchema, left_out: LeftOut | None = None
) -> Iterator[bytes]:
    with reading(path):
        if files.is_gzip(path):
            # TensorFlow takes a gzip stream that stops between two records for a whole one.
            with files.open_bytes(path) as file:
                while file.read(1 << 20):
                    pass
    for number, record in enumerate(raw_records(path), 1):
        if reason := why_record_unfit(schema, record):
            refuse_row(
                f"{path}: record {number} does not fit the report's example schema: {reason}", left_out
            )
        else:
            yield record


def values_of(examples: Sequence[bytes], feature: Feature) -> np.ndarray:
    """In the shape [examples, values]."""
    stored = (tf.train.Example.FromString(example).features.feature[feature.name] for example in examples)
    values = [getattr(each, feature.stored_as).value[:] for each in stored]
    return np.array(values, object if feature.dtype == "string" else None)
