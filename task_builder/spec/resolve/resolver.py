"""Validates a spec, has its privacy accounted for, and returns the Task that every later stage reads."""

import dataclasses
import pathlib

from task_builder.privacy.mechanisms import FITTED_FIELDS
from task_builder.privacy.plan import PrivacyPlan, PrivacyRequest
from task_builder.proto import spec_pb2
from task_builder.spec.resolve import cautions, limits, privacy, records, serving, statistics, total
from task_builder.spec.resolve.cautions import check_decoding
from task_builder.spec.resolve.columns import resolve_columns
from task_builder.spec.resolve.data import resolve_data
from task_builder.spec.resolve.model import resolve_metrics, resolve_model
from task_builder.spec.resolve.options import ResolveOptions
from task_builder.spec.resolve.phases import resolve_evaluation, resolve_training
from task_builder.spec.resolve.privacy import check_metrics_are_readable, check_noise_scale
from task_builder.spec.resolve.section import Findings, Section
from task_builder.spec.resolve.secure_aggregation import resolve_keyholder
from task_builder.spec.task import Evaluation, Mode, Task, Training
from task_builder.spec.text.schema import blocks, is_repeated
from task_builder.spec.text.source import file_order
from task_builder.spec.text.spec import Spec
from task_builder.support.diagnostics import Diagnostic, InputError, Severity, has_errors, warning

DEFAULT_BATCH_SIZE = 3
ALL_BATCHES = -1
_PROCESS = "federated_learning.learning_process"
_EVALUATION_PRIVACY = (
    "population_size",
    "exact_metrics",
    "metrics_cap",
    "earlier_tasks",
    "public_data_tasks",
    "secure_aggregation",
)


@dataclasses.dataclass(frozen=True)
class Draft:
    task: Task  # Has no privacy plan yet. If there are errors, it holds stand-ins and must not be used.
    request: PrivacyRequest | None  # None if there is nothing to account for, or an input to it is at fault.
    root: Section  # The resolved spec, and the findings.
    earlier_paths: tuple[pathlib.Path, ...]
    described: PrivacyRequest | None = None  # With EVAL_ONLY: of the training that the spec describes.
    statistics_path: pathlib.Path | None = None


def draft_task(spec: Spec, options: ResolveOptions) -> Draft:
    root = _sound_copy(spec)
    check_decoding(root)
    process, policies = root[_PROCESS], root["policies"]
    population = serving.resolve_population_name(root, options)
    mode = Mode[root.choice("mode", "TRAINING_ONLY")]
    keyholder_key = resolve_keyholder(root, options)
    if mode is Mode.STATISTICS:
        statistics.ignore_training(root)
    statistics_path = total.statistics_path(root)
    if statistics_path and not options.statistics:  # Whoever tried to read it has said why.
        root.findings.faulty.add("data.statistics")
    resolve_columns(root, options.statistics)
    budget, tally, evaluation = policies["model_release_policy"], None, None
    training: Training | None
    if mode is Mode.STATISTICS:
        tally, training, request = statistics.resolve_statistics(root, options)
        policies["dataset_policy"].get("batch_size", statistics.DEFAULT_BATCH_SIZE)
    else:
        help = "give the length of the task, as in num_max_training_rounds: 1000"
        rounds = budget.require("num_max_training_rounds", help)
        if root.is_sound("mode"):
            root["differential_privacy"].ignore([statistics.MOST_ROWS], "it is only for STATISTICS")
        evaluation = _evaluation(root, mode, population, options)
        training, request = _training(root, mode, rounds, evaluation, options)
    described = None
    if mode is Mode.EVAL_ONLY:
        described, request = request, _evaluation_request(root, evaluation, options)
    serving.check_distinct_urls(process, root["federated_learning.evaluation"])
    is_silent = (
        training
        and training.release_only_noised_values
        and not root["differential_privacy"].has("metrics_share")
    )
    if is_silent and not evaluation and root.is_sound("mode"):
        process.ignore(["metrics"], "with release_only_noised_values, training reports no metrics")
    metrics, unknown_metrics = resolve_metrics(process)
    max_batches = (
        ALL_BATCHES
        if tally
        else policies["dataset_policy"].get("max_training_batches_per_client", ALL_BATCHES)
    )
    separation = policies["min_separation_policy"].message
    task = Task(
        population_name=population,
        mode=mode,
        rounds=budget.message.num_max_training_rounds,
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
        data=resolve_data(root),
        tally=tally,
    )
    paths = tuple(total.earlier_paths(root))
    root.findings.diagnostics.extend(options.history.problems)
    if request:
        request = total.with_history(
            root, dataclasses.replace(request, keyholder_key=keyholder_key), options.history
        )
    return Draft(task, request, root, paths, described, statistics_path)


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


