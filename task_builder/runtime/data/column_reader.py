"""Reads one column of a table: fills it as the spec says, and gives each fault a place and a way out."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..raw_columns import CATEGORY, LETTERS, NUMBER, Column
from ..schema import Feature
from . import cells, data_warnings
from .clients import Findings
from .errors import CellError, DataError, listed, quoted, spec_string
from .numerals import NOT_A_NUMBER, means_missing
from .table import Cells, Chunk, Table
from .text import STATE_ENCODING

NO_PERSON = "the row has no person, so it is not used"
_MOST_CLASSES_QUOTED = 20

Shape = tuple[int, ...]  # Of one cell.


@dataclasses.dataclass(frozen=True)
class ColumnReader:
    """Each method gives the values of a chunk's cells, one after another."""

    table: Table
    column: int
    findings: Findings
    fill: str | None
    is_input: bool  # Rather than the label or the client.

    @property
    def name(self) -> str:
        return self.table.names[self.column]

    def people(self, chunk: Chunk) -> np.ndarray:
        """In the shape [rows, 1]. A row with no person gets an empty name, and no step draws it."""
        names = [name.strip() for name in self.ids(chunk, may_be_missing=True)]
        names = ["" if means_missing(name) or name == "\\N" else name for name in names]
        if "" in names:
            self._warn("no person", chunk, names.index(""), NO_PERSON)
        return np.array([name.encode() for name in names], object)[:, np.newaxis]

    def ids(self, chunk: Chunk, *, may_be_missing: bool = False) -> list[str]:
        given = chunk.cells[self.column]
        if isinstance(given, np.ndarray) and given.size != len(given):
            raise DataError(
                f"{self.table.path}: each row of {quoted(self.name)} has shape {given.shape[1:]}, "
                "but must be one id"
            )
        is_float = isinstance(given, np.ndarray) and given.dtype.kind == "f"
        with self._located(chunk, ()):
            bits = np.finfo(given.dtype if is_float else float).nmant + 1
            return cells.read_ids(self._text_cells(chunk, ()), bits, may_be_missing=may_be_missing)

    def texts(self, chunk: Chunk, shape: Shape) -> np.ndarray:
        with self._located(chunk, shape, usual_fill=""):
            values = self._text_cells(chunk, shape)
            encoded = cells.read_texts(values, may_be_empty=self.is_input or not self.table.untyped)
        if self.table.untyped and self.fill is None and "" in values:
            way_out = f"to say so, or to fill such cells, add {self._fill_line('')} to the spec"
            self._warn(
                "empty text",
                chunk,
                values.index(""),
                f"the cell is empty, and is read as empty text; {way_out}",
            )
        if (index := data_warnings.unusual_form_among(values)) is not None:
            self._warn(
                "unusual form",
                chunk,
                index // math.prod(shape),
                f"the value {values[index][:40]!a} has separate accents or full-width letters, so the model tells "
                "it from the same text as usually typed; if that is not meant, normalize the column to NFKC",
            )
        return encoded

    def numbers(
        self,
        chunk: Chunk,
        shape: Shape,
        feature: Feature,
        classes: cells.Classes | None,
        decimal_mark: cells.DecimalMark,
    ) -> np.ndarray:
        with self._located(chunk, shape, classes=classes):
            values = self._cells(chunk, shape)
            if classes:
                self._check_decoding(chunk, values, shape)
            values, holes = self._with_holes(
                values, lambda cell: cells.is_missing(cell) and not (classes and cell in classes.names)
            )
            for index in holes:  # The fill may be unlike the file's numbers, which are read all at once.
                values[index] = classes.names[0] if classes else "0" if self.table.untyped else 0
            numbers = cells.read_numbers(values, feature, decimal_mark, classes)
        if holes:
            try:
                numbers[holes] = cells.read_numbers([self.fill], feature, lambda _: ".", classes)
            except CellError as fault:
                raise DataError(
                    f"the spec's fill_missing value {_shown(self.fill)} for {quoted(self.name)} {fault.reason}"
                ) from None
        return numbers

    def raw(self, chunk: Chunk, column: Column, decimal_mark: cells.DecimalMark) -> np.ndarray:
        """In the shape [examples, values]."""
        with self._located(chunk, ()):
            values = self._cells(chunk, ())
            if column.kind == NUMBER:
                numbers = cells.read_raw_numbers(values, decimal_mark)
                table = column.of_numbers(numbers)
            else:
                self._check_decoding(chunk, cells.as_list(values), ())
                table = column.of_texts(texts := cells.read_canonical(values))
        found, name = self.findings, self.name
        if column.kind == NUMBER:
            found.clamped += collections.Counter(
                {name: int(((numbers < column.minimum) | (numbers > column.maximum)).sum())}
            )
        elif column.kind == CATEGORY and column.tokens:
            found.unlisted += collections.Counter({name: int(table[:, -2].sum())})
            if near := data_warnings.near_miss(texts, column.tokens):
                message = f"{quoted(near[0])} is none of its categories, but is much like {quoted(near[1])}"
                self._warn(
                    f"spelling {name}", chunk, texts.index(near[0]), f"{message}; correct it, or list it"
                )
        elif column.kind == LETTERS:
            words = [word for text in texts for word in column.words(text) if word not in column.tokens]
            found.words[name] += len(words)
            found.unspelt[name] += len(words) - sum(map(column.can_spell, words))
        if column.kind in (NUMBER, CATEGORY):
            found.filled += collections.Counter({name: int(table[:, -1].sum())})
        return table

    def outside(self, chunk: Chunk, column: Column, decimal_mark: cells.DecimalMark) -> list[tuple[int, str]]:
        """The cells that `raw` clamps or finds in no category, each after its position."""
        values, low, high = self._cells(chunk, ()), column.minimum, column.maximum
        if column.kind == NUMBER:
            numbers = cells.read_raw_numbers(values, decimal_mark)
            return [
                (index, f"the value {numbers[index]:.15g} is outside {low:g} to {high:g}, and is clamped")
                for index in np.flatnonzero((numbers < low) | (numbers > high)).tolist()
            ]
        if column.kind == CATEGORY and column.tokens:
            texts = cells.read_canonical(values)
            return [
                (index, f"the value {quoted(texts[index])} is none of its categories, and counts as other")
                for index in np.flatnonzero(column.of_texts(texts)[:, -2]).tolist()
            ]
        return []

    def _cells(self, chunk: Chunk, shape: Shape) -> Cells:
        given = chunk.cells[self.column]
        return given if self.table.untyped and math.prod(shape) == 1 else cells.flattened(given, shape)

    def _text_cells(self, chunk: Chunk, shape: Shape) -> list[Any]:
        values = self._cells(chunk, shape)
        values = list(map(str.strip, values)) if self.table.untyped else cells.as_list(values)
        self._check_decoding(chunk, values, shape)
        values, holes = self._with_holes(values, lambda cell: cells.is_missing(cell, in_text=True))
        for index in holes:
            values[index] = self.fill
        return values

    def _check_decoding(self, chunk: Chunk, values: Cells, shape: Shape) -> None:
        if not (text := self.table.text) or cells.is_ascii_text(values):
            return
        for value in dict.fromkeys(each for each in values if isinstance(each, str) and not each.isascii()):
            if reason := text.why_garbled(value):
                raise CellError(values.index(value), value, reason)
            if text.is_doubtful and "encoding" not in self.findings.warnings:
                self._warn(
                    "encoding",
                    chunk,
                    values.index(value) // math.prod(shape),
                    f"the file is not Unicode, so it was read as {text.encoding}, which gives {quoted(value)}; "
                    f"if that is wrong, {STATE_ENCODING}",
                )

    def _with_holes(self, values: Cells, is_hole: Callable[[Any], bool]) -> tuple[Cells, list[int]]:
        """If the spec fills this column: its values as a list to change, and where the missing ones are."""
        if self.fill is None:
            return values, []
        values = list(cells.as_list(values))
        if holes := [index for index, cell in enumerate(values) if is_hole(cell)]:
            self.findings.filled[self.name] += len(holes)
        return values, holes

    def _warn(self, kind: str, chunk: Chunk, index: int, message: str) -> None:
        self.findings.warn(
            kind, f"{self.table.path}: {self.table.place(chunk, index, self.column)}: {message}"
        )

    def _fill_line(self, value: str) -> str:
        return f'data {{ fill_missing {{ column: {spec_string(self.name)} value: "{value}" }} }}'

    @contextlib.contextmanager
    def _located(
        self, chunk: Chunk, shape: Shape, *, usual_fill: str = "0", classes: cells.Classes | None = None
    ) -> Iterator[None]:
        try:
            yield
        except CellError as fault:
            index, element = divmod(fault.index, width := math.prod(shape))
            is_whole = fault.value is ...
            place = self.table.place(chunk, index, self.column, None if is_whole or width == 1 else element)
            subject = "the cell" if is_whole else f"the value {_shown(fault.value)}"
            way_out = self._way_out(
                fault, chunk.cells[self.column], usual_fill, classes.names if classes else ()
            )
            raise DataError(f"{self.table.path}: {place}: {subject} {fault.reason}{way_out}") from None

    def _way_out(self, fault: CellError, given: Cells, usual_fill: str, classes: Sequence[str]) -> str:
        text = self.table.text
        if fault.reason == cells.MISSING:
            if not self.is_input:
                return "; fill it in or drop the row"
            return f"; to fill such cells, add {self._fill_line(usual_fill)} to the spec, with the value that you want"
        if fault.reason == cells.NOT_A_CLASS:
            if text and text.is_doubtful and not str(fault.value).isascii():
                return f"; the file was read as {text.encoding}, so correct model.class_names, or {STATE_ENCODING}"
            return f", {listed(classes)}; correct it, or add it to model.class_names"
        if fault.reason != NOT_A_NUMBER:
            return ""
        if text and (reason := text.why_garbled(str(fault.value))):
            return f": it {reason}"
        if self.is_input:
            line = f"data {{ ignore_columns: [{spec_string(self.name)}] }}"
            return (
                "; write plain numbers with no unit, and leave a missing one empty"
                + f", or add {line} to the spec" * self.findings.by_position
            )
        seen = sorted({cell.strip() for cell in cells.as_list(given) if isinstance(cell, str)} - {""})
        names = seen if 0 < len(seen) <= _MOST_CLASSES_QUOTED else ["NAME", "NAME"]
        line = f"model {{ class_names: [{', '.join(spec_string(name[:40]) for name in names)}] }}"
        return f"; if it names a class, add {line} to the spec, with every class in the model's order"


def _shown(value: Any) -> str:
    if isinstance(value, str):
        return quoted(value)
    return "null" if value is None else quoted(str(value))[1:-1]
