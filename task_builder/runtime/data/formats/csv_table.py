"""CSV files: finds the separator and the header. pyarrow splits the rows, and the csv module those that need a look."""

import collections
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from ..arrow_text import split_block
from ..columns import Names
from ..errors import DataError, LeftOut, quoted, refuse_row
from ..numerals import is_number, mark_shown_by, means_missing, reads_two_ways
from ..table import Chunk, Source, Table
from ..text import LONGEST_LINE, TextFile

HEADER_ROWS = 50  # The header must be among this many rows, not counting blank ones.
_CHUNK_ROWS = 1000  # Each has the cells of unused columns too.
_DELIMITERS = ",;\t|"
_SPACED_HEADER = re.compile(r'"[^"\r\n]*"( "[^"\r\n]*")+ *[\r\n]')  # As R's write.table makes it.
_SEPARATOR_LINE = re.compile(r'"?sep=(.)', re.IGNORECASE)

Row = tuple[int, list[str]]


class CsvTable(Table):
    """Rows are numbered from 1 as a spreadsheet shows them, blank ones included."""

    untyped = True

    def __init__(self, source: Source, text: TextFile) -> None:
        # The csv module has one limit for the whole process, which a long note in an unused column would pass.
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        self.text, self._read_lines, start = text, text.lines, text.start()
        stated = _SEPARATOR_LINE.match(start)
        delimiters = stated[1] if stated else _DELIMITERS + (" " if _SPACED_HEADER.match(start) else "")
        # R's quotes tell its row names from a last column with no name, or a stray comma in every row.
        self._read_header(source, delimiters, is_quoted=start.startswith('"'))

    def _read_header(self, source: Source, delimiters: str, *, is_quoted: bool) -> None:
        self.path, self._left_out = source.path, source.left_out
        samples = {each: list(itertools.islice(self._all_rows(each), HEADER_ROWS)) for each in delimiters}
        self._delimiter, self._header_row, self._header = self._find_header(source, samples)
        header, *below = (cells for number, cells in samples[self._delimiter] if number >= self._header_row)
        self.names = self._header
        if (
            not source.left_out
            and header == self._header
            and _have_names(below, len(header))
            and (is_quoted or self._delimiter != ",")
        ):
            self.names = ["", *header]
            if not is_quoted:
                self.caution = (
                    "each row has one more cell than the header, so its first is left out as the row's name, as R "
                    "writes it; if another column lacks a name, add that to the header"
                )

    def chunks(self, columns: Sequence[int], size: int) -> Iterator[Chunk]:
        if self._left_out or not self.text:
            yield from self._in_chunks(self._rows(), columns, size)
            return
        with contextlib.closing(self.text.blocks()) as blocks:
            lines = _Lines(blocks)
            number = sum(1 for _ in itertools.islice(self._split(lines), self._header_row))
            while block := lines.rest_of_block():
                if cells := split_block(block, self._delimiter, len(self.names), columns, self.names[-1]):
                    rows = range(number + 1, (number := number + len(cells[columns[0]])) + 1)
                    for start in range(0, len(rows), size):
                        part = slice(start, start + size)
                        yield Chunk(rows[part], {column: each[part] for column, each in cells.items()})
                    continue
                lines.put_back(block)
                read = []
                for row in self._numbered(lines, number):
                    read.append(row)
                    if lines.is_between_blocks():
                        break
                yield from self._in_chunks(self._whole(filter(self._is_example, read)), columns, size)
                number += len(read)

    def _in_chunks(self, rows: Iterator[Row], columns: Sequence[int], size: int) -> Iterator[Chunk]:
        width = len(self.names)
        while True:
            # One flat list, since a list kept for each row would keep the garbage collector busy.
            numbers, flat = [], []
            for number, cells in itertools.islice(rows, min(size, _CHUNK_ROWS)):
                numbers.append(number)
                flat += cells
            if not numbers:
                return
            yield Chunk(numbers, {column: flat[column::width] for column in columns})

    def decimal_mark(self, numeric: Sequence[int]) -> tuple[str | None, str]:
        """The mark of the first number that can be read only one way. At a site, the separator's usual one."""
        if self._left_out:
            return "," if self._delimiter == ";" else ".", ""
        doubtful: list[tuple[int, str]] = []
        for number, cells in self._rows():
            for column in numeric:
                if "." in (cell := cells[column]) or "," in cell:
                    if mark := mark_shown_by(cell):
                        return mark, ""
                    if len(doubtful) < 3 and reads_two_ways(cell):
                        doubtful.append((number, cell))
        if self._delimiter == ";":  # What spreadsheets use where a point separates thousands.
            return None, ""
        if self._delimiter == "," or not doubtful:
            return ".", ""
        shown = ", ".join(f"{quoted(cell)} in row {number}" for number, cell in doubtful)
        return ".", (
            f"a point is read as a decimal point, but every one in the file could mark thousands ({shown}); "
            "if they do, save the numbers with no thousands separator"
        )

    def _rows(self) -> Iterator[Row]:
        """Those below the header."""
        return self._whole(
            self._lines() if self._left_out else self._all_rows(self._delimiter, self._header_row)
        )

    def _whole(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Each with a cell for every column."""
        width, last_name = len(self.names), self.names[-1]
        first = f"the header in row {self._header_row}" if self._header_row else "the first row"
        for row in rows:
            number, cells = row
            if len(cells) != width or cells[-1] == last_name:
                # Joined files repeat the header, and its byte-order mark, which hides a first quote.
                if [cells[0].lstrip("\ufeff").strip('"'), *cells[1 : len(self._header)]] == self._header:
                    continue
                if len(cells) < width or "".join(cells[width:]).strip():
                    refuse_row(
                        f"{self.path}: row {number} has {len(cells)} cells, but {first} has {width}; name every "
                        f"column, remove any notes, and put quotes around a value that holds {self._delimiter!r}",
                        self._left_out,
                    )
                    continue
                del cells[width:]
            yield row

    def _lines(self) -> Iterator[Row]:
        """A row for each line below the header, since a stray quote would otherwise swallow the rows after it."""
        with contextlib.closing(self._read_lines(self._left_out)) as text:
            collections.deque(itertools.islice(self._split(text), self._header_row), maxlen=0)
            for number, line in enumerate(text, self._header_row + 1):
                try:
                    if line.count('"') % 2:  # The end of a cell of several lines could pass for a row.
                        raise csv.Error("a quote has no partner")
                    cells = next(self._split([line], strict=True))
                except csv.Error as problem:
                    way_out = "look for a stray quote, or a line break inside a cell"
                    refuse_row(
                        f"{self.path}: row {number} cannot be read ({problem}); {way_out}", self._left_out
                    )
                    continue
                if self._is_example((number, cells)):
                    yield number, cells

    def _is_example(self, row: Row) -> bool:
        """pandas writes a gap in a table's only column as an empty cell in quotes."""
        return _has_cells(row) or len(row[1]) == len(self.names) == 1

    def _split(self, lines: Iterable[str], *, strict: bool = False) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=strict)

    def _numbered(self, lines: Iterable[str], number: int) -> Iterator[Row]:
        """The rows that follow the one of this number."""
        try:
            for number, cells in enumerate(self._split(lines, strict=True), number + 1):  # noqa: B020
                yield number, cells
        except csv.Error as problem:
            raise DataError(
                f"{self.path}: row {number + 1} cannot be read ({problem}); look for a stray quote"
            ) from None

    def _all_rows(self, delimiter: str, after: int | None = None) -> Iterator[Row]:
        """Skips blank rows. Bad quoting is an error only after a header's row: a title may hold anything."""
        with contextlib.closing(self._read_lines(self._left_out and LeftOut())) as text:
            reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
            if after is None:
                with contextlib.suppress(csv.Error):
                    yield from filter(_has_cells, enumerate(reader, 1))
            else:
                collections.deque(itertools.islice(reader, after), maxlen=0)
                yield from filter(self._is_example, self._numbered(text, after))

    def _find_header(self, source: Source, samples: dict[str, list[Row]]) -> tuple[str, int, list[str]]:
        """The first row that passes the source's test. Failing that, the likeliest row is blamed."""
        candidates = []
        usual = {each: _usual_width(rows) for each, rows in samples.items()}
        for position, (delimiter, rows) in itertools.product(range(HEADER_ROWS), samples.items()):
            for number, row in rows[position : position + 1]:
                cells, problem = row[: max(i for i, cell in enumerate(row) if cell.strip()) + 1], None
                if source.check_header:
                    try:
                        source.check_header(cells)
                        return delimiter, number, cells
                    except DataError as failure:
                        problem = failure
                header = Names(cells, self.noun)
                known = sum(bool(header.matches(name)) for name in source.expected)
                spans_table = len(cells) > 1 and usual[delimiter] - len(row) in (0, 1)
                words = sum(bool(cell.strip()) and not is_number(cell) for cell in cells)
                candidates.append(((known, spans_table, words, -number), delimiter, number, cells, problem))
        if not candidates:
            raise DataError(f"{self.path} has no rows; give a header, and a row for each example")
        (known, *_), delimiter, number, cells, problem = max(candidates, key=lambda each: each[0])
        if not known and (names := self._names_without_header(source, samples[delimiter], cells)):
            return delimiter, 0, names
        if problem:
            for cell in cells:
                if reason := self.text and self.text.why_garbled(cell):
                    raise DataError(f"{self.path}: row {number}: the name {quoted(cell)} {reason}")
            raise DataError(f"{self.path}: taking row {number} as the header, {problem}")
        return delimiter, number, cells

    def _names_without_header(self, source: Source, rows: Sequence[Row], cells: Sequence[str]) -> list[str]:
        """Empty if the likeliest row may be a header. The last column is the label, unless the spec names another."""
        names = [f"column_{index}" for index in range(1, len(rows[0][1]) + 1)]
        if not (_looks_like_data(cells) or set(names).intersection(source.expected)):
            return []
        # A word above a column of numbers is a name. At a site, the first row would decide how the others are read.
        is_doubtful = source.left_out or any(
            not (is_number(first) or means_missing(first)) and any(map(is_number, below))
            for first, *below in zip(*(row for _, row in rows), strict=False)
        )
        for choice in () if is_doubtful else (names, [*names[:-1], "label"]):
            with contextlib.suppress(DataError):
                if source.check_header:
                    source.check_header(choice)
                last = "" if choice is names else ", of which the last is the label"
                self.caution = (
                    f"the file is read as having no header, with the columns {names[0]} to {names[-1]}{last}; "
                    f"if row {rows[0][0]} is one, give its columns names that are not numbers"
                )
                return choice
        raise DataError(f"{self.path}: the file has no header; add a first row that names each column")


