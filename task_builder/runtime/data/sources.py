"""Reads a path: one file, or a folder of them."""

import dataclasses
import itertools
import os
import pathlib
import stat
from collections.abc import Callable, Iterable, Iterator

from ..data_settings import DataSettings, locate
from ..schema import ExampleSchema
from . import data_warnings, files
from .clients import Clients, Findings
from .columns import USUAL_CLIENT_NAME, Names, Wanted, find_columns
from .errors import DataError, LeftOut, quoted, reading
from .examples import chunk_rows
from .folder import FolderClients, record_files, table_files, table_source
from .formats import KINDS, open_table
from .records import checked_records, values_of
from .rows import Batch, RowReader
from .split import Split
from .spool import SpooledClients
from .table import Source

_NO_SETTINGS = DataSettings()


def open_clients(
    path: str | os.PathLike[str],
    schema: ExampleSchema,
    *,
    client_column: str = USUAL_CLIENT_NAME,
    split: Split | None = None,
    settings: DataSettings = _NO_SETTINGS,
    encoding: str | None = None,
) -> Clients:
    """Opens a file or a folder of any kind in docs/data.md. A split deals all examples anew.

    `client_column` replaces that of the settings, unless it is left as it is.
    """
    flag = "" if client_column == USUAL_CLIENT_NAME else client_column
    source = Source(*locate(path), encoding)
    reader = _Reader(Wanted(schema, settings, needs_clients=split is None, client_flag=flag), Findings())
    if not os.path.isdir(source.path):
        batches = reader.whole_file(source)
    elif names := record_files(source.path):
        folder = FolderClients(source.path, names, schema)
        if split is None:
            return folder
        batches = reader.records(each for i in range(len(folder.ids)) for each in folder.examples(i))
    else:
        batches = reader.tables(source)
    clients = SpooledClients(batches, str(source.path), schema, split, reader.findings)
    for kind, caution in () if split else data_warnings.about_ids(clients.ids):
        reader.findings.warn(kind, f"{source.path}: {caution}")
    _doubt_raw_columns(source.path, reader.findings)
    return clients


def read_examples(
    path: str | os.PathLike[str],
    schema: ExampleSchema,
    *,
    settings: DataSettings = _NO_SETTINGS,
    encoding: str | None = None,
    warn: Callable[[str], None] = lambda message: None,
    at_site: bool = False,
    left_out: LeftOut | None = None,
) -> list[bytes]:
    """Reads all of one file, whatever its clients. What `warn` is told may quote the data.

    With `at_site`, columns are taken only by name, and neither the encoding nor row names are guessed: a guess
    would let one row decide what the others hold. A row that cannot be used is left out, and only `warn` hears
    of it, or else `left_out`. So there may be no examples.
    """
    source = Source(*locate(path), encoding)
    if at_site:
        source = dataclasses.replace(source, encoding=encoding or "utf-8", left_out=left_out or LeftOut())
    reader = _Reader(Wanted(schema, settings, needs_clients=False, by_name=at_site), Findings())
    examples = [each for batch in reader.whole_file(source) for each in batch.examples]
    _doubt_raw_columns(source.path, reader.findings)
    for message in reader.findings.warnings.values():
        warn(message)
    if source.left_out and not left_out and (source.left_out.count or not examples):
        warn(source.left_out.summary(source.path, len(examples)))
    return examples


def _doubt_raw_columns(path: pathlib.Path, findings: Findings) -> None:
    for kind, caution in data_warnings.about_raw_columns(findings):
        findings.warn(kind, f"{path}: {caution}")


@dataclasses.dataclass(frozen=True)
class _Reader:
    wanted: Wanted
    findings: Findings

    def whole_file(self, source: Source) -> Iterator[Batch]:
        """At least one example, except at a site, where failing would tell one usable row from none."""
        path = source.path
        with reading(path):
            require_a_file(path)
            if not files.starts_a_record(files.first_bytes(path)):
                batches = self._batches(source, self.wanted)
            elif self.wanted.needs_clients:
                raise DataError(
                    f"{path} is one TFRecord file; give a folder with one for each client, "
                    "or have this one split into clients"
                )
            else:
                batches = self.records(checked_records(path, self.wanted.schema, source.left_out))
            if first := next(batches, None):
                yield first
            elif not source.left_out:
                raise DataError(f"{path} has a header but no examples; add a row for each")
            yield from batches

    def records(self, records: Iterable[bytes]) -> Iterator[Batch]:
        records, schema = iter(records), self.wanted.schema
        while examples := list(itertools.islice(records, chunk_rows(schema))):
            if schema.label:
                self.findings.labels.add(values_of(examples, schema.label))
            yield Batch(examples)

    def tables(self, folder: Source) -> Iterator[Batch]:
        """A table that names no clients is one client, named after the file."""
        insists = self.wanted.needs_clients and bool(self.wanted.client_flag)
        wanted, empty = dataclasses.replace(self.wanted, needs_clients=insists), []
        tables = table_files(folder.path, self.findings)
        is_partitioned = any(path.parent != folder.path for path in tables.values())
        by_naming: dict[bool, pathlib.Path] = {}  # The first file that names its clients, and that does not.
        for client, path in tables.items():
            source = table_source(folder, path)
            with reading(path):
                require_a_file(path)
                batch = None
                # A partition's files are cut by size, and are no clients.
                own = (
                    dataclasses.replace(wanted, needs_clients=self.wanted.needs_clients)
                    if source.partition
                    else wanted
                )
                for batch in self._batches(source, own):
                    by_naming.setdefault(bool(batch.clients), path)
                    yield Batch(batch.examples, batch.clients or [client] * len(batch.examples))
            if batch is None:
                empty.append(path)
            if len(by_naming) > 1 and (wanted.settings.client_column or is_partitioned):
                raise DataError(
                    f"{by_naming[False]} has no column {quoted(wanted.client_column)}, which {by_naming[True].name} "
                    "has, so its rows have no client; add that column"
                )
            if self.findings.by_position:  # The other files may have the same columns in another order.
                settings = dataclasses.replace(wanted.settings, input_columns=tuple(self.findings.inputs))
                wanted = dataclasses.replace(wanted, settings=settings)
        if len(empty) == len(tables):
            raise DataError(f"{folder.path} has tables but no examples; add a row for each")
        if empty:
            self.findings.warn("empty", f"{empty[0]} has no examples, so it is no client; check the file")

    def _batches(self, source: Source, wanted: Wanted) -> Iterator[Batch]:
        source = dataclasses.replace(
            source,
            expected=wanted.names,
            check_header=lambda names: find_columns(Names(names, "column"), wanted),
        )
        read_clients, left_out = self.wanted.needs_clients, source.left_out
        optional = [*wanted.settings.fill_missing, *(column.name for column in wanted.settings.columns)]
        optional += [wanted.schema.person.name] if wanted.schema.person else []
        for table in open_table(source).parts(optional):
            try:
                reader = RowReader(table, wanted, self.findings, read_clients=read_clients, left_out=left_out)
            except DataError as problem:
                if not (left_out and (rows := table.row_numbers)):
                    raise
                left_out.add(f"{problem} (from row {rows[0]} to row {rows[-1]})", len(rows))
            else:
                yield from reader.batches()


def require_a_file(path: pathlib.Path) -> None:
    if not stat.S_ISREG(path.stat().st_mode):
        raise DataError(f"{path} is a folder, a pipe or a device; give one file: {KINDS}")
