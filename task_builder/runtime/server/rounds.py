"""A task's rounds, apart from how their messages travel."""

import collections
import json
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
from .errors import BadReply, JobError
from .ledger import Ledger, open_ledger
from .replies import Arrays, Measurements, Reply, Request, Update
from .rules import WEIGHTS, Rules, TrainingRules

T = TypeVar("T")

_log = logging.getLogger(__name__)


class Network(Protocol):
    def sites(self) -> list[str]:
        """Those that are connected, in order."""

    def ask(self, request: Request, sites: Sequence[str]) -> Mapping[str, Reply | BadReply]:
        """The replies that came in time. Raises JobError if the job was stopped meanwhile."""


def run_task(assets: pathlib.Path, server_dir: pathlib.Path, network: Network) -> None:
    """Runs the rounds that are left. Raises JobError if it cannot finish them."""
    rules = Rules.load(assets)
    with open_ledger(server_dir, rules) as ledger:
        _Server(assets, rules, ledger, network).run()


class _Server:
    def __init__(self, assets: pathlib.Path, rules: Rules, ledger: Ledger, network: Network) -> None:
        self._assets, self._rules, self._ledger, self._network = assets, rules, ledger, network
        self._failures: collections.Counter[tuple[str, str]] = collections.Counter()  # By phase and site.

    def run(self) -> None:
        with np.load(self._assets / WEIGHTS) as file:
            weights = dict(file)
        if self._rules.training:
            self._train(self._rules.training, weights)
        else:
            self._evaluate(weights)

    def _train(self, rules: TrainingRules, weights: Arrays) -> None:
        ledger, evaluation = self._ledger, self._rules.evaluation
        if ledger.rounds_done >= rules.rounds:
            raise JobError(
                f"all {rules.rounds} rounds of this task have run, so its privacy budget is spent; "
                f"the result is {ledger.checkpoint(ledger.rounds_done)}"
            )
        if (connected := len(self._network.sites())) < rules.sites_to_finish:
            _log.warning(f"{connected} sites are in the job, but all the rounds need {rules.sites_to_finish}")
        with Runner(graphs.load_round(self._assets / TRAINING)) as runner:
            state = ledger.latest_state(port.name for port in runner.round.state) or runner.initialize(
                weights
            )
            while ledger.rounds_done < rules.rounds:
                state = self._train_round(rules, runner, state)
                period = (evaluation and evaluation.every_rounds) or rules.rounds
                if evaluation and (ledger.rounds_done % period == 0 or ledger.rounds_done == rules.rounds):
                    try:
                        self._evaluate(state)
                    except _TooFewSites as failure:
                        _log.error(f"the evaluation after round {ledger.rounds_done} is left out: {failure}")
                        self._record(EVALUATION, error=str(failure))
        _log.info(f"Training is done. The result is {ledger.checkpoint(ledger.rounds_done)}")

    def _train_round(self, rules: TrainingRules, runner: Runner, state: Arrays) -> Arrays:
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
                results = self._gather(request, sites, rules.quorum, len(sites), read)
                cohort = poisson_sample((site for site in free if site in results), rules.sampling_odds)
            else:
                results = self._gather(request, free, rules.quorum, rules.quorum, read)
                cohort = list(results)
        except _TooFewSites as failure:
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
        state, metrics = _finish(runner, state, uploads, [measured for _, measured in results.values()])
        # A secret cohort is written down only where a limit must be enforced from it.
        self._ledger.commit(state, cohort if rules.limits_participation or not rules.sampling_odds else ())
        self._record(TRAINING, metrics=metrics)
        return state

    def _evaluate(self, state: Arrays) -> None:
        rules, ledger = self._rules.evaluation, self._ledger
        assert rules is not None
        rounds = self._rules.training.rounds if self._rules.training else 0
        with Runner(graphs.load_round(self._assets / EVALUATION)) as runner:
            broadcast = runner.broadcast(state)

            def read(site: str, reply: Reply) -> Measurements:
                measured = replies.read_measurements(reply, runner.round, broadcast)
                if not (measured.statistics or measured.metrics):
                    raise BadReply("sent no metrics")
                return measured

            index = max(self._ledger.rounds_done - 1, 0)
            request = Request(
                EVALUATION, index, rounds, replies.weights_of(state), _extras(runner, broadcast)
            )
            sites = sorted(self._network.sites(), key=lambda site: (ledger.evaluations_joined(site), site))
            free = [
                site
                for site in sites
                if ledger.evaluations_joined(site) < (rules.max_participations or math.inf)
            ]
            try:
                results = self._gather(request, free, rules.report_goal, rules.report_goal, read)
            except _TooFewSites as failure:
                resting = len(sites) - len(free)
                why = f"; the evaluation's max_participations keeps {resting} out" if resting else ""
                raise _TooFewSites(f"{failure}{why}") from None
            ledger.commit_evaluation(results)
            measured = list(results.values())
            self._record(
                EVALUATION, metrics=_finish(runner, state, [one.statistics for one in measured], measured)[1]
            )

    def _gather(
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
            raise _TooFewSites(
                f"the round needs {least} sites and has {len(results) + len(waiting)}{details}"
            )
        return dict(sorted(results.items()))

    def _record(self, phase: str, **outcome: object) -> None:
        record = {"round": self._ledger.rounds_done, "phase": phase, **outcome}
        self._ledger.add_metrics(record)
        _log.info(json.dumps(record))


class _TooFewSites(JobError):
    pass


def _extras(runner: Runner, broadcast: Arrays) -> Arrays:
    ports = runner.round.prepare.outputs
    return {
        port.name: np.asarray(broadcast[port.name]) for port in ports if port.role not in graphs.MODEL_ROLES
    }


def _finish(
    runner: Runner, state: Arrays, uploads: Iterable[Arrays], measured: Sequence[Measurements]
) -> tuple[Arrays, dict[str, float]]:
    state, metrics = runner.finish(state, runner.add_up(uploads))
    if not any(one.statistics for one in measured):  # The graph would report a loss of 0.
        for port in graphs.with_role(runner.round.metrics, graphs.Role.DEVICE_METRIC):
            del metrics[port.name.removeprefix(graphs.METRIC)]
    for name in sorted({name for one in measured for name in one.metrics}):
        metrics[f"sites/{name}"] = statistics.fmean(
            one.metrics[name] for one in measured if name in one.metrics
        )
    return state, metrics
