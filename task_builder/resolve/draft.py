"""Resolves all of a spec that needs no accounting."""

import dataclasses

from task_builder.diagnostics import warning
from task_builder.privacy.plan import PrivacyRequest
from task_builder.proto import spec_pb2
from task_builder.resolve import limits, privacy, serving
from task_builder.resolve.evaluation import resolve_evaluation
from task_builder.resolve.model import resolve_metrics, resolve_model
from task_builder.resolve.options import ResolveOptions
from task_builder.resolve.section import Findings, Section
from task_builder.resolve.training import resolve_training
from task_builder.spec.spec import Spec
from task_builder.task import Evaluation, Mode, Task, Training

DEFAULT_BATCH_SIZE = 3
ALL_BATCHES = -1
_PROCESS = "federated_learning.learning_process"


@dataclasses.dataclass(frozen=True)
class Draft:
    task: Task  # Has no privacy plan yet. If there are errors, it holds stand-ins and must not be used.
    request: PrivacyRequest | None  # None if there is nothing to account for, or an input to it is at fault.
    root: Section  # The resolved spec, and the findings.


def draft_task(spec: Spec, options: ResolveOptions) -> Draft:
    root = _sound_copy(spec)
    process, policies = root[_PROCESS], root["policies"]
    population = serving.resolve_population_name(root, options)
    mode = Mode[root.choice("mode", "TRAINING_ONLY")]
    rounds = policies["model_release_policy"].require(
        "num_max_training_rounds", "give the length of the task, as in num_max_training_rounds: 1000"
    )
    evaluation = _evaluation(root, mode, population, options)
    training, request = _training(root, mode, rounds, options)
    serving.check_distinct_urls(process, root["federated_learning.evaluation"])
    if training and training.release_only_noised_values and not evaluation and root.is_sound("mode"):
        process.ignore(["metrics"], "with release_only_noised_values, training reports no metrics")
    metrics, unknown_metrics = resolve_metrics(process)
    max_batches = policies["dataset_policy"].get("max_training_batches_per_client", ALL_BATCHES)
    separation = policies["min_separation_policy"].message
    task = Task(
        population_name=population,
        mode=mode,
        rounds=rounds,
        use_daf=root.message.use_daf,
        model=resolve_model(root, options),
        batch_size=policies["dataset_policy"].get("batch_size", DEFAULT_BATCH_SIZE),
        max_batches=None if max_batches == ALL_BATCHES else max_batches,
        minimum_separation=separation.minimum_separation,
        separation_index=separation.current_index,
        min_example_count=policies["data_availability_policy"].message.min_example_count,
        metrics=metrics,
        unknown_metrics=unknown_metrics,
        training=training,
        evaluation=evaluation,
    )
    return Draft(task, request, root)


def _sound_copy(spec: Spec) -> Section:
    config = spec_pb2.TaskConfig()
    config.CopyFrom(spec.config)
    faults = list(limits.remove_bad_values(config))
    faulty = {*spec.unreadable, *(fault.field for fault in faults)}
    return Section(config, "", Findings(spec, [*spec.problems, *faults], faulty))


def _evaluation(root: Section, mode: Mode, population: str, options: ResolveOptions) -> Evaluation | None:
    learning = root["federated_learning"]
    if mode is Mode.TRAINING_ONLY and root.is_sound("mode"):
        learning.ignore(
            ["evaluation"], "the mode is TRAINING_ONLY", "remove it, or use mode: TRAINING_AND_EVAL"
        )
        return None
    if not learning.has("evaluation"):
        if root.is_sound("mode"):
            help = "add evaluation { report_goal: 100  evaluation_traffic: 0.2 }, or use mode: TRAINING_ONLY"
            learning.require("evaluation", help, mode.name)
        return None
    privacy.check_goal_fits(root, learning["evaluation"])
    return resolve_evaluation(learning["evaluation"], mode, population, options)


def _training(
    root: Section, mode: Mode, rounds: int, options: ResolveOptions
) -> tuple[Training | None, PrivacyRequest | None]:
    process, settings = root[_PROCESS], root["differential_privacy"]
    if not root.is_sound("mode") and not process["runtime_config"].has("report_goal"):
        return None, None  # The mode may have been meant as EVAL_ONLY.
    if mode is Mode.EVAL_ONLY:
        process.ignore(["artifact_building"], "EVAL_ONLY builds no training task")
        if not _describes_training(root, options):
            if root.is_sound(settings.path, f"{_PROCESS}.runtime_config"):
                _ignore_training(root)
            return None, None
        options = dataclasses.replace(options, build_artifact_only=False)
    training = resolve_training(process, settings, rounds, options)
    if not options.skip_dp_aggregator:
        return training, privacy.resolve_request(root, training.cohort)

    privacy.check_goal_fits(root, process["runtime_config"])
    if mode is not Mode.EVAL_ONLY:
        message = "--skip_dp_aggregator builds a task with no clipping, no noise and no privacy guarantee"
        help = "use it for experiments only, never on people's data"
        root.findings.diagnostics.append(warning(message, help, field=settings.path))
        if training.release_only_noised_values:
            message = "is true, but with --skip_dp_aggregator nothing is noised"
            settings.error("release_only_noised_values", message, "remove the field or the flag")
    return training, None


def _describes_training(root: Section, options: ResolveOptions) -> bool:
    settings = root["differential_privacy"]
    is_adaptive = spec_pb2.DpAggregator.Enum.Name(settings.message.type) in privacy.ADAPTIVE
    has_clip = options.skip_dp_aggregator or is_adaptive or settings.has("clip_norm")
    return has_clip and root[_PROCESS]["runtime_config"].has("report_goal")


def _ignore_training(root: Section) -> None:
    reason = "EVAL_ONLY builds no training task"
    process = root[_PROCESS]
    process.ignore(
        [field.name for field in process.message.DESCRIPTOR.fields if field.name != "metrics"], reason
    )
    root["policies"].ignore(["min_separation_policy", "data_availability_policy"], reason)
    root["policies.model_release_policy"].ignore(["dp_target_epsilon", "dp_delta"], reason)
    root.ignore(["differential_privacy"], f"{reason}, and evaluation adds no noise")
