"""Turns one column's cells into numbers, classes, text or client ids. A bad cell raises CellError."""

import contextlib
import decimal
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..data_settings import folded
from ..raw_columns import MISSING as MISSING_TEXTS
from ..raw_columns import canonical
from ..schema import Feature
from .arrow_text import ArrowTexts
from .errors import CellError, DataError
from .examples import first_unfit, fits_shape, stored_type, why_unfit
from .numerals import NOT_A_NUMBER, means_missing, read_number
from .table import Cells

MISSING = "is missing"
NOT_A_CLASS = "is not among the spec's class names"
_PLAIN = b"0123456789eE+-., "
_LONG_EXPONENT = re.compile("[eE][+-]?[0-9]{5}")
_FLOAT_FORM = re.compile(r"-?(?:[0-9](?:[.,]([0-9]+))?([eE])\+([0-9]{2})|[0-9]{16,}\.0)")
_ANY_NUMBER = Feature("", "float64", ())

# For a cell, or for most cells if given none. Finding it may read the whole file, so it is asked for only when a
# number has a point or a comma.
DecimalMark = Callable[[str], str | None]


def is_missing(cell: Any, *, in_text: bool = False) -> bool:
    """In a column of text, "NA" and "none" may be meant."""
    if isinstance(cell, str):
        return not cell if in_text else means_missing(cell)
    return cell is None or (isinstance(cell, float | np.floating) and math.isnan(cell))


def as_list(cells: Cells) -> list[Any]:
    return cells.tolist() if isinstance(cells, np.ndarray | ArrowTexts) else cells


def is_ascii_text(cells: Cells) -> bool:
    try:
        return "".join(cells).isascii()
    except TypeError:
        return False


def flattened(cells: Cells, shape: tuple[int, ...]) -> Cells:
    """The values of cells that each hold an array of this shape, one after another."""
    size = math.prod(shape)
    if isinstance(cells, np.ndarray) and cells.dtype != object:
        if not fits_shape(cells.shape[1:], shape):
            raise _misshapen(0, cells.shape[1:], shape)
        return cells.reshape(-1) if cells.dtype.kind in "biuf" else cells.reshape(-1).tolist()
    kinds = set(map(type, cells))
    if size == 1 and not kinds & {list, np.ndarray}:
        return cells
    values = []
    for index, cell in enumerate(cells):
        if isinstance(cell, list) and len(cell) == size and not isinstance(cell[0], list):
            values += cell
            continue
        array = np.full(shape, None) if cell is None else np.array(cell, object)
        if not fits_shape(array.shape, shape):
            raise _misshapen(index * size, array.shape, shape)
        values += array.ravel().tolist()
    return values


def _misshapen(index: int, given: tuple[int, ...], wanted: tuple[int, ...]) -> CellError:
    return CellError(index, ..., f"has shape {given}, but the model takes {wanted}; pad, cut or reshape it")


