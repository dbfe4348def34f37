"""A search: it opens the model, the data and the study, runs the trials and keeps the folder."""

import contextlib
import dataclasses
import itertools
import math
import os
import pathlib
import time
from collections.abc import Callable

import sqlalchemy

from task_builder.bundle import layout
from task_builder.local.runs import caveats, run_folder
from task_builder.local.runs.datasets import open_datasets
from task_builder.local.runs.holding_out import Part
from task_builder.local.runs.options import TuneOptions
from task_builder.local.runs.scenario import Scenario
from task_builder.local.tune import page
from task_builder.local.tune.bench import Bench, open_judge, portable_digest
from task_builder.local.tune.results import AUTO, Goal, Trial, Tuning
from task_builder.local.tune.space import Space, Values
from task_builder.local.tune.study import Checks, Search, measured_space, open_study
from task_builder.models.data_fit import check_data_fit
from task_builder.models.keras.adapted import require_public
from task_builder.models.loading import load_model
from task_builder.models.metrics.fitting import fit_metrics
from task_builder.models.model import Model
from task_builder.privacy.plan import Unit
from task_builder.report.render.blocks import counted
from task_builder.runtime.data import DataError
from task_builder.runtime.files import locked, write_private
from task_builder.spec.metrics import LOSS, MetricChoice
from task_builder.spec.resolve.resolver import Resolution
from task_builder.spec.task import Task
from task_builder.spec.text.editing import changed_config, edited
from task_builder.spec.text.reading import MAX_BYTES
from task_builder.spec.text.spec import Spec, format_spec
from task_builder.spec.text.writing import SpecOutput
from task_builder.support.diagnostics import Diagnostic, InputError, warning
from task_builder.support.user_files import Destination, PathLike, names_beside

STUDY = "study.db"
_RARE = 0.2
# The risks of a rare outcome lie close together, and the usual thresholds would tie them.
_AREA = MetricChoice("auc-roc", "auc-roc", num_thresholds=2000)
_AGAIN = "run tune again on the spec that it wrote"


