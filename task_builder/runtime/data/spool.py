"""Holds the clients of one file on disk, so that memory does not grow with their examples."""

import collections
import contextlib
import hashlib
import itertools
import marshal
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..schema import ExampleSchema, Feature
from .clients import Findings
from .errors import DataError
from .records import values_of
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


class SpooledClients:
    """With a split, the batches' clients are not used."""

    def __init__(
        self,
        batches: Iterable[Batch],
        place: str,
        schema: ExampleSchema,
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
        self._held: list[Any] = []  # pyarrow's tables.
        self._held_bytes = 0
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            try:
                self._database.executescript(_TABLES)
                if split:
                    self._deal(split, self._pool(batches), schema, place)
                else:
                    for batch in batches:
                        self._fingerprint(rows := _rows(batch.clients or (), batch.examples))
                        self._hold(rows)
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

    def _fingerprint(self, rows: Any) -> None:
        """Of each row's client, as ascii() quotes it, and its example's length, a colon and the example."""
        import pyarrow
        from pyarrow import compute

        clients = rows["client"].combine_chunks().dictionary_encode()
        quoted = pyarrow.array(map(ascii, _listed(clients.dictionary)), pyarrow.string()).take(
            clients.indices
        )
        lengths = compute.binary_length(examples := rows["example"].combine_chunks()).cast("string")
        parts = (
            each.cast("large_binary")
            for each in (quoted, lengths, pyarrow.scalar(":"), examples, pyarrow.scalar(""))
        )
        joined = compute.binary_join_element_wise(*parts)
        self._digest.update(joined.buffers()[2][: compute.sum(compute.binary_length(joined)).as_py()])

    def _hold(self, rows: Any) -> None:
        self._held.append(rows)
        self._held_bytes += rows.nbytes
        if self._held_bytes > _HELD_BYTES or rows.nbytes > _LARGE_EXAMPLE * len(rows):
            self._flush()

    def _flush(self) -> None:
        """An item of a part is an example or, in a split, an example after its position among its client's."""
        import pyarrow.compute

        if not self._held:
            return
        rows, self._held, self._held_bytes = pyarrow.concat_tables(self._held), [], 0
        clients = rows["client"].combine_chunks().dictionary_encode()
        order = pyarrow.compute.sort_indices(clients.indices)  # It is stable.
        items = _listed(rows["example"].take(order))
        if self._is_split:
            items = list(zip(_listed(rows["position"].take(order)), items, strict=True))
        counts = dict(zip(_listed(clients.dictionary), np.bincount(clients.indices).tolist(), strict=True))
        ends = zip(counts.items(), itertools.accumulate(counts.values()), strict=True)
        parts = ((client, marshal.dumps(items[end - count : end])) for (client, count), end in ends)
        self._database.executemany("INSERT INTO parts VALUES (?, ?)", parts)
        self._counts.update(counts)

    def _pool(self, batches: Iterable[Batch]) -> list[int]:
        """Stores the batches as they come, and returns their sizes."""
        sizes = []
        for batch in batches:
            self._fingerprint(_rows([""] * len(batch.examples), batch.examples))
            self._database.execute("INSERT INTO pooled VALUES (?)", [marshal.dumps(batch.examples)])
            sizes.append(len(batch.examples))
        return sizes

    def _pooled(self, batches: int, *, delete: bool = False) -> Iterator[list[bytes]]:
        for row in range(1, batches + 1):
            (data,) = self._database.execute("SELECT data FROM pooled WHERE rowid = ?", [row]).fetchone()
            if delete:  # The parts then reuse its room.
                self._database.execute("DELETE FROM pooled WHERE rowid = ?", [row])
            yield marshal.loads(data)

    def _people(self, batches: int, person: Feature) -> np.ndarray:
        """Each example's person, as a number."""
        numbers: dict[bytes, int] = {}
        names = (name for batch in self._pooled(batches) for name in values_of(batch, person).ravel())
        return np.fromiter((numbers.setdefault(name, len(numbers)) for name in names), np.uint32)

    def _deal(self, split: Split, sizes: Sequence[int], schema: ExampleSchema, place: str) -> None:
        """A person's rows stay together, and go by the class of the first."""
        people = self._people(len(sizes), schema.person) if schema.person else None
        firsts = None if people is None else np.unique(people, return_index=True)[1]
        if (total := sum(sizes) if firsts is None else len(firsts)) < split.clients:
            found = f"{total} {'people' if schema.person else 'examples'}"
            raise DataError(f"{place} has {found}, too few for {split.clients} clients; ask for fewer")
        if split.label_skew is None:
            classes = np.zeros(total, np.int16)
        elif schema.label is None:
            raise DataError(f"{place}: label skew needs a label, and this task has none; split without it")
        else:
            every = (each for batch in self._pooled(len(sizes)) for each in batch)
            classes = classes_of(every, schema.label, place)[slice(None) if firsts is None else firsts]
        owners, positions = np.empty((2, total), np.uint32)
        for client, members in enumerate(deal(split, classes)):
            owners[members], positions[members] = client, np.arange(len(members))
        if people is not None:
            owners, positions = owners[people], np.arange(len(people), dtype=np.uint32)
        names = [f"{client:0{len(str(split.clients - 1))}}" for client in range(split.clients)]
        start = 0
        for examples in self._pooled(len(sizes), delete=True):
            rows = slice(start, start := start + len(examples))
            clients = [names[owner] for owner in owners[rows].tolist()]
            self._hold(_rows(clients, examples, position=positions[rows]))


def _rows(clients: Sequence[str], examples: Sequence[bytes], **more: np.ndarray) -> Any:
    import pyarrow  # A site has no spool, and need not install it.

    named = pyarrow.array(clients, pyarrow.string())
    return pyarrow.table(
        {"client": named, "example": pyarrow.array(examples, pyarrow.large_binary()), **more}
    )


def _listed(array: Any) -> list[Any]:
    return array.to_numpy(zero_copy_only=False).tolist()  # Several times as fast as to_pylist.
