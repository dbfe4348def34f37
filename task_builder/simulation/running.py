"""The part of a simulation that needs TensorFlow: opens everything, plays the rounds and keeps the folder."""

import contextlib
import dataclasses
import math
import pathlib
import time
from collections.abc import Callable, Mapping

from task_builder.bundle import layout
from task_builder.bundle.contents import initial_weights
from task_builder.bundle.reading import Bundle
from task_builder.diagnostics import InputError, error
from task_builder.proto.spec_pb2 import TaskConfig
from task_builder.report.page import render_page
from task_builder.report.simulation_record import SimulationRecord
from task_builder.runtime.data import DataError
from task_builder.runtime.private_files import write_private
from task_builder.simulation import labels, run_folder, snapshots
from task_builder.simulation.course import Course
from task_builder.simulation.datasets import open_datasets
from task_builder.simulation.metric_files import MetricFiles
from task_builder.simulation.metric_names import is_curve
from task_builder.simulation.options import PathLike, SimulationOptions
from task_builder.simulation.outcome import Simulation
from task_builder.simulation.rounds import RoundPlayer
from task_builder.simulation.scenario import Scenario
from task_builder.simulation.seeds import Seeds
from task_builder.simulation.snapshots import Snapshot

NOT_PRIVATE = "NOT_PRIVATE.txt"
# Checkpoints are at least a second apart, and take at most a twentieth of the time.
_LEAST_PAUSE_SECONDS = 1.0
_PAUSE_PER_SAVE = 20


@dataclasses.dataclass(frozen=True)
class Run:
    bundle: Bundle
    config: TaskConfig
    options: SimulationOptions
    scenario: Scenario
    notify: Callable[[str], None]
    on_round: Callable[[int, int, Mapping[str, float]], None]

    def play(self, data: PathLike, identity: run_folder.Identity) -> Simulation:
        try:
            with contextlib.ExitStack() as stack:
                course = self._open_course(data, stack)
                course.require_enough_clients()
                datasets = course.datasets
                held_out = datasets.evaluation.fingerprint if datasets.held_out else None
                identity = {**identity, "--data": datasets.training.fingerprint, "--eval_data": held_out}
                folder = pathlib.Path(
                    self.options.run_dir or run_folder.default_folder(self.bundle, identity)
                )
                stack.enter_context(run_folder.claimed(folder, identity))
                return self._play_in(folder, course, identity)
        except DataError as failure:
            raise InputError(error(str(failure))) from failure

    def _open_course(self, data: PathLike, stack: contextlib.ExitStack) -> Course:
        trainer, evaluator = (
            stack.enter_context(RoundPlayer(self.bundle, phase, self.options.device_runtime))
            if self.bundle.has(layout.ROUNDS, phase)
            else None
            for phase in (layout.TRAINING, layout.EVALUATION)
        )
        players = [player for player in (trainer, evaluator) if player]
        schema = players[0].runner.round.schema
        datasets = stack.enter_context(open_datasets(data, schema, self.config, self.options))
        return Course(self.scenario, datasets, Seeds(self.options.seed), trainer, evaluator)

    def _play_in(self, folder: pathlib.Path, course: Course, identity: run_folder.Identity) -> Simulation:
        rounds, seeded = self.scenario.rounds, self.options.seed is not None
        caveats = tuple(labels.caveats(self.scenario, self.options, course.datasets))
        with run_folder.writing(folder):
            description = run_folder.describe(identity, seeded=seeded, caveats=caveats)
            write_private(folder / run_folder.DESCRIPTION, description)
            if reasons := "".join(
                f"{each}\n" for each in labels.privacy_caveats(self.scenario, self.options)
            ):
                write_private(folder / NOT_PRIVATE, reasons.encode())
            start = snapshots.load_snapshot(folder, rounds, course.metric_names)
        for caveat in caveats:
            self.notify(caveat)
        if start and start.rounds_done >= rounds:
            self.notify(f"The run in {folder} has already reached round {start.rounds_done:,}.")
        elif start:
            self.notify(f"Resuming the run in {folder} after round {start.rounds_done:,}.")
        end = self._play_rounds(folder, course, start or course.start(initial_weights(self.bundle)))

        metrics = {
            name: [
                (number, value) for number, value in enumerate(values.tolist(), 1) if not math.isnan(value)
            ]
            for name, values in end.metrics.items()
        }
        checkpoint = snapshots.checkpoint_path(folder, end.rounds_done)
        warnings = tuple(labels.troubles(end.metrics))
        simulation = Simulation(folder, checkpoint, end.rounds_done, metrics, caveats, warnings)
        self._write_page(simulation, labels.settings(self.scenario, self.options, course.datasets))
        return simulation

    def _play_rounds(self, folder: pathlib.Path, course: Course, snapshot: Snapshot) -> Snapshot:
        saved, next_save = snapshot.rounds_done, 0.0
        with run_folder.writing(folder):
            files = MetricFiles(folder, snapshot)
        with files:
            try:
                while snapshot.rounds_done < self.scenario.rounds:
                    snapshot, metrics = course.advance(snapshot)
                    with run_folder.writing(folder):
                        files.add(snapshot, first_round=snapshot.rounds_done)
                        if (began := time.monotonic()) >= next_save:
                            snapshots.save_snapshot(folder, snapshot)
                            saved, took = snapshot.rounds_done, time.monotonic() - began
                            next_save = began + max(_LEAST_PAUSE_SECONDS, _PAUSE_PER_SAVE * took)
                    self.on_round(snapshot.rounds_done, self.scenario.rounds, metrics)
            finally:  # An interruption or a bad client loses no finished round.
                if snapshot.rounds_done > saved:
                    with run_folder.writing(folder):
                        snapshots.save_snapshot(folder, snapshot)
        return snapshot

    def _write_page(self, simulation: Simulation, settings: Mapping[str, str]) -> None:
        record = SimulationRecord(
            caveats=(*simulation.caveats, *(f"Warning: {each.message}." for each in simulation.warnings)),
            settings={"Rounds": f"{simulation.rounds:,} of {self.bundle.report.task.rounds:,}", **settings},
            curves={name: curve for name, curve in simulation.metrics.items() if is_curve(name)},
            seeded=self.options.seed is not None,
        )
        page = render_page(self.bundle.report, self.config, self.bundle.manifest.files, record)
        with run_folder.writing(simulation.path):
            write_private(simulation.path / layout.REPORT_HTML, page.encode())