@dataclasses.dataclass(frozen=True)
class Tuner:
    spec: Spec
    resolution: Resolution
    options: TuneOptions
    scenario: Scenario
    notify: Callable[[str], None]
    on_round: Callable[[int, int, int], None]
    on_trial: Callable[[Trial, Tuning], None]
    warn: Callable[[Diagnostic], None]

    def search(
        self, model: pathlib.Path, model_hash: str, data: PathLike, output: SpecOutput | None
    ) -> Tuning:
        options, task = self.options, self.resolution.task
        try:
            with contextlib.ExitStack() as stack:
                bench, goal = self._open_bench(model, data, stack)
                shared = self._identity(bench, goal, model_hash)
                name = f"{task.population_name}-tune-{run_folder.digest(shared)[:8]}"
                identity = {**shared, **bench.simulated.datasets.identity}
                folder = pathlib.Path(
                    options.for_simulation().run_dir
                    or f"runs/{task.population_name}-tune-{run_folder.digest(identity)[:8]}"
                )
                notes = (page.SPENDS_PRIVACY, *self._caveats(bench))
                _open_folder(folder, identity, notes)
                if not options.storage:
                    with run_folder.writing(folder):
                        (folder / STUDY).touch(0o600)
                url = options.storage or sqlalchemy.URL.create(
                    "sqlite", database=str(folder.absolute() / STUDY)
                )
                study = stack.enter_context(open_study(url, name, goal, self.scenario.rounds))
                for note in notes:
                    self.notify(note)
                keeps_noise = bool(self.spec.config.differential_privacy.noise_multiplier)
                space = measured_space(study, task, bench.update_norm, keeps_noise=keeps_noise)
                search = Search(study, space, goal, int(options.seed))
                tuning = self._run(search, bench, Tuning(folder, folder / layout.SPEC, name, goal, (), notes))
        except DataError as failure:
            raise InputError.of(str(failure)) from failure
        if output and tuning.best:
            output.write(search.space.changes(tuning.best.settings), _note(search.space, tuning.best))
            tuning = dataclasses.replace(tuning, spec=output.path)
        return tuning

    def _open_bench(
        self, path: pathlib.Path, data: PathLike, stack: contextlib.ExitStack
    ) -> tuple[Bench, Goal]:
        task = self.resolution.task
        try:
            model = load_model(path, task.model, unroll=False)
            require_public(model.fitted_parts, task.model)
            metrics, _ = fit_metrics(task.metrics, model)
            found = [*model.warnings, *check_data_fit(model, task.data)]
        except InputError as failure:
            raise InputError(*map(self.spec.locate, failure.diagnostics)) from failure
        wanted, judged = self.options.metric, list(metrics)
        if _may_be_rare(task, model):
            judged = [each for each in metrics if each.choice.key != _AREA.key] + [
                *fit_metrics([_AREA], model)[0]
            ]
            wanted = _AREA.key if wanted == AUTO else wanted
        goal = Goal.of(LOSS if wanted == AUTO else wanted, (metric.choice for metric in judged))
        opened = open_datasets(
            data, task.schema_for(model.schema), self.resolution.config, self.options.for_simulation()
        )
        datasets = stack.enter_context(opened)
        for line in datasets.summary:
            self.notify(line)
        for caution in (*map(self.spec.locate, found), *datasets.warnings):
            self.warn(caution)
        judge = stack.enter_context(open_judge(task, model, judged))
        bench = Bench.of(task, model, metrics, judge, self.scenario, datasets, int(self.options.seed))
        if self.options.metric == AUTO and goal.metric != LOSS and _starts_at_the_rate(task, bench):
            goal = Goal.of(LOSS, ())
        return bench, goal

    def _identity(self, bench: Bench, goal: Goal, model_hash: str) -> run_folder.Identity:
        """All that makes trials comparable. It is the same on every machine that has the same inputs."""
        training = self.resolution.task.built_training
        assert self.scenario.participation and training and training.privacy
        # As written, since the calibrated noise differs in its last digits between processors.
        # Exact metrics show in the noise, and a study from before they had to be stated goes on once they are.
        left_out = ("model.path", "differential_privacy.earlier_tasks", "differential_privacy.exact_metrics")
        placeless = changed_config(self.spec.config, dict.fromkeys(left_out))
        flags = self.options.for_simulation()
        return {
            run_folder.COMMAND: "tune",
            "spec": run_folder.digest(format_spec(placeless)),
            "model": model_hash,
            "noise": f"{training.privacy.noise_multiplier:.3g}",  # Earlier tasks can change it.
            "data": portable_digest(bench.simulated.datasets),
            "--metric": goal.metric,
            "--rounds": self.scenario.rounds,
            "--cohort": self.scenario.participation.cohort,
            "--seed": run_folder.digest(flags.seed),
        }

    def _caveats(self, bench: Bench) -> list[str]:
        scenario, rounds = bench.simulated.scenario, self.resolution.task.rounds
        assert scenario.participation
        notes = [*caveats.stand_in(scenario), *caveats.scaled_limits(scenario.participation, scenario.rounds)]
        if isinstance(bench.simulated.datasets.training, Part):
            notes.append(
                f"A fifth of each site's {self.resolution.task.unit.plural} are held out. The noise is still that "
                "of the stated sizes, so a trial has a little less to learn from than the task will."
            )
        if scenario.rounds < rounds:
            notes.append(
                f"A trial stops after round {scenario.rounds:,} of {rounds:,}, which favours settings that start "
                "fast. Simulate the best spec in full before you rely on it."
            )
        return notes

    def _run(self, search: Search, bench: Bench, tuning: Tuning) -> Tuning:
        def play(number: int, settings: Values) -> Checks:
            with contextlib.closing(bench.run(search.space.task_with(settings))) as rounds:
                for done, metrics in rounds:
                    self.on_round(number, done, self.scenario.rounds)
                    yield done, metrics

        deadline = time.monotonic() + 60 * (self.options.minutes or float("inf"))
        if done := len(search.finished()):
            self.notify(f"Resuming the study {tuning.study}, which has {counted(done, 'finished trial')}.")
            tuning = self._record(search, bench, tuning)
        for done_here in itertools.count():
            if len(tuning.trials) >= self.options.trials or (tuning.trials and time.monotonic() > deadline):
                break
            # A trial that has outlasted two of this process's has probably been killed.
            search.queue_the_start(even_if_running=done_here == 2)
            number = search.try_one(play)
            tuning = self._record(search, bench, tuning)
            self.on_trial(next(each for each in tuning.trials if each.number == number), tuning)
        if not tuning.best:
            message = f"none of the {counted(len(tuning.trials), 'trial')} reached the last round with a finite result"
            raise InputError.of(message, "raise --trials, or check the scale of the inputs")
        return tuning

    def _record(self, search: Search, bench: Bench, tuning: Tuning) -> Tuning:
        """Under a lock, so that of two processes in one folder, the one that knows more writes last."""
        with run_folder.writing(tuning.path), locked(tuning.path, wait=True):
            tuning = dataclasses.replace(tuning, trials=tuple(search.finished()))
            edges = search.space.at_the_edge(tuning.best.settings) if tuning.best else []
            warnings = (
                warning(f"the best {search.space.field(name)} is at the edge of what was searched", _AGAIN)
                for name in edges
            )
            tuning = dataclasses.replace(tuning, warnings=tuple(warnings))
            if tuning.best:
                tuning = dataclasses.replace(tuning, spec=self._write_best(search.space, tuning, tuning.best))
            text = page.render(tuning, self.resolution.task.population_name, self._settings(bench, tuning))
            write_private(tuning.path / layout.REPORT_HTML, text.encode())
        return tuning

    def _write_best(self, space: Space, tuning: Tuning, best: Trial) -> pathlib.Path:
        """Writes the run folder's spec. One that is no trial's has been edited, so the best goes beside it."""

        def spec_of(trial: Trial) -> bytes:
            return edited(self.spec, space.changes(trial.settings), first, _note(space, trial))

        def is_free(path: pathlib.Path) -> bool:
            if not os.path.lexists(path):
                return True
            with path.open("rb") as file:
                return file.read(2 * MAX_BYTES) in map(spec_of, (best, *tuning.trials))

        first = tuning.path / layout.SPEC
        path = next(filter(is_free, itertools.chain([first], names_beside(first))))
        if path != tuning.spec:
            self.notify(f"{first} has changed since tune wrote it, so the best spec is now at {path}.")
        Destination.claim(path, "--run_dir", "spec", lambda _: "").write(spec_of(best))
        return path

    def _settings(self, bench: Bench, tuning: Tuning) -> dict[str, str]:
        datasets, rules = bench.simulated.datasets, self.scenario.participation
        assert rules
        judges, held_out = datasets.evaluation.ids, counted(bench.held_out_examples, "example")
        return {
            "Rounds": f"{self.scenario.rounds:,} of {self.resolution.task.rounds:,}",
            "Training clients": f"{len(datasets.training.ids):,}, and {rules.cohort:,} in a round",
            "Held out": held_out if datasets.pooled else f"{held_out} of {counted(len(judges), 'client')}",
            "Noise": "the real task's, with the same draws in every trial",
            "Study": tuning.study,
        }


