"""Chooses the reader for a path."""

import os
import pathlib
import stat
from collections.abc import Iterator

from ..schema import ExampleSchema
from . import files
from .clients import Clients
from .columns import ClientColumn
from .csv_rows import csv_rows
from .errors import DataError, reading
from .folder import FolderClients
from .npz import npz_rows
from .records import checked_records
from .split import Split
from .spool import SpooledClients

_USUAL_CLIENT_COLUMN = "client"


def open_clients(
    path: str | os.PathLike[str],
    schema: ExampleSchema,
    *,
    client_column: str = _USUAL_CLIENT_COLUMN,
    split: Split | None = None,
) -> Clients:
    """Opens a folder of TFRecord files, or a CSV or .npz file. A split deals all examples anew."""
    path = pathlib.Path(path)
    if os.path.isdir(path):
        folder = FolderClients(path, schema)
        if split is None:
            return folder
        rows: Iterator[tuple[str, bytes]] = (
            ("", example) for index in range(len(folder.ids)) for example in folder.examples(index)
        )
    else:
        rows = _file_rows(path, schema, ClientColumn(client_column, required=split is None))
    return SpooledClients(rows, str(path), schema.label, split)


def read_examples(path: str | os.PathLike[str], schema: ExampleSchema) -> list[bytes]:
    """Reads all of one TFRecord, CSV or .npz file."""
    rows = _file_rows(pathlib.Path(path), schema, ClientColumn(_USUAL_CLIENT_COLUMN, required=False))
    return [example for _, example in rows]


def _file_rows(
    path: pathlib.Path, schema: ExampleSchema, client: ClientColumn
) -> Iterator[tuple[str, bytes]]:
    """At least one pair of a client id and an example. The id is empty unless the column is required."""
    with reading(path):
        if not stat.S_ISREG(path.stat().st_mode):
            raise DataError(f"{path} is a folder, a pipe or a device; give a TFRecord, CSV or .npz file")
        start = files.first_bytes(path)
        rows: Iterator[tuple[str, bytes]]
        if files.starts_a_record(start):
            if client.required:
                raise DataError(
                    f"{path} is one TFRecord file; give a folder with one for each client, "
                    "or have this one split into clients"
                )
            rows = (("", example) for example in checked_records(path, schema))
        elif start.startswith(b"PK\x03\x04"):
            rows = npz_rows(path, schema, client)
        else:
            rows = csv_rows(path, schema, client)
        first = next(rows, None)
        if first is None:
            raise DataError(f"{path} has a header but no examples; add a row for each")
        yield first
        yield from rows