def _evaluation_request(
    root: Section, evaluation: Evaluation | None, options: ResolveOptions
) -> PrivacyRequest | None:
    settings = root["differential_privacy"]
    if not evaluation or not root.is_sound("mode"):
        return None
    if not (options.skip_dp_aggregator or settings.has("exact_metrics")):
        return privacy.resolve_evaluation_request(root, evaluation, options)
    message = "this task only evaluates and its metrics get no noise, so it has no privacy guarantee"
    cause = "--skip_dp_aggregator" if options.skip_dp_aggregator else "exact_metrics"
    found = warning(message, f"without {cause} they are noised", field=settings.path_of("exact_metrics"))
    root.findings.diagnostics.append(found)
    return None


def _training(
    root: Section, mode: Mode, rounds: int, evaluation: Evaluation | None, options: ResolveOptions
) -> tuple[Training | None, PrivacyRequest | None]:
    process, settings = root[_PROCESS], root["differential_privacy"]
    if not root.is_sound("mode") and not process["runtime_config"].has("report_goal"):
        return None, None  # The mode may have been meant as EVAL_ONLY.
    if records.stated_unit(root).within_a_site and not options.skip_dp_aggregator:
        records.require_noised_metrics(root)
    if mode is Mode.EVAL_ONLY:
        process.ignore(["artifact_building"], "EVAL_ONLY builds no training task")
        if not _describes_training(root, options):
            if root.is_sound(settings.path, f"{_PROCESS}.runtime_config"):
                _ignore_training(root)
            return None, None
        options = dataclasses.replace(options, build_artifact_only=False)
    training = resolve_training(process, settings, rounds, options)
    if not options.skip_dp_aggregator:
        return training, privacy.resolve_request(root, training, evaluation, options)

    privacy.check_goal_fits(root, process["runtime_config"])
    if mode is not Mode.EVAL_ONLY:
        privacy.warn_of_no_noise(root)
        if training.release_only_noised_values:
            message = "is true, but with --skip_dp_aggregator nothing is noised"
            settings.error("release_only_noised_values", message, "remove the field or the flag")
    return training, None


def _describes_training(root: Section, options: ResolveOptions) -> bool:
    settings = root["differential_privacy"]
    is_adaptive = privacy.adapts_clip_norm(settings.message)
    has_clip = options.skip_dp_aggregator or is_adaptive or settings.has("clip_norm")
    return has_clip and root[_PROCESS]["runtime_config"].has("report_goal")


def _ignore_training(root: Section) -> None:
    reason = "EVAL_ONLY builds no training task"
    process = root[_PROCESS]
    process.ignore(
        [field.name for field in process.message.DESCRIPTOR.fields if field.name != "metrics"], reason
    )
    root["policies"].ignore(["min_separation_policy", "data_availability_policy"], reason)
    settings = root["differential_privacy"]
    fields = settings.message.DESCRIPTOR.fields
    settings.ignore([field.name for field in fields if field.name not in _EVALUATION_PRIVACY], reason)


@dataclasses.dataclass(frozen=True)
class Resolution:
    task: Task
    config: spec_pb2.TaskConfig  # With the defaults and the noise written out, and no ignored field.
    warnings: tuple[Diagnostic, ...]
    notes: tuple[str, ...] = ()  # What `config` leaves unsaid on purpose; format_spec makes comments of them.


