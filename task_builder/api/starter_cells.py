"""Reads whole columns of a table, for what a survey does not keep: which values share a row, and how often."""

import os
from collections.abc import Iterator, Sequence

from task_builder.runtime.data import DataError, cells
from task_builder.runtime.data.clients import Findings
from task_builder.runtime.data.errors import reading
from task_builder.runtime.data.folder import table_files, table_source
from task_builder.runtime.data.formats import open_table
from task_builder.runtime.data.rows import names_of
from task_builder.runtime.data.table import Source
from task_builder.runtime.data_settings import locate
from task_builder.support.diagnostics import InputError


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
