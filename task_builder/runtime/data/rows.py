"""Turns a table's rows into examples, in the same way for every format."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..raw_columns import NUMBER
from ..schema import Feature
from . import cells, data_warnings
from .clients import Findings
from .column_reader import NO_PERSON, ColumnReader
from .columns import USUAL_WEIGHT_NAMES, Names, Wanted, find_columns, why_sites_refuse
from .errors import DataError, LeftOut, listed, quoted, spec_string
from .examples import chunk_rows, serialize, size_of, stored_type
from .numerals import mark_shown_by
from .table import Chunk, Table

_TOTALS = {"total", "totals", "grand total", "subtotal"}


@dataclasses.dataclass(frozen=True)
class Batch:
    examples: list[bytes]
    clients: Sequence[str] | None = None  # None if the file does not say, or nobody asked.


def names_of(table: Table) -> Names:
    return Names(table.names, table.noun, lists=table.lists, indices=table.indices, of_arrays=table.of_arrays)


def _is_single(cell: Any) -> bool:
    return (len(cell) if isinstance(cell, list) else np.size(cell)) == 1


class RowReader:
    def __init__(
        self,
        table: Table,
        wanted: Wanted,
        findings: Findings,
        *,
        read_clients: bool,
        left_out: LeftOut | None = None,
    ) -> None:
        """With `read_clients`, a client column is read if there is one."""
        self._table, self._findings, self._schema = table, findings, wanted.schema
        self._left_out = left_out
        header, settings = names_of(table), wanted.settings
        if table.groups_clients:
            wanted = dataclasses.replace(wanted, needs_clients=False)
        try:
            columns = find_columns(header, wanted)
        except DataError as problem:
            raise DataError(f"{table.path}: {problem}") from None
        if columns.by_position and wanted.by_name:
            raise DataError(
                f"{table.path}: {why_sites_refuse([table.names[i] for i in columns.features[0]])}"
            )
        self._features = dict(zip(self._schema.features, columns.features, strict=True))
        self._raw = settings.raw_columns(self._schema)
        names = {label: settings.of_label(label.name).class_names for label in self._schema.labels}
        self._classes = {label: cells.Classes(each) for label, each in names.items() if each}
        self._client = columns.client if read_clients and not table.groups_clients else None
        inputs, label = self._columns_of(self._schema.inputs), self._columns_of(self._schema.labels)
        weight = self._columns_of(filter(None, [self._schema.weight]))
        person = self._columns_of(filter(None, [self._schema.person]))
        fills = {i: value for name, value in settings.fill_missing.items() for i in header.matches(name)}
        roles = (
            {self._client: False}
            | dict.fromkeys(label + weight + person, False)
            | dict.fromkeys(inputs, True)
        )
        self._readers = {
            i: ColumnReader(table, i, findings, None if i in person else fills.get(i), is_input)
            for i, is_input in roles.items()
            if i is not None
        }
        # A spreadsheet names a row of totals in the column that it groups by, or in the first.
        self._numeric = [i for feature in self._features for i in self._numeric_columns(feature)]
        texts = set(self._columns_of(self._features)).difference(self._numeric)
        row_names = {0, columns.client or 0} - texts - set(self._columns_of(self._classes))
        self._row_names = sorted(row_names) if table.untyped else []

        findings.inputs, findings.label = (
            [table.names[i] for i in dict.fromkeys(each)] for each in (inputs, label)
        )
        findings.weight = "".join(table.names[i] for i in weight)
        findings.person = "".join(table.names[i] for i in person)
        findings.by_position |= columns.by_position
        findings.client = "" if self._client is None else table.names[self._client]
        findings.ignored |= dict.fromkeys(
            name for i, name in enumerate(table.names) if i not in self._readers
        )
        self._doubt_the_columns([name for name in settings.ignore_columns if not header.matches(name)])
        stated = {i for name in settings.ignore_columns for i in header.matches(name)}
        usual = (i for name in USUAL_WEIGHT_NAMES for i in header.matches(name))
        if not weight and (unused := [i for i in usual if i not in stated]):
            name = spec_string(table.names[unused[0]])
            self._warn(
                "weights",
                f"the {table.noun} {name} is not used as the examples' weights; add data {{ weight_column: {name} }} "
                "to the spec and build again, or name it in data.ignore_columns",
            )

    def _columns_of(self, features: Iterable[Feature]) -> list[int]:
        return [i for feature in features for i in self._features[feature]]

    def _numeric_columns(self, feature: Feature) -> Sequence[int]:
        columns = self._features[feature]
        if raw := self._raw.get(feature.name):
            return [i for i, column in zip(columns, raw, strict=True) if column.kind == NUMBER]
        return () if feature.dtype == "string" else columns

    def batches(self) -> Iterator[Batch]:
        chunks = self._table.chunks(sorted({*self._readers, *self._row_names}), chunk_rows(self._schema))
        for number, chunk in enumerate(chunks):
            yield from self._usable(chunk) if self._left_out else [self._batch(chunk, is_first=number == 0)]

    def _usable(self, chunk: Chunk) -> Iterator[Batch]:
        """Halves a chunk that cannot be read, until each row that is at fault stands alone."""
        assert self._left_out is not None
        lists_cells = self._left_out.cells is not None
        try:
            batch = self._batch(chunk)
        except Exception as problem:  # Of any kind: a failure would tell the server that the row is there.
            if len(chunk.rows) > 1:
                for half in chunk.halves():
                    yield from self._usable(half)
                return
            reason = str(problem)
            if not isinstance(problem, DataError):
                reason = f"{self._table.path}: row {chunk.rows[0]} cannot be read ({problem!r})"
            faults = [reason, *self._faults(chunk)] if lists_cells else []
            self._left_out.add(reason, cells=list(dict.fromkeys(faults)))
        else:
            yield batch
        if self._left_out.cells is not None:
            self._left_out.cells += self._out_of_range(chunk)

    def _faults(self, row: Chunk) -> Iterator[str]:
        """Reading a row stops at its first faulty cell, so each is read alone."""
        for feature, columns in self._features.items():
            for column in columns:
                try:
                    self._values(row, feature, only=column)
                except DataError as problem:
                    yield str(problem)
                except Exception:  # The row is listed for it already.
                    continue

    def _out_of_range(self, chunk: Chunk) -> list[str]:
        """The cells that can be read, but do not count as they stand."""
        found: list[tuple[int, int, str]] = []
        for feature, columns in self._features.items():
            for i, raw in zip(columns, self._raw.get(feature.name, ()), strict=False):
                with contextlib.suppress(Exception):  # A faulty cell, which is listed as one.
                    outside = self._readers[i].outside(chunk, raw, self._mark_for)
                    found += [(index, i, reason) for index, reason in outside]
            if feature == self._schema.person:
                with contextlib.suppress(Exception):
                    names = enumerate(self._readers[columns[0]].people(chunk).ravel())
                    found += [(index, columns[0], NO_PERSON) for index, name in names if not name]
        table = self._table
        return [
            f"{table.path}: {table.place(chunk, index, i)}: {reason}" for index, i, reason in sorted(found)
        ]

    def _batch(self, chunk: Chunk, *, is_first: bool = False) -> Batch:
        self._look_for_totals(chunk)
        clients = self._clients(chunk)
        tables = [self._values(chunk, feature) for feature in self._features]
        if is_first and self._findings.by_position:
            self._look_for_an_index(tables[0])
        if self._schema.label:
            self._findings.labels.add(tables[len(self._schema.inputs)])
        self._findings.rows += len(chunk.rows)
        return Batch(serialize(self._schema.features, tables), clients)

    def _clients(self, chunk: Chunk) -> Sequence[str] | None:
        if not self._table.groups_clients:
            return None if self._client is None else self._readers[self._client].ids(chunk)
        if not chunk.client:
            raise DataError(f"{self._table.path}: some examples have no client id; give each its client")
        return cells.read_ids([chunk.client]) * len(chunk.rows)

    def _values(self, chunk: Chunk, feature: Feature, only: int | None = None) -> np.ndarray:
        """The feature's values as they are stored, in the shape [examples, values]; or `only` one column's."""
        columns, size = self._features[feature], size_of(feature)
        if feature == self._schema.person:
            return self._readers[columns[0]].people(chunk)
        if raw := self._raw.get(feature.name):
            pairs = [pair for pair in zip(columns, raw, strict=True) if only in (None, pair[0])]
            parts = [self._readers[i].raw(chunk, column, self._mark_for) for i, column in pairs]
            return np.hstack(parts).astype(stored_type(feature))
        shape = feature.shape if len(columns) == 1 else ()
        classes = self._classes.get(feature)
        makes_one_hot = False
        if classes and size > 1:
            given = chunk.cells[columns[0]]
            is_one_class = len(columns) == 1 and _is_single(given[0])
            if self._left_out and len(columns) == 1 and len(set(map(_is_single, given))) > 1:
                raise DataError("the first row may not decide for the others")  # So the chunk is halved.
            makes_one_hot = is_one_class and size == len(classes.names)
            if makes_one_hot:
                shape = ()
            elif feature.stored_as == "float_list":  # One-hot already, or a share for each class.
                classes = None
        parts = [
            reader.texts(chunk, shape)
            if feature.dtype == "string"
            else reader.numbers(chunk, shape, feature, classes, self._mark_for)
            for reader in map(self._readers.__getitem__, columns if only is None else [only])
        ]
        table = np.hstack([part.reshape(len(chunk.rows), -1) for part in parts])
        return (table == np.arange(size)).astype(table.dtype) if makes_one_hot else table

    def _mark_for(self, cell: str) -> str | None:
        """At a site, a number that can be read only one way is read so, whatever the other rows have."""
        return (mark_shown_by(cell) if self._left_out else None) or self._decimal_mark

    @functools.cached_property
    def _decimal_mark(self) -> str | None:
        mark, caution = self._table.decimal_mark(self._numeric)
        self._warn("decimal mark", caution)
        return mark

    def _doubt_the_columns(self, absent_ignored: Sequence[str]) -> None:
        self._warn("header", self._table.caution)
        inputs = self._findings.inputs
        if self._findings.by_position and len(inputs) > 1:
            self._warn("order", data_warnings.about_order(inputs))
            if absent_ignored:
                self._warn(
                    "ignored",
                    f"there is no {listed(absent_ignored)} to ignore, and the inputs are {listed(inputs)}; "
                    "check data.ignore_columns in the spec",
                )

    def _look_for_totals(self, chunk: Chunk) -> None:
        for column in self._row_names:
            for index, name in data_warnings.totals_among(chunk.cells[column]):
                found = f"{self._table.place(chunk, index, column)}: the value {quoted(name)} looks like"
                if column == 0 and name.strip(" :").lower() in _TOTALS:
                    raise DataError(
                        f"{self._table.path}: {found} the start of a row of totals; delete or rename it"
                    )
                self._warn(
                    "totals", f"{found} a subtotal, and its row is read as an example; delete such rows"
                )

    def _look_for_an_index(self, values: np.ndarray) -> None:
        if values.dtype != object and values.shape[1] == len(self._findings.inputs):
            for name, column in zip(self._findings.inputs, values.T, strict=True):
                if data_warnings.counts_rows(column):
                    self._warn(
                        "index",
                        f"the input {quoted(name)} counts the rows, like an index; if it is one, add "
                        f"data {{ ignore_columns: [{spec_string(name)}] }} to the spec",
                    )

    def _warn(self, kind: str, message: str) -> None:
        if message:
            self._findings.warn(kind, f"{self._table.path}: {message}")
