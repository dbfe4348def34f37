"""Parquet and Feather files, read a batch at a time by pyarrow."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

from ..errors import DataError, quoted
from ..table import Cells, Chunk, Source, Table

_BUFFER_BYTES = 1 << 16  # Without a buffer, pyarrow holds a whole row group.


class ParquetTable(Table):
    kind = "Parquet"

    def __init__(self, source: Source) -> None:
        self.path, self._left_out = source.path, source.left_out
        with self._open() as file:
            schema = self._schema(file)
            names, kinds = schema.names, schema.types
            indices = (schema.pandas_metadata or {}).get("index_columns", ())
        # The file's own column is never replaced by a folder's name.
        self._constants = {name: value for name, value in source.partition.items() if name not in names}
        self.names = [*names, *self._constants]
        self.lists = {column for column, kind in enumerate(kinds) if _is_list(kind)}
        self.indices = {column for column, name in enumerate(self.names) if name in indices}

    def chunks(self, columns: Sequence[int], size: int) -> Iterator[Chunk]:
        names = {column: self.names[column] for column in columns}
        if twice := [name for name in names.values() if self.names.count(name) > 1]:
            raise DataError(f"{self.path}: two columns are named {quoted(twice[0])}; rename one")
        first = 1
        with self._open() as file:
            for batch in self._batches(
                file, [name for name in names.values() if name not in self._constants], size
            ):
                rows = range(first, first := first + len(batch))
                yield from self._converted(batch, rows, names)

    def _reader(self, pyarrow: Any, file: IO[bytes]) -> Any:
        return pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, page_checksum_verification=True)

    def _schema(self, reader: Any) -> Any:
        return reader.schema_arrow

    def _batches(self, reader: Any, names: list[str], size: int) -> Iterator[Any]:
        return reader.iter_batches(size, columns=names, use_threads=False)

    def _column(self, batch: Any, name: str) -> Cells:
        return [self._constants[name]] * len(batch) if name in self._constants else _cells(batch.column(name))

    def _converted(self, batch: Any, rows: range, names: dict[int, str]) -> Iterator[Chunk]:
        import pyarrow

        try:
            yield Chunk(rows, {column: self._column(batch, name) for column, name in names.items()})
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
                f"{self.path} is a {self.kind} file, which needs pyarrow; run pip install 'pyarrow>=17,<22'"
            ) from None
        with self.path.open("rb") as file:  # pyarrow would take some paths for URLs.
            try:
                yield self._reader(pyarrow, file)
            except (pyarrow.ArrowException, OSError, ValueError, OverflowError, MemoryError) as problem:
                raise DataError(
                    f"{self.path} is a damaged {self.kind} file, or is cut short ({quoted(str(problem))}); "
                    "copy or write it again"
                ) from None


class FeatherTable(ParquetTable):
    kind = "Feather"

    def _reader(self, pyarrow: Any, file: IO[bytes]) -> Any:
        return pyarrow.ipc.open_file(file, options=pyarrow.ipc.IpcReadOptions(use_threads=False))

    def _schema(self, reader: Any) -> Any:
        return reader.schema

    def _batches(self, reader: Any, names: list[str], size: int) -> Iterator[Any]:
        for batch in map(reader.get_batch, range(reader.num_record_batches)):
            batch.select(names).validate(full=True)  # pyarrow takes this format's offsets on trust.
            yield from (batch[start : start + size] for start in range(0, len(batch), size))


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