def _may_be_rare(task: Task, model: Model) -> bool:
    """From even odds, a rare outcome's loss tells mostly how far the bias has come, and little of the risks' order."""
    if len(model.outputs) > 1 or not (model.outputs[0].loss_name or "").startswith("binary_"):
        return False
    if share := task.model.outcome_share:
        return min(share, 1 - share) < _RARE
    steps = task.privacy.request.records if task.privacy else None
    return task.unit is Unit.PERSON or bool(steps and steps.sizes)


def _starts_at_the_rate(task: Task, bench: Bench) -> bool:
    """The loss then tells of the risks' order and of their size, while the area would let a small clip shrink them."""
    if not (share := task.model.outcome_share) or task.model.label.class_weights:
        return False
    at_the_rate = -share * math.log(share) - (1 - share) * math.log(1 - share)
    return bench.initial_loss() < (at_the_rate + math.log(2)) / 2  # Nearer to that than to even odds.


def _note(space: Space, best: Trial) -> str:
    return f"`build_task tune` chose {', '.join(map(space.field, best.settings))}. No ε covers that choice."


def _open_folder(folder: pathlib.Path, identity: run_folder.Identity, notes: tuple[str, ...]) -> None:
    """Several processes may search in one folder."""
    run_folder.check_contents(folder, {run_folder.COMMAND: identity[run_folder.COMMAND]})
    with run_folder.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder, wait=True):
            run_folder.check_contents(folder, identity, may_change="--trials and --minutes")
            write_private(folder / run_folder.DESCRIPTION, run_folder.describe(identity, caveats=notes))
