"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import decimal
import re

from ..raw_columns import MISSING
from .errors import DataError

NOT_A_NUMBER = "is not a number"
MARK_NAMES = {".": "point", ",": "comma"}
_TRUTH = {"true": 1, "false": 0}
# 1.234 and 1,234: a little over one, or over a thousand.
_EITHER = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    whole = rf"[0-9]*|[1-9][0-9]{{0,2}}(?P<group>[{other} '])[0-9]{{3}}((?P=group)[0-9]{{3}})*"
    return re.compile(rf"[+-]?(?=[{mark}]?[0-9])({whole})([{mark}][0-9]*)?(e[+-]?[0-9]{{1,4}})?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_PLAIN_SIGNS = str.maketrans({"−": "-", "\xa0": " ", "\u202f": " ", "\u2009": " ", "’": "'"})


def _tidy(cell: str) -> str:
    return cell.strip().translate(_PLAIN_SIGNS).lower()


def mark_shown_by(cell: str) -> str | None:
    """The decimal mark, if the cell is a number with that one and not with the other."""
    text = _tidy(cell)
    marks = [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(text)]
    return marks[0] if len(marks) == 1 else None


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(_tidy(cell)) for pattern in _PATTERNS.values())


def reads_two_ways(cell: str) -> bool:
    return bool(_EITHER.fullmatch(_tidy(cell)))


def means_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def read_number(cell: str, mark: str | None) -> decimal.Decimal:
    """`mark` is None if the file does not show its own. A DataError completes "the value ..."."""
    text = _tidy(cell)
    if text in _TRUTH:
        return decimal.Decimal(_TRUTH[text])
    if _EITHER.fullmatch(text) and text[-4] != mark:
        raise DataError(
            f"is ambiguous: its {MARK_NAMES[text[-4]]} may mark decimals or thousands; write thousands "
            "with no separator, and decimals with a fourth digit or as 1.234 in a comma-separated file"
        )
    mark = mark or "."
    match = _PATTERNS[mark].fullmatch(text)
    if match:
        return decimal.Decimal(text.replace(match["group"] or " ", "").replace(mark, "."))
    if other := mark_shown_by(cell):
        raise DataError(
            f"is written for a decimal {MARK_NAMES[other]}, but the file's numbers have a decimal "
            f"{MARK_NAMES[mark]}; use one of them throughout"
        )
    raise DataError(NOT_A_NUMBER)
