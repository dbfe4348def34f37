"""The root of the tree. It invites devices within the task's rules, and closes each round."""

import dataclasses
import logging
import math
import pathlib
import secrets
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..device.manifest import PREDICTION, Encoding
from ..device.terms import TERMS, TaskTerms
from ..round.checkpoints import decode_checkpoint
from ..round.graphs import TRAINING, Role
from ..round.runner import Runner
from ..server import layout
from ..server.activity import Activity
from ..server.errors import CUT_SHORT, MADE_WAY, JobError, TaskOver, TooFewParticipants
from ..server.ledger import Ledger
from ..server.replies import Arrays, trainable, weights_of
from ..server.rounds import Gathered, run_rounds
from ..server.rules import EvaluationRules, Rules, TrainingRules
from .messages import Notice, Report
from .nodes import SILENCE_SECONDS
from .programs import LITERT, Phase

if TYPE_CHECKING:
    from .unmasking import KeyholderClient, Unmasker

_TICK_SECONDS, _KEYHOLDER_SECONDS = 0.1, 1
_SECONDS_BETWEEN_WARNINGS = 300

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Timeouts:
    """In seconds."""

    device: float  # From the last invitation until a round closes.
    round: float  # From the first offer until a sampled round closes; or until an evaluation is given up.
    inviting: float  # From the invitation that makes the goal until no more are made.


class _Attempt:
    """One try at one round. Nothing of it outlives the process, so a restart makes every ticket void.

    Who is invited follows from offers and the clock. Results play no part in it.
    """

    def __init__(
        self,
        notice: Notice,
        size: int,
        rules: TrainingRules | EvaluationRules,
        timeouts: Timeouts,
        free: Callable[[Sequence[str]], list[str]],
    ) -> None:
        self.notice, self._timeouts, self._free = notice, timeouts, free
        # A sample has no goal and no cap: one device's chance must not depend on the others.
        self.goal = math.inf if notice.odds else rules.report_goal
        self._room = max(rules.max_aggregation_size, self.goal)
        # Each device's ticket, and the leaf that has its upload.
        self.invited: dict[str, tuple[str, str]] = {}
        self._unused: set[str] = set()  # Tickets.
        self.total = np.zeros(size, notice.codec.added_as)
        self.seeds: list[bytes] = []
        self._inviting_ends = self._deadline = math.inf

    def exchange(self, report: Report, now: float) -> Notice:
        if report.attempt == self.notice.attempt:
            self._count(report)
            for device, leaf in report.claims.items():
                ticket, first = self.invited[device]
                self.invited[device] = ticket, first or leaf
            self._invite(report.offers, now)
        return dataclasses.replace(self.notice, wanted=self._wanted(now), invitations=dict(self.invited))

    def is_over(self, now: float) -> bool:
        if self.notice.odds:
            return now >= self._inviting_ends
        return not self._wanted(now) and (not self._unused or now >= self._deadline)

    @property
    def will_close(self) -> bool:
        """Whether it has a deadline yet."""
        return self._inviting_ends < math.inf

    def waits_for(self, now: float) -> str:
        """It says nothing of a draw, or of how many have answered."""
        name = f"round {self.notice.round:,}" if self.notice.phase == TRAINING else "the evaluation"
        if self.notice.odds and not self.will_close:
            return f"a first device to poll for {name}"
        if self.notice.odds:
            return f"the end of {name}, in {max(self._inviting_ends - now, 0):.0f} s"
        if not self.will_close:
            return f"devices: {name} needs {self.goal:,}, and {len(self.invited):,} could be invited"
        if self._wanted(now):
            return f"more devices to invite to {name}, for at most {self._inviting_ends - now:.0f} s"
        return f"the results of {name}, for at most {max(self._deadline - now, 0):.0f} s"

    def decoded_total(self) -> np.ndarray:
        return self.notice.codec.decode(self.total, len(self.invited) - len(self._unused)).astype(np.float32)

    def _wanted(self, now: float) -> int:
        return int(min(self._room - len(self.invited), 2**31)) if now < self._inviting_ends else 0

    def _count(self, report: Report) -> None:
        """A sum cannot be taken apart, so one that holds a ticket twice, or a used one, is dropped whole."""
        tickets = set(report.tickets)
        if tickets and len(tickets) == len(report.tickets) and tickets <= self._unused:
            self.total += self.notice.codec.from_bytes(report.total)
            self.seeds += report.seeds
            self._unused -= tickets

    def _invite(self, offers: Sequence[str], now: float) -> None:
        if offers and self.notice.odds:
            self._inviting_ends = min(self._inviting_ends, now + self._timeouts.round)
        new = [
            device for device in offers if device and device not in self.invited and self.notice.draws(device)
        ]
        for device in self._free(new)[: self._wanted(now)]:
            self.invited[device] = (ticket := secrets.token_urlsafe(16)), ""
            self._unused.add(ticket)
            self._deadline = now + self._timeouts.device
        if len(self.invited) >= self.goal:
            self._inviting_ends = min(self._inviting_ends, now + self._timeouts.inviting)


