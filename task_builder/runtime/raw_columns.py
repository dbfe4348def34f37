"""Turns a table's raw values into a model's input, as a task's data.columns say. It needs only NumPy.

`export` puts a copy of this file beside a trained model, with the columns in a JSON file of the same name:

    from model_keras_columns import prepare
    model.predict(prepare({"age": [31, None], "sex": ["female", "male"]}))

browser/columns.js does the same, and docs/columns.md and data/README.md give the steps.
"""

from __future__ import annotations

import dataclasses
import decimal
import functools
import json
import math
import os
import pathlib
import re
import string
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Reading a spec needs this file, and should not wait for NumPy.
    import numpy as np

NUMBER, CATEGORY, WORD_IDS, LETTERS = "number", "category", "word_ids", "letters"
PADDING, UNKNOWN, START, FIRST_WORD = range(4)  # Word ids.
MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-", "\\n"})

_SPACES = re.compile("[\t-\r ]+")
_WHOLE = re.compile(r"(-?[0-9]+)\.0*")
_PUNCTUATION = string.punctuation + "¡¿«»、。" + "".join(map(chr, range(0x2010, 0x2028)))


class RawValueError(ValueError):
    """The columns are not as the model takes them. The message names the place."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Column:
    name: str
    kind: str
    # A number is clamped, and becomes (value − center) / scale.
    minimum: float = 0.0
    maximum: float = 0.0
    center: float = 0.0
    scale: float = 1.0
    fill: float = 0.0
    # The categories, or the vocabulary, in canonical form. LETTERS passes over them.
    tokens: tuple[str, ...] = ()
    length: int = 0  # The places for categories, or the words of a row.
    alphabet: str = ""
    starts: bool = False  # Whether the ids begin with START, so that each is followed by its label.
    longest: int = 0  # The most letters of a word.
    splits: bool = True  # If not, a whole value is one word.

    @property
    def width(self) -> int:
        sizes = {NUMBER: 2, CATEGORY: self.length + 2, LETTERS: self.length * self.longest}
        return sizes.get(self.kind, self.length)

    def scaled(self, numbers: np.ndarray) -> np.ndarray:
        return (numbers.clip(self.minimum, self.maximum) - self.center) / self.scale

    def of_numbers(self, numbers: np.ndarray) -> np.ndarray:
        """The value and a flag for each. NaN is missing."""
        import numpy as np

        is_missing = np.isnan(numbers)
        return np.stack([self.scaled(np.where(is_missing, self.fill, numbers)), is_missing], 1)

    def of_texts(self, texts: Sequence[str]) -> np.ndarray:
        """They are in canonical form."""
        import numpy as np

        places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        rows = np.zeros((len(places), self.width))
        for text, row in zip(places, rows, strict=True):
            if self.kind == CATEGORY:
                row[self._places.get(text, self.length + (text in MISSING))] = 1
            else:
                values = self._ids(text) if self.kind == WORD_IDS else self._letters(text)
                row[: len(values)] = values[: self.width]
        return rows[[places[text] for text in texts]]

    def words(self, text: str) -> list[str]:
        if not self.splits:
            return [] if text in MISSING else [text]
        return [word for word in text.translate(self._separators).split(" ") if word]

    def can_spell(self, word: str) -> bool:
        return len(word) <= self.longest and not word.strip(self.alphabet)

    def _ids(self, text: str) -> list[int]:
        ids = [FIRST_WORD + self._places[w] if w in self._places else UNKNOWN for w in self.words(text)]
        return [START, *ids][: len(ids)] if self.starts else ids

    def _letters(self, text: str) -> list[int]:
        """Each word's places in the alphabet, from 1, and then zeros. One that does not fit is left out."""
        values = []
        for word in dict.fromkeys(self.words(text)):
            if self.can_spell(word) and word not in self._places:
                values += [self.alphabet.index(letter) + 1 for letter in word] + [0] * (
                    self.longest - len(word)
                )
        return values

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {token: place for place, token in enumerate(self.tokens)}

    @functools.cached_property
    def _separators(self) -> dict[int, str]:
        return {ord(mark): " " for mark in _PUNCTUATION if mark not in self.alphabet}


def canonical(value: Any) -> str:
    """One form for a value, however a file or an app spells it. Raises ValueError if it has none."""
    value = value.item() if hasattr(value, "item") else value
    if _is_null(value):
        return ""
    if isinstance(value, float) and abs(value) < 2**53 and (value.is_integer() or abs(value) >= 1e-4):
        value = int(value) if value.is_integer() else repr(value)
    if isinstance(value, bytes):
        value = value.decode()
    if not isinstance(value, str | int):
        raise ValueError("is not text or a plain number")
    text = _SPACES.sub(" ", unicodedata.normalize("NFKC", str(value)).lower()).strip(" ")
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def _is_null(value: Any) -> bool:
    """pandas's NA is known by its name, since it cannot be compared."""
    return (
        value is None or type(value).__name__ == "NAType" or (isinstance(value, float) and math.isnan(value))
    )


def _number(value: Any) -> float:
    value = value.item() if hasattr(value, "item") else value
    if _is_null(value):
        return math.nan
    if not isinstance(value, int | float | decimal.Decimal) or not -1e308 < value < 1e308:
        raise ValueError("is not a finite number")
    return float(value)


def prepared(columns: Sequence[Column], rows: Mapping[str, Iterable[Any]]) -> np.ndarray:
    """In float64, with the shape [rows, values]. `rows` has each column's values under its name."""
    import numpy as np

    if not hasattr(rows, "keys"):
        raise RawValueError(f"the rows are a {type(rows).__name__}; give a dict with a list for each column")
    parts = {}
    for column in columns:
        if column.name not in rows:
            raise RawValueError(
                f"there is no column {column.name!r}, only {', '.join(map(repr, rows)) or 'none'}"
            )
        if isinstance(given := rows[column.name], str | bytes) or not isinstance(given, Iterable):
            raise RawValueError(f"the column {column.name!r} must be a list, with a value for each row")
        values: list[Any] = []
        for value in given:
            try:
                values.append(_number(value) if column.kind == NUMBER else canonical(value))
            except (ValueError, ArithmeticError):
                wanted = (
                    f"finite numbers, and not this {type(value).__name__}"
                    if column.kind == NUMBER
                    else "text in UTF-8, or plain numbers"
                )
                raise RawValueError(
                    f"example {len(values)} has {value!r:.100} in the column {column.name!r}, which takes {wanted}"
                ) from None
        parts[column] = (
            column.of_numbers(np.array(values)) if column.kind == NUMBER else column.of_texts(values)
        )
    if len(set(map(len, parts.values()))) > 1:
        found = ", ".join(f"{column.name!r} has {len(part)}" for column, part in parts.items())
        raise RawValueError(f"every column needs one value for each example, but {found}")
    return np.hstack(list(parts.values()))


def prepare(rows: Mapping[str, Iterable[Any]], path: str | os.PathLike[str] | None = None) -> np.ndarray:
    """The exported model's input for a dict of lists, or a DataFrame. `path` is the JSON file of its columns."""
    stored = json.loads(pathlib.Path(path or pathlib.Path(__file__).with_suffix(".json")).read_bytes())
    columns = [Column(**each | {"tokens": tuple(each["tokens"])}) for each in stored["columns"]]
    return prepared(columns, rows).astype(stored["dtype"]).reshape(-1, *stored["shape"])
