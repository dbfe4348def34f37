"""Compiles the task's round with one trial's settings, plays it, and measures the model on held-out data."""

import contextlib
import dataclasses
import functools
import hashlib
import math
import statistics
from collections.abc import Generator, Iterator, Sequence

import numpy as np

from task_builder.compiler.phases import compile_phases
from task_builder.local.runs.data_summary import sampled_clients
from task_builder.local.runs.datasets import Datasets
from task_builder.local.runs.holding_out import HELD_OUT_SHARE, split_within_sites
from task_builder.local.runs.metric_names import CLIPPED_SHARE, EVAL, NON_FINITE, is_score
from task_builder.local.runs.scenario import Scenario
from task_builder.local.runs.snapshots import Snapshot
from task_builder.local.simulate.player import RoundPlayer, Seeds
from task_builder.local.simulate.run import SimulatedTask
from task_builder.models.metrics.fitting import Metric
from task_builder.models.model import Model
from task_builder.privacy.plan import Unit
from task_builder.runtime.data import Clients
from task_builder.runtime.round import graphs
from task_builder.spec.metrics import LOSS
from task_builder.spec.task import Cohort, Evaluation, Mode, Task
from task_builder.support.diagnostics import InputError

_FEWEST_TO_HOLD_OUT_FROM = 10
_MOST_JUDGES = 200  # Held-out clients.
_FEWEST_CHECKS, _MOST_CHECKS = 4, 10


class _Some:
    """Some of a data set's clients."""

    def __init__(self, whole: Clients, indices: Sequence[int]) -> None:
        self._whole, self._indices = whole, sorted(indices)
        self.ids: Sequence[str] = [whole.ids[index] for index in self._indices]
        self.fingerprint, self.findings = whole.fingerprint, whole.findings

    def count(self, index: int) -> int:
        return self._whole.count(self._indices[index])

    def examples(self, index: int) -> list[bytes]:
        return self._whole.examples(self._indices[index])

    def close(self) -> None:
        """The whole is closed by whoever opened it."""


def _with_held_out(datasets: Datasets, task: Task, model: Model) -> Datasets:
    """Every trial, on every machine, is judged by the same clients. None of them trains."""
    clients = datasets.evaluation
    order = np.random.default_rng(0).permutation(len(clients.ids)).tolist()
    if datasets.held_out:
        judges = clients if datasets.pooled else _Some(clients, order[:_MOST_JUDGES])
        return dataclasses.replace(datasets, evaluation=judges)
    count = min(round(HELD_OUT_SHARE * len(order)), _MOST_JUDGES)
    if task.unit.within_a_site and not _can_spare_sites(task, len(order), count):
        kept, left_out = split_within_sites(clients, task.schema_for(model.schema).person)
        return dataclasses.replace(datasets, training=kept, evaluation=left_out)
    if len(order) < _FEWEST_TO_HOLD_OUT_FROM:
        message = f"the data has {len(order):,} client{'s' * (len(order) > 1)}, too few to hold some out"
        raise InputError.of(message, "give held-out examples with --eval_data")
    training, judges = _Some(clients, order[count:]), _Some(clients, order[:count])
    return dataclasses.replace(datasets, training=training, evaluation=judges)


def _can_spare_sites(task: Task, sites: int, count: int) -> bool:
    """A person may be at several sites, and listed sites are not alike, so neither is held out site by site."""
    assert task.privacy and task.privacy.request.records
    request = task.privacy.request
    are_alike = task.unit is Unit.RECORD and not task.privacy.request.records.sizes
    return are_alike and sites >= max(_FEWEST_TO_HOLD_OUT_FROM, request.report_goal + count)


def portable_digest(datasets: Datasets) -> str:
    """The same for a copy on another machine, which a folder's fingerprint is not. It reads only a sample."""
    digest = hashlib.sha256()
    for clients in (datasets.training, datasets.evaluation):
        digest.update(ascii(list(clients.ids)).encode())
        for index in sampled_clients(clients):
            digest.update(b"".join(clients.examples(index)))
    return digest.hexdigest()


def open_judge(task: Task, model: Model, metrics: Sequence[Metric]) -> RoundPlayer:
    """Gives exact metrics of all of a client's examples, whatever the task's own evaluation is."""
    evaluation = Evaluation(Cohort(1, 1, ""), 1, None, 1, "", 0, None)
    exact = dataclasses.replace(
        task, mode=Mode.EVAL_ONLY, training=None, evaluation=evaluation, max_batches=None
    )
    return RoundPlayer(compile_phases(exact, model, metrics)[graphs.EVALUATION].round, graphs.EVALUATION)


