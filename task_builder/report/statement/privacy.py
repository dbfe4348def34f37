"""The privacy statement: the figures of a task's guarantee, put together with its wording."""

from collections.abc import Sequence
from typing import Any

from task_builder.privacy import noise, planner
from task_builder.privacy.accountant import Accountant
from task_builder.privacy.conditions import Guarantee, guarantee_on
from task_builder.privacy.plan import Condition, PrivacyPlan, Sampling
from task_builder.proto.privacy_report_pb2 import PrivacyReport
from task_builder.report.statement import assumptions, columns, privacy_wording
from task_builder.report.statement.site_steps import record_statement
from task_builder.spec.metrics import MetricChoice
from task_builder.spec.metrics_noise import expected_errors, vector_bound
from task_builder.spec.model_noise import model_noise
from task_builder.spec.task import Task
from task_builder.targets.target import Target, reported_targets

_SPEND_POINTS = 10


def privacy_report(
    task: Task,
    *,
    targets: Sequence[Target],
    unnoised: Sequence[str],
    metrics: Sequence[MetricChoice] | None = None,
) -> PrivacyReport:
    """`unnoised` names, in plain words, what leaves devices without noise in training.

    `metrics` are those that fit the model, once that is known.
    """
    targets = reported_targets(targets)
    training = task.built_training
    steps = task.privacy and task.privacy.request.records
    # There the audit lets only the count of sites leave without noise, which depends on no record.
    not_covered = list(unnoised) if training and not steps else []
    if task.tally and not task.privacy:
        not_covered = ["The statistics themselves, which are exact."]
    if task.evaluation and not task.plan_with_noised_metrics:
        not_covered.append(privacy_wording.EVALUATION_METRICS)
    if not (plan := task.privacy):
        return PrivacyReport(
            verdict=PrivacyReport.NO_GUARANTEE,
            summary=privacy_wording.no_guarantee(task),
            not_covered=not_covered,
        )

    accountant = Accountant.for_plan(plan)
    guarantee = guarantee_on(plan, targets)
    mu = accountant.mu_without_sampling(plan.noise_multiplier)
    report = PrivacyReport(
        verdict=PrivacyReport.OVER_BUDGET if plan.over_budget else PrivacyReport.GUARANTEED,
        epsilon=plan.epsilon,
        delta=plan.request.delta,
        target_epsilon=plan.request.target_epsilon,
        noise_multiplier=plan.noise_multiplier,
        rho=mu * mu / 2,
        sensitivity_squared=accountant.sensitivity_squared(),
        not_covered=not_covered,
        metrics=_metrics(task, plan, task.metrics if metrics is None else metrics),
    )
    if task.tally:
        report.MergeFrom(
            record_statement(plan, steps) if steps else _participant_statement(plan, targets, guarantee)
        )
        report.noise.CopyFrom(
            PrivacyReport.Noise(explanation=columns.noise(task.tally, plan), over_selection_scale=1)
        )
        report.epsilon_by_round.extend(_epsilon_by_round(plan))
    elif training:
        report.MergeFrom(
            record_statement(plan, steps) if steps else _training_statement(plan, targets, guarantee)
        )
        report.epsilon_by_round.extend(_epsilon_by_round(plan))
        left = model_noise(training)
        report.noise.model_stddev, report.noise.most_parameters = left.stddev, left.most_parameters
    else:
        report.MergeFrom(_participant_statement(plan, targets, guarantee))
        report.mechanism.clip_norm = report.metrics.bound
    if plan.request.keyholder_key or (steps and not plan.request.exact_metrics):
        report.epsilon_against_server, report.keyholder_key = plan.epsilon, plan.request.keyholder_key
    if task.data.columns:
        report.assumptions.append(columns.PUBLIC)
    guarantee.write_into(report)
    return report


def _training_statement(plan: PrivacyPlan, targets: Sequence[Target], guarantee: Guarantee) -> PrivacyReport:
    report = _participant_statement(plan, targets, guarantee)
    report.MergeFrom(
        PrivacyReport(
            max_loss=noise.max_loss(plan), noise=_noise(plan, targets), comparison=_comparison(plan)
        )
    )
    return report


def _participant_statement(
    plan: PrivacyPlan, targets: Sequence[Target], guarantee: Guarantee
) -> PrivacyReport:
    assumed, enforced = assumptions.conditions(plan, targets)
    return PrivacyReport(
        summary=privacy_wording.summary(plan, targets, guarantee),
        assumptions=assumed,
        enforced=enforced,
        trust=privacy_wording.trust(plan, targets),
        unit=privacy_wording.unit(targets),
        adjacency=privacy_wording.adjacency(plan, targets),
        accountant=privacy_wording.accountant(plan),
        mechanism=_mechanism(plan),
        participation=_participation(plan, targets),
    )


