"""The folder through which the jobs on a leaf's machine tell its gateway what they serve.

Each job has POPULATION/NAME/ in it, with an announcement, a Unix socket, and files named by their hashes. The folder
outlives the job and the gateway, so a gateway knows a task whose job is away, and one that is done.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import pathlib
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from typing import Any

from ..device.manifest import MANIFEST, PREDICTION, PROGRAM
from ..device.terms import TERMS
from ..files import staged
from ..server.rules import Rules
from ..stored import NewerFormatError, from_plain, to_plain, versioned

FORMAT_VERSION = 1  # Also of what is said over the socket.
BLOBS = "blobs"
_ANNOUNCEMENT, _SOCKET = "announcement.json", "socket"
_ABANDONED_SECONDS = 3600  # For the folder of a job that was killed before it announced anything.


@dataclasses.dataclass(frozen=True)
class Announcement:
    population: str
    # As devices know it. Every job of one build has the same, so a new job changes nothing for them.
    job_id: str
    programs: Mapping[str, Mapping[str, str]]  # For each phase, the addresses of its files.
    is_sampled: bool
    since: float = 0.0
    is_done: bool = False
    # The addresses of the newest model's manifest, program and weights.
    model: Mapping[str, str] | None = None
    model_round: int = 0


class Announcer:
    """It says nothing until the root has opened a round or ended the task, since the ledger may refuse the job."""

    def __init__(self, gateway_dir: pathlib.Path, rules: Rules, programs: pathlib.Path) -> None:
        """`programs` has a folder for each device program."""
        gateway_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        (gateway_dir / rules.name).mkdir(exist_ok=True)
        self.folder = pathlib.Path(tempfile.mkdtemp(prefix="job-", dir=gateway_dir / rules.name))
        (self.folder / BLOBS).mkdir()
        terms = self._addresses(terms=programs / TERMS)
        addresses = {
            name: self._addresses(manifest=programs / name / MANIFEST, program=programs / name / PROGRAM)
            for name in (*rules.phases, PREDICTION)
        }
        self._predicting = addresses.pop(PREDICTION)
        addresses = {phase: files | terms for phase, files in addresses.items()}
        job_id = hashlib.sha256(json.dumps([rules.key, addresses]).encode()).hexdigest()[:32]
        is_sampled = bool(rules.training and rules.training.sampling_odds)
        self.announcement = Announcement(rules.name, job_id, addresses, is_sampled)
        self._changing: dict[str, list[str]] = {"broadcast": [], "model": []}  # Hashes, the newest last.

    def note_signature(self, signature: str) -> None:
        """Before anything is announced: a device that pins keys gives up on a task that has none."""
        programs = {
            phase: {**files, "signature": signature} for phase, files in self.announcement.programs.items()
        }
        self.announcement = dataclasses.replace(self.announcement, programs=programs)

    def announce_round(self, broadcast: bytes) -> str:
        """Returns the broadcast's hash."""
        digest = self._replace("broadcast", broadcast)
        if not self.announcement.since:
            self._announce()
        return digest

    def announce_model(self, rounds_done: int, weights: bytes, *, is_done: bool = False) -> None:
        if self._predicting:
            model = self._predicting | {"weights": f"{BLOBS}/{self._replace('model', weights)}"}
            self._announce(model=model, model_round=rounds_done, is_done=is_done)

    def announce_end(self) -> None:
        if not self.announcement.is_done:
            self._announce(is_done=True)

    def _addresses(self, **files: pathlib.Path) -> dict[str, str]:
        return {
            kind: f"{BLOBS}/{self._keep(path.read_bytes())}" for kind, path in files.items() if path.exists()
        }

    def _replace(self, kind: str, data: bytes) -> str:
        """The one before stays, for a device that has just been given its address."""
        (kept := self._changing[kind]).append(digest := self._keep(data))
        if len(kept) > 2 and (old := kept.pop(0)) not in itertools.chain(*self._changing.values()):
            (self.folder / BLOBS / old).unlink()
        return digest

    def close(self) -> None:
        if not self.announcement.since:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _keep(self, data: bytes) -> str:
        digest = hashlib.sha256(data).hexdigest()
        with staged(self.folder / BLOBS / digest, durable=False) as new:
            new.write_bytes(data)
        return digest

    def _announce(self, **changes: Any) -> None:
        """One job at a time holds a population's ledger, so the jobs that were announced before are over."""
        self.announcement = dataclasses.replace(self.announcement, since=time.time(), **changes)
        with staged(self.folder / _ANNOUNCEMENT) as new:
            new.write_text(json.dumps({"format_version": FORMAT_VERSION, **to_plain(self.announcement)}))
        for other in set(self.folder.parent.iterdir()) - {self.folder}:
            with contextlib.suppress(FileNotFoundError):
                if (
                    other / _ANNOUNCEMENT
                ).exists() or other.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    shutil.rmtree(other, ignore_errors=True)


def read_announcements(gateway_dir: pathlib.Path) -> tuple[dict[pathlib.Path, Announcement], list[str]]:
    """Each population's newest, by its job's folder; and why any could not be read."""
    found, faults = [], []
    for path in gateway_dir.glob(f"*/*/{_ANNOUNCEMENT}"):
        try:
            found.append(
                (path.parent, from_plain(Announcement, versioned(path.read_bytes(), FORMAT_VERSION)))
            )
        except FileNotFoundError:  # A newer job is removing it.
            pass
        except NewerFormatError:
            faults.append(
                f"a newer task_builder built the job in {path.parent}; run deploy with that release"
            )
        except (OSError, ValueError, KeyError, TypeError) as failure:
            faults.append(f"cannot read {path}: {failure}")
    newest = {
        each.population: (folder, each) for folder, each in sorted(found, key=lambda pair: pair[1].since)
    }
    return dict(newest.values()), faults


@contextlib.contextmanager
def socket_address(folder: pathlib.Path) -> Iterator[str]:
    """An address has at most 107 bytes, so it names the folder by a descriptor."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/{_SOCKET}"
    finally:
        os.close(descriptor)
