"""Rounds with sites: a few participants that the server knows by name, and asks."""

import logging
import pathlib
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar

import numpy as np

from ..round import graphs
from ..round.graphs import EVALUATION, TRAINING
from ..round.participation import poisson_sample
from ..round.runner import Runner
from . import replies
from .errors import BadReply, JobError, TooFewParticipants
from .ledger import Ledger
from .replies import Arrays, Measurements, Readiness, Reply, Request, Update
from .rounds import Gathered, run_rounds
from .rules import EvaluationRules, Rules, TrainingRules

T = TypeVar("T")
_SILENT = "did not answer in time"

_log = logging.getLogger(__name__)


class Network(Protocol):
    def sites(self) -> list[str]:
        """Those that are connected, in order."""

    def poll(self, sites: Sequence[str]) -> Mapping[str, Readiness]:
        """The answers that came in time. Raises JobError if the job was stopped meanwhile."""

    def ask(self, request: Request, sites: Sequence[str]) -> Mapping[str, Reply | BadReply]:
        """The same for a round."""


def run_task(assets: pathlib.Path, server_dir: pathlib.Path, network: Network) -> None:
    """Runs the rounds that are left. Raises JobError if it cannot finish them."""
    run_rounds(assets, server_dir, lambda rules, ledger: _Sites(rules, ledger, network))