def _metrics(task: Task, plan: PrivacyPlan, choices: Sequence[MetricChoice]) -> PrivacyReport.Metrics | None:
    if not (plan.metrics and (asked := plan.request.metrics)):
        return None
    return PrivacyReport.Metrics(
        share=asked.share,
        outcome_share=task.model.outcome_share,
        cap=asked.cap,
        bound=vector_bound(choices),
        training_noise_multiplier=plan.metrics.training,
        evaluation_noise_multiplier=plan.metrics.evaluation,
        evaluations=asked.evaluations,
        max_evaluations_joined=asked.participations,
        standard_errors=[
            PrivacyReport.Metrics.Error(**vars(each), useless=each.is_useless)
            for each in expected_errors(task, choices)
        ],
    )


def _mechanism(plan: PrivacyPlan) -> PrivacyReport.Mechanism:
    return PrivacyReport.Mechanism(
        type=plan.mechanism.name,
        description=privacy_wording.mechanism(plan),
        chosen_automatically=plan.request.mechanism is None,
        clip_norm=plan.request.clip_norm,
        update_noise_multiplier=plan.update_noise_multiplier,
        clipped_count_stddev=plan.clipped_count_stddev,
        tree_rounds=plan.strategy.trees(plan.request.rounds),
        tuned_for_final_model=plan.request.tuned_for_final_model and bool(plan.parameters),
        **dict[str, Any](plan.parameters),
    )


def _participation(plan: PrivacyPlan, targets: Sequence[Target]) -> PrivacyReport.Participation:
    sampled, request, asked = plan.sampling is Sampling.POISSON, plan.request, plan.request.metrics
    return PrivacyReport.Participation(
        rounds=plan.request.rounds,
        sampling=plan.sampling.name,
        population_size=plan.request.population if sampled else None,
        sampling_probability=min(1.0, plan.request.sampling_probability * plan.groups) if sampled else None,
        groups=plan.groups if plan.groups > 1 else None,
        gap=plan.gap,
        max_participations=asked.participations if asked and request.only_evaluates else plan.participations,
        sampling_enforced=plan.samples_as_stated and all(Condition.SAMPLING in t.enforces for t in targets),
    )


def _to_mean_update(plan: PrivacyPlan) -> float:
    """From clip norms on the sum to the units of the mean update."""
    return plan.request.clip_norm / plan.request.report_goal


def _noise(plan: PrivacyPlan, targets: Sequence[Target]) -> PrivacyReport.Noise:
    request = plan.request
    takes_exactly_the_goal = not any(target.over_selects for target in targets) and not plan.samples_as_stated
    rounds = noise.round_stddevs(plan) * _to_mean_update(plan)
    figures = PrivacyReport.Noise(
        mean_update_stddev=plan.update_noise_multiplier * _to_mean_update(plan),
        first_round_stddev=rounds[0],
        largest_round_stddev=rounds.max(),
        largest_prefix_sum_stddev=noise.prefix_stddevs(plan).max() * _to_mean_update(plan),
        over_selection_scale=1
        if takes_exactly_the_goal
        else request.max_aggregation_size / request.report_goal,
    )
    figures.explanation = privacy_wording.noise(plan, targets, figures)
    return figures


def _epsilon_by_round(plan: PrivacyPlan) -> list[PrivacyReport.Spend]:
    accountant = Accountant.for_plan(plan)
    total = plan.request.rounds
    stops = {1, *(-(-total * point // _SPEND_POINTS) for point in range(1, _SPEND_POINTS + 1))}
    spends = []
    epsilon = plan.epsilon
    for rounds in sorted(stops, reverse=True):
        # A bound for more rounds holds for fewer.
        epsilon = min(epsilon, accountant.epsilon(plan.noise_multiplier, rounds))
        spends.append(PrivacyReport.Spend(rounds=rounds, epsilon=epsilon))
    return spends[::-1]


def _comparison(plan: PrivacyPlan) -> list[PrivacyReport.Candidate]:
    own = (plan.mechanism, plan.sampling)
    return [
        PrivacyReport.Candidate(
            type=other.mechanism.name,
            sampling=other.sampling.name,
            noise_multiplier=other.noise_multiplier,
            largest_prefix_sum_stddev=noise.prefix_stddevs(other).max() * _to_mean_update(other),
            max_loss=noise.max_loss(other) if other.sampling is Sampling.NONE else None,
            chosen=(other.mechanism, other.sampling) == own,
            final_model_stddev=noise.final_model_stddev(other) * _to_mean_update(other)
            if plan.request.tuned_for_final_model
            else None,
        )
        for other in planner.compare(plan.request, [*planner.automatic_choices(plan.request), own])
    ]
