"""One sheet of an .xlsx workbook, read as the CSV file that it would be saved as, with every digit."""

import contextlib
import decimal
import pathlib
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from ..errors import DataError, listed, quoted, refuse_row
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
            shown = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
            filled = [
                s.title for s in shown if any(cell.value is not None for row in _rows_of(s) for cell in row)
            ]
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
        for number, cells, has_unsaved in self._sheet_rows():
            if number <= (after or 0):
                continue
            if has_unsaved and after is not None:
                way_out = "open the workbook in a spreadsheet program, and save it"
                refuse_row(
                    f"{self.path}: row {number} has a formula with no saved value; {way_out}", self._left_out
                )
            elif any(map(str.strip, cells)):
                yield number, cells + [""] * (width - len(cells))

    def _sheet_rows(self) -> Iterator[tuple[int, list[str], bool]]:
        """openpyxl gives a cell's formula or its value, so it takes both to tell an empty cell from an unsaved one."""
        with self._open() as values, self._open(formulas=True) as formulas:
            rows = zip(_rows_of(values[self._sheet]), _rows_of(formulas[self._sheet]), strict=True)
            for number, (row, written) in enumerate(rows, 1):
                kinds = {
                    (a.value, a.data_type) for a, b in zip(row, written, strict=True) if b.data_type == "f"
                }
                yield number, [_text(cell.value) for cell in row], (None, "n") in kinds

    @contextlib.contextmanager
    def _open(self, *, formulas: bool = False) -> Iterator[Any]:
        try:
            import openpyxl
        except ImportError:
            raise DataError(
                f"{self.path} is a workbook, which needs openpyxl; run pip install openpyxl"
            ) from None
        with self.path.open("rb") as file:  # openpyxl would go by the name's ending.
            try:
                # Its warnings are about styles, and other parts that hold no value.
                with warnings.catch_warnings(action="ignore"):
                    book = openpyxl.load_workbook(
                        file, read_only=True, data_only=not formulas, keep_links=False
                    )
                yield book
            except DataError:
                raise
            except Exception as problem:  # It passes on whatever its parsers raise.
                raise DataError(
                    f"{self.path} is a damaged workbook ({quoted(str(problem))}); save the sheet as CSV"
                ) from None


def _rows_of(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # Some programs state a wrong size, which would drop rows.
    return sheet.iter_rows()


def _text(value: Any) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) >= _EXACT_BELOW:
        return f"{decimal.Decimal(repr(value)).normalize():E}"  # So that a client's id is seen to be rounded.
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)
