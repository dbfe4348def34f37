"""A task's own privacy record, and the total of it and the tasks before it."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from task_builder.privacy.accountant import Accountant
from task_builder.privacy.conditions import Guarantee, guarantee_on
from task_builder.privacy.figures import at_most, exactly
from task_builder.privacy.history import (
    EARLIER_TASKS,
    PUBLIC_DATA_TASKS,
    History,
    as_message,
    stated_cost,
    unconditional_cost,
    way_to_a_total,
)
from task_builder.privacy.odds import odds_of
from task_builder.privacy.plan import PrivacyPlan, Unit
from task_builder.proto.privacy_report_pb2 import PrivacyReport, TaskRecord
from task_builder.proto.report_pb2 import TaskReport
from task_builder.proto.spec_pb2 import TaskConfig, TaskMode
from task_builder.support.diagnostics import Diagnostic, quoted, sentence, warning

if TYPE_CHECKING:
    from task_builder.targets.target import Target


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def task_record(
    task_id: str, report: TaskReport, plan: PrivacyPlan | None, targets: Sequence["Target"]
) -> TaskRecord:
    record = TaskRecord(
        id=task_id,
        name=report.task.population_name,
        units=plan.request.unit.nouns(targets, plan.request.sites_per_person)
        if plan
        else Unit.PARTICIPANT.nouns(targets),
        targets=report.task.targets,
        only_evaluates=report.task.mode == TaskMode.EVAL_ONLY,
    )
    if not plan:
        record.no_guarantee = (
            "it only evaluates, without noise" if record.only_evaluates else "it adds no noise"
        )
        return record
    guarantee = guarantee_on(plan, targets)
    stated, holding = (
        each.cost(plan.noise_multiplier) for each in (Accountant.for_plan(plan), guarantee.accountant)
    )
    record.epsilon, record.delta = plan.epsilon, plan.request.delta
    record.releases_exact_values = plan.request.exact_metrics
    record.cost.CopyFrom(as_message(stated))
    if holding != stated:
        record.unconditional_cost.CopyFrom(as_message(holding))
        record.conditions.extend(each.description for each in guarantee.unmet if each.without)
    return record


def add_total(
    report: TaskReport, plan: PrivacyPlan | None, history: History, targets: Sequence["Target"], task_id: str
) -> None:
    privacy = report.privacy
    privacy.initial_weights = history.initial_weights
    privacy.tasks.extend([*history.tasks, task_record(task_id, report, plan, targets)])
    for task in privacy.tasks:
        task.ClearField("total_so_far")
    if not plan:
        return
    if budget := plan.request.total_target_epsilon:
        privacy.total_target_epsilon = budget
    add_conditions(privacy, plan, history, targets)
    add_odds(privacy, history)
    if history.why_no_total:
        privacy.why_no_total = f"{sentence(history.why_no_total)}."
        return

    accountant, so_far = Accountant.for_plan(plan), []
    for task in privacy.tasks:
        if not task.public_data:
            so_far.append(task)
            task.total_so_far = accountant.epsilon_of(stated_cost(so_far))
    privacy.total_epsilon = privacy.tasks[-1].total_so_far
    privacy.assumptions.extend(
        f"The earlier task {quoted(task.name)} has no guarantee, and read only public data, as a spec declares."
        for task in history.tasks
        if task.public_data
    )
    if not (history.counted and budget):
        return
    privacy.summary += (
        f" With the earlier {'tasks' if history.counted[1:] else 'task'}, the total is "
        f"ε = {at_most(privacy.total_epsilon)} at the same δ, against a budget of {exactly(budget)}."
    )
    privacy.assumptions.append(
        "The total counts each listed task once and in full, and no other. Each kept its own report's assumptions."
    )
    privacy.not_covered.extend(
        f"What the earlier task {quoted(task.name)} released without noise, such as its metrics."
        for task in history.counted
        if task.releases_exact_values
    )


def add_odds(privacy: PrivacyReport, history: History) -> None:
    tasks = [*(() if history.why_no_total else history.counted), privacy.tasks[-1]]
    privacy.odds.CopyFrom(PrivacyReport.Odds(**vars(odds_of(unconditional_cost(tasks)))))


def add_conditions(
    privacy: PrivacyReport, plan: PrivacyPlan, history: History, targets: Sequence["Target"]
) -> None:
    """Those that come from the earlier tasks."""
    privacy.conditions.extend(_inherited(history))
    if not (history.tasks and privacy.conditions):
        return
    guarantee = guarantee_on(plan, targets)
    privacy.unconditional_epsilon, privacy.unconditional_delta = guarantee.epsilon, guarantee.delta
    if history.counted and not history.why_no_total:
        privacy.unconditional_total_epsilon = holding_total(guarantee, plan, history.counted)
    if privacy.verdict == PrivacyReport.GUARANTEED:
        privacy.verdict = PrivacyReport.CONDITIONAL


def holding_total(guarantee: Guarantee, plan: PrivacyPlan, earlier: Sequence[TaskRecord]) -> float:
    """The total that counts on no condition, of this task's or of theirs."""
    accountant = guarantee.accountant
    return accountant.epsilon_of(unconditional_cost(earlier) + accountant.cost(plan.noise_multiplier))