class Classes:
    """A class's number is its position among the names. Unless some name is a number, a cell may give that."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._by_name = {folded(name): position for position, name in enumerate(names)}
        self._by_value: dict[float, int] = {}
        for position, name in enumerate(names):
            with contextlib.suppress(DataError):
                self._by_value[float(read_number(name, "."))] = position

    def position(self, cell: Any, decimal_mark: DecimalMark) -> int:
        if isinstance(cell, bytes):
            cell = cell.decode(errors="backslashreplace")
        if isinstance(cell, str | bool) and (name := folded(str(cell))) in self._by_name:
            return self._by_name[name]
        if is_missing(cell):
            raise DataError(MISSING)
        with contextlib.suppress(DataError):
            number = _number(cell, _ANY_NUMBER, decimal_mark)
            if number in self._by_value:
                return self._by_value[number]
            if not self._by_value and number == int(number) and 0 <= number < len(self.names):
                return int(number)
        raise DataError(NOT_A_CLASS)


def read_numbers(
    cells: Cells, feature: Feature, decimal_mark: DecimalMark, classes: Classes | None
) -> np.ndarray:
    if classes:
        return np.array(_each(lambda cell: classes.position(cell, decimal_mark), cells), stored_type(feature))
    array = (
        cells if isinstance(cells, np.ndarray) else plain_numbers(cells, _python_type(feature), decimal_mark)
    )
    if array is None or first_unfit(feature, array[None]):
        array = np.array(_each(lambda cell: _number(cell, feature, decimal_mark), cells), object)
    return array.astype(stored_type(feature), copy=False)


def read_raw_numbers(cells: Cells, decimal_mark: DecimalMark) -> np.ndarray:
    """In float64, with NaN for a missing one. Any finite size will do, since they are to be clamped."""

    def number(cell: Any) -> float:
        if is_missing(cell):
            return math.nan
        if not math.isfinite(value := float(decimal.Decimal(_parsed(cell, decimal_mark)))):
            raise DataError("is not a finite number; correct it")
        return value

    array = cells if isinstance(cells, np.ndarray) else plain_numbers(cells, float, decimal_mark)
    if array is None and is_ascii_text(cells := as_list(cells)):  # Most such columns only have gaps.
        is_there = np.array([cell.lower() not in MISSING_TEXTS for cell in cells])
        there = list(itertools.compress(cells, is_there))
        if there and (numbers := plain_numbers(there, float, decimal_mark)) is not None:
            array = np.full(len(cells), math.nan)
            array[is_there] = numbers
    if array is None or array.dtype == object or np.isinf(array).any():
        array = np.array(_each(number, cells))
    return array.astype(float, copy=False)


def read_canonical(cells: Cells) -> list[str]:
    def text(cell: Any) -> str:
        try:
            return canonical(float(cell) if isinstance(cell, decimal.Decimal) else cell)
        except ValueError:
            raise DataError("is not text or a plain number; convert it") from None

    return _each(text, cells)


def _python_type(feature: Feature) -> type:
    return float if feature.stored_as == "float_list" else int


def _parsed(cell: Any, decimal_mark: DecimalMark) -> Any:
    if isinstance(cell, str):
        return read_number(cell, decimal_mark(cell) if "." in cell or "," in cell else None)
    if not isinstance(cell, int | float | np.floating | decimal.Decimal):
        raise DataError(NOT_A_NUMBER)
    return float(cell) if isinstance(cell, np.floating) else cell


def _number(cell: Any, feature: Feature, decimal_mark: DecimalMark) -> Any:
    if is_missing(cell):
        raise DataError(MISSING)
    cell = _parsed(cell, decimal_mark)
    if isinstance(cell, decimal.Decimal) and _python_type(feature) is float:
        cell = float(cell)  # As among plain numbers, so that its neighbours do not decide whether it fits.
    if unfit := why_unfit(feature, cell):
        raise DataError(unfit)
    return _python_type(feature)(cell)


def plain_numbers(cells: Sequence[Any], kind: type, decimal_mark: DecimalMark) -> np.ndarray | None:
    """Nearly every column is plain numbers, which are read all at once. None if this one is not."""
    with contextlib.suppress(ValueError, OverflowError, TypeError):
        if isinstance(cells, ArrowTexts):
            text = cells.joined()
        elif isinstance(cells[0], str):
            text = "".join(cells).encode()
        else:
            return np.array(cells, kind) if set(map(type, cells)) <= {int, bool, kind} else None
        marks = [mark for mark in ".," if mark.encode() in text]
        if text.translate(None, _PLAIN) or (marks and marks != [decimal_mark("")]):
            return None
        if (b"e" in text or b"E" in text) and _LONG_EXPONENT.search(",".join(cells)):
            return None  # read_number refuses it.
        if isinstance(cells, ArrowTexts):
            return cells.numbers(kind, has_commas=marks == [","], has_spaces=b" " in text)
        if marks == [","]:
            cells = [cell.replace(",", ".") for cell in cells]
        return np.fromiter(map(kind, cells), kind, len(cells))
    return None


def read_texts(cells: Cells, *, may_be_empty: bool) -> np.ndarray:
    def encoded(cell: Any) -> bytes:
        if is_missing(cell, in_text=True) and not (may_be_empty and cell == ""):
            raise DataError(MISSING)
        if type(cell) not in (str, bytes, int):
            raise DataError("is not text, which the model takes; convert it")
        return cell if isinstance(cell, bytes) else str(cell).encode(errors="surrogatepass")

    return np.array(_each(encoded, cells), object)


def _may_be_rounded(cells: Sequence[str]) -> bool:
    text = "".join(cells)
    return "+" in text or ".0" in text


def _is_rounded(text: str) -> bool:
    """Whether it is a whole number that has lost digits, as pandas or a spreadsheet writes one."""
    if not (match := _FLOAT_FORM.fullmatch(text)):
        return False
    decimals, letter, exponent = match.groups("")
    # A spreadsheet shortens numbers of twelve digits or more.
    is_cut = letter == "E" and int(exponent) > max(len(decimals), 10)
    return is_cut or abs(float(text.replace(",", "."))) >= 2**53


def read_ids(cells: Cells, exact_bits: int = 53, *, may_be_missing: bool = False) -> list[str]:
    """`exact_bits` is the precision of any floats among them. One that may be missing is then empty."""

    def client_id(cell: Any) -> str:
        if isinstance(cell, bytes):
            cell = cell.decode(errors="backslashreplace")
        if is_missing(cell, in_text=True):
            if may_be_missing:
                return ""
            raise DataError(MISSING)
        if (isinstance(cell, float) and 2**exact_bits <= abs(cell) < math.inf) or (
            isinstance(cell, str) and _is_rounded(cell)
        ):
            raise DataError(
                "is a long number that a spreadsheet or pandas has rounded, which merges clients or people; "
                "go back to the data's source, and keep the ids as text"
            )
        if isinstance(cell, float | decimal.Decimal) and math.isfinite(cell) and cell == int(cell):
            cell = int(cell)
        if not isinstance(cell, int | str):
            raise DataError("is not text or a whole number, as an id must be")
        return str(cell).encode(errors="backslashreplace").decode()

    if (
        is_ascii_text(cells)
        and all(cells)
        and not (_may_be_rounded(cells) and any(map(_is_rounded, set(cells))))
    ):
        return cells
    return _each(client_id, cells)


def _each(convert: Callable[[Any], Any], cells: Cells) -> list[Any]:
    """Converts each distinct text once. A DataError from `convert` completes "the value ..."."""
    cells = as_list(cells)
    kinds = set(map(type, cells))
    by_value = kinds in ({str}, {int})  # Across types, True equals 1 and 1.0.
    converted = []
    for index, cell in enumerate(distinct := list(dict.fromkeys(cells)) if by_value else cells):
        try:
            converted.append(convert(cell))
        except DataError as reason:
            raise CellError(cells.index(cell) if by_value else index, cell, str(reason)) from None
    if not by_value:
        return converted
    return list(map(dict(zip(distinct, converted, strict=True)).__getitem__, cells))
