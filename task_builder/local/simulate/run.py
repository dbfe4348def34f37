"""A run: it opens the data and the graphs, plays the rounds and keeps the folder."""

import contextlib
import dataclasses
import json
import pathlib
import time

import numpy as np

from task_builder.bundle import layout
from task_builder.bundle.contents import initial_weights
from task_builder.bundle.reading import Bundle
from task_builder.local.runs import caveats, run_folder, snapshots
from task_builder.local.runs.caveats import write_page
from task_builder.local.runs.datasets import Datasets, doubt_scale, open_datasets
from task_builder.local.runs.holding_out import split_caveat, split_within_sites
from task_builder.local.runs.options import SimulationOptions
from task_builder.local.runs.run_folder import Simulation
from task_builder.local.runs.scenario import EvaluationSchedule, Participation, Scenario
from task_builder.local.runs.snapshots import MetricFiles, Snapshot, blank_table
from task_builder.local.runs.statistics import with_statistics
from task_builder.local.runs.stored_run import recorded
from task_builder.local.simulate.baselines.comparing import Comparison
from task_builder.local.simulate.baselines.noiseless import without_noise
from task_builder.local.simulate.cohorts import Selector
from task_builder.local.simulate.player import RoundPlayer, Seeds, Use
from task_builder.proto.spec_pb2 import TaskConfig
from task_builder.report.sections.baselines import Baselines
from task_builder.report.statement.restating import current_report, weaknesses
from task_builder.runtime.data import DataError
from task_builder.runtime.files import write_private
from task_builder.runtime.round import graphs
from task_builder.runtime.round.participation import Attendance, is_evaluated
from task_builder.runtime.round.runner import Values
from task_builder.support.diagnostics import InputError
from task_builder.support.user_files import PathLike


