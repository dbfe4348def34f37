"""Parquet files, read a batch at a time by pyarrow."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import DataError, quoted
from ..table import Cells, Chunk, Source, Table

_BUFFER_BYTES = 1 << 16  # Without a buffer, pyarrow holds a whole row group.


class ParquetTable(Table):
    def __init__(self, source: Source) -> None:
        self.path, self._left_out = source.path, source.left_out
        with self._open() as file:
            schema = file.schema_arrow
            indices = (schema.pandas_metadata or {}).get("index_columns", ())
        self.names = schema.names
        self.lists = {column for column, kind in enumerate(schema.types) if _is_list(kind)}
        self.indices = {column for column, name in enumerate(self.names) if name in indices}

    def chunks(self, columns: Sequence[int], size: int) -> Iterator[Chunk]:
        names = {column: self.names[column] for column in columns}
        if twice := [name for name in names.values() if self.names.count(name) > 1]:
            raise DataError(f"{self.path}: two columns are named {quoted(twice[0])}; rename one")
        first = 1
        with self._open() as file:
            for batch in file.iter_batches(size, columns=list(names.values()), use_threads=False):
                rows = range(first, first := first + len(batch))
                yield from self._converted(batch, rows, names)

    def _converted(self, batch: Any, rows: range, names: dict[int, str]) -> Iterator[Chunk]:
        import pyarrow

        try:
            yield Chunk(rows, {column: _cells(batch.column(name)) for column, name in names.items()})
        except (
            pyarrow.ArrowException,
            ValueError,
            OverflowError,
        ) as problem:  # As for text that is not UTF-8.
            if not self._left_out:
                raise
            if len(rows) == 1:
                self._left_out.add(f"{self.path}: row {rows[0]} cannot be read ({quoted(str(problem))})")
                return
            for half in (slice(len(rows) // 2), slice(len(rows) // 2, None)):
                yield from self._converted(batch[half], rows[half], names)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            import pyarrow.parquet
        except ImportError:
            raise DataError(
                f"{self.path} is a Parquet file, which needs pyarrow; run pip install 'pyarrow>=17,<22'"
            ) from None
        with self.path.open("rb") as file:  # pyarrow would take some paths for URLs.
            try:
                yield pyarrow.parquet.ParquetFile(
                    file, buffer_size=_BUFFER_BYTES, page_checksum_verification=True
                )
            except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as problem:
                raise DataError(
                    f"{self.path} is a damaged Parquet file, or is cut short ({quoted(str(problem))}); "
                    "copy or write it again"
                ) from None


def _is_list(kind: Any) -> bool:
    from pyarrow import types

    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def _cells(column: Any) -> Cells:
    """An array if the column is numbers, or equal lists of them, with no null."""
    from pyarrow import types

    if types.is_string(column.type) or types.is_large_string(column.type):
        return column.to_numpy(zero_copy_only=False).tolist()  # Several times as fast as to_pylist.
    values, shape = column, [len(column)]
    while _is_list(values.type) and not values.null_count:
        lengths = values.value_lengths().unique().to_pylist()
        if len(lengths) != 1:
            break
        values, shape = values.flatten(), shape + lengths
    if values.null_count or not (types.is_integer(values.type) or types.is_floating(values.type)):
        return column.to_pylist()
    return values.to_numpy().reshape(shape)