def resolve(spec: Spec, options: ResolveOptions) -> Resolution:
    """On any error, raises InputError with every diagnostic, warnings too, located and in file order."""
    draft = draft_task(spec, options)
    findings = draft.root.findings
    plan, described = _plan(draft, options), _described_plan(draft)
    cautions.check_nulls(draft.root)
    if not has_errors(findings.diagnostics):
        cautions.check_rounds_can_fill(draft.root, draft.task, plan, options.serving)
    if has_errors(findings.diagnostics):
        raise InputError(*_located(findings))

    task, config = draft.task, draft.root.message
    notes: tuple[str, ...] = ()
    if task.training and options.skip_dp_aggregator:
        notes = ("Built with --skip_dp_aggregator: the privacy fields below were not applied.",)
    elif task.training:
        # Only the training that EVAL_ONLY describes can be without a plan here; it is then left out.
        own = plan if task.built_training else described
        training = dataclasses.replace(task.training, privacy=own) if own else None
        task = dataclasses.replace(task, training=training)
        if plan and task.built_training:
            notes = _write_plan(plan, config.differential_privacy)
    if task.evaluation and not task.built_training:
        task = dataclasses.replace(task, evaluation=dataclasses.replace(task.evaluation, privacy=plan))
    check_metrics_are_readable(draft.root, task)
    if task.tally and plan:
        statistics.check_statistics_are_readable(draft.root, task.tally, plan)
    _remove_empty_blocks(config)
    return Resolution(task, config, _located(findings), notes)


def _located(findings: Findings) -> tuple[Diagnostic, ...]:
    """With EVAL_ONLY, the budget is read for the described training too."""
    return tuple(sorted(map(findings.spec.locate, dict.fromkeys(findings.diagnostics)), key=file_order))


def _can_account(draft: Draft) -> bool:
    """After a syntax error the fields may not be the ones that were meant, and the user wants a quick answer."""
    return not draft.root.findings.spec.has_syntax_errors and draft.root.is_sound("mode")


def _described_plan(draft: Draft) -> PrivacyPlan | None:
    if draft.described is None or not _can_account(draft):
        return None
    from task_builder.privacy.planner import plan_privacy

    plan, diagnostics = plan_privacy(draft.described, allow_overspend=True)
    if plan is None:
        cause = next(found for found in diagnostics if found.severity is Severity.ERROR)
        message = f"describes a training task that could not be built, so that is ignored: {cause.message}"
        draft.root.warn("differential_privacy", message, "make it match the training task, or remove it")
    return plan


def _plan(draft: Draft, options: ResolveOptions) -> PrivacyPlan | None:
    findings, request = draft.root.findings, draft.request
    if request is None or not _can_account(draft):
        return None
    from task_builder.privacy.planner import plan_privacy  # SciPy takes a while to import.

    plan, diagnostics = plan_privacy(request, allow_overspend=options.skip_dp_check)
    findings.diagnostics.extend(diagnostics)
    if plan:
        settings = draft.root["differential_privacy"]
        check_noise_scale(settings, plan.noise_multiplier, request.clip_norm, request.report_goal)
        # The resolved spec states the noise, and must resolve to the same Task.
        parameters = dict(request.parameters) | dict(plan.parameters)
        stated = dataclasses.replace(
            request,
            noise_multiplier=plan.noise_multiplier,
            parameters=tuple((name, parameters[name]) for name in FITTED_FIELDS if name in parameters),
            bands=plan.strategy.bands or request.bands,
        )
        plan = dataclasses.replace(plan, request=stated)
    return plan


def _remove_empty_blocks(config: spec_pb2.TaskConfig) -> None:
    for _, block in reversed(list(blocks(config))):  # Innermost first.
        for field, value in block.ListFields():
            if field.message_type and not is_repeated(field) and not value.ListFields():
                block.ClearField(field.name)


def _write_plan(plan: PrivacyPlan, settings: spec_pb2.DifferentialPrivacy) -> tuple[str, ...]:
    """Writes the noise into the resolved spec. What was derived or chosen stays a note, not a statement."""
    request = plan.request
    notes = []
    settings.noise_multiplier = plan.noise_multiplier
    for name, values in plan.parameters:
        getattr(settings, name)[:] = values
    settings.bands = plan.strategy.bands or settings.bands
    if request.mechanism is None:
        notes.append(f"AUTO chose {plan.mechanism.name}")
    if request.clipped_count_stddev is None and plan.clipped_count_stddev is not None:
        notes.append(f"Derived from report_goal: clipped_count_stddev: {plan.clipped_count_stddev}")
    return tuple(notes)
