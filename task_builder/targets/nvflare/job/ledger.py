"""The server's durable account of a task: the rounds done, who joined them, and the checkpoints."""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
import pathlib
from collections.abc import Iterable, Iterator, Mapping

from ....runtime.checkpoints import decode_checkpoint, encode_checkpoint
from ....runtime.private_files import write_private
from .errors import JobError
from .messages import Arrays

_LEDGER = "ledger.json"
_METRICS = "metrics.jsonl"
_PENDING = ".pending"
_NO_WAY_BACK = "restore it; starting from anywhere else would spend privacy that is not accounted for"


@dataclasses.dataclass(frozen=True)
class Participation:
    count: int
    last_round: int  # Counted from 0.


class Ledger:
    """A round is committed at the moment that ledger.json is replaced.

    Its checkpoint is written before that under a hidden name, and gets its real one afterwards. So a crash at any
    point leaves either a round that is recorded and can be continued from, or one that nobody has seen.
    """

    def __init__(self, folder: pathlib.Path) -> None:
        self.folder = folder
        self.rounds_done = 0
        self.sites: dict[str, Participation] = {}
        self._digest = ""
        if (folder / _LEDGER).exists():
            self._read()
        pending = folder / _PENDING
        if pending.exists() and _digest(pending.read_bytes()) == self._digest:
            pending.replace(self.checkpoint(self.rounds_done))
        pending.unlink(missing_ok=True)
        if any(_round_of(path) > self.rounds_done for path in folder.glob("round_*.ckp")):
            raise JobError(f"{folder / _LEDGER} is missing or older than the checkpoints; {_NO_WAY_BACK}")

    def checkpoint(self, rounds_done: int) -> pathlib.Path:
        return self.folder / f"round_{rounds_done:06d}.ckp"

    def latest_state(self) -> Arrays | None:
        """None before the first round."""
        if not self.rounds_done:
            return None
        path = self.checkpoint(self.rounds_done)
        if not path.is_file() or _digest(data := path.read_bytes()) != self._digest:
            raise JobError(f"{path} is missing or has changed; {_NO_WAY_BACK}")
        return decode_checkpoint(data)

    def commit(self, state: Arrays, joined: Iterable[str]) -> None:
        sites = dict(self.sites)
        for site in joined:
            sites[site] = Participation(sites[site].count + 1 if site in sites else 1, self.rounds_done)
        data = encode_checkpoint(state)
        record = {
            "rounds_done": self.rounds_done + 1,
            "checkpoint_sha256": _digest(data),
            "sites": {site: dataclasses.asdict(entry) for site, entry in sorted(sites.items())},
        }
        self._write(_PENDING, data)
        self._write(_LEDGER, json.dumps(record, indent=2).encode())
        self._read()
        (self.folder / _PENDING).replace(self.checkpoint(self.rounds_done))

    def add_metrics(self, record: Mapping[str, object]) -> None:
        with open(
            os.open(self.folder / _METRICS, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "a"
        ) as file:
            file.write(json.dumps(record) + "\n")

    def _write(self, name: str, data: bytes) -> None:
        write_private(self.folder / name, data)
        with _descriptor(self.folder) as descriptor:
            os.fsync(descriptor)

    def _read(self) -> None:
        try:
            record = json.loads((self.folder / _LEDGER).read_bytes())
            self.rounds_done, self._digest = int(record["rounds_done"]), record["checkpoint_sha256"]
            self.sites = {
                site: Participation(int(entry["count"]), int(entry["last_round"]))
                for site, entry in record["sites"].items()
            }
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as cause:
            raise JobError(f"{self.folder / _LEDGER} is damaged; {_NO_WAY_BACK}") from cause


@contextlib.contextmanager
def open_ledger(folder: pathlib.Path) -> Iterator[Ledger]:
    """Only one job at a time may hold it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(os.open(folder / ".lock", os.O_WRONLY | os.O_CREAT, 0o600), "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JobError(
                f"another job is running this task from {folder}; wait for it or abort it"
            ) from None
        yield Ledger(folder)


@contextlib.contextmanager
def _descriptor(folder: pathlib.Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _round_of(checkpoint: pathlib.Path) -> int:
    number = checkpoint.stem.removeprefix("round_")
    return int(number) if number.isdecimal() else 0
