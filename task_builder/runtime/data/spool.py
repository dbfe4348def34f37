"""Holds the clients of one file on disk, so that memory does not grow with their number."""

import contextlib
import hashlib
import itertools
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..schema import Feature
from .errors import DataError
from .split import Split, classes_of, deal

_TABLES = """
    PRAGMA page_size = 16384;
    PRAGMA journal_mode = OFF;
    CREATE TABLE examples (id INTEGER PRIMARY KEY, data BLOB);
    CREATE TABLE members (client TEXT, position INTEGER, example INTEGER, PRIMARY KEY (client, position))
        WITHOUT ROWID;
"""
_BATCH = 100


class SpooledClients:
    """`rows` are pairs of a client id and an example. With a split, the ids are not used."""

    def __init__(
        self, rows: Iterable[tuple[str, bytes]], place: str, label: Feature, split: Split | None
    ) -> None:
        # With no name, SQLite makes a temporary file that goes away even if the process is killed.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._lock = threading.Lock()
        self._digest = hashlib.sha256(repr(split).encode())
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            try:
                self._database.executescript(_TABLES)
                total = self._store(iter(rows), keep_clients=split is None)
                if split:
                    self._deal(split, total, label, place)
                self._database.commit()
            except sqlite3.OperationalError as problem:
                raise DataError(
                    f"cannot make a temporary copy of {place}: {problem}; set TMPDIR to a folder with room"
                ) from problem
            on_failure.pop_all()
        counts = self._database.execute(
            "SELECT client, COUNT(*) FROM members GROUP BY client ORDER BY client"
        )
        self._counts: dict[str, int] = dict(counts)
        self.ids: Sequence[str] = list(self._counts)
        self.fingerprint = self._digest.hexdigest()

    def count(self, index: int) -> int:
        return self._counts[self.ids[index]]

    def examples(self, index: int) -> list[bytes]:
        query = "SELECT data FROM members JOIN examples ON id = example WHERE client = ? ORDER BY position"
        with self._lock:
            return [data for (data,) in self._database.execute(query, [self.ids[index]])]

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _store(self, rows: Iterator[tuple[str, bytes]], keep_clients: bool) -> int:
        total = 0
        while batch := list(enumerate(itertools.islice(rows, _BATCH), total)):
            self._database.executemany(
                "INSERT INTO examples VALUES (?, ?)", [(i, row[1]) for i, row in batch]
            )
            if keep_clients:
                self._add_members((client, i, i) for i, (client, _) in batch)
            for _, (client, example) in batch:
                self._digest.update(f"{client!a}{len(example)}:".encode() + example)
            total += len(batch)
        return total

    def _deal(self, split: Split, total: int, label: Feature, place: str) -> None:
        if total < split.clients:
            raise DataError(
                f"{place} has {total} examples, too few for {split.clients} clients; ask for fewer"
            )
        if split.label_skew is None:
            classes = np.zeros(total, np.int16)
        else:
            stored = self._database.execute("SELECT data FROM examples ORDER BY id")
            classes = classes_of((data for (data,) in stored), label, place)
        digits = len(str(split.clients - 1))
        for client, examples in enumerate(deal(split, classes)):
            self._add_members(
                (f"{client:0{digits}}", i, example) for i, example in enumerate(examples.tolist())
            )

    def _add_members(self, members: Iterable[tuple[str, int, int]]) -> None:
        self._database.executemany("INSERT INTO members VALUES (?, ?, ?)", members)
