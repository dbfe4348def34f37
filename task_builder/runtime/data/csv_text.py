"""Splits a CSV file into rows: finds its encoding, its separator and its header."""

import codecs
import contextlib
import csv
import io
import itertools
import pathlib
import re
from collections.abc import Iterator

from ..schema import ExampleSchema
from . import files
from .columns import ClientColumn, Columns, Names, find_columns
from .errors import DataError

HEADER_ROWS = 50  # The header must be among this many rows, not counting blank ones.
_DELIMITERS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)', re.IGNORECASE)
_MARKED_ENCODINGS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_SAVE_AS = "save it as CSV in UTF-8, or give a TFRecord or .npz file"


class Sheet:
    """Rows are numbered from 1 as a spreadsheet shows them, blank ones included."""

    def __init__(self, path: pathlib.Path, schema: ExampleSchema, client: ClientColumn) -> None:
        self.path = path
        self._encoding = _encoding_of(path)
        self.delimiter, self._header_row, self.header, self.columns = self._find_header(schema, client)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """The rows below the header, each with a cell for every column."""
        width = len(self.header)
        for number, cells in self._all_rows(self.delimiter, strict_after=self._header_row):
            if number <= self._header_row or cells[:width] == self.header:  # Joined files repeat the header.
                continue
            if len(cells) < width or "".join(cells[width:]).strip():
                raise DataError(
                    f"{self.path}: row {number} has {len(cells)} cells, but the header in row "
                    f"{self._header_row} has {width}; remove any notes, and put quotes round a value "
                    f"that holds {self.delimiter!r}"
                )
            yield number, cells

    @contextlib.contextmanager
    def _open(self) -> Iterator[io.TextIOWrapper]:
        try:
            with io.TextIOWrapper(files.open_bytes(self.path), self._encoding, newline="") as text:
                yield text
        except UnicodeError:
            raise DataError(f"{self.path} is not text in a known encoding; {_SAVE_AS}") from None

    def _all_rows(self, delimiter: str, strict_after: int | None = None) -> Iterator[tuple[int, list[str]]]:
        """Skips blank rows. Bad quoting is an error only after the given row: a title may hold anything."""
        number = 0
        with self._open() as text:
            lenient = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
            strict = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
            try:
                for number, cells in enumerate(
                    itertools.chain(itertools.islice(lenient, strict_after), strict), 1
                ):
                    if any(map(str.strip, cells)):
                        yield number, cells
            except csv.Error as problem:
                if strict_after is not None:
                    raise DataError(
                        f"{self.path}: row {number + 1} cannot be read ({problem}); look for a stray quote"
                    ) from None

    def _find_header(
        self, schema: ExampleSchema, client: ClientColumn
    ) -> tuple[str, int, list[str], Columns]:
        """The header is the first row that has every column. Failing that, the likeliest row is blamed."""
        with self._open() as text:
            start = text.read(4096)
        if "\0" in start:
            raise DataError(f"{self.path} is binary, or UTF-16 without a byte-order mark; {_SAVE_AS}")
        stated = _SEPARATOR_LINE.match(start)
        wanted = [client.name, *(feature.name for feature in schema.features)]
        failures = []
        readers = {each: self._all_rows(each) for each in (stated[1] if stated else _DELIMITERS)}
        for _, (delimiter, reader) in itertools.product(range(HEADER_ROWS), readers.items()):
            for number, cells in itertools.islice(reader, 1):
                while not cells[-1].strip():
                    cells.pop()
                header = Names(cells, "column")
                try:
                    return delimiter, number, cells, find_columns(header, schema, client)
                except DataError as problem:
                    likeness = sum(bool(header.matches(name)) for name in wanted), len(cells), -number
                    failures.append((likeness, f"{self.path}: taking row {number} as the header, {problem}"))
        raise DataError(max(failures)[1] if failures else f"{self.path} has no rows; {_SAVE_AS}")


def _encoding_of(path: pathlib.Path) -> str:
    start = files.first_bytes(path)
    for mark, encoding in _MARKED_ENCODINGS.items():
        if start.startswith(mark):
            return encoding
    try:
        with io.TextIOWrapper(files.open_bytes(path), "utf-8") as text:
            while text.read(1 << 16):
                pass
    except UnicodeError:
        return "cp1252"  # What Excel's plain "CSV" is in the Americas and Western Europe.
    return "utf-8"
