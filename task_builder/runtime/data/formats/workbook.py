"""One sheet of an .xlsx workbook, read as the CSV file that it would be saved as, with every digit."""

import contextlib
import pathlib
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from ..errors import DataError, listed, quoted
from ..table import Source
from .csv_table import CsvTable, Row

_EXACT_BELOW = 1e15  # A spreadsheet keeps 15 digits.


def is_workbook(path: pathlib.Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return "xl/workbook.xml" in archive.namelist()


class WorkbookTable(CsvTable):
    def __init__(self, source: Source) -> None:
        self.path = source.path
        with self._open() as book:
            names = [sheet.title for sheet in book.worksheets]
            filled = [s.title for s in book.worksheets if s.sheet_state == "visible" and any(_rows_of(s))]
        if source.split_name and source.split_name not in names:
            raise DataError(f"{self.path} has no sheet {quoted(source.split_name)} among {listed(names)}")
        if not source.split_name and len(filled) != 1:
            way_out = f"name one after the path, as in {self.path.name}#SHEET" if filled else "fill one in"
            raise DataError(f"{self.path} has {len(filled)} sheets with cells ({listed(filled)}); {way_out}")
        self._sheet = source.split_name or filled[0]
        self._read_header(source, ",", is_quoted=False)

    def _lines(self) -> Iterator[Row]:
        return self._all_rows(",", self._header_row)

    def _all_rows(self, delimiter: str, after: int | None = None) -> Iterator[Row]:
        """A sheet does not store the empty cells at a row's end."""
        width = 0 if after is None else len(self.names)
        with self._open() as book:
            for number, cells in _rows_of(book[self._sheet]):
                if number > (after or 0):
                    yield number, cells + [""] * (width - len(cells))

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            import openpyxl
        except ImportError:
            raise DataError(
                f"{self.path} is a workbook, which needs openpyxl; run pip install openpyxl"
            ) from None
        with self.path.open("rb") as file:  # openpyxl would go by the name's ending.
            try:
                with warnings.catch_warnings(
                    action="ignore"
                ):  # About styles, and other parts that hold no value.
                    book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
                yield book
            except Exception as problem:  # It passes on whatever its parsers raise.
                raise DataError(
                    f"{self.path} is a damaged workbook ({quoted(str(problem))}); save the sheet as CSV"
                ) from None


def _rows_of(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs state a wrong size, which would drop rows.
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if any(map(str.strip, cells := list(map(_text, values)))):
            yield number, cells


def _text(value: Any) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) >= _EXACT_BELOW:
        return f"{value:.16e}"  # So that, as a client's id, it is seen to be rounded.
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)