@dataclasses.dataclass(frozen=True)
class Bench:
    model: Model
    metrics: Sequence[Metric]
    judge: RoundPlayer
    simulated: SimulatedTask  # With no players.

    @classmethod
    def of(
        cls,
        task: Task,
        model: Model,
        metrics: Sequence[Metric],
        judge: RoundPlayer,
        scenario: Scenario,
        data: Datasets,
        seed: int,
    ) -> "Bench":
        divided = _with_held_out(data, task, model)
        simulated = SimulatedTask(scenario, divided, Seeds(seed), None, None).fitted()
        try:
            simulated.require_enough_clients()
        except InputError as failure:
            if data.held_out or len(divided.training.ids) == len(data.training.ids):
                raise
            (found,) = failure.diagnostics
            message = f"{found.message}, once {len(divided.evaluation.ids):,} are held out"
            raise InputError.of(message, f"give held-out data with --eval_data; or {found.help}") from None
        if not (bench := cls(model, metrics, judge, simulated)).held_out_examples:
            raise InputError.of("the held-out clients have no examples", "give some with --eval_data")
        return bench

    def update_norm(self, task: Task) -> float:
        """The median over a round's clients, at the initial weights. An update that is not finite counts as 0."""
        norms: list[float] = []
        with self._begun(task) as (simulated, start):
            assert simulated.trainer
            _, cohort = simulated.training_cohort(start)
            simulated.trainer.play(
                start.state, simulated.datasets.training, cohort, seeds=simulated.seeds, on_norms=norms.extend
            )
        return statistics.median(norms or [0])

    def initial_loss(self) -> float:
        """On the held-out data."""
        weights = graphs.named_weights(self.model.trainable, self.model.non_trainable)
        return self._measure(self.judge.runner.initialize(weights, None))[LOSS]

    def run(self, task: Task) -> Generator[tuple[int, dict[str, float]], None, None]:
        """Yields each round's number, with the held-out metrics if a check is due: NaN after a divergence."""
        rounds, checks = self.simulated.scenario.rounds, self._checks()
        due = {math.ceil(rounds * number / checks) for number in range(1, checks + 1)}
        with self._begun(task) as (simulated, snapshot):
            while snapshot.rounds_done < rounds:
                snapshot, _ = simulated.advance(snapshot)
                found = {}
                if snapshot.rounds_done in due:
                    found = self._measure(snapshot.state)
                    if CLIPPED_SHARE in snapshot.metrics:
                        found[CLIPPED_SHARE] = float(np.nanmean(snapshot.metrics[CLIPPED_SHARE]))
                yield snapshot.rounds_done, found

    @functools.cached_property
    def held_out_examples(self) -> int:
        judges = self.simulated.datasets.evaluation
        return sum(map(judges.count, range(len(judges.ids))))

    def _checks(self) -> int:
        """How often a trial is measured. If possible, that reads no more examples than its training does."""
        scenario, clients = self.simulated.scenario, self.simulated.datasets.training
        assert scenario.participation
        per_round = scenario.participation.cohort * statistics.mean(
            map(clients.count, sampled_clients(clients))
        )
        affordable = int(scenario.rounds * per_round / self.held_out_examples)
        return min(max(affordable, _FEWEST_CHECKS), _MOST_CHECKS)

    @contextlib.contextmanager
    def _begun(self, task: Task) -> Iterator[tuple[SimulatedTask, Snapshot]]:
        phases = compile_phases(dataclasses.replace(task, evaluation=None), self.model, self.metrics)
        with RoundPlayer(phases[graphs.TRAINING].round, graphs.TRAINING) as trainer:
            simulated = dataclasses.replace(self.simulated, trainer=trainer)
            yield (
                simulated,
                simulated.start(graphs.named_weights(self.model.trainable, self.model.non_trainable)),
            )

    def _measure(self, state: dict[str, np.ndarray]) -> dict[str, float]:
        clients = self.simulated.datasets.evaluation
        cohort = [index for index in range(len(clients.ids)) if clients.count(index)]
        found = self.judge.play(state, clients, cohort, seeds=self.simulated.seeds)[1]
        # Clients whose results are not finite are left out of the means, which would flatter such a model.
        is_sound = not found.get(EVAL + NON_FINITE) and math.isfinite(found[EVAL + LOSS])
        return {
            name.removeprefix(EVAL): value if is_sound else math.nan
            for name, value in found.items()
            if is_score(name)
        }
