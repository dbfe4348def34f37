"""A folder with a TFRecord file, or a table, for each client."""

import dataclasses
import functools
import gzip
import hashlib
import os
import pathlib
import re
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence

from ..schema import ExampleSchema
from . import files, records
from .clients import Findings
from .errors import DataError, listed, reading
from .formats import KINDS, TABLE_SUFFIX
from .table import Source

_RECORD_SUFFIX = re.compile(r"\.(tfrecords?|tfrec|tfr|records?)(\.gz)?$", re.IGNORECASE)
USUAL_STRAY = re.compile(r"readme|licen[cs]e|notice|makefile|_success|icon\r", re.IGNORECASE)
_LEFT_BY_PROGRAMS = re.compile(r"~\$|thumbs\.db$|desktop\.ini$|__MACOSX$|_(common_)?metadata$", re.IGNORECASE)


class FolderClients:
    """Checks a client's records the first time that they are read."""

    def __init__(self, folder: pathlib.Path, names: Mapping[str, str], schema: ExampleSchema) -> None:
        self._folder, self._schema = folder, schema
        self.findings = Findings()
        self.ids: Sequence[str] = sorted(names)
        self._names = [names[client] for client in self.ids]
        self._counts: dict[int, int] = {}
        digest = hashlib.sha256()
        for name in self._names:
            with reading(folder / name):
                status = (folder / name).stat()
            digest.update(ascii((name, status.st_size, status.st_mtime_ns)).encode())
        self.fingerprint = digest.hexdigest()
        self.count(0)  # Data made for another model is better refused now than in the first round.

    def count(self, index: int) -> int:
        return self._counts[index] if index in self._counts else len(self.examples(index))

    def examples(self, index: int) -> list[bytes]:
        path = self._folder / self._names[index]
        if index not in self._counts:
            examples = list(records.checked_records(path, self._schema))
            self._counts[index] = len(examples)
            return examples
        examples = list(records.raw_records(path))
        if len(examples) != self._counts[index]:
            raise DataError(f"{path} changed while it was in use; start again")
        return examples

    def close(self) -> None:
        pass


def record_files(folder: pathlib.Path) -> dict[str, str]:
    """File names by client id. A file that is named like a client's is never passed over in silence."""
    with reading(folder):
        visible = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    found: list[str] = []
    others: list[str] = []
    for name in visible:
        if not os.path.isdir(folder / name):
            (found if _holds_records(folder / name) else others).append(name)
    suffixes = {os.path.splitext(name)[1] for name in found}
    for name in others:
        alike = os.path.splitext(name)[1] in suffixes and not USUAL_STRAY.match(name)
        if alike or _RECORD_SUFFIX.search(name):
            path = folder / name
            with reading(path):
                if path.is_fifo() or files.first_bytes(path):
                    raise DataError(
                        f"{path} is damaged, or is no TFRecord file; write it again or move it away"
                    )
            found.append(name)  # A client with no examples.
    names: dict[str, str] = {}
    for name in found:
        first = names.setdefault(_RECORD_SUFFIX.sub("", name), name)
        if first != name:
            raise DataError(f"{folder}: {listed([first, name])} are the same client; remove or rename one")
    return names


def _holds_records(path: pathlib.Path) -> bool:
    """An archive that lies beside them is not opened."""
    with reading(path):
        if not path.is_file():
            return False
        with gzip.GzipFile(path) if files.is_gzip(path) else path.open("rb") as file:
            return files.starts_a_record(file.read(files.FIRST_BYTES))


def table_files(folder: pathlib.Path, findings: Findings) -> dict[str, pathlib.Path]:
    """The tables, by their names without the ending. Whatever else might hold data draws a warning."""
    with reading(folder):
        visible = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    tables: dict[str, pathlib.Path] = {}
    passed_over = []
    for name in visible:
        if "=" in name and os.path.isdir(folder / name):
            for path in _partition_files(folder / name):
                tables[os.fsencode(path.relative_to(folder)).decode(errors="backslashreplace")] = path
            continue
        is_table = TABLE_SUFFIX.search(name) and not os.path.isdir(folder / name)
        if _LEFT_BY_PROGRAMS.match(name) or (
            USUAL_STRAY.match(name) and (name.endswith(".txt") or not is_table)
        ):
            continue
        if not is_table:
            passed_over.append(name)
            continue
        client = os.fsencode(TABLE_SUFFIX.sub("", name)).decode(errors="backslashreplace")
        if (first := tables.setdefault(client, folder / name).name) != name:
            raise DataError(f"{folder}: {listed([first, name])} are the same client; remove or rename one")
    if not tables:
        raise DataError(
            f"{folder} has no TFRecord file and no table (its entries: {listed(visible)}); give the folder that "
            f"has one for each client, or the path of one file: {KINDS}"
        )
    if passed_over:
        findings.warn(
            "passed over",
            f"{folder}: {listed(passed_over)} are not read; save any client's data among them as CSV",
        )
    return tables


def _partition_files(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """Hive's convention passes over names that start with _ or a point."""
    with reading(folder):
        for path in sorted(each for each in folder.iterdir() if not each.name.startswith(("_", "."))):
            if "=" in path.name and path.is_dir():
                yield from _partition_files(path)
            elif path.is_file() and files.first_bytes(path).startswith(b"PAR1"):
                yield path
            else:
                raise DataError(
                    f"{path} is in a partition, and is no Parquet file; convert it or move it away"
                )


def table_source(folder: Source, path: pathlib.Path) -> Source:
    """For one of `table_files`."""
    unquote = functools.partial(urllib.parse.unquote, errors="backslashreplace")
    pairs = (map(unquote, part.split("=", 1)) for part in path.relative_to(folder.path).parts[:-1])
    partition = {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in pairs}
    return dataclasses.replace(folder, path=path, partition=partition)
