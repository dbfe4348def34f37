"""Holds the clients of one file on disk, so that memory does not grow with their examples."""

import collections
import contextlib
import hashlib
import marshal
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..schema import Feature
from .clients import Findings
from .errors import DataError
from .rows import Batch
from .split import Split, classes_of, deal

# A part is a list of one client's examples. A row for each example would take most of the time of loading.
_TABLES = """
    PRAGMA page_size = 16384;
    PRAGMA journal_mode = OFF;
    CREATE TABLE parts (client TEXT, data BLOB);
    CREATE TABLE pooled (data BLOB);
"""
_HELD_BYTES = 12 << 20
_LARGE_EXAMPLE = 1024  # Its bytes cost more than a row does, so holding it would save nothing.
_BYTES_BESIDE_AN_EXAMPLE = 48  # Python's own.


class SpooledClients:
    """With a split, the batches' clients are not used."""

    def __init__(
        self,
        batches: Iterable[Batch],
        place: str,
        label: Feature | None,
        split: Split | None,
        findings: Findings,
    ) -> None:
        self.findings = findings
        # With no name, SQLite makes a temporary file that goes away even if the process is killed.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._lock = threading.Lock()
        self._digest = hashlib.sha256(repr(split).encode())
        self._counts: collections.Counter[str] = collections.Counter()
        self._is_split = split is not None
        self._held: dict[str, list[Any]] = collections.defaultdict(list)
        self._held_bytes = 0
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            try:
                self._database.executescript(_TABLES)
                if split:
                    self._deal(split, self._pool(batches), label, place)
                else:
                    for batch in batches:
                        self._fingerprint(batch.clients or (), batch.examples)
                        self._hold(batch.clients or (), batch.examples, batch.examples)
                self._flush()
                self._database.execute("CREATE INDEX by_client ON parts (client)")
                self._database.commit()
            except sqlite3.OperationalError as problem:
                raise DataError(
                    f"cannot make a temporary copy of {place}: {problem}; set TMPDIR to a folder with room"
                ) from problem
            on_failure.pop_all()
        self.ids: Sequence[str] = sorted(self._counts)
        self.fingerprint = self._digest.hexdigest()

    def count(self, index: int) -> int:
        return self._counts[self.ids[index]]

    def examples(self, index: int) -> list[bytes]:
        query = "SELECT data FROM parts WHERE client = ? ORDER BY rowid"
        with self._lock:
            parts = self._database.execute(query, [self.ids[index]])
            items = [item for (data,) in parts for item in marshal.loads(data)]
        return [example for _, example in sorted(items)] if self._is_split else items

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _fingerprint(self, clients: Sequence[str], examples: Sequence[bytes]) -> None:
        rows = zip(clients, map(len, examples), examples, strict=True)
        self._digest.update(b"".join(map(b"%a%d:%b".__mod__, rows)))

    def _hold(self, clients: Sequence[str], items: Iterable[Any], examples: Sequence[bytes]) -> None:
        """An item is an example or, in a split, an example after its position among its client's."""
        held = self._held
        for client, item in zip(clients, items, strict=True):
            held[client].append(item)
        size = sum(map(len, examples)) + _BYTES_BESIDE_AN_EXAMPLE * len(examples)
        self._held_bytes += size
        if self._held_bytes > _HELD_BYTES or size > _LARGE_EXAMPLE * len(examples):
            self._flush()

    def _flush(self) -> None:
        parts = ((client, marshal.dumps(items)) for client, items in self._held.items())
        self._database.executemany("INSERT INTO parts VALUES (?, ?)", parts)
        self._counts.update({client: len(items) for client, items in self._held.items()})
        self._held.clear()
        self._held_bytes = 0

    def _pool(self, batches: Iterable[Batch]) -> list[int]:
        """Stores the batches as they come, and returns their sizes."""
        sizes = []
        for batch in batches:
            self._fingerprint([""] * len(batch.examples), batch.examples)
            self._database.execute("INSERT INTO pooled VALUES (?)", [marshal.dumps(batch.examples)])
            sizes.append(len(batch.examples))
        return sizes

    def _pooled(self, batches: int, *, delete: bool = False) -> Iterator[list[bytes]]:
        for row in range(1, batches + 1):
            (data,) = self._database.execute("SELECT data FROM pooled WHERE rowid = ?", [row]).fetchone()
            if delete:  # The parts then reuse its room.
                self._database.execute("DELETE FROM pooled WHERE rowid = ?", [row])
            yield marshal.loads(data)

    def _deal(self, split: Split, sizes: Sequence[int], label: Feature | None, place: str) -> None:
        if (total := sum(sizes)) < split.clients:
            raise DataError(
                f"{place} has {total} examples, too few for {split.clients} clients; ask for fewer"
            )
        if split.label_skew is None:
            classes = np.zeros(total, np.int16)
        elif label is None:
            raise DataError(f"{place}: label skew needs a label, and this task has none; split without it")
        else:
            classes = classes_of((each for batch in self._pooled(len(sizes)) for each in batch), label, place)
        owners, positions = np.empty((2, total), np.uint32)
        for client, members in enumerate(deal(split, classes)):
            owners[members], positions[members] = client, np.arange(len(members))
        names = [f"{client:0{len(str(split.clients - 1))}}" for client in range(split.clients)]
        start = 0
        for examples in self._pooled(len(sizes), delete=True):
            rows = slice(start, start := start + len(examples))
            items = zip(positions[rows].tolist(), examples, strict=True)
            self._hold([names[owner] for owner in owners[rows].tolist()], items, examples)
