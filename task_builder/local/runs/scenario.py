"""What a run will do, from the bundle's spec and the options. It needs no TensorFlow."""

import dataclasses
import math

from task_builder.bundle import layout
from task_builder.bundle.reading import Bundle
from task_builder.local.runs.options import SimulationOptions
from task_builder.proto.report_pb2 import TaskReport
from task_builder.proto.spec_pb2 import Evaluation, RuntimeConfig, TaskConfig
from task_builder.report.statement.verdict import unit_of
from task_builder.runtime.round.participation import Limits
from task_builder.spec.resolve.serving import over_selected
from task_builder.support.diagnostics import InputError, Location, error
from task_builder.targets import targets_named
from task_builder.targets.target import serving_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class Participation(Limits):
    """Who is invited to a round. `most_rounds` is None when the gap alone keeps a client within the limit."""

    cohort: int  # The report goal, or those who stand in for it.
    over_selected: int = 0  # How many more are invited, if so many are free.
    dropouts: float = 0.0  # The chance that one who is invited sends nothing.
    min_examples: int = 1
    poisson: bool = False
    groups: int = 1  # That are sampled from in turn.
    stand_in: bool = False  # The cohort is below the report goal, so the limits give way to a small data set.
    few_clients: int | None = None  # How many the data has, if a stand-in's limits have to give way.

    @property
    def invited(self) -> int:
        """With Poisson sampling, the mean."""
        return self.cohort + self.over_selected

    def clients_needed(self, rounds: int) -> int:
        return self.fewest_participants(self.cohort, rounds, self.invited)

    def groups_among(self, clients: int) -> int:
        """Fewer than the task's, if the data's clients are too few for each of those to fill a round."""
        return max(1, min(self.groups, clients // self.invited))

    def until(self, round_number: int) -> Limits:
        """The limits that can be kept up to this round. They do not depend on where a run stops."""
        if not self.few_clients:
            return Limits(self.gap, self.most_rounds)
        turns = math.ceil(self.invited * round_number / self.few_clients)
        gap = min(self.gap, (self.few_clients - self.cohort) // self.invited + 1)
        return Limits(gap, self.most_rounds and max(self.most_rounds, turns))


@dataclasses.dataclass(frozen=True)
class EvaluationSchedule:
    goal: int
    period: int  # In rounds.
    in_hours: bool  # The spec gives the period in hours, and a round counts as one.
    most_evaluations: int | None = None  # For one client.
    noised_for: int | None = (
        None  # With noised metrics: the real report goal, which the clients stand in for.
    )
    over_selected: int = 0
    dropouts: float = 0.0
    last_round: int = 0  # The task's, which is always evaluated.


@dataclasses.dataclass(frozen=True)
class Scenario:
    rounds: int
    report_goal: int
    participation: Participation | None  # None when nothing is trained.
    evaluation: EvaluationSchedule | None

    @property
    def scale(self) -> float:
        """How many devices one training client stands in for."""
        return self.report_goal / self.participation.cohort if self.participation else 1.0


def scenario_of(bundle: Bundle, config: TaskConfig, options: SimulationOptions) -> Scenario:
    task = bundle.report.task
    trains, evaluates = (bundle.has(layout.ROUNDS, phase) for phase in (layout.TRAINING, layout.EVALUATION))
    problems = _size_problems(bundle.report, options, trains=trains)
    target = {"tflite": "odp", "litert": "litert"}.get(options.device_runtime)
    if target and not bundle.has(target):
        problems[
            f"--device_runtime={options.device_runtime} needs the phone's program, which this bundle lacks"
        ] = f"build it with {target} among --targets"
    if options.baselines and (bundle.finds_statistics or not trains):
        problems["--baselines needs a task that trains a model, which this bundle lacks"] = (
            "leave the flag out"
        )
    if options.eval_data is not None and not (evaluates or options.baselines):
        problems["--eval_data needs an evaluation task, which this bundle lacks"] = (
            "build it with mode: TRAINING_AND_EVAL"
        )
    if problems:
        place = Location(str(bundle.path))
        raise InputError(*(error(message, help, location=place) for message, help in problems.items()))

    cohort = options.cohort or task.report_goal
    if not trains:  # The model never changes, so there is no schedule to keep.
        noised_for = task.report_goal if bundle.report.privacy.HasField("metrics") else None
        more = _over_selected(bundle.report, config.federated_learning.evaluation, cohort, options.dropouts)
        schedule = EvaluationSchedule(cohort, 1, False, None, noised_for, more, options.dropouts or 0.0)
        return Scenario(options.rounds or 1, task.report_goal, None, schedule)
    return Scenario(
        rounds=options.rounds or task.rounds,
        report_goal=task.report_goal,
        participation=_participation(bundle.report, config, cohort, options.dropouts),
        evaluation=_schedule(bundle, config, options) if evaluates else None,
    )


def training_scenario(report: TaskReport, config: TaskConfig, rounds: int | None, cohort: int) -> Scenario:
    """For a task that is not built, and leaving its evaluation out."""
    if problems := _size_problems(report, SimulationOptions(rounds=rounds, cohort=cohort), trains=True):
        raise InputError(*(error(message, help) for message, help in problems.items()))
    task = report.task
    return Scenario(rounds or task.rounds, task.report_goal, _participation(report, config, cohort), None)


def _size_problems(report: TaskReport, options: SimulationOptions, *, trains: bool) -> dict[str, str]:
    task = report.task
    problems = {}
    if (options.rounds or 0) > task.rounds:
        reason = "and its privacy accounting covers no more" if trains else "and no more"
        problems[f"--rounds is {options.rounds:,}, but the task has {task.rounds:,} rounds {reason}"] = (
            "ask for fewer, or raise num_max_training_rounds in the spec and build again"
        )
    if (options.cohort or 0) > task.report_goal:
        problems[f"--cohort is {options.cohort:,}, above the report goal of {task.report_goal:,}"] = (
            "a stand-in cohort is smaller than the real one; leave the flag out to use the goal"
        )
    if unit_of(report).within_a_site and 0 < (options.cohort or 0) < task.report_goal:
        problems["--cohort cannot stand in for sites that each add noise of their own"] = "leave the flag out"
    return problems


def _over_selected(
    report: TaskReport,
    cohort: RuntimeConfig | Evaluation,
    goal: int,
    dropouts: float | None,
    *,
    poisson: bool = False,
) -> int:
    """Without a share of dropouts, they are taken to cancel the over-selection, and neither is played."""
    if dropouts is None or not (poisson or serving_of(targets_named(report.task.targets)).over_selects):
        return 0
    return over_selected(goal, cohort.over_selection_rate) - goal


def _participation(
    report: TaskReport, config: TaskConfig, cohort: int, dropouts: float | None = None
) -> Participation:
    gap = max(config.policies.min_separation_policy.minimum_separation, 1)
    privacy = config.differential_privacy
    limit = privacy.max_participations
    # A stored report may count on sampling that its spec does not state, and that no server then does.
    poisson = bool(privacy.sampling) and report.privacy.participation.sampling == "POISSON"
    runtime = config.federated_learning.learning_process.runtime_config
    return Participation(
        cohort=cohort,
        over_selected=_over_selected(report, runtime, cohort, dropouts, poisson=poisson),
        dropouts=dropouts or 0.0,
        gap=gap,
        most_rounds=limit if 0 < limit < math.ceil(report.task.rounds / gap) else None,
        min_examples=max(config.policies.data_availability_policy.min_example_count, 1),
        poisson=poisson,
        groups=report.privacy.participation.groups or 1,
        stand_in=cohort < report.task.report_goal,
    )


def _schedule(bundle: Bundle, config: TaskConfig, options: SimulationOptions) -> EvaluationSchedule:
    evaluation, privacy = config.federated_learning.evaluation, bundle.report.privacy
    _, period, unit = evaluation.checkpoint_selector.split("_")
    goal = evaluation.report_goal
    if options.cohort and options.eval_data is None:
        goal = min(goal, options.cohort)
    return EvaluationSchedule(
        goal,
        int(period),
        unit == "hour",
        evaluation.max_participations or None,
        evaluation.report_goal
        if privacy.HasField("metrics") and not unit_of(bundle.report).within_a_site
        else None,
        _over_selected(bundle.report, evaluation, goal, options.dropouts),
        options.dropouts or 0.0,
        bundle.report.task.rounds,
    )
