"""The root of the tree. It invites devices within the task's rules, and closes each round."""

import dataclasses
import logging
import math
import pathlib
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..graphs import TRAINING, Role
from ..runner import Runner
from ..server.errors import JobError, TooFewParticipants
from ..server.ledger import Ledger
from ..server.replies import Arrays
from ..server.rounds import Gathered, run_rounds
from ..server.rules import Rules
from .messages import Notice, Report
from .programs import Phase

_TICK_SECONDS = 0.1
_SECONDS_BETWEEN_WARNINGS = 300

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Timeouts:
    """In seconds."""

    device: float  # From an invitation until another device may take its place.
    round: float  # From the first offer until a sampled round closes; or until an evaluation is given up.


@dataclasses.dataclass(frozen=True)
class _Invitation:
    leaf: str
    ticket: str
    expiry: float


class _Attempt:
    """One try at one round. Nothing of it outlives the process, so a restart makes every ticket void."""

    def __init__(
        self, notice: Notice, size: int, room: float, eligible: Callable[[Sequence[str]], list[str]]
    ) -> None:
        self._notice, self._room, self._eligible = notice, room, eligible
        self._invited: dict[str, _Invitation] = {}
        self._holders: dict[str, str] = {}  # By ticket, until it is used.
        self.counted: set[str] = set()
        self.total = np.zeros(size, np.float64)
        self.first_offer = math.inf

    def exchange(self, report: Report, now: float, device_timeout: float) -> Notice:
        if report.attempt == self._notice.attempt:
            self._count(report)
            self._invited = {device: each for device, each in self._invited.items() if each.expiry > now}
            self._invite(report.offers, now, now + device_timeout)
        invitations = {device: (each.leaf, each.ticket) for device, each in self._invited.items()}
        return dataclasses.replace(self._notice, wanted=self._wanted, invitations=invitations)

    @property
    def _wanted(self) -> int:
        return int(min(max(self._room - len(self.counted) - len(self._invited), 0), 2**31))

    def _count(self, report: Report) -> None:
        """A sum cannot be taken apart, so it counts whole or not at all. If not, its devices may offer again."""
        devices = [self._holders.pop(ticket, None) for ticket in report.tickets]
        new = {device for device in devices if device is not None} - self.counted
        for device in new:
            self._invited.pop(device, None)
        if new and len(new) == len(devices) and len(self.counted) + len(new) <= self._room:
            self.total += np.frombuffer(report.total, "<f4")
            self.counted |= new

    def _invite(self, offers: Mapping[str, str], now: float, expiry: float) -> None:
        if offers:
            self.first_offer = min(self.first_offer, now)
        new = [
            d
            for d in offers
            if d and d not in self.counted and d not in self._invited and self._notice.draws(d)
        ]
        for device in self._eligible(new)[: self._wanted]:
            self._invited[device] = _Invitation(offers[device], secrets.token_urlsafe(16), expiry)
            self._holders[self._invited[device].ticket] = device


class Root:
    """`run` takes a thread for the whole task. Any other thread may call `exchange` and `stop`."""

    def __init__(self, assets: pathlib.Path, timeouts: Timeouts) -> None:
        self._assets, self._timeouts, self._phases = assets, timeouts, Phase.load_all(assets)
        self._changed = threading.Condition()
        self._attempt: _Attempt | None = None
        self._is_stopped = self._is_done = False

    def run(self, server_dir: pathlib.Path) -> None:
        """Raises JobError if it cannot finish the task."""
        run_rounds(self._assets, server_dir, self._for_task)
        self._is_done = True

    def stop(self) -> None:
        self._is_stopped = True

    def exchange(self, report: Report) -> Notice:
        with self._changed:
            if self._attempt is None:
                return Notice(is_done=self._is_done)
            notice = self._attempt.exchange(report, time.monotonic(), self._timeouts.device)
            self._changed.notify()
        return notice.as_answer_to(report)

    def _for_task(self, rules: Rules, ledger: Ledger) -> "Root":
        self._rules, self._ledger = rules, ledger
        return self

    def gather(self, phase: str, runner: Runner, state: Arrays) -> Gathered:
        known, training = self._phases[phase], self._rules.training if phase == TRAINING else None
        rules = training or self._rules.evaluation
        assert rules is not None
        odds = training.sampling_odds if training else None
        notice = Notice(
            attempt=secrets.token_hex(16),
            phase=phase,
            round=self._ledger.rounds_done + (phase == TRAINING),
            draw_key=secrets.token_bytes(32) if odds else b"",
            odds=odds or (),
            groups=self._rules.groups.count,
            group_key=self._rules.groups.key,
            broadcast=known.manifest.broadcast.pack(runner.broadcast(state)).astype("<f4").tobytes(),
        )
        # A sample is never capped or topped up: one device's chance must not depend on the others.
        room = math.inf if odds else max(rules.max_aggregation_size, rules.report_goal)
        attempt = _Attempt(
            notice, known.manifest.upload.size, room, self._may_train if training else self._may_evaluate
        )
        self._hold_open(attempt, notice, None if odds else rules.report_goal)

        sums = known.manifest.upload.unpack(attempt.total.astype(np.float32))
        if training and not odds:
            self._ledger.list_cohort(attempt.counted)
        # Exact figures would show how many were drawn.
        withheld = known.zeros(Role.STATISTIC, Role.ZEROED_COUNT) if odds else {}
        return Gathered(sums | withheld, sorted(attempt.counted), has_statistics=not withheld)

    def _hold_open(self, attempt: _Attempt, notice: Notice, goal: int | None) -> None:
        """Until it has its goal or, with none, until its deadline."""
        opened = warned = time.monotonic()
        with self._changed:
            self._attempt = attempt
            try:
                while goal is None or len(attempt.counted) < goal:
                    now = time.monotonic()
                    if self._is_stopped:
                        raise JobError(
                            "the job was stopped in the middle of a round; submit it again to go on"
                        )
                    if goal is None and now >= attempt.first_offer + self._timeouts.round:
                        return
                    if goal and notice.phase != TRAINING and now >= opened + self._timeouts.round:
                        raise TooFewParticipants(
                            f"it needs {goal} devices, and had {len(attempt.counted)} at its deadline"
                        )
                    if goal and now >= warned + _SECONDS_BETWEEN_WARNINGS:
                        warned = now
                        _log.warning(
                            f"{notice.phase} round {notice.round} has {len(attempt.counted)} of {goal} devices"
                        )
                    self._changed.wait(_TICK_SECONDS)
            finally:
                self._attempt = None

    def _may_train(self, devices: Sequence[str]) -> list[str]:
        assert self._rules.training is not None
        attendance = self._ledger.attendance(devices)
        free = self._rules.training.limits.free(attendance, self._ledger.rounds_done + 1)
        return [devices[index] for index in attendance.in_turn(free)]

    def _may_evaluate(self, devices: Sequence[str]) -> list[str]:
        assert self._rules.evaluation is not None
        joined, most = self._ledger.evaluations_joined, self._rules.evaluation.max_participations or math.inf
        return sorted((device for device in devices if joined(device) < most), key=joined)
