"""TFF's SQLite layout: a table examples(split_name, client_id, serialized_example_proto)."""

import contextlib
import itertools
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from ..errors import DataError, listed, quoted
from ..table import Chunk, Source, Table

_EXAMPLES = "SELECT rowid, client_id, serialized_example_proto FROM examples WHERE split_name IS ?"


class SqliteTable(Table):
    """Each feature of the stored tf.train.Examples is a column. A row's number is its rowid."""

    noun = "feature"
    of_arrays = groups_clients = True

    def __init__(self, source: Source) -> None:
        self.path = source.path
        with self._open() as database:
            splits = {
                str(name): name for (name,) in database.execute("SELECT DISTINCT split_name FROM examples")
            }
            if not splits:
                raise DataError(f"{self.path} is a TFF database, but its table of examples has no rows")
            chosen = source.split_name or min(splits)
            # To read them all, or to guess, could train on the test split.
            if chosen not in splits or (len(splits) > 1 and not source.split_name):
                raise DataError(
                    f"{self.path} has the splits {listed(sorted(splits))}; choose one by adding #NAME to the path"
                )
            self._split = splits[chosen]
            row, _, example = database.execute(_EXAMPLES, [self._split]).fetchone()
        self.names = sorted(self._features(row, example))
        self.lists = range(len(self.names))

    def chunks(self, columns: Sequence[int], size: int) -> Iterator[Chunk]:
        with self._open() as database:
            stored = database.execute(f"{_EXAMPLES} ORDER BY rowid", [self._split])
            for client, rows in itertools.groupby(stored, key=lambda row: row[1]):
                while chunk := list(itertools.islice(rows, size)):
                    examples = [self._features(row, example) for row, _, example in chunk]
                    cells = {i: [_values(each.get(self.names[i])) for each in examples] for i in columns}
                    yield Chunk([row for row, *_ in chunk], cells, "" if client is None else str(client))

    def _features(self, row: int, example: Any) -> Any:
        try:
            return tf.train.Example.FromString(example).features.feature
        except Exception:  # protobuf's DecodeError, which TensorFlow does not export.
            raise DataError(f"{self.path}: row {row} does not hold a tf.train.Example") from None

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            address = f"{self.path.absolute().as_uri()}?mode=ro"
            with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
                yield database
        except (sqlite3.Error, UnicodeError) as problem:
            raise DataError(
                f"{self.path} is an SQLite database, but is damaged or not one of TFF's ({quoted(str(problem))}); "
                "copy it again, or export its table as CSV"
            ) from None


def _values(feature: Any) -> list[Any] | None:
    kind = feature and feature.WhichOneof("kind")
    return getattr(feature, kind).value[:] if kind else None