class Root:
    """`run` takes a thread for the whole task. Any other thread may call the other methods."""

    def __init__(
        self,
        assets: pathlib.Path,
        timeouts: Timeouts,
        keyholder: Callable[[], "KeyholderClient"] | None = None,
    ) -> None:
        """`keyholder` is called if the task has secure aggregation."""
        self._keyholder, self._awaited = keyholder, ""
        self._unmasker: Unmasker | None = None
        self._assets, self._timeouts, self._phases = assets, timeouts, Phase.load_all(assets)
        self._changed = threading.Condition()
        self._attempt: _Attempt | None = None
        self._leaves: dict[str, Sequence[float]] = {}  # As in their newest reports.
        self._heard: dict[str, float] = {}  # When.
        self._have_served: set[str] = set()
        self._told: set[str] = set()
        self._predicts = (assets / LITERT / PREDICTION).is_dir()
        self._model = (-1, b"")  # The rounds done, and the weights after them.
        self._is_stopped = self._is_leaving = self._is_done = False

    def run(self, server_dir: pathlib.Path) -> None:
        """Raises JobError if it cannot finish the task."""
        try:
            run_rounds(self._assets, server_dir, self._for_task)
        except TaskOver:  # The job that finished it may have had no time to tell the leaves.
            self._end(server_dir)
            raise
        self._end(server_dir)

    def _end(self, server_dir: pathlib.Path) -> None:
        folder = layout.task_folder(server_dir, Rules.load(self._assets))
        if self._predicts and (rounds_done := layout.newest_checkpoint_round(folder)):
            self._release(rounds_done, decode_checkpoint(layout.checkpoint(folder, rounds_done).read_bytes()))
        self._is_done = True

    def _release(self, rounds_done: int, state: Arrays) -> None:
        if self._predicts:
            weights = trainable(weights_of(state)).values()
            self._model = rounds_done, b"".join(each.astype("<f4").tobytes() for each in weights)

    def stop(self) -> None:
        self._is_stopped = True

    def leave(self) -> None:
        """Stops as soon as that gives up no round that could close."""
        self._is_leaving = True

    def has_told(self, leaves: Collection[str]) -> bool:
        """That the task is over. It does not wait for a leaf that has fallen silent."""
        lately = time.monotonic() - SILENCE_SECONDS
        return self._is_done and all(
            name in self._told or self._heard.get(name, math.inf) < lately for name in leaves
        )

    def activity(self) -> Activity:
        with self._changed:
            now, serving = time.monotonic(), self._serving()
            if self._is_done:
                waits_for = ""
            elif self._awaited:
                waits_for = self._awaited
            elif not serving:
                waits_for = "a leaf that serves"
            else:
                waits_for = self._attempt.waits_for(now) if self._attempt else "the root's own work"
            certificates = {name: ends for name, (*_, ends) in self._leaves.items() if ends}
            return Activity(
                waits_for,
                serving,
                sorted(self._have_served.difference(serving)),
                sorted(self._told),
                certificates,
            )

    def _serving(self) -> list[str]:
        lately = time.monotonic() - SILENCE_SECONDS
        return sorted(
            name
            for name, (_, has_gateway, _) in self._leaves.items()
            if has_gateway and self._heard[name] > lately
        )

    def exchange(self, report: Report) -> Notice:
        with self._changed:
            now = time.monotonic()
            self._leaves |= report.leaves
            self._heard |= dict.fromkeys(report.leaves, now)
            self._have_served.update(
                name for name, (_, has_gateway, _) in report.leaves.items() if has_gateway
            )
            notice = self._attempt.exchange(report, now) if self._attempt else Notice(is_done=self._is_done)
            if notice.is_done:
                self._told |= report.leaves.keys()
            heard = {name: number for name, (number, *_) in self._leaves.items()}
            self._changed.notify()
            model_round, model = self._model
        signature = self._unmasker.signature if self._unmasker else ""
        notice = dataclasses.replace(
            notice, heard=heard, model_round=model_round, model=model, signature=signature
        )
        return notice.as_answer_to(report)

    def _for_task(self, rules: Rules, ledger: Ledger) -> "Root":
        self._rules, self._ledger = rules, ledger
        if any(each.manifest.upload_encoding is Encoding.MASKED_INT32 for each in self._phases.values()):
            from .unmasking import Unmasker  # Only these tasks need SciPy, and HPKE.

            assert self._keyholder
            terms = TaskTerms.from_json((self._assets / LITERT / TERMS).read_bytes())
            self._unmasker = Unmasker(terms, ledger, self._keyholder(), self._patiently)
        return self

    def _patiently(self, ask: Callable[[], bytes]) -> bytes:
        """For ever: no round can be applied without the keyholder, and none may be given up once it was asked."""
        from .unmasking import KeyholderAway

        try:
            while True:
                self._awaited = self._awaited or "the keyholder's answer"
                try:
                    return ask()
                except KeyholderAway as away:
                    if self._awaited != str(away):
                        _log.warning(f"the task waits for {away}")
                    self._awaited = str(away)
                if self._is_stopped or self._is_leaving:
                    raise JobError(CUT_SHORT if self._is_stopped else MADE_WAY)
                time.sleep(_KEYHOLDER_SECONDS)
        finally:
            self._awaited = ""

    def gather(self, phase: str, runner: Runner, state: Arrays) -> Gathered:
        known, number = self._phases[phase], self._ledger.rounds_done + (phase == TRAINING)
        self._release(self._ledger.rounds_done, state)
        if unmasker := self._unmasker:
            from .unmasking import MaskedRound

            if not (masked := unmasker.stored(phase, number)):
                attempt = self._attempted(phase, number, runner.broadcast(state))
                masked = unmasker.store(
                    MaskedRound(phase, number, sorted(attempt.invited), attempt.total, attempt.seeds)
                )
            return unmasker.unmasked(masked, state, known.manifest.upload.unpack)
        attempt = self._attempted(phase, number, runner.broadcast(state))
        sums = known.manifest.upload.unpack(attempt.decoded_total())
        # Exact figures would show how many were drawn.
        withheld = known.zeros(Role.STATISTIC, Role.ZEROED_COUNT) if attempt.notice.odds else {}
        return Gathered(sums | withheld, sorted(attempt.invited), has_statistics=not withheld)

    def _attempted(self, phase: str, number: int, broadcast: Arrays) -> _Attempt:
        """Returns once it has closed."""
        manifest, training = self._phases[phase].manifest, self._rules.training if phase == TRAINING else None
        rules = training or self._rules.evaluation
        assert rules is not None
        odds = training.sampling_odds if training else None
        notice = Notice(
            attempt=secrets.token_hex(16),
            phase=phase,
            round=number,
            draw_key=secrets.token_bytes(32) if odds else b"",
            odds=odds or (),
            groups=self._rules.groups.count,
            group_key=self._rules.groups.key,
            broadcast=manifest.broadcast.pack(broadcast).astype("<f4").tobytes(),
            encoding=manifest.upload_encoding.name,
        )
        free = self._ledger.free_to_train if training else self._ledger.free_to_evaluate
        self._hold_open(attempt := _Attempt(notice, manifest.upload.size, rules, self._timeouts, free))
        if training and not odds:
            self._ledger.list_cohort(attempt.invited)
        return attempt

    def _hold_open(self, attempt: _Attempt) -> None:
        notice, opened = attempt.notice, time.monotonic()
        warned = opened
        with self._changed:
            self._attempt = attempt
            try:
                while not attempt.is_over(now := time.monotonic()):
                    if self._is_stopped:
                        raise JobError(CUT_SHORT)
                    if self._is_leaving and not (attempt.will_close and self._serving()):
                        raise JobError(MADE_WAY)
                    if not notice.odds and len(attempt.invited) < attempt.goal:
                        lack = f"needs {attempt.goal} devices, and {len(attempt.invited)} could be invited"
                        if notice.phase != TRAINING and now >= opened + self._timeouts.round:
                            raise TooFewParticipants(f"it {lack} by its deadline")
                        if now >= warned + _SECONDS_BETWEEN_WARNINGS:
                            warned = now
                            _log.warning(f"{notice.phase} round {notice.round} {lack} so far")
                    self._changed.wait(_TICK_SECONDS)
            finally:
                self._attempt = None