class _Lines:
    """Those of a file's blocks, for a reader that takes some a line at a time, and others whole."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks = blocks
        self.put_back("")

    def __iter__(self) -> Iterator[str]:
        while True:
            yield from iter(self._block.readline, "")
            if (block := next(self._blocks, None)) is None:
                return
            self.put_back(block)

    def put_back(self, block: str) -> None:
        self._block, self._size = io.StringIO(block, newline=""), len(block)

    def is_between_blocks(self) -> bool:
        return self._block.tell() == self._size

    def rest_of_block(self) -> str:
        return self._block.read() or next(filter(None, self._blocks), "")


def _has_cells(row: Row) -> bool:
    return any(map(str.strip, row[1]))


def _looks_like_data(cells: Sequence[str]) -> bool:
    numbers = [cell.strip() for cell in cells if is_number(cell)]
    counts_columns = numbers == list(map(str, range(len(numbers))))  # As pandas names them by default.
    return 2 * len(numbers) >= len(cells) and not counts_columns


def _usual_width(rows: Sequence[Row]) -> int:
    widths = [len(cells) for _, cells in rows]
    return max(reversed(widths), key=widths.count, default=0)


def _have_names(rows: Sequence[list[str]], width: int) -> bool:
    """Whether each row starts with a name of its own that has no cell in the header, as R writes them."""
    is_wider = all(len(cells) == width + 1 for cells in rows) and any(cells[-1].strip() for cells in rows)
    return is_wider and len({cells[0] for cells in rows}) == len(rows)
