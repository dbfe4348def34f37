"""Gives a bundle from an earlier release the privacy plan that a build now stores. The files stay as they are."""

from task_builder.privacy.mechanisms import FITTED_FIELDS, Mechanism
from task_builder.privacy.plan import (
    MetricsNoise,
    MetricsRequest,
    PrivacyPlan,
    PrivacyRequest,
    RecordSteps,
    Sampling,
    Unit,
)
from task_builder.proto.report_pb2 import TaskReport
from task_builder.proto.spec_pb2 import TaskConfig, TaskMode


def plan_from_report(report: TaskReport, config: TaskConfig) -> PrivacyPlan:
    """It has all that decides ε. What only guided the choice of the noise is left at its default."""
    task, privacy = report.task, report.privacy
    mechanism, participation, steps = privacy.mechanism, privacy.participation, privacy.records
    sampling = Sampling[participation.sampling]
    stated = config.differential_privacy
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
        unit=Unit.RECORD if steps.batch_size else Unit.PARTICIPANT,
        records=RecordSteps(steps.records_per_site, steps.batch_size, steps.steps_in_a_round)
        if steps.batch_size
        else None,
    )
    return PrivacyPlan(
        request=request,
        mechanism=Mechanism[mechanism.type],
        sampling=sampling,
        noise_multiplier=privacy.noise_multiplier,
        update_noise_multiplier=mechanism.update_noise_multiplier,
        clipped_count_stddev=request.clipped_count_stddev,
        parameters=tuple((n, tuple(getattr(mechanism, n))) for n in FITTED_FIELDS if getattr(mechanism, n)),
        gap=participation.gap,
        participations=most,
        epsilon=privacy.epsilon,
        metrics=metrics_noise,
    )
