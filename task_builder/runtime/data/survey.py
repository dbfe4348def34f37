"""What each column of a table holds, when no spec says yet what is to be read from it."""

import dataclasses
import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from numbers import Number
from typing import Any

import numpy as np

from ..data_settings import locate
from . import cells, data_warnings, files
from .clients import Findings
from .columns import Names
from .errors import DataError, reading
from .folder import record_files, table_files, table_source
from .formats import open_table
from .numerals import read_number
from .rows import names_of
from .sources import require_a_file
from .table import Cells, Source, Table

MOST_DISTINCT = 1000
_CHUNK_ROWS = 1000
_LARGEST = 1e29  # Within what a spec may state.


@dataclasses.dataclass
class Column:
    name: str
    rows: int = 0
    missing: int = 0
    numbers: int = 0
    mean: float = 0.0
    squares: float = 0.0  # Of the numbers' distances from their mean.
    lowest: float = math.inf
    highest: float = -math.inf
    counts_rows: bool = False
    is_plain: bool = True  # Whether it has only numbers and text.
    none: str = ""  # The word, as it is spelt here. Among other words it is a value, and no gap.
    # Numbered as they first came. None if there are too many.
    distinct: dict[str, int] | None = dataclasses.field(default_factory=dict)
    # Of those numbers, row by row. It is the same for two columns of which each gives the other.
    pattern: Any = dataclasses.field(default_factory=hashlib.sha256)

    @property
    def values(self) -> list[str]:
        """Each text once. Empty if there are too many."""
        if not self.distinct:
            return []
        return [*self.distinct, *([self.none] if self.none and not self.is_numeric else [])]

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / self.numbers) if self.lowest < self.highest else 0.0

    @property
    def is_numeric(self) -> bool:
        """A few cells of text among numbers are mistakes, which reading will point to."""
        return 2 * self.numbers > self.rows - self.missing

    def add(self, values: Cells, mark: str) -> None:
        values = cells.as_list(values)
        plain = cells.plain_numbers(values, float, lambda _: mark)
        if plain is not None and np.isfinite(plain).all():
            present, numbers = values, plain.tolist()
        else:
            present = [value for value in values if not cells.is_missing(value)]
            numbers = [number for value in present if (number := _number(value, mark)) is not None]
            self.is_plain &= all(isinstance(value, str | bytes | Number) for value in present)
            self.none = self.none or next(
                (v.strip() for v in values if isinstance(v, str) and v.strip().lower() == "none"), ""
            )
        if not self.rows:
            self.counts_rows = data_warnings.counts_rows(np.array(numbers))
        self.rows += len(values)
        self.missing += len(values) - len(present)
        if numbers:
            self._add_numbers(np.clip(numbers, -_LARGEST, _LARGEST))
        if (distinct := self.distinct) is not None:
            self.pattern.update(
                repr([distinct.setdefault(_text(v), len(distinct)) for v in present]).encode()
            )
            if len(distinct) > MOST_DISTINCT:
                self.distinct = None

    def _add_numbers(self, numbers: np.ndarray) -> None:
        """Chan's update, which loses no digits to a large mean."""
        shift, before = float(numbers.mean()) - self.mean, self.numbers
        self.numbers += len(numbers)
        self.mean += shift * len(numbers) / self.numbers
        self.squares += len(numbers) * (float(numbers.var()) + shift**2 * before / self.numbers)
        self.lowest, self.highest = (
            min(self.lowest, float(numbers.min())),
            max(self.highest, float(numbers.max())),
        )


@dataclasses.dataclass(frozen=True)
class Survey:
    header: Names
    columns: Sequence[Column]  # One that holds lists or arrays has only its name, unless it was asked for.
    has_own_clients: bool  # The files, or the format, say whose examples are whose.


def survey(path: str | os.PathLike[str], encoding: str | None, expected: Sequence[str]) -> Survey | None:
    """None for TFRecord files, which have no columns. `expected` are names that the columns may have."""
    source = Source(*locate(path), encoding, expected)
    tables = _tables(source)
    if (first := next(tables, None)) is None:
        return None
    header = names_of(first)
    columns = [Column(name) for name in first.names]
    asked_for = {i for name in expected for i in header.matches(name)}
    read = [i for i in range(len(columns)) if i not in first.lists or i in asked_for]
    _add(first, {i: columns[i] for i in read})
    for table in tables:
        names = names_of(table)
        _add(table, {found: columns[i] for i in read for found in names.matches(columns[i].name)[:1]})
    return Survey(header, columns, first.groups_clients or first.path.parent == source.path)


def _tables(source: Source) -> Iterator[Table]:
    paths = [source.path]
    if os.path.isdir(source.path):
        paths = [] if record_files(source.path) else list(table_files(source.path, Findings()).values())
    for path in paths:
        with reading(path):
            require_a_file(path)
            if not files.starts_a_record(files.first_bytes(path)):
                yield open_table(table_source(source, path))


def _add(table: Table, columns: dict[int, Column]) -> None:
    if not columns:
        return
    with reading(table.path):
        mark = table.decimal_mark(list(columns))[0] or "."
        for chunk in table.chunks(list(columns), _CHUNK_ROWS):
            for index, column in columns.items():
                values = chunk.cells[index]
                column.add([_only_item(each) for each in values] if index in table.lists else values, mark)


def _only_item(cell: Any) -> Any:
    cell = cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell
    return cell[0] if isinstance(cell, list) and len(cell) == 1 else cell


def _number(value: Any, mark: str) -> float | None:
    try:
        number = float(read_number(value, mark) if isinstance(value, str) else value)
    except (DataError, TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _text(value: Any) -> str:
    return (value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)).strip()
