"""Rounds with sites: a few participants that the server knows by name, and asks."""

import collections
import logging
import math
import pathlib
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

import numpy as np

from .. import graphs
from ..graphs import EVALUATION, TRAINING
from ..participation import poisson_sample
from ..runner import Runner
from . import replies
from .errors import BadReply, JobError, TooFewParticipants
from .ledger import Ledger
from .replies import Arrays, Measurements, Reply, Request, Update
from .rounds import Gathered, run_rounds
from .rules import EvaluationRules, Rules, TrainingRules

T = TypeVar("T")

_log = logging.getLogger(__name__)


class Network(Protocol):
    def sites(self) -> list[str]:
        """Those that are connected, in order."""

    def ask(self, request: Request, sites: Sequence[str]) -> Mapping[str, Reply | BadReply]:
        """The replies that came in time. Raises JobError if the job was stopped meanwhile."""


def run_task(assets: pathlib.Path, server_dir: pathlib.Path, network: Network) -> None:
    """Runs the rounds that are left. Raises JobError if it cannot finish them."""
    run_rounds(assets, server_dir, lambda rules, ledger: _Sites(rules, ledger, network))


class _Sites:
    def __init__(self, rules: Rules, ledger: Ledger, network: Network) -> None:
        self._rules, self._ledger, self._network = rules, ledger, network
        self._failures: collections.Counter[tuple[str, str]] = collections.Counter()  # By phase and site.
        if rules.training and (connected := len(network.sites())) < (
            needed := rules.training.sites_to_finish
        ):
            _log.warning(f"{connected} sites are in the job, but all the rounds need {needed}")

    def gather(self, phase: str, runner: Runner, state: Arrays) -> Gathered:
        if phase == TRAINING and self._rules.training:
            return self._train(self._rules.training, runner, state)
        assert self._rules.evaluation is not None
        return self._evaluate(self._rules.evaluation, runner, state)

    def _train(self, rules: TrainingRules, runner: Runner, state: Arrays) -> Gathered:
        index, broadcast = self._ledger.rounds_done, runner.broadcast(state)
        request = Request(
            TRAINING, index, rules.rounds, replies.weights_of(state), _extras(runner, broadcast)
        )

        def read(site: str, reply: Reply) -> tuple[Update, Measurements]:
            update = replies.read_update(reply, request.weights, runner, broadcast)
            if update.zeroed:  # Never with release_only_noised_values.
                _log.warning(f"{site}'s update is not finite or is far too large, so it counts as zeros")
            if self._rules.noised_metrics or not rules.release_only_noised_values:
                try:
                    return update, replies.read_measurements(reply, runner.round, broadcast)
                except BadReply as fault:
                    _log.warning(f"{site} {fault}; its update counts, and its metrics do not")
            return update, Measurements()

        sites = self._network.sites()
        attendance = self._ledger.attendance(sites)
        free = [sites[each] for each in attendance.in_turn(rules.limits.free(attendance, index + 1))]
        try:
            if rules.sampling_odds:
                # Every site trains, and the draw comes afterwards. So no message, log, delay or metric depends
                # on it, and neither does whether the round is applied.
                results = self._ask(request, sites, rules.quorum, len(sites), read)
                due = (site for site in free if self._rules.groups.has_turn(site, index + 1))
                cohort = poisson_sample((site for site in due if site in results), rules.sampling_odds)
            else:
                results = self._ask(request, free, rules.quorum, rules.quorum, read)
                cohort = list(results)
        except TooFewParticipants as failure:
            resting = 0 if rules.sampling_odds else len(sites) - len(free)
            why = f"; minimum_separation or max_participations keeps {resting} out" if resting else ""
            raise JobError(
                f"round {index + 1} was not applied: {failure}{why}. "
                "Submit the job again, with enough working sites, to go on from here"
            ) from None

        uploads = [results[site][0].uploads for site in sorted(cohort)]
        uploads += [update.zeroed for update, _ in results.values()]
        # Noised metrics are accounted with the update, so they come from the same sites. Exact ones come from
        # all, or they would show the draw.
        counted = sorted(cohort) if self._rules.noised_metrics else results
        uploads += [results[site][1].statistics for site in counted]
        return _gathered(runner, uploads, cohort, [measured for _, measured in results.values()])

    def _evaluate(self, rules: EvaluationRules, runner: Runner, state: Arrays) -> Gathered:
        ledger, broadcast = self._ledger, runner.broadcast(state)

        def read(site: str, reply: Reply) -> Measurements:
            measured = replies.read_measurements(reply, runner.round, broadcast)
            if not (measured.statistics or measured.metrics):
                if not self._rules.noised_metrics:
                    raise BadReply("sent no metrics")
                _log.info(f"{site} adds zeros to the noised metrics, as a site with its own script does")
            return measured

        index, rounds = (
            max(ledger.rounds_done - 1, 0),
            self._rules.training.rounds if self._rules.training else 0,
        )
        request = Request(EVALUATION, index, rounds, replies.weights_of(state), _extras(runner, broadcast))
        sites = sorted(self._network.sites(), key=lambda site: (ledger.evaluations_joined(site), site))
        free = [
            site for site in sites if ledger.evaluations_joined(site) < (rules.max_participations or math.inf)
        ]
        try:
            results = self._ask(request, free, rules.report_goal, rules.report_goal, read)
        except TooFewParticipants as failure:
            resting = len(sites) - len(free)
            why = f"; the evaluation's max_participations keeps {resting} out" if resting else ""
            raise TooFewParticipants(f"{failure}{why}") from None
        measured = list(results.values())
        return _gathered(runner, [one.statistics for one in measured], list(results), measured)

    def _ask(
        self,
        request: Request,
        candidates: Sequence[str],
        least: int,
        most: int,
        read: Callable[[str, Reply], T],
    ) -> dict[str, T]:
        """Asks `most` candidates, and then others in place of any that fail. Those that failed before go last."""
        waiting = sorted(candidates, key=lambda site: self._failures[request.phase, site])
        results: dict[str, T] = {}
        faults = []
        while waiting and len(results) < most and len(results) + len(waiting) >= least:
            asked, waiting = waiting[: most - len(results)], waiting[most - len(results) :]
            answers = self._network.ask(request, asked)
            for site in asked:
                try:
                    if isinstance(reply := answers.get(site, BadReply("did not answer in time")), BadReply):
                        raise reply
                    results[site] = read(site, reply)
                except BadReply as fault:
                    self._failures[request.phase, site] += 1
                    faults.append(f"{site} {fault}")
                    _log.warning(f"{request.phase}: {faults[-1]}")
        if len(results) < least:
            details = f" ({'; '.join(faults[:5])})" if faults else ""
            raise TooFewParticipants(
                f"the round needs {least} sites and has {len(results) + len(waiting)}{details}"
            )
        return dict(sorted(results.items()))


def _extras(runner: Runner, broadcast: Arrays) -> Arrays:
    ports = runner.round.prepare.outputs
    return {
        port.name: np.asarray(broadcast[port.name]) for port in ports if port.role not in graphs.MODEL_ROLES
    }


def _gathered(
    runner: Runner, uploads: Iterable[Arrays], sites: Sequence[str], measured: Sequence[Measurements]
) -> Gathered:
    own = {
        f"sites/{name}": statistics.fmean(one.metrics[name] for one in measured if name in one.metrics)
        for name in sorted({name for one in measured for name in one.metrics})
    }
    return Gathered(runner.add_up(uploads), sites, any(one.statistics for one in measured), own)
