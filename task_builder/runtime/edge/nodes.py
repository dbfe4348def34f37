"""The servers below the root. Any thread may call them."""

import dataclasses
import hashlib
import pathlib
import threading
import time
from collections.abc import Collection, Sequence

import numpy as np

from ..device.manifest import MANIFEST, PROGRAM
from .messages import Notice, Report
from .programs import Phase

# How long a device that was offered to the root is told to ask again soon, in case it is invited.
_OFFER_SECONDS = 4.0
_MOST_OFFERS = 2000  # In one report.
_OFFERS_FOR_A_PLACE = 4  # Some of those who offer are within their separation.


class Relay:
    """Adds up its children's reports for its parent, and hands its parent's notice down."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.notice = Notice()
        self._start_report()

    def _start_report(self) -> None:
        self._offers: dict[str, str] = {}
        self._tickets: list[str] = []
        self._total: np.ndarray | None = None

    def _add(self, tickets: Sequence[str], vector: np.ndarray) -> None:
        if self._total is None:
            self._total = np.zeros(vector.size, self.notice.codec.added_as)
        self._total += vector
        self._tickets += tickets

    def exchange(self, report: Report) -> Notice:
        with self._lock:
            if report.attempt == self.notice.attempt:
                self._offers |= report.offers
                if report.tickets:
                    self._add(report.tickets, self.notice.codec.from_bytes(report.total))
            return self.notice.as_answer_to(report)

    def take_report(self) -> Report:
        with self._lock:
            total = b"" if self._total is None else self.notice.codec.to_bytes(self._total)
            report = Report(self.notice.attempt, self._offers, self._tickets, total)
            self._start_report()
            return report

    def hear(self, notice: Notice) -> None:
        with self._lock:
            if notice.attempt == self.notice.attempt:
                self.notice = dataclasses.replace(notice, broadcast=self.notice.broadcast)
            else:
                self.notice = notice
                self._start_attempt()

    def _start_attempt(self) -> None:
        self._start_report()


@dataclasses.dataclass(frozen=True)
class Work:
    """What an invited device is to do."""

    ticket: str
    phase: str
    round: int
    broadcast: str  # Its hash.


class Leaf(Relay):
    """Serves devices, by the identities that its gateway has verified."""

    def __init__(self, name: str, assets: pathlib.Path) -> None:
        super().__init__()
        self._name, self.phases = name, Phase.load_all(assets)
        self._files: dict[str, bytes] = {}  # By hash.
        self.programs = {
            phase: {
                "manifest": self._keep(each.folder / MANIFEST),
                "program": self._keep(each.folder / PROGRAM),
            }
            for phase, each in self.phases.items()
        }
        self._start_attempt()

    def _keep(self, path: pathlib.Path) -> str:
        data = path.read_bytes()
        self._files[digest := hashlib.sha256(data).hexdigest()] = data
        return digest

    def _start_attempt(self) -> None:
        super()._start_attempt()
        self._broadcast_hash = hashlib.sha256(self.notice.broadcast).hexdigest()
        self._offered: dict[str, float] = {}  # When, oldest first.
        self._used: set[str] = set()  # Tickets.

    def blob(self, digest: str) -> bytes | None:
        with self._lock:
            return self.notice.broadcast if digest == self._broadcast_hash else self._files.get(digest)

    def work_for(self, device: str) -> Work | None:
        with self._lock:
            notice = self.notice
            leaf, ticket = notice.invitations.get(device, ("", ""))
            if leaf != self._name or ticket in self._used:
                return None
            return Work(ticket, notice.phase, notice.round, self._broadcast_hash)

    def offer(self, device: str, phases: Collection[str]) -> bool:
        """Whether the device may soon be invited, so that it is worth its while to ask again."""
        with self._lock:
            notice, now = self.notice, time.monotonic()
            if device in notice.invitations:  # Or a device that has answered would take up another's room.
                return False
            if (since := self._offered.get(device)) is not None:
                if now < since + _OFFER_SECONDS:
                    return True
                del self._offered[device]
                return False
            has_room = len(self._offers) < min(_OFFERS_FOR_A_PLACE * notice.wanted, _MOST_OFFERS)
            if not (has_room and notice.phase in phases):
                return False
            if not notice.draws(device):
                # The root starts a sampled round's clock at the first offer, which must not depend on the draw.
                self._offers.setdefault("", self._name)
                return False
            while (
                self._offered
                and self._offered[oldest := next(iter(self._offered))] < now - 4 * _OFFER_SECONDS
            ):
                del self._offered[oldest]
            self._offers[device], self._offered[device] = self._name, now
            return True

    def accept(self, device: str, ticket: str, upload: bytes) -> bool:
        """Whether the upload was added to the sum. Raises BadReply if it has the wrong size."""
        with self._lock:
            notice, work = self.notice, self.work_for(device)
        if not work or work.ticket != ticket:
            return False
        screened = self.phases[work.phase].screened(upload, notice.broadcast)
        with self._lock:
            if self.work_for(device) != work:  # It came twice at once, or the round has closed.
                return False
            self._used.add(ticket)
            self._add([ticket], screened)
            return True
