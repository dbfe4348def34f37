"""A task's rounds and their ledger, whoever takes part in them."""

import dataclasses
import logging
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from ..round import graphs
from ..round.graphs import EVALUATION, TRAINING
from ..round.runner import Runner
from . import layout
from .errors import TaskOver, TooFewParticipants
from .ledger import Ledger, open_ledger
from .replies import Arrays
from .rules import WEIGHTS, Rules, TrainingRules

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Gathered:
    """A round's uploads, each screened and clipped, and added up."""

    sums: Arrays
    invited: Sequence[str]  # Whether they answered or not.
    has_statistics: bool = True
    own_metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)  # Not from the sums.
    is_noised: bool = False  # The graph then adds none.
    is_spoiled: bool = False  # Some of the sums are zeros, in place of what no honest devices give.
    kept: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)  # For the next round's state.


class Participants(Protocol):
    def gather(self, phase: str, runner: Runner, state: Arrays) -> Gathered:
        """Invites a cohort within the rules of participation, and adds up whatever it sends.

        ε compares a participant with the same one sending zeros. So nothing that one does once it is invited may
        change who else is, or whether the round is applied. Raises TooFewParticipants if too few can be invited,
        or JobError if the job was stopped.
        """


def run_rounds(
    assets: pathlib.Path, server_dir: pathlib.Path, participants: Callable[[Rules, Ledger], Participants]
) -> None:
    """Runs the rounds that are left. Raises JobError if it cannot finish them."""
    rules = Rules.load(assets)
    with open_ledger(server_dir, rules) as ledger:
        if ledger.is_over:
            raise TaskOver(_why_over(rules, ledger))
        _Server(assets, rules, ledger, participants(rules, ledger)).run()


def _why_over(rules: Rules, ledger: Ledger) -> str:
    if ledger.is_stopped:
        return f"this task was stopped for good after {ledger.rounds_done} rounds"
    if rules.training:
        return (
            f"all {rules.training.rounds} rounds of this task have run, so its privacy budget is spent; "
            f"the result is {ledger.checkpoint(ledger.rounds_done)}"
        )
    return (
        "this task's evaluation has run, so its privacy budget is spent; "
        f"the result is in {ledger.folder / layout.METRICS}"
    )


@dataclasses.dataclass(frozen=True)
class _Server:
    assets: pathlib.Path
    rules: Rules
    ledger: Ledger
    participants: Participants

    def run(self) -> None:
        with np.load(self.assets / WEIGHTS) as file:
            weights = dict(file)
        if self.rules.training:
            self._train(self.rules.training, weights)
        else:
            self._evaluate(weights)

    def _train(self, rules: TrainingRules, weights: Arrays) -> None:
        ledger = self.ledger
        with Runner(graphs.load_round(self.assets / TRAINING)) as runner:
            state = ledger.latest_state(port.name for port in runner.round.state) or runner.initialize(
                weights
            )
            if ledger.owes_evaluation:  # A restart came in between.
                self._evaluate_or_give_up(state)
            while not ledger.is_finished:
                gathered = self.participants.gather(TRAINING, runner, state)
                following, metrics = _finish(runner, state, gathered)
                # Statistics would take the zeros for a count, so such a round is left out of them.
                if not (gathered.is_spoiled and rules.finds_statistics):
                    state = following
                ledger.commit(state, gathered.invited if rules.records_participants else (), metrics)
                if self.rules.evaluates_after(ledger.rounds_done):
                    self._evaluate_or_give_up(state)
        _log.info(f"Training is done. The result is {ledger.checkpoint(ledger.rounds_done)}")

    def _evaluate_or_give_up(self, weights: Arrays) -> None:
        try:
            self._evaluate(weights)
        except TooFewParticipants as failure:
            _log.error(f"the evaluation after round {self.ledger.rounds_done} is left out: {failure}")
            self.ledger.commit_evaluation((), error=str(failure))

    def _evaluate(self, weights: Arrays) -> None:
        """It needs no other part of training's state, which a finished task no longer has."""
        with Runner(graphs.load_round(self.assets / EVALUATION)) as runner:
            state = runner.initialize(weights)
            gathered = self.participants.gather(EVALUATION, runner, state)
            metrics = _finish(runner, state, gathered)[1]
        self.ledger.commit_evaluation(gathered.invited, metrics=metrics)


def _finish(runner: Runner, state: Arrays, gathered: Gathered) -> tuple[Arrays, dict[str, float]]:
    state, metrics = runner.finish(state, gathered.sums, adds_noise=not gathered.is_noised)
    # The graph would report a loss of 0. Only exact metrics have these counts.
    is_empty = graphs.NUM_EXAMPLES in gathered.sums and not (
        gathered.sums[graphs.NUM_EXAMPLES] or gathered.sums[graphs.NON_FINITE]
    )
    if is_empty or not gathered.has_statistics:
        for port in graphs.with_role(runner.round.metrics, graphs.Role.DEVICE_METRIC):
            del metrics[port.name.removeprefix(graphs.METRIC)]
    return {**state, **gathered.kept}, {**metrics, **gathered.own_metrics}
