"""Turns the rows of a CSV file into examples."""

import contextlib
import itertools
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ..schema import ExampleSchema, Feature
from .columns import ClientColumn
from .csv_text import Sheet
from .errors import DataError, quoted
from .examples import chunk_rows, encode_examples, limits, why_unfit
from .numerals import mark_shown_by, read_number

_PLAIN = {mark: re.compile(rf"[0-9eE+\- ;{mark or ''}]*") for mark in (".", ",", None)}
_TOTALS = {"total", "totals", "grand total", "subtotal"}


def csv_rows(path: pathlib.Path, schema: ExampleSchema, client: ClientColumn) -> Iterator[tuple[str, bytes]]:
    sheet = Sheet(path, schema, client)
    reader = _CellReader(sheet, schema)
    rows = (reader.read(number, cells) for number, cells in sheet.rows())
    while chunk := list(itertools.islice(rows, chunk_rows(schema))):
        arrays = {f.name: [values[i] for _, values in chunk] for i, f in enumerate(schema.features)}
        yield from zip((client_id for client_id, _ in chunk), encode_examples(schema, arrays), strict=True)


class _CellReader:
    def __init__(self, sheet: Sheet, schema: ExampleSchema) -> None:
        self._sheet, self._label = sheet, schema.label
        self._features = list(zip(schema.features, sheet.columns.features, strict=True))
        self._mark = self._decimal_mark()

    def read(self, row: int, cells: list[str]) -> tuple[str, list[list[Any]]]:
        """A row's client id, and each feature's values."""
        if cells[0].strip(" :").lower() in _TOTALS and not self._is_text(0):
            raise self._error(row, 0, cells, "looks like the start of a row of totals; delete or rename it")
        column = self._sheet.columns.client
        client = "" if column is None else self._filled(row, column, cells)
        return client, [self._values(feature, columns, row, cells) for feature, columns in self._features]

    def _is_text(self, column: int) -> bool:
        return any(feature.dtype == "string" and column in columns for feature, columns in self._features)

    def _decimal_mark(self) -> str | None:
        """The mark of the first number that can be read only one way."""
        numeric = [i for feature, columns in self._features if feature.dtype != "string" for i in columns]
        for _, cells in self._sheet.rows():
            whole_row = "".join(cells)
            if "." in whole_row or "," in whole_row:
                for column in numeric:
                    if mark := mark_shown_by(cells[column]):
                        return mark
        # Semicolons are what spreadsheets use where a point separates thousands.
        return None if self._sheet.delimiter == ";" else "."

    def _values(self, feature: Feature, columns: Sequence[int], row: int, cells: list[str]) -> list[Any]:
        if feature.dtype == "string":
            return [
                self._filled(row, i, cells) if feature == self._label else cells[i].strip() for i in columns
            ]
        convert = float if feature.stored_as == "float_list" else int
        # Nearly every row is plain numbers, which are read all at once.
        text = ";".join([cells[i] for i in columns])
        if _PLAIN[self._mark].fullmatch(text):
            with contextlib.suppress(ValueError):
                values = list(map(convert, text.replace(",", ".").split(";")))
                low, high = limits(feature.dtype)
                if len(values) == len(columns) and low <= min(values) and max(values) <= high:
                    return values
        return [convert(self._number(feature, row, i, cells)) for i in columns]

    def _number(self, feature: Feature, row: int, column: int, cells: list[str]) -> Any:
        try:
            number: Any = read_number(cells[column], self._mark)
        except DataError as reason:
            raise self._error(row, column, cells, str(reason)) from None
        if unfit := why_unfit(feature, number):
            raise self._error(row, column, cells, unfit)
        return number

    def _filled(self, row: int, column: int, cells: list[str]) -> str:
        if not cells[column].strip():
            raise self._error(row, column, cells, "is missing; fill it in or drop the row")
        return cells[column].strip()

    def _error(self, row: int, column: int, cells: list[str], reason: str) -> DataError:
        place = f"{self._sheet.path}: row {row}, column {column + 1} ({quoted(self._sheet.header[column])})"
        return DataError(f"{place}: the value {quoted(cells[column])} {reason}")
