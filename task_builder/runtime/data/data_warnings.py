"""Signs that a row or a column is about to become training data by accident. Each gives a warning's text."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from ..data_settings import folded
from .clients import Findings
from .errors import listed, quoted
from .numerals import means_missing

STATE_ORDER = 'state their order in the spec, with data { input_columns: ["NAME", "NAME"] }'
_TOTAL = re.compile(r"(.*\s)?(sub-?)?totals?|sub-?totals?\s.*|(sub-?)?totals?\s*[:(].*", re.IGNORECASE)
_TOTAL_OF = re.compile(r"totals?\s+(?:(?:for|of)\s+)?(.+)", re.IGNORECASE)
_FULL_WIDTH = re.compile(r"[\uff10-\uff5a][\uff01-\uff5e\s]*")
_WHOLE_NUMBER = re.compile(r"\+?0*([0-9]+?)([.,]0*)?")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})\]?")
_PARTS_OF_A_DATA_SET = {"train", "training", "test", "val", "valid", "validation", "eval", "evaluation"}
_SHEET_ERRORS = {"#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!"}
_LEAST_COUNTING_ROWS = 8


def totals_among(cells: Sequence[str]) -> Iterator[tuple[int, str]]:
    """The cells that read like the name of a row of totals, each after its position."""
    if "total" in "".join(cells).lower():
        names = set(map(folded, set(cells)))
        for index, cell in enumerate(cells):
            # "Total North" is a subtotal only beside "North". "Total Care" is a name.
            group = _TOTAL_OF.fullmatch(name := cell.strip(" :"))
            if _TOTAL.fullmatch(name) or (group and folded(group[1]) in names):
                yield index, cell


def unusual_form_among(cells: Sequence[object]) -> int | None:
    """The first text that looks the same as one with other bytes."""
    for index, cell in enumerate(cells):
        if not isinstance(cell, str) or cell.isascii():
            continue
        if not unicodedata.is_normalized("NFC", cell) or _FULL_WIDTH.fullmatch(cell):
            return index
    return None


def about_ids(ids: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Pairs of a kind and a warning."""
    if missing := [each for each in ids if means_missing(each) or each in _SHEET_ERRORS]:
        yield (
            "missing ids",
            f"the client ids {listed(missing)} may stand for a missing value, and each is read as one client; "
            "if they do, give those rows their client or delete them",
        )
    if parts := [each for each in ids if folded(each) in _PARTS_OF_A_DATA_SET]:
        yield (
            "parts as ids",
            f"{listed(parts)} are read as clients, and may be parts of a data set; give held-out data apart",
        )
    first_by_form: dict[str, str] = {}
    pairs = []
    for each in ids:
        number = _WHOLE_NUMBER.fullmatch(form := folded(each))
        if (first := first_by_form.setdefault(number[1] if number else form, each)) != each:
            shown = ascii if folded(first) == form and first.lower() != each.lower() else quoted
            pairs.append(f"{shown(first[:40])} and {shown(each[:40])}")
    if pairs:
        more = f", and {len(pairs) - 5:,} more" if len(pairs) > 5 else ""
        yield (
            "similar ids",
            f"some client ids differ only in case or form, and are read as different clients: "
            f"{', '.join(pairs[:5])}{more}; if they are one client, write its id one way",
        )


def about_order(names: Sequence[str]) -> str:
    """Columns that are taken from left to right, and whose numbers have a gap or another order."""
    matches = [match for name in names if (match := _NUMBERED.fullmatch(folded(name)))]
    numbers = [int(match[2]) for match in matches]
    if 2 * len(matches) <= len(names) or len({match[1] for match in matches}) > 1:
        return ""
    if numbers == list(range(numbers[0], numbers[0] + len(numbers))):
        return ""
    return (
        f"the inputs are taken from left to right, {listed(names)}, though their numbers have a gap or another "
        f"order; {STATE_ORDER}"
    )


def counts_rows(values: np.ndarray) -> bool:
    """Whether a column's first values are 0, 1, 2 and so on, or 1, 2, 3."""
    return len(values) >= _LEAST_COUNTING_ROWS and values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def near_miss(values: Sequence[str], categories: Sequence[str]) -> tuple[str, str] | None:
    """A value that differs from a category only in its accents, spaces or punctuation, and that category."""

    def letters(text: str) -> str:
        return "".join(filter(str.isalnum, unicodedata.normalize("NFD", text)))

    by_letters, known = {letters(each): each for each in categories if letters(each)}, set(categories)
    others = (each for each in dict.fromkeys(values) if each not in known and not means_missing(each))
    return next(((each, by_letters[letters(each)]) for each in others if letters(each) in by_letters), None)


def about_raw_columns(findings: Findings) -> Iterator[tuple[str, str]]:
    """Each after its kind. A raw column takes any value, so nothing else would show a wrong unit or spelling."""
    for name in findings.inputs:
        present, column = findings.rows - findings.filled[name], quoted(name)
        if findings.rows and not present:
            yield f"empty {name}", f"every value of {column} is missing; check its name in data.columns"
        elif 4 * findings.clamped[name] > present:
            found = f"{findings.clamped[name]:,} of the {present:,} numbers in {column} are outside its range"
            yield f"clamped {name}", f"{found}, and are clamped; check their unit, and its min and max"
        elif 2 * findings.unlisted[name] > present:
            found = f"{findings.unlisted[name]:,} of the {present:,} values in {column} are none of its categories"
            yield f"unlisted {name}", f"{found}; check how the spec spells them"
        if 10 * findings.unspelt[name] > findings.words[name]:
            found = f"{findings.unspelt[name]:,} of the {findings.words[name]:,} words or values in {column}"
            yield (
                f"unspelt {name}",
                f"{found} cannot be found; add to its alphabet, or raise its longest_word",
            )
