"""What a job's server is told of its task, and the identity under which it keeps that task's ledger."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from task_builder.privacy.accountant import Accountant
from task_builder.privacy.history import unconditional_cost
from task_builder.privacy.plan import PrivacyPlan, Sampling, Unit
from task_builder.proto.privacy_report_pb2 import TaskRecord
from task_builder.runtime.accounting.cost import Cost
from task_builder.runtime.server.rules import (
    EVALUATIONS,
    EvaluationRules,
    RecordRules,
    Rules,
    Terms,
    TrainingRules,
)
from task_builder.runtime.stored import to_plain
from task_builder.spec.task import Algorithm, Task

_MOST_COSTS = 1000
_MOST_TREE_COSTS = 20  # Each takes up to a tenth of a second, in a tree of more rounds than this:
_SMALL_TREE = 200


def job_rules(task: Task) -> Rules:
    return Rules(
        name=task.population_name,
        training=_training(task),
        evaluation=_evaluation(task),
        batch_size=task.batch_size,
        max_batches=task.max_batches,
        min_example_count=task.min_example_count,
        noised_metrics=task.plan_with_noised_metrics is not None,
        noise=_noise(task),
    )


def _training(task: Task) -> TrainingRules | None:
    if not (training := task.built_training):
        return None
    plan = training.privacy
    odds = plan.sampling_odds if plan and plan.samples_as_stated else None
    return TrainingRules(
        rounds=task.rounds,
        report_goal=training.cohort.report_goal,
        gap=plan.gap if plan else max(task.minimum_separation, 1),
        max_participations=plan.participations if plan else task.rounds,
        sampling_odds=odds,
        release_only_noised_values=not training.sends_exact_values,
        epochs=1 if training.algorithm is Algorithm.FED_SGD else training.client_epochs,
        max_aggregation_size=training.cohort.max_aggregation_size,
        groups=plan.groups if plan and odds else 1,
        finds_statistics=bool(plan and plan.request.finds_statistics),
    )


def _evaluation(task: Task) -> EvaluationRules | None:
    if not task.evaluation:
        return None
    evaluation, asked = task.evaluation, task.privacy and task.privacy.request.metrics
    return EvaluationRules(
        evaluation.cohort.report_goal,
        evaluation.every_rounds,
        # All that ε pays for, whatever restarts and rebuilds do to the schedule.
        asked.participations if asked else evaluation.max_participations,
        evaluation.cohort.max_aggregation_size,
    )


def _noise(task: Task) -> dict[str, Any]:
    if not (plan := task.privacy):
        return {}
    noise: dict[str, Any] = {"noise_multiplier": plan.noise_multiplier}
    noise |= {name: list(values) for name, values in plan.parameters}
    if metrics := plan.request.metrics:
        noise["metrics_share"] = metrics.share
        noise[EVALUATIONS] = (
            f"{metrics.evaluations} evaluations, of which a site joins at most {metrics.participations}"
        )
    return noise


def record_rules(task: Task, key: str) -> RecordRules | None:
    """A build with other noise has another key, and so is another task to a site."""
    if not ((plan := task.privacy) and task.unit.within_a_site):
        return None
    evaluations = plan.request.metrics.participations if plan.request.metrics else 0
    cost = Accountant.for_plan(plan).cost(plan.noise_multiplier)
    sizes = dict(plan.request.records.sizes) if plan.request.records else {}
    return RecordRules(
        key, plan.epsilon, plan.request.delta, plan.participations, evaluations, cost, task.unit.value, sizes
    )


def terms(plan: PrivacyPlan, tasks: Sequence[TaskRecord]) -> Terms:
    """`tasks` are those of the build's privacy record, its own last."""
    request = plan.request
    same_unit = [task for task in tasks[:-1] if Unit.named_in(task.units) is request.unit]
    if request.unit is Unit.PERSON:
        same_unit = [task for task in same_unit if task.units == tasks[-1].units]
    counted = (task for task in same_unit if not task.no_guarantee)
    return Terms(
        unit=request.unit.at(request.sites_per_person),
        total=request.total_target_epsilon or request.target_epsilon,
        delta=request.delta,
        ids=[tasks[-1].id],
        earlier={task.id: unconditional_cost([task]) for task in counted},
        has_exact_metrics=request.exact_metrics,
    )


def costs_by_round(plan: PrivacyPlan) -> list[tuple[int, Cost]]:
    """A long task has them at even steps, and a round between two counts as the later one."""
    accountant, rounds = Accountant.for_plan(plan), plan.request.rounds
    steps = _MOST_TREE_COSTS if rounds > _SMALL_TREE and plan.strategy.trees(rounds) else _MOST_COSTS
    if plan.request.counts_in_full:
        steps = 1
    numbers = sorted({-(-rounds * step // steps) for step in range(1, steps + 1)})
    return [(number, accountant.cost(plan.noise_multiplier, number)) for number in numbers]


def identity(
    task: Task, weights: Mapping[str, np.ndarray], loss: str | None, vocabularies: Sequence[str] = ()
) -> str:
    """A hash of what the training means: another release, processor, metric or evaluation leaves it as it is.

    A task whose identity changes starts again from its first round. So each value is listed here by hand, and a new
    setting may add an entry only for tasks that use it. A test fails for one that is not declared harmless.
    """
    meaning: list[Any] = [loss]
    for name, weight in weights.items():
        meaning.append([name, weight.shape, hashlib.sha256(weight.tobytes()).hexdigest()])
    if vocabularies:
        meaning.append(["vocabularies", *sorted(set(vocabularies))])
    if task.data.columns:
        meaning.append(["columns", to_plain(task.tally or task.data.columns)])
    if training := task.built_training:
        rate = training.schedule
        meaning += [
            [task.rounds, training.cohort.report_goal, max(task.minimum_separation, 1), task.batch_size],
            [training.algorithm.name, training.client_epochs, task.max_batches, training.proximal_strength],
            *(
                [o.name, o.learning_rate, dict(o.parameters)]
                for o in (training.client_optimizer, training.server_optimizer)
            ),
            [rate.warmup_rounds, rate.decay.name, rate.decay_rounds, rate.final_fraction],
        ]
        if request := training.privacy and training.privacy.request:
            meaning += [
                [request.mechanism.name if request.mechanism else "AUTO", request.clip_norm],
                [request.target_epsilon, request.delta, request.participations, request.clipped_count_stddev],
                request.sampling_probability if request.sampling is Sampling.POISSON else None,
            ]
            if records := request.records:
                meaning.append([request.unit.name, records.records_per_site])
                meaning += [["sites", sorted(records.sizes)]] * bool(records.sizes)
                if request.unit is Unit.PERSON:
                    meaning.append([task.data.person_column, records.most_rows, request.sites_per_person])
        labels = {"": task.model.label} | {output.name: output.label for output in task.model.outputs}
        meaning += [
            [name, label.ignore_class, label.class_weights]
            for name, label in sorted(labels.items())
            if label.ignore_class is not None or label.class_weights
        ]
        meaning += ["weighted examples"] * bool(task.model.weight_name)
    elif plan := task.privacy:
        meaning.append(
            ["EVAL_ONLY", plan.request.target_epsilon, plan.request.delta, bool(plan.request.records)]
        )
    if task.privacy and task.privacy.request.keyholder_key:
        meaning.append(["secure_aggregation", task.privacy.request.keyholder_key])
    return hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()[:16]
