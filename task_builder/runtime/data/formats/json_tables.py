"""JSON Lines, a JSON array of the same objects, pandas's JSON, and the JSON of the LEAF benchmark."""

import collections
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..columns import Names
from ..errors import DataError, LeftOut, quoted, refuse_row
from ..examples import require_equal_lengths
from ..table import Chunk, Source, Table, sliced
from ..text import TextFile

_NAMING_ROWS = 1000  # The keys of this many objects name the columns, since writers leave out null values.
_CHUNK_ROWS = 250  # Each has the values of unused keys too.
# How an array, LEAF's JSON or pandas's begins. Each is read whole, and may well be one line.
_DOCUMENT = re.compile(
    r'\A\s*(\[|\{\s*"columns"|\{\s*"[^"]*"\s*:\s*\{)|"(users|user_data|num_samples|hierarchies)"\s*:'
)

Numbered = Iterator[tuple[int, Any]]


def json_table(source: Source, text: TextFile) -> Table:
    left_out = source.left_out
    with text.open() as file:
        lines = filter(
            str.strip, file if _DOCUMENT.search(text.start()) else text.lines(left_out and LeftOut())
        )
        first_line, has_more = next(lines, "{}"), any(lines)
    try:
        document = _decode(text, first_line)
    except DataError:  # The first value goes on over several lines, or the fault is met again.
        with text.open() as file:
            document = _decode(text, file.read())
        rows = _pandas_rows(document, source)
    else:
        rows = [] if has_more else _pandas_rows(document, source)
        if isinstance(document, dict) and "user_data" not in document and not rows:
            return site_lines(text, left_out) if left_out else ObjectsTable(text, lambda: _lines(text))
        if has_more:
            raise DataError(
                f"{text.path} goes on after its first JSON document; write one array, or one object on each line"
            )
    if isinstance(document, dict) and "user_data" in document:
        return LeafTable(text, document)
    rows = document if isinstance(document, list) else rows or [document]
    if left_out:
        return SiteObjectsTable(text, lambda: enumerate(rows, 1), left_out)
    table = ObjectsTable(text, lambda: enumerate(rows, 1))
    match document:
        case {"schema": {"primaryKey": list(keys)}}:  # pandas's index.
            table.indices = {column for column, name in enumerate(table.names) if name in keys}
    return table


def _pandas_rows(document: Any, source: Source) -> list[Any]:
    """An object for each row, if DataFrame.to_json wrote it with the orient "split", "table", "columns" or "index"."""
    match document:
        case {"columns": list(names), "data": list(rows)} if document.keys() <= {"columns", "index", "data"}:
            names = list(map(str, names))
            if len(set(names)) == len(names) and all(
                isinstance(r, list) and len(r) == len(names) for r in rows
            ):
                return [dict(zip(names, row, strict=True)) for row in rows]
        case {"schema": {"fields": _}, "data": list(rows)}:
            return rows
        case dict() if document and all(isinstance(each, dict) for each in document.values()):
            labels = list(dict.fromkeys(label for each in document.values() for label in each))
            # Only a name that is known tells the columns from the index, which may hold people's names.
            is_outer, is_inner = (
                any(map(Names(keys, "").matches, source.expected)) for keys in (list(document), labels)
            )
            if is_inner and not is_outer:
                return list(document.values())
            if is_outer and not is_inner:
                return [{name: column.get(label) for name, column in document.items()} for label in labels]
    return []


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {quoted(key)} twice")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _decode(text: TextFile, content: str, line: int | None = None) -> Any:
    try:
        return _DECODER.decode(content)
    except json.JSONDecodeError as problem:
        raise DataError(
            f"{text.path}: line {line or problem.lineno}, character {problem.colno} is not valid JSON "
            f"({problem.msg}); write one whole object on each line, with no comments"
        ) from None
    except (ValueError, RecursionError) as problem:
        raise DataError(f"{text.path}{f': line {line}' if line else ''} cannot be read: {problem}") from None


def _lines(text: TextFile, left_out: LeftOut | None = None) -> Numbered:
    for number, line in enumerate(text.lines(left_out), 1):
        if content := line.lstrip("\ufeff").rstrip():  # Joined files repeat the byte-order mark.
            try:
                yield number, _decode(text, content, number)
            except DataError as problem:
                refuse_row(str(problem), left_out)


