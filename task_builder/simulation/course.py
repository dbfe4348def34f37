"""Takes a run from one round to the next."""

import dataclasses

from task_builder.runtime.runner import Values
from task_builder.simulation.datasets import Datasets
from task_builder.simulation.rounds import RoundPlayer
from task_builder.simulation.scenario import Participation, Scenario
from task_builder.simulation.seeds import Seeds, Use
from task_builder.simulation.selection import Attendance, Selector
from task_builder.simulation.snapshots import Snapshot, blank_table


@dataclasses.dataclass(frozen=True)
class Course:
    scenario: Scenario
    datasets: Datasets
    seeds: Seeds
    trainer: RoundPlayer | None
    evaluator: RoundPlayer | None

    @property
    def metric_names(self) -> list[str]:
        return [name for player in (self.trainer, self.evaluator) if player for name in player.metric_names]

    def require_enough_clients(self) -> None:
        if rules := self.scenario.participation:
            self._training_selector(rules).require_enough(self.scenario.rounds)

    def start(self, weights: Values) -> Snapshot:
        state = weights
        if self.trainer:
            state = self.trainer.runner.initialize(weights, self.seeds.of(Use.INITIAL_STATE))
        names = self.metric_names
        attendance = Attendance.empty(len(self.datasets.training.ids))
        return Snapshot(0, state, attendance, blank_table(self.scenario.rounds, names), names)

    def advance(self, before: Snapshot) -> tuple[Snapshot, dict[str, float]]:
        """Trains for one round, and evaluates the result if that is due."""
        number, state, attendance = before.rounds_done + 1, before.state, before.attendance
        metrics: dict[str, float] = {}
        if self.trainer and (rules := self.scenario.participation):
            random = self.seeds.generator(Use.TRAINING_COHORT, number)
            cohort = self._training_selector(rules).choose(attendance, number, random)
            attendance = attendance.after(number, cohort)
            state, metrics = self.trainer.play(
                state,
                self.datasets.training,
                cohort,
                round_number=number,
                seeds=self.seeds,
                scale=self.scenario.scale,
            )
        if self.evaluator and (schedule := self.scenario.evaluation) and number % schedule.period == 0:
            cohort = self._evaluation_cohort(schedule.goal, number)
            metrics |= self.evaluator.play(
                state, self.datasets.evaluation, cohort, round_number=number, seeds=self.seeds
            )[1]
        return before.after_round(state, attendance, metrics), metrics

    def _training_selector(self, rules: Participation) -> Selector:
        return Selector(rules, len(self.datasets.training.ids), self.datasets.training.count)

    def _evaluation_cohort(self, goal: int, number: int) -> list[int]:
        """An evaluation task has no eligibility policies, so any client with examples may join."""
        clients = self.datasets.evaluation
        size = len(clients.ids)
        selector = Selector(Participation(size if self.datasets.pooled else goal), size, clients.count)
        return selector.choose(
            Attendance.empty(size), number, self.seeds.generator(Use.EVALUATION_COHORT, number)
        )
