"""The servers below the root. Any thread may call them."""

import dataclasses
import math
import pathlib
import threading
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future

import numpy as np

from ..secure import SEALED_BYTES
from ..server.errors import BadReply
from ..server.rules import Rules
from .announcements import Announcer
from .messages import Notice, Report
from .programs import LITERT, Phase

SILENCE_SECONDS = 10  # After which a parent, a leaf or a gateway counts as away.
_MOST_OFFERS = 2000  # In one report.
_OFFERS_FOR_A_PLACE = 4  # Some of those who offer are within their separation.


class Relay:
    """Adds up its children's reports for its parent, and hands its parent's notice down."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.notice = Notice()
        self._leaves: dict[str, Sequence[float]] = {}
        self._start_report()

    def _start_report(self) -> None:
        self._offers: dict[str, None] = {}  # In the order in which they came.
        self._claims: dict[str, str] = {}
        self._tickets: list[str] = []
        self._seeds: list[bytes] = []
        self._total: np.ndarray | None = None

    def _add(self, tickets: Sequence[str], vector: np.ndarray, seeds: Sequence[bytes]) -> None:
        if self._total is None:
            self._total = np.zeros(vector.size, self.notice.codec.added_as)
        self._total += vector
        self._tickets += tickets
        self._seeds += seeds

    def exchange(self, report: Report) -> Notice:
        with self._lock:
            self._leaves |= report.leaves
            if report.attempt == self.notice.attempt:
                self._offers |= dict.fromkeys(report.offers)
                self._claims = {**report.claims, **self._claims}
                if report.tickets:
                    self._add(report.tickets, self.notice.codec.from_bytes(report.total), report.seeds)
            return self.notice.as_answer_to(report)

    def take_report(self) -> Report:
        with self._lock:
            total = b"" if self._total is None else self.notice.codec.to_bytes(self._total)
            report = Report(
                self.notice.attempt,
                list(self._offers),
                self._claims,
                self._tickets,
                total,
                self._leaves,
                self.notice.model_round,
                self._seeds,
            )
            self._leaves = {}
            self._start_report()
            return report

    def hear(self, notice: Notice) -> None:
        with self._lock:
            if notice.model_round == self.notice.model_round:
                notice = dataclasses.replace(notice, model=self.notice.model)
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
    """Serves devices, by the identities that its gateway has verified.

    A device may come to any leaf with each request. So a leaf keeps nothing of a device between two requests, and
    adds an upload to its sum only once the root has said that no other leaf will.
    """

    def __init__(
        self, name: str, assets: pathlib.Path, gateway_dir: pathlib.Path, certificate_ends: float = 0.0
    ) -> None:
        super().__init__()
        self._name, self._certificate_ends, self.phases = name, certificate_ends, Phase.load_all(assets)
        self.announcer = Announcer(gateway_dir, Rules.load(assets), assets / LITERT)
        self._reports = 0
        self._waiting: list[tuple[int, Future[None]]] = []  # For the root to hear the report of that number.
        # Uploads that are claimed, by device.
        self._held: dict[str, tuple[np.ndarray, list[bytes], Future[bool]]] = {}
        self._root_heard = self._gateway_heard = -math.inf
        self._broadcast_hash = ""

    @property
    def is_serving(self) -> bool:
        return time.monotonic() < self._root_heard + SILENCE_SECONDS

    def hear_gateway(self) -> None:
        self._gateway_heard = time.monotonic()

    def take_report(self) -> Report:
        with self._lock:
            self._reports += 1
            has_gateway = time.monotonic() < self._gateway_heard + SILENCE_SECONDS
            self._leaves = {self._name: (self._reports, has_gateway, self._certificate_ends)}
            # Again and again, since a report can be lost.
            self._claims = dict.fromkeys(self._held, self._name)
            return super().take_report()

    def hear(self, notice: Notice) -> None:
        with self._lock:
            before = self.notice.heard.get(self._name, 0)
            if notice.signature:
                self.announcer.note_signature(notice.signature)
            super().hear(notice)
            if notice.model:
                self.announcer.announce_model(notice.model_round, notice.model, is_done=notice.is_done)
            if notice.is_done:
                self.announcer.announce_end()
            for device, (upload, seeds, outcome) in list(self._held.items()):
                ticket, leaf = notice.invitations[device]
                if leaf:
                    del self._held[device]
                    if leaf == self._name:
                        self._add([ticket], upload, seeds)
                    outcome.set_result(leaf == self._name)
            if (heard := notice.heard.get(self._name, 0)) > before:  # A relay answers even without its root.
                self._root_heard = time.monotonic()
            while self._waiting and self._waiting[0][0] <= heard:
                self._waiting.pop(0)[1].set_result(None)

    def _start_attempt(self) -> None:
        super()._start_attempt()
        for *_, outcome in self._held.values():
            outcome.set_result(False)
        self._held = {}
        if self.notice.attempt:
            self._broadcast_hash = self.announcer.announce_round(self.notice.broadcast)

    def next_answer(self) -> Future[None]:
        """Is done once the notice answers all that the leaf knows now."""
        with self._lock:
            self._waiting.append((self._reports + 1, answered := Future[None]()))
            return answered

    def work_for(self, device: str) -> Work | None:
        with self._lock:
            notice = self.notice
            ticket, leaf = notice.invitations.get(device, ("", ""))
            if not ticket or leaf:
                return None
            return Work(ticket, notice.phase, notice.round, self._broadcast_hash)

    def offer(self, device: str, phases: Collection[str]) -> bool:
        """Whether the next answer may invite the device."""
        with self._lock:
            notice = self.notice
            has_room = len(self._offers) < min(_OFFERS_FOR_A_PLACE * notice.wanted, _MOST_OFFERS)
            if device in notice.invitations or not (has_room and notice.phase in phases):
                return False
            # The root starts a sampled round's clock at the first offer, which must not depend on the draw.
            self._offers[device if (is_drawn := notice.draws(device)) else ""] = None
            return is_drawn

    def accept(self, device: str, ticket: str, upload: bytes, seed: bytes = b"") -> Future[bool]:
        """Whether the upload is added to the sum. Raises BadReply if it has the wrong size."""
        with self._lock:
            notice, work, outcome = self.notice, self.work_for(device), Future[bool]()
        if work and work.ticket == ticket:
            if len(seed) != (size := SEALED_BYTES if notice.signature else 0):
                raise BadReply(f"the sealed seed has {len(seed):,} bytes, but this task's has {size}")
            screened = self.phases[work.phase].screened(upload, notice.broadcast)
            with self._lock:
                if self.work_for(device) == work:  # Unless the round has closed meanwhile.
                    return self._held.setdefault(device, (screened, [seed] if seed else [], outcome))[-1]
        outcome.set_result(False)
        return outcome
