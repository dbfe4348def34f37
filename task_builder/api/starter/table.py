"""Reads the table that `init` is given, and finds the columns that its flags name."""

import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Sequence

from task_builder.runtime.data import DataError, cells
from task_builder.runtime.data.cells import is_missing
from task_builder.runtime.data.clients import Findings
from task_builder.runtime.data.columns import USUAL_CLIENT_NAME, USUAL_LABEL_NAMES
from task_builder.runtime.data.errors import reading
from task_builder.runtime.data.folder import table_files, table_source
from task_builder.runtime.data.formats import open_table
from task_builder.runtime.data.numerals import is_number
from task_builder.runtime.data.rows import names_of
from task_builder.runtime.data.survey import Column, Survey, survey
from task_builder.runtime.data.table import Source
from task_builder.runtime.data_settings import locate
from task_builder.runtime.raw_columns import canonical
from task_builder.runtime.schema import Feature
from task_builder.support.diagnostics import InputError

LABEL_NAMES = (*USUAL_LABEL_NAMES, "class", "outcome")
CLIENT_NAMES = [
    f"{owner}{ending}"
    for owner in (USUAL_CLIENT_NAME, "user", "device", "site", "hospital", "patient", "subject", "writer")
    for ending in ("", "_id")
]
SITE_NAMES = [
    f"{owner}{ending}"
    for owner in (USUAL_CLIENT_NAME, "site", "hospital", "clinic", "centre", "center", "institution")
    for ending in ("", "_id", "_name")
]


@dataclasses.dataclass(frozen=True)
class DataRequest:
    path: str | os.PathLike[str]
    label_column: str = ""
    client_column: str = ""
    encoding: str | None = None
    is_public: bool = False
    ignore_columns: Sequence[str] = ()
    class_names: Sequence[str] = ()  # For a starter model.
    is_for_sites: bool = False
    person_column: str = ""
    is_person_guessed: bool = False
    outcome_share: float | None = None  # As the user states it.


def surveyed(
    request: DataRequest, features: Sequence[Feature], labels: Sequence[Feature] = ()
) -> Survey | None:
    """None for TFRecord files. `features` are the model's, if there is one."""
    stated = [name for name in (request.label_column, request.client_column, request.person_column) if name]
    try:
        table = survey(
            request.path, request.encoding, [*stated, *(each.name for each in labels), *LABEL_NAMES]
        )
    except DataError as problem:
        raise InputError.of(str(problem)) from None
    known = [*(feature.name for feature in features), *LABEL_NAMES]
    if table and not (request.is_public or _has_header(table, stated, known)):
        message = "what was read as the columns' names may be a row of data, which must not get into the spec"
        help = "add a header; if there is one, name a column with --label_column or --client_column"
        raise InputError.of(message, help, at=request.path)
    for name in request.ignore_columns:
        if table and not table.header.matches(name):
            raise InputError.of(table.header.lacks(name), "correct --ignore_columns", at=request.path)
    return table


def _has_header(table: Survey, stated: Sequence[str], known: Sequence[str]) -> bool:
    """Whether something shows that the names are no row of data. `stated` are those that the user gave."""
    header, names = table.header, [column.name.strip() for column in table.columns]
    if header.lists or header.of_arrays:
        return True
    pairs = list(zip(names, table.columns, strict=True))
    if any(name in (column.distinct or ()) and not is_number(name) for name, column in pairs):
        return False
    if any(map(header.matches, stated)):
        return True
    # Numbers are names only where they count the columns.
    numbers = [name for name in names if is_number(name)]
    if numbers and not (
        len(numbers) > 1 and any(numbers == [str(first + i) for i in range(len(numbers))] for first in (0, 1))
    ):
        return False
    words_over_numbers = [
        name for name, column in pairs if column.is_numeric and name[:1].isalpha() and not is_missing(name)
    ]
    return len(words_over_numbers) > 1 or numbers == names or any(map(header.matches, known))


def stated_column(table: Survey, request: DataRequest, flag: str) -> int:
    try:
        return table.header.require(getattr(request, flag), f"correct --{flag}")
    except DataError as problem:
        raise InputError.of(f"{request.path}: {problem}") from None


def columns_named(table: Survey, names: Iterable[str]) -> list[int]:
    """In the order of the names."""
    return [i for name in names for i in table.header.matches(name)]


def usual_clients(table: Survey, request: DataRequest) -> Sequence[str]:
    """Where each file is a client, a column of patients or users lies within the clients."""
    if table.has_own_clients:
        return [USUAL_CLIENT_NAME]
    return SITE_NAMES if request.is_for_sites else CLIENT_NAMES


def person_index(table: Survey, request: DataRequest) -> int | None:
    return stated_column(table, request, "person_column") if request.person_column else None


def client_source(table: Survey, request: DataRequest, client: int | None) -> str | None:
    """For DataLines.client_column."""
    if client is not None:
        return table.columns[client].name
    return "" if os.path.isdir(request.path) else None


def outcome_share(request: DataRequest, label: Column, classes: Sequence[str]) -> float | None:
    """That of the second of two classes, if it is stated or may be taken from the table."""
    if request.outcome_share or not (request.is_public and request.is_for_sites and len(classes) == 2):
        return request.outcome_share
    labels = [canonical(text) for _, text in rows_of(request.path, request.encoding, [label.name]) if text]
    share = labels.count(canonical(classes[1])) / max(len(labels), 1)
    # Two digits of the rarer class's.
    return round(share, 1 - math.floor(math.log10(min(share, 1 - share)))) if 0 < share < 1 else None


def rows_of(
    path: str | os.PathLike[str], encoding: str | None, names: Sequence[str]
) -> Iterator[tuple[str, ...]]:
    """Each row's client if each file is one, and then its text in these columns. What it lacks is empty."""
    source = Source(*locate(path), encoding, names)
    try:
        files = table_files(source.path, Findings()) if os.path.isdir(source.path) else {"": source.path}
        for client, file in files.items():
            with reading(file):
                table = open_table(table_source(source, file))
                columns = [names_of(table).require(name, "every file needs it") for name in names]
                for chunk in table.chunks(sorted(set(columns)), 1000):
                    for row in zip(*(cells.as_list(chunk.cells[i]) for i in columns), strict=True):
                        yield client, *map(_text, row)
    except DataError as problem:
        raise InputError.of(str(problem)) from None


def _text(cell: object) -> str:
    if cells.is_missing(cell):
        return ""
    return (cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)).strip()
