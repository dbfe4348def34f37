"""A task's ledger on disk: an SQLite file, and the JSON of earlier releases. It needs no TensorFlow."""

import contextlib
import dataclasses
import json
import pathlib
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..files import staged, write_private
from ..round.participation import Attendance
from ..stored import require_readable
from . import layout
from .errors import JobError, reading_ledger
from .population import Entry, Population, read_population

# Formats 1 and 2 are all in ledger.json. That file now holds only the version, which stops their jobs.
# Format 1 has no format_version, noise or evaluations, and its folder is named for the graphs' bytes.
FORMAT_VERSION = 3
NO_WAY_BACK = "restore it; starting from anywhere else would spend privacy that is not accounted for"
_TABLES = """
CREATE TABLE summary (fields TEXT NOT NULL);
CREATE TABLE training (name TEXT PRIMARY KEY, joined INTEGER NOT NULL, last_round INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE evaluation (name TEXT PRIMARY KEY, joined INTEGER NOT NULL) WITHOUT ROWID;
"""
_BUSY_SECONDS = 60  # `status` reads while a job writes.


@dataclasses.dataclass(frozen=True)
class Summary:
    """All of a ledger but its participants."""

    noise: dict[str, Any]
    rounds_done: int = 0
    checkpoint_sha256: str = ""
    has_evaluated: bool = False
    # The privacy record of each build that has run a round. None if an earlier release began the task: what its
    # job released is not known, so the checkpoints get no origin.
    builds: list[dict[str, Any]] | None = None
    # The last line of metrics.jsonl, which a crash may have kept from it.
    latest: dict[str, Any] | None = None
    entry: Entry | None = None  # What the task has spent. None before it has, and in formats 1 and 2.
    last_round_at: float | None = None
    is_stopped: bool = False  # For good, before its end.
    format_version: int = FORMAT_VERSION


def read_summary(folder: pathlib.Path) -> Summary | None:
    """None if the task has recorded nothing. A job may be writing."""
    if earlier := _read_json(folder / layout.LEDGER):
        return earlier.summary
    if not ((folder / layout.LEDGER).exists() or (folder / layout.DATABASE).exists()):
        return None
    with contextlib.closing(LedgerFile(folder)) as file:
        summary = file.summary()
    return summary if summary.rounds_done or summary.latest or summary.is_stopped else None


def read_account(population_folder: pathlib.Path) -> Population:
    """A ledger of an earlier release does not say what its task spent, and is left out."""
    summaries = map(read_summary, layout.task_folders(population_folder))
    return read_population(population_folder, [each.entry for each in summaries if each and each.entry])


def make_current(folder: pathlib.Path, summary: Summary) -> None:
    """Starts a ledger, or moves an earlier format's participants into one. A kill leaves the old ledger or the new."""
    earlier, path = _read_json(folder / layout.LEDGER), folder / layout.DATABASE
    path.with_name(f"{path.name}-journal").unlink(missing_ok=True)  # SQLite would play it into the new file.
    with _explained(path), staged(path) as new:
        new.touch(0o600)
        with contextlib.closing(sqlite3.connect(new)) as database:
            database.executescript(_TABLES)
            database.execute("INSERT INTO summary VALUES (?)", [_text(summary)])
            database.executemany("INSERT INTO training VALUES (?, ?, ?)", earlier.training if earlier else ())
            database.executemany(
                "INSERT INTO evaluation VALUES (?, ?)", earlier.evaluation if earlier else ()
            )
            database.commit()
    write_private(folder / layout.LEDGER, json.dumps({"format_version": FORMAT_VERSION}).encode())