class _Sites:
    def __init__(self, rules: Rules, ledger: Ledger, network: Network) -> None:
        self._rules, self._ledger, self._network = rules, ledger, network
        self._polls: dict[
            str, Readiness | None
        ] = {}  # Each site is polled once in a job. None if it was silent.
        self._first_round = ledger.rounds_done + 1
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

        ready = self._ready(TRAINING)
        free = self._ledger.free_to_train(ready)
        try:
            if rules.sampling_odds:
                # Every site trains, and the draw comes afterwards. So no message, log, delay or metric depends
                # on it. Only the start of a job waits for a quorum.
                self._require(TRAINING, rules.quorum if index + 1 == self._first_round else 1, ready)
                results = self._ask(request, asked := ready, read)
                due = (site for site in free if self._rules.groups.has_turn(site, index + 1))
                cohort = poisson_sample(due, rules.sampling_odds)
            else:
                self._require(TRAINING, rules.report_goal, free)
                asked = cohort = free[: rules.report_goal]
                results = self._ask(request, asked, read)
        except TooFewParticipants as failure:
            resting = 0 if rules.sampling_odds else len(ready) - len(free)
            why = f"; minimum_separation or max_participations keeps {resting} out" if resting else ""
            raise JobError(
                f"round {index + 1} was not applied: {failure}{why}. "
                "Submit the job again, with enough working sites, to go on from here"
            ) from None

        answered = [site for site in results if site in cohort]
        uploads = [runner.weighed(results[site][0].uploads, site) for site in answered]
        uploads += [update.zeroed for update, _ in results.values()]
        # Noised metrics are accounted with the update, so they come from the same sites. Exact ones come from
        # all, or they would show the draw.
        counted = answered if self._rules.noised_metrics else results
        uploads += [results[site][1].statistics for site in counted]
        measured = {site: each for site, (_, each) in results.items()}
        has_statistics = self._has_statistics(asked, measured)
        return Gathered(runner.add_up(uploads), cohort, has_statistics, _own_metrics(runner, measured))

    def _evaluate(self, rules: EvaluationRules, runner: Runner, state: Arrays) -> Gathered:
        ledger, broadcast = self._ledger, runner.broadcast(state)

        def read(site: str, reply: Reply) -> Measurements:
            measured = replies.read_measurements(reply, runner.round, broadcast)
            if not (measured.statistics or measured.metrics or self._rules.noised_metrics):
                raise BadReply("sent no metrics")
            return measured

        index, rounds = (
            max(ledger.rounds_done - 1, 0),
            self._rules.training.rounds if self._rules.training else 0,
        )
        request = Request(EVALUATION, index, rounds, replies.weights_of(state), _extras(runner, broadcast))
        ready = self._ready(EVALUATION)
        free = ledger.free_to_evaluate(ready)
        try:
            self._require(EVALUATION, rules.report_goal, free)
        except TooFewParticipants as failure:
            resting = len(ready) - len(free)
            why = f"; the evaluation's max_participations keeps {resting} out" if resting else ""
            raise TooFewParticipants(f"{failure}{why}") from None
        cohort = free[: rules.report_goal]
        measured = self._ask(request, cohort, read)
        sums = runner.add_up(one.statistics for one in measured.values())
        return Gathered(sums, cohort, self._has_statistics(cohort, measured), _own_metrics(runner, measured))

    def _ready(self, phase: str) -> list[str]:
        """The connected sites that can run the phase. The others would only spend the budget on noise."""
        connected = self._network.sites()
        if new := [site for site in connected if site not in self._polls]:
            answers = self._network.poll(new)
            self._polls |= {site: answers.get(site) for site in new}
            for site in new:
                if fault := next(filter(None, (self._fault(site, each) for each in self._rules.phases)), ""):
                    _log.warning(f"{fault}. This job does not ask it again")
        return [site for site in connected if not self._fault(site, phase)]

    def _fault(self, site: str, phase: str) -> str:
        if self._rules.records and not self._rules.records.admits(site):
            return f"{site} is not among the task's sites"
        if not (readiness := self._polls[site]):
            return f"{site} {_SILENT}"
        return (
            "" if phase in readiness.phases else f"{site} cannot take part in {phase}; its own log says why"
        )

    def _require(self, phase: str, least: int, sites: Sequence[str]) -> None:
        if len(sites) < least:
            faults = [fault for site in self._polls if (fault := self._fault(site, phase))]
            details = f" ({'; '.join(faults[:5])})" if faults else ""
            raise TooFewParticipants(f"the round needs {least} sites and has {len(sites)}{details}")

    def _ask(self, request: Request, sites: Sequence[str], read: Callable[[str, Reply], T]) -> dict[str, T]:
        """The usable replies, in the order of the sites' names. Nobody replaces a site that gives none."""
        answers, results, faults = self._network.ask(request, sites), {}, []
        for site in sorted(sites):
            try:
                if isinstance(reply := answers.get(site, BadReply(_SILENT)), BadReply):
                    raise reply
                results[site] = read(site, reply)
            except BadReply as fault:
                faults.append(f"{site} {fault}")
                _log.warning(f"{request.phase}: {faults[-1]}, so it counts as zeros")
        # Records are protected before they leave a site, so what the server then does cannot give one away.
        if self._rules.records and not results:
            raise TooFewParticipants(f"no site answered ({'; '.join(faults[:5])})")
        return results

    def _has_statistics(self, asked: Sequence[str], measured: Mapping[str, Measurements]) -> bool:
        """Whether there are noised metrics must not show who answered."""
        is_expected = self._rules.noised_metrics and any(
            each and each.is_compiled for each in map(self._polls.get, asked)
        )
        return is_expected or any(one.statistics for one in measured.values())


def _extras(runner: Runner, broadcast: Arrays) -> Arrays:
    ports = runner.round.prepare.outputs
    return {
        port.name: np.asarray(broadcast[port.name]) for port in ports if port.role not in graphs.MODEL_ROLES
    }


def _own_metrics(runner: Runner, measured: Mapping[str, Measurements]) -> dict[str, float]:
    """The means of the metrics of sites' own code, and each listed site's noised ones."""
    found = {
        f"sites/{name}": statistics.fmean(
            one.metrics[name] for one in measured.values() if name in one.metrics
        )
        for name in sorted({name for one in measured.values() for name in one.metrics})
    }
    for site, one in measured.items():
        found |= runner.site_metrics(site, one.statistics)
    return found