def may_miss_a_condition(task: TaskRecord) -> bool:
    return "device" in task.units and not task.targets


def _inherited(history: History) -> Iterator[PrivacyReport.Condition]:
    if history.why_no_total:
        description = f"No ε holds for all the tasks together, since {history.why_no_total}."
        yield PrivacyReport.Condition(field=PUBLIC_DATA_TASKS, description=description, unbounded=True)
    for task in history.counted:
        name = f"The earlier task {quoted(task.name)}"
        if task.conditions:
            description = f"{name} has a conditional ε. {' '.join(task.conditions)}"
            yield PrivacyReport.Condition(field=EARLIER_TASKS, description=description)
        if task.releases_exact_values:
            description = (
                f"{name} released exact values, such as its metrics, which the total does not cover."
            )
            yield PrivacyReport.Condition(field=EARLIER_TASKS, description=description, unbounded=True)
        if may_miss_a_condition(task):
            description = (
                f"{name} has a record from an earlier release, which does not show whether its ε counts on a "
                "separation that ODP does not keep. If earlier_tasks lists its bundle, that is worked out."
            )
            yield PrivacyReport.Condition(field=EARLIER_TASKS, description=description, unbounded=True)


def inherited_warnings(
    plan: PrivacyPlan, history: History, targets: Sequence["Target"]
) -> Iterator[Diagnostic]:
    for each in _inherited(history):
        fact = each.description.removesuffix(".")
        help = "tell your privacy reviewer that the total may not cover all of that task"
        if each.field == PUBLIC_DATA_TASKS:
            help = way_to_a_total(history)
        elif not each.unbounded:
            guarantee = guarantee_on(plan, targets)
            total = at_most(holding_total(guarantee, plan, history.counted))
            fact += f". What holds is a total of ε = {total} at δ = {at_most(guarantee.delta)}"
            help = "rely on that figure, unless the earlier task's server did meet the condition"
        yield warning(f"the total is conditional. {fact}", help, field=EARLIER_TASKS)


def simulated(task: TaskRecord) -> TaskRecord:
    """What stands in a model's record for a simulation of the task."""
    return TaskRecord(
        id=digest([task.id, "simulated"]),
        name=task.name,
        simulated=True,
        no_guarantee="it was a simulation, which protects none of the data that it read",
    )


def task_id_of(resolved: TaskConfig, report: TaskReport, history: History, weights: str) -> str:
    """The same for the same task, wherever its files lie. `weights` tells the initial weights from any others."""
    config = TaskConfig()
    config.CopyFrom(resolved)
    config.model.ClearField("path")
    if config.data.statistics:  # Its values are in the columns by now.
        config.data.ClearField("statistics")
    config.differential_privacy.ClearField("earlier_tasks")
    spec = config.SerializeToString(deterministic=True).hex()
    earlier = sorted(task.id for task in history.tasks)
    # The verdict tells apart a build with --skip_dp_aggregator, which no spec shows.
    return digest([spec, list(report.task.targets), report.privacy.verdict, weights, earlier])