class LedgerFile:
    """Threads may take turns with it."""

    def __init__(self, folder: pathlib.Path) -> None:
        self._path = folder / layout.DATABASE
        if not self._path.exists():
            raise JobError(f"{self._path} is missing; {NO_WAY_BACK}")
        with _explained(self._path):
            # Even a reader must be able to write, to undo a commit that a kill cut short.
            address = f"{self._path.absolute().as_uri()}?mode=rw"
            self._database = sqlite3.connect(address, _BUSY_SECONDS, check_same_thread=False, uri=True)
            self._database.execute("PRAGMA synchronous = EXTRA")  # A commit lasts through a power cut.

    def close(self) -> None:
        self._database.close()

    def summary(self) -> Summary:
        with _explained(self._path):
            ((text,),) = self._database.execute("SELECT fields FROM summary")
            fields = json.loads(text)
            return Summary(**fields | {"entry": fields["entry"] and Entry.from_json(fields["entry"])})

    def attendance(self, names: Sequence[str]) -> Attendance:
        rows = self._rows("SELECT joined, last_round FROM training WHERE name = ?", names, (0, 0))
        return Attendance(*np.array(rows, int).reshape(-1, 2).T)

    def evaluations_joined(self, names: Sequence[str]) -> list[int]:
        return [
            joined for (joined,) in self._rows("SELECT joined FROM evaluation WHERE name = ?", names, (0,))
        ]

    def _rows(self, query: str, names: Sequence[str], absent: tuple[int, ...]) -> list[tuple[int, ...]]:
        with _explained(self._path):
            return [self._database.execute(query, [name]).fetchone() or absent for name in names]

    def commit(self, summary: Summary, *, trained: Sequence[str] = (), evaluated: Sequence[str] = ()) -> None:
        """All or nothing."""
        with _explained(self._path), self._database as database:
            database.execute("UPDATE summary SET fields = ?", [_text(summary)])
            database.executemany(
                "INSERT INTO training VALUES (?, 1, ?) "
                "ON CONFLICT (name) DO UPDATE SET joined = joined + 1, last_round = excluded.last_round",
                ((name, summary.rounds_done) for name in trained),
            )
            database.executemany(
                "INSERT INTO evaluation VALUES (?, 1) ON CONFLICT (name) DO UPDATE SET joined = joined + 1",
                ((name,) for name in evaluated),
            )

    def forget_training(self) -> None:
        """The file is written anew, since its free pages would still show who there was, or how many."""
        with _explained(self._path):
            self._database.executescript("DELETE FROM training; VACUUM;")


def _text(summary: Summary) -> str:
    return json.dumps(dataclasses.asdict(summary) | {"format_version": FORMAT_VERSION})


@contextlib.contextmanager
def _explained(path: pathlib.Path) -> Iterator[None]:
    try:
        with reading_ledger(path, NO_WAY_BACK):
            yield
    except sqlite3.OperationalError as cause:  # Such as a full disk.
        raise JobError(f"cannot use {path}: {cause}; if it is damaged, {NO_WAY_BACK}") from cause
    except sqlite3.DatabaseError as cause:
        raise JobError(f"{path} is damaged; {NO_WAY_BACK}") from cause


@dataclasses.dataclass(frozen=True)
class _Earlier:
    summary: Summary
    training: list[tuple[str, int, int]]
    evaluation: list[tuple[str, int]]


def _read_json(path: pathlib.Path) -> _Earlier | None:
    """None unless it has format 1 or 2."""
    if not path.exists():
        return None
    with _explained(path):
        fields = {"format_version": 1, "noise": {}, "evaluations": {}} | json.loads(path.read_bytes())
        if require_readable(fields["format_version"], FORMAT_VERSION) == FORMAT_VERSION:
            return None
        summary = Summary(
            noise=dict(fields["noise"]),
            rounds_done=int(fields["rounds_done"]),
            checkpoint_sha256=str(fields["checkpoint_sha256"]),
            has_evaluated=bool(fields["evaluations"]),
            builds=fields.get("builds"),
            latest=fields.get("latest"),
            format_version=fields["format_version"],
        )
        return _Earlier(
            summary,
            # These count rounds from 0.
            [
                (name, int(each["count"]), int(each["last_round"]) + 1)
                for name, each in fields["sites"].items()
            ],
            [(name, int(count)) for name, count in fields["evaluations"].items()],
        )