@dataclasses.dataclass(frozen=True)
class SimulatedTask:
    scenario: Scenario
    datasets: Datasets
    seeds: Seeds
    trainer: RoundPlayer | None
    evaluator: RoundPlayer | None

    @property
    def metric_names(self) -> list[str]:
        return [name for player in (self.trainer, self.evaluator) if player for name in player.metric_names]

    def fitted(self) -> "SimulatedTask":
        """With a stand-in cohort's limits scaled to the data."""
        if not (rules := self.scenario.participation):
            return self
        rules = self._training_selector(rules).fitted(self.scenario.rounds)
        return dataclasses.replace(self, scenario=dataclasses.replace(self.scenario, participation=rules))

    def require_enough_clients(self) -> None:
        if rules := self.scenario.participation:
            self._training_selector(rules).require_enough(self.scenario.rounds)

    def start(self, weights: Values) -> Snapshot:
        player = self.trainer or self.evaluator
        assert player
        state = player.runner.initialize(weights, self.seeds.of(Use.INITIAL_STATE))
        names = self.metric_names
        attendance = Attendance.empty(len(self.datasets.training.ids))
        return Snapshot(0, state, attendance, blank_table(self.scenario.rounds, names), names)

    def advance(self, before: Snapshot) -> tuple[Snapshot, dict[str, float]]:
        """Trains for one round, and evaluates the result if that is due."""
        number, state, attendance = before.rounds_done + 1, before.state, before.attendance
        metrics: dict[str, float] = {}
        if self.trainer and self.scenario.participation:
            invited, cohort = self.training_cohort(before)
            attendance = attendance.after(number, invited)
            state, metrics = self.trainer.play(
                state,
                self.datasets.training,
                cohort,
                round_number=number,
                seeds=self.seeds,
                scale=self.scenario.scale,
            )
        schedule = self.scenario.evaluation
        if self.evaluator and schedule and is_evaluated(number, schedule.period, schedule.last_round):
            size = len(self.datasets.evaluation.ids)
            goal = size if self.datasets.pooled else min(schedule.goal, size)
            cohort, scale = (
                self._evaluation_cohort(schedule, goal, number),
                (schedule.noised_for or goal) / goal,
            )
            metrics |= self.evaluator.play(
                state, self.datasets.evaluation, cohort, round_number=number, seeds=self.seeds, scale=scale
            )[1]
        return before.after_round(state, attendance, metrics), metrics

    def training_cohort(self, before: Snapshot) -> tuple[list[int], list[int]]:
        """Those who are invited, and those of them who send an update."""
        rules, number = self.scenario.participation, before.rounds_done + 1
        assert rules
        selector = self._training_selector(rules)
        invited = selector.choose(
            before.attendance, number, self.seeds.generator(Use.TRAINING_COHORT, number)
        )
        return invited, selector.contributing(invited, self.seeds.generator(Use.TRAINING_DROPOUTS, number))

    def _training_selector(self, rules: Participation) -> Selector:
        return Selector(rules, len(self.datasets.training.ids), self.datasets.training.count)

    def _evaluation_cohort(self, schedule: EvaluationSchedule, goal: int, number: int) -> list[int]:
        """Those who send metrics. An evaluation task has no eligibility policies, so one example is enough."""
        clients, rules = self.datasets.evaluation, Participation(cohort=goal)
        if not self.datasets.pooled:
            rules = Participation(
                cohort=goal, over_selected=schedule.over_selected, dropouts=schedule.dropouts
            )
        selector = Selector(rules, size := len(clients.ids), clients.count)
        # Taking turns keeps the limit, if anything can.
        if schedule.most_evaluations and not self.datasets.pooled:
            turns = np.roll(np.arange(size), -rules.invited * ((number - 1) // schedule.period))
            invited = sorted(turns[: rules.invited].tolist())
        else:
            random = self.seeds.generator(Use.EVALUATION_COHORT, number)
            invited = selector.choose(Attendance.empty(size), number, random)
        return selector.contributing(invited, self.seeds.generator(Use.EVALUATION_DROPOUTS, number))


NOT_PRIVATE = "NOT_PRIVATE.txt"
# Checkpoints are at least a second apart, and take at most a twentieth of the time.
_LEAST_PAUSE_SECONDS = 1.0
_PAUSE_PER_SAVE = 20
_MOST_SITES = 50  # With more whole participants, each is taken for one person's device.
_BASELINES_VERSION = 1


def _for_baselines(datasets: Datasets, round_: graphs.Round) -> Datasets:
    if not round_.steps and (clients := len(datasets.training.ids)) > _MOST_SITES:
        raise InputError.of(
            f"--baselines compares up to {_MOST_SITES} sites, and the data has {clients:,} clients",
            "a device has too little to train alone; leave the flag out, or name the sites with --client_column",
        )
    if datasets.held_out:
        return datasets
    training, held_out = split_within_sites(datasets.training, round_.schema.person)
    return dataclasses.replace(datasets, training=training, evaluation=held_out, is_split=True)


@dataclasses.dataclass(frozen=True)
class Run:
    bundle: Bundle
    config: TaskConfig
    options: SimulationOptions
    scenario: Scenario
    listener: run_folder.Listener

    def play(self, data: PathLike, identity: run_folder.Identity) -> Simulation:
        try:
            with contextlib.ExitStack() as stack:
                simulated = self._open_task(data, stack)
                datasets = simulated.datasets
                datasets.tell(self.listener)
                simulated.require_enough_clients()
                comparison = self._comparison(simulated)
                identity = {**identity, **datasets.identity}
                folder = run_folder.folder_for(self.bundle, identity, self.options.run_dir)
                stack.enter_context(run_folder.claimed(folder, identity))
                return self._play_in(folder, simulated, identity, comparison)
        except DataError as failure:
            raise InputError.of(str(failure)) from failure

    def _open_task(self, data: PathLike, stack: contextlib.ExitStack) -> SimulatedTask:
        trainer, evaluator = (
            stack.enter_context(RoundPlayer(self.bundle, phase, self.options.device_runtime))
            if self.bundle.has(layout.ROUNDS, phase)
            else None
            for phase in (layout.TRAINING, layout.EVALUATION)
        )
        players = [player for player in (trainer, evaluator) if player]
        schema = players[0].runner.round.schema
        # With record-level privacy each client adds noise, so pooled held-out data goes to as many as would evaluate.
        shares = (
            self.scenario.evaluation.goal
            if self.scenario.evaluation and players[0].runner.round.steps
            else None
        )
        for_sites = "nvflare" in self.bundle.report.task.targets
        opened = open_datasets(data, schema, self.config, self.options, shares, for_sites=for_sites)
        datasets = stack.enter_context(opened)
        doubt_scale(datasets.training, schema, self.bundle)
        if self.options.baselines:
            datasets = _for_baselines(datasets, players[0].runner.round)
        return SimulatedTask(self.scenario, datasets, Seeds(self.options.seed), trainer, evaluator).fitted()

    def _comparison(self, simulated: SimulatedTask) -> Comparison | None:
        if not (self.options.baselines and simulated.trainer):
            return None
        return Comparison(self.bundle, self.config, simulated.trainer.runner.round, simulated.datasets)

    def _baselines(
        self, folder: pathlib.Path, simulated: SimulatedTask, comparison: Comparison, end: Snapshot
    ) -> Baselines:
        self.listener.notify("Training the baselines.")
        found = comparison.of(
            end.state, self._state_without_noise(simulated, end.rounds_done), end.rounds_done
        )
        fields = {"format_version": _BASELINES_VERSION, **dataclasses.asdict(found)}
        with run_folder.writing(folder):
            write_private(folder / run_folder.BASELINES, f"{json.dumps(fields, indent=2)}\n".encode())
        return found

    def _state_without_noise(self, simulated: SimulatedTask, rounds: int) -> Values | None:
        if not (simulated.trainer and (round_ := without_noise(simulated.trainer.runner.round))):
            return None
        with RoundPlayer(round_, layout.TRAINING) as trainer:
            scenario = dataclasses.replace(simulated.scenario, rounds=rounds)
            quiet = dataclasses.replace(simulated, scenario=scenario, trainer=trainer, evaluator=None)
            snapshot = quiet.start(initial_weights(self.bundle))
            while snapshot.rounds_done < rounds:
                snapshot, _ = quiet.advance(snapshot)
        return snapshot.state

    def _play_in(
        self,
        folder: pathlib.Path,
        simulated: SimulatedTask,
        identity: run_folder.Identity,
        comparison: Comparison | None,
    ) -> Simulation:
        rounds, seeded = self.scenario.rounds, self.options.seed is not None
        notes = tuple(caveats.caveats(simulated.scenario, self.options, simulated.datasets))
        if simulated.trainer and simulated.datasets.is_split:
            round_ = simulated.trainer.runner.round
            notes += (split_caveat(by_person=bool(round_.schema.person), within_a_site=bool(round_.steps)),)
        settings = caveats.settings(self.scenario, self.options, simulated.datasets)
        record = recorded(current_report(self.bundle), self.config, settings)
        with run_folder.writing(folder):
            description = run_folder.describe(identity, seeded=seeded, caveats=notes, **record)
            write_private(folder / run_folder.DESCRIPTION, description)
            if reasons := "".join(
                f"{each}\n" for each in caveats.privacy_caveats(self.scenario, self.options)
            ):
                write_private(folder / NOT_PRIVATE, reasons.encode())
            start = snapshots.load_snapshot(folder, rounds, simulated.metric_names)
        for caveat in notes:
            self.listener.notify(caveat)
        if start and start.rounds_done >= rounds:
            self.listener.notify(f"The run in {folder} has already reached round {start.rounds_done:,}.")
        elif start:
            self.listener.notify(f"Resuming the run in {folder} after round {start.rounds_done:,}.")
        end = self._play_rounds(folder, simulated, start or simulated.start(initial_weights(self.bundle)))

        checkpoint = snapshots.checkpoint_path(folder, end.rounds_done)
        warnings = (*weaknesses(self.bundle), *caveats.troubles(end.metrics))
        simulation = Simulation(folder, checkpoint, end.rounds_done, end.curves, notes, warnings)
        if comparison:
            baselines = self._baselines(folder, simulated, comparison, end)
            simulation = dataclasses.replace(simulation, baselines=baselines)
        write_page(self.bundle, self.config, simulation, settings, seeded=seeded)
        simulation = with_statistics(self.bundle, simulation)
        return dataclasses.replace(simulation, warnings=(*simulated.datasets.warnings, *warnings))

    def _play_rounds(self, folder: pathlib.Path, simulated: SimulatedTask, snapshot: Snapshot) -> Snapshot:
        saved, next_save, origin = snapshot.rounds_done, 0.0, snapshots.origin_of(self.bundle)
        with run_folder.writing(folder):
            files = MetricFiles(folder, snapshot)
        with contextlib.closing(files):
            try:
                while snapshot.rounds_done < self.scenario.rounds:
                    snapshot, metrics = simulated.advance(snapshot)
                    with run_folder.writing(folder):
                        files.add(snapshot, first_round=snapshot.rounds_done)
                        if (began := time.monotonic()) >= next_save:
                            snapshots.save_snapshot(folder, snapshot, origin)
                            saved, took = snapshot.rounds_done, time.monotonic() - began
                            next_save = began + max(_LEAST_PAUSE_SECONDS, _PAUSE_PER_SAVE * took)
                    self.listener.on_round(snapshot.rounds_done, self.scenario.rounds, metrics)
            finally:  # An interruption or a bad client loses no finished round.
                if snapshot.rounds_done > saved:
                    with run_folder.writing(folder):
                        snapshots.save_snapshot(folder, snapshot, origin)
        return snapshot