def _objects(text: TextFile, values: Numbered, left_out: LeftOut | None = None) -> Numbered:
    for number, row in values:
        if isinstance(row, dict):
            yield number, row
        else:
            way_out = 'write each example as {"x": [1, 2], "y": 0}'
            refuse_row(f"{text.path}: row {number} is not an object; {way_out}", left_out)


class ObjectsTable(Table):
    """An object for each example. In JSON Lines, a row's number is its line's."""

    text: TextFile

    def __init__(self, text: TextFile, values: Callable[[], Numbered]) -> None:
        self.path, self.text, self._values = text.path, text, values
        keys: dict[str, bool] = {}
        for _, row in itertools.islice(self._rows(), _NAMING_ROWS):
            keys |= {key: keys.get(key) or isinstance(value, list) for key, value in row.items()}
        if not keys:
            raise DataError(f"{self.path} has no examples; write an object for each")
        self._name_columns(keys)

    def _name_columns(self, keys: dict[str, bool]) -> None:
        self.names = list(keys)
        self.lists = {column for column, is_list in enumerate(keys.values()) if is_list}

    def chunks(self, columns: Sequence[int], size: int) -> Iterator[Chunk]:
        rows = self._rows()
        while chunk := list(itertools.islice(rows, min(size, _CHUNK_ROWS))):
            numbers, objects = zip(*chunk, strict=True)
            yield Chunk(numbers, {i: [each.get(self.names[i]) for each in objects] for i in columns})

    def _rows(self) -> Numbered:
        return _objects(self.text, self._values())


class SiteObjectsTable(Table):
    """Each object's own keys are its columns, so that an odd key changes nothing for the others."""

    text: TextFile

    def __init__(self, text: TextFile, values: Callable[[], Numbered], left_out: LeftOut) -> None:
        self.path, self.text, self._values, self._left_out = text.path, text, values, left_out

    def parts(self, optional: Sequence[str] = ()) -> Iterator[Table]:
        def columns(numbered: tuple[int, Any]) -> list[tuple[str, bool]]:
            return [(key, value is None or isinstance(value, list)) for key, value in numbered[1].items()]

        for keys, run in itertools.groupby(_objects(self.text, self._values(), self._left_out), columns):
            header = Names([key for key, _ in keys], self.noun)
            absent = [(name, True) for name in optional if not header.matches(name)]
            while rows := list(itertools.islice(run, _CHUNK_ROWS)):
                yield _Run(self.text, dict(keys + absent), rows)


class _Run(ObjectsTable):
    def __init__(self, text: TextFile, keys: dict[str, bool], rows: list[tuple[int, Any]]) -> None:
        self.path, self.text, self._values = text.path, text, lambda: iter(rows)
        self._name_columns(keys)
        self.row_numbers = [number for number, _ in rows]


def site_lines(text: TextFile, left_out: LeftOut) -> Table:
    return SiteObjectsTable(text, lambda: _lines(text, left_out), left_out)


class LeafTable(Table):
    """{"users": [id], "num_samples": [count], "user_data": {id: {"x": [...], "y": [...]}}}"""

    noun = "array"
    of_arrays = groups_clients = True

    def __init__(self, text: TextFile, document: dict[str, Any]) -> None:
        self.path, self.text, self._users = text.path, text, document["user_data"]
        users = self._users
        if not (users and isinstance(users, dict) and all(isinstance(each, dict) for each in users.values())):
            raise DataError(
                f'{self.path}: in LEAF\'s JSON, "user_data" holds {{"x": ..., "y": ...}} for each user'
            )
        self.names = list(next(iter(users.values())))
        self.lists = range(len(self.names))
        listed, counts = document.get("users", list(users)), document.get("num_samples")
        if not isinstance(listed, list) or sorted(map(str, listed)) != sorted(users):
            raise DataError(
                f'{self.path}: "users" and "user_data" name different users; write the file again'
            )
        self._counts = dict(zip(map(str, listed), counts, strict=False)) if isinstance(counts, list) else {}

    def chunks(self, columns: Sequence[int], size: int) -> Iterator[Chunk]:
        for user, arrays in self._users.items():
            place = f"{self.path}: client {quoted(user)}"
            cells = {column: arrays.get(self.names[column]) for column in columns}
            for column, values in cells.items():
                if not isinstance(values, list):
                    raise DataError(f"{place} has no list {quoted(self.names[column])}")
            total = require_equal_lengths({self.names[i]: len(each) for i, each in cells.items()}, place)
            if self._counts.get(user, total) != total:
                raise DataError(f'{place} has {total} examples, but "num_samples" gives another number')
            yield from sliced(cells, total, size, user)
