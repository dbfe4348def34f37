"""What every format's reader gives: named columns, a chunk of rows at a time."""

import dataclasses
import pathlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

from .errors import LeftOut, quoted
from .text import TextFile

# A NumPy array with a row for each example, or Python values: text, numbers, None and lists of them.
Cells = Any


@dataclasses.dataclass(frozen=True)
class Source:
    """A file, and what its reader may need to be told."""

    path: pathlib.Path
    split_name: str = ""  # The part of a TFF database, or the sheet of a workbook, to read.
    encoding: str | None = None
    # For a CSV file, whose header may lie below titles: names to expect, and a test that raises DataError.
    expected: Sequence[str] = ()
    check_header: Callable[[Sequence[str]], object] | None = None
    # At a site, where no row may stop the reading or decide how another is read.
    left_out: LeftOut | None = None
    # The columns that the names of a Parquet file's folders hold, as in site=north/.
    partition: Mapping[str, str | None] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Chunk:
    rows: Sequence[int]  # Each row's number, as messages give it.
    cells: Mapping[int, Cells]  # By column.
    client: str = ""  # In a format that groups its examples by client.

    def halves(self) -> Iterator["Chunk"]:
        middle = len(self.rows) // 2
        for half in (slice(middle), slice(middle, None)):
            yield Chunk(self.rows[half], {i: each[half] for i, each in self.cells.items()}, self.client)


class Table:
    path: pathlib.Path
    names: Sequence[str]
    lists: Container[int] = ()  # The columns in which one cell may hold several values.
    indices: Container[int] = ()  # The columns that the file itself marks as its index.
    noun = "column"
    of_arrays = False  # Prepared for a model, so the features' own names serve where the spec's are absent.
    groups_clients = False  # Each chunk names its client.
    untyped = False  # Every cell is text, and the spaces around it mean nothing.
    text: TextFile | None = None
    row_numbers: Sequence[int] = ()  # Of a part whose rows, and no header, named its columns.
    caution: str = ""  # A warning, if the reader had to guess which column is which.

    def parts(self, optional: Sequence[str] = ()) -> Iterator["Table"]:
        """Runs of rows that have the same columns. Where rows name their own, they may omit the optional ones."""
        yield self

    def chunks(self, columns: Sequence[int], size: int) -> Iterator[Chunk]:
        raise NotImplementedError

    def decimal_mark(self, numeric: Sequence[int]) -> tuple[str | None, str]:
        """The mark in these columns' numbers, or None if it cannot be told; and a warning, if it is a guess."""
        return ".", ""

    def place(self, chunk: Chunk, index: int, column: int, element: int | None = None) -> str:
        name, row = self.names[column], chunk.rows[index]
        if self.of_arrays:
            client = f"client {quoted(chunk.client)}, " if self.groups_clients else ""
            return f"{client}{quoted(name)[1:-1]}[{row}{'' if element is None else f', {element}'}]"
        item = "" if element is None else f", item {element + 1}"
        return f"row {row}, column {column + 1} ({quoted(name)}){item}"


def sliced(cells: Mapping[int, Cells], total: int, size: int, client: str) -> Iterator[Chunk]:
    """One client's arrays, in chunks."""
    for start in range(0, total, size):
        rows = range(start, min(start + size, total))
        yield Chunk(rows, {column: each[start : rows.stop] for column, each in cells.items()}, client)
