"""A stored report, as this release reads it."""

from task_builder.bundle.reading import Bundle, read_config
from task_builder.privacy.history import History
from task_builder.privacy.plan import (
    BltBuffers,
    Mechanism,
    MetricsNoise,
    MetricsRequest,
    PrivacyPlan,
    PrivacyRequest,
    RecordSteps,
    Sampling,
)
from task_builder.proto.privacy_report_pb2 import PrivacyReport
from task_builder.proto.report_pb2 import TaskReport
from task_builder.proto.spec_pb2 import TaskMode
from task_builder.report.statement.assembling import diagnostic_entry
from task_builder.report.statement.verdict import ADAPTED, FORMAT, has_guarantee
from task_builder.support.diagnostics import Diagnostic, Location, printable, sentence, warning
from task_builder.targets import targets_named
from task_builder.targets.target import Condition, Target


def weaknesses(bundle: Bundle) -> tuple[Diagnostic, ...]:
    """What is known to be wrong with a bundle of format 1."""
    if bundle.manifest.format_version > 1 or not has_guarantee(bundle.report):
        return ()
    message = (
        "this bundle's noise has a weakness, so its ε does not hold: the noise is float32 and lies on a lattice, "
        "from which a released model can show whether a participant took part"
    )
    if bundle.report.privacy.mechanism.blt_decays or bundle.report.privacy.mechanism.tree_rounds:
        message += ", and a round that is run again from a backup repeats its noise"
    place = Location(printable(str(bundle.path)))
    return (
        warning(
            message, "build it again with this release before it trains on people's data", location=place
        ),
    )


def why_outdated(bundle: Bundle, target: Target) -> str:
    """A job carries its own server, so a later release cannot mend it. Empty if nothing is wrong with it."""
    is_old = bundle.manifest.format_version < 3 and not bundle.report.privacy.HasField("records")
    if not (is_old and Condition.FIXED_COHORT in target.enforces):
        return ""
    return (
        f"an earlier release built the {target.name} job, which replaces a {target.unit} that sends nothing, "
        f"so one {target.unit}'s data can move a round further than ε allows for"
    )


def current_report(bundle: Bundle) -> TaskReport:
    """Formats 1 and 2 knew fewer conditions, so their verdict is worked out again. The files stay as they are."""
    if bundle.manifest.format_version > 2 or not has_guarantee(bundle.report):
        return bundle.report
    from task_builder.privacy.conditions import guarantee_on  # SciPy takes a while to import.
    from task_builder.privacy.totals import add_conditions, task_record

    report, plan, targets = TaskReport(), stored_plan(bundle), targets_named(bundle.report.task.targets)
    report.CopyFrom(bundle.report)
    privacy = report.privacy
    privacy.ClearField("conditions")
    if privacy.verdict == PrivacyReport.CONDITIONAL:
        privacy.verdict = PrivacyReport.GUARANTEED
    guarantee_on(plan, targets).write_into(privacy)
    if privacy.tasks:
        own, restated = privacy.tasks[-1], task_record("", report, plan, targets)
        own.conditions[:], own.targets[:] = restated.conditions, restated.targets
        if restated.conditions:
            own.unconditional_cost.CopyFrom(restated.unconditional_cost)
        if own.releases_exact_values and not plan.request.exact_metrics:
            privacy.conditions.add(
                field=ADAPTED, description=f"Not covered: {privacy.not_covered[0]}", unbounded=True
            )
        add_conditions(privacy, plan, stored_history(report), targets)
    for target in targets:
        if why := why_outdated(bundle, target):
            privacy.conditions.add(
                field="targets", target=target.title, description=f"{sentence(why)}.", unbounded=True
            )
    for found in weaknesses(bundle):
        privacy.conditions.add(field=FORMAT, description=f"{sentence(found.message)}.", unbounded=True)
        report.diagnostics.append(diagnostic_entry(found))
    if privacy.conditions and privacy.verdict == PrivacyReport.GUARANTEED:
        privacy.verdict = PrivacyReport.CONDITIONAL
    return report


def stored_history(report: TaskReport) -> History:
    """If there is no total, `counted` may also hold a task with another unit of privacy."""
    earlier, why = tuple(report.privacy.tasks[:-1]), report.privacy.why_no_total.removesuffix(".")
    counted = tuple(task for task in earlier if not (task.no_guarantee or task.public_data))
    return History(earlier, why_no_total=why[:1].lower() + why[1:], counted=counted)


def stored_plan(bundle: Bundle) -> PrivacyPlan:
    """Of a bundle that has a guarantee."""
    task, privacy = bundle.report.task, bundle.report.privacy
    mechanism, participation, steps = privacy.mechanism, privacy.participation, privacy.records
    sampling = Sampling[participation.sampling]
    stated = read_config(bundle).differential_privacy
    is_silent = stated.release_only_noised_values and task.mode == TaskMode.TRAINING_ONLY
    # The cap of a task that only evaluates is that of its metrics.
    most = participation.rounds if task.mode == TaskMode.EVAL_ONLY else participation.max_participations
    asked = metrics_noise = None
    if privacy.HasField("metrics"):
        metrics = privacy.metrics
        asked = MetricsRequest(
            metrics.share, metrics.cap, metrics.evaluations, metrics.max_evaluations_joined
        )
        metrics_noise = MetricsNoise(
            metrics.training_noise_multiplier, metrics.evaluation_noise_multiplier or None
        )
    request = PrivacyRequest(
        mechanism=Mechanism[mechanism.type],
        rounds=participation.rounds,
        minimum_separation=participation.gap,
        max_participations=most,
        sampling=sampling if stated.sampling else Sampling.NONE,
        population_size=participation.population_size or None,
        report_goal=task.report_goal,
        max_aggregation_size=task.max_aggregation_size,
        target_epsilon=privacy.target_epsilon,
        delta=privacy.delta,
        noise_multiplier=privacy.noise_multiplier,
        clip_norm=mechanism.clip_norm,
        clipped_count_stddev=mechanism.clipped_count_stddev or None,
        metrics=asked,
        exact_metrics=not (asked or is_silent),
        records=RecordSteps(steps.records_per_site, steps.batch_size, steps.steps_in_a_round)
        if steps.batch_size
        else None,
    )
    buffers = BltBuffers(tuple(mechanism.blt_decays), tuple(mechanism.blt_scales))
    return PrivacyPlan(
        request=request,
        mechanism=Mechanism[mechanism.type],
        sampling=sampling,
        noise_multiplier=privacy.noise_multiplier,
        update_noise_multiplier=mechanism.update_noise_multiplier,
        clipped_count_stddev=request.clipped_count_stddev,
        blt=buffers if buffers.decays else None,
        gap=participation.gap,
        participations=most,
        epsilon=privacy.epsilon,
        metrics=metrics_noise,
        banded=tuple(mechanism.band_coefficients),
    )
