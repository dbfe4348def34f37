"""A task's own privacy record, and the total of it and the tasks before it."""

import hashlib
import json
from collections.abc import Sequence

from task_builder.diagnostics import Diagnostic, warning
from task_builder.diagnostics.wording import quoted, sentence
from task_builder.frontend.resolve.resolver import Resolution
from task_builder.frontend.resolve.total import EARLIER_TASKS
from task_builder.privacy.accountant import Accountant
from task_builder.privacy.figures import at_most, exactly
from task_builder.privacy.history import History, as_message, stated_cost, unconditional_cost
from task_builder.privacy.plan import PrivacyPlan
from task_builder.proto.privacy_report_pb2 import PrivacyReport, TaskRecord
from task_builder.proto.report_pb2 import TaskReport
from task_builder.proto.spec_pb2 import TaskConfig, TaskMode
from task_builder.report.record_statement import NOT_COVERED
from task_builder.report.served import as_served
from task_builder.targets import records
from task_builder.targets.target import Target, units_of


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def task_record(
    task_id: str, report: TaskReport, plan: PrivacyPlan | None, targets: Sequence[Target]
) -> TaskRecord:
    by_record = bool(plan and plan.request.records)
    record = TaskRecord(
        id=task_id, name=report.task.population_name, units=units_of(targets, by_record=by_record)
    )
    if not plan:
        only_evaluates = report.task.mode == TaskMode.EVAL_ONLY
        record.no_guarantee = "it only evaluates, without noise" if only_evaluates else "it adds no noise"
        return record
    served = as_served(plan, targets)
    stated, holding = (
        each.cost(plan.noise_multiplier) for each in (Accountant.for_plan(plan), served.accountant)
    )
    record.epsilon, record.delta = plan.epsilon, plan.request.delta
    record.releases_exact_values = bool(set(report.privacy.not_covered) - set(NOT_COVERED))
    record.cost.CopyFrom(as_message(stated))
    if holding != stated:
        record.unconditional_cost.CopyFrom(as_message(holding))
        record.conditions.extend(each.description for each in served.unmet)
    return record


def add_total(report: TaskReport, resolution: Resolution, history: History, weights: str) -> None:
    """`weights` tells the initial weights from any others."""
    training, privacy = resolution.task.built_training, report.privacy
    plan = training.privacy if training else None
    task_id = _task_id(resolution.config, report, history, weights)
    privacy.tasks.extend([*history.tasks, task_record(task_id, report, plan, records(report.task.targets))])
    privacy.initial_weights = history.initial_weights
    for task in privacy.tasks:
        task.ClearField("total_so_far")
    if not plan:
        return
    if history.why_no_total:
        privacy.why_no_total = f"{sentence(history.why_no_total)}."
        return

    accountant = Accountant.for_plan(plan)
    for count, task in enumerate(privacy.tasks, start=1):
        task.total_so_far = accountant.epsilon_of(stated_cost(privacy.tasks[:count]))
    privacy.total_epsilon = privacy.tasks[-1].total_so_far
    if budget := plan.request.total_target_epsilon:
        privacy.total_target_epsilon = budget
    if not history.tasks:
        return
    privacy.summary += (
        f" With the earlier {'tasks' if history.tasks[1:] else 'task'}, the total is "
        f"ε = {at_most(privacy.total_epsilon)} at the same δ"
        + (f", against a budget of {exactly(budget)}." if budget else ".")
    )
    privacy.assumptions.append(
        "The total counts each listed task once and in full, and no other. Each kept its own report's assumptions."
    )
    privacy.not_covered.extend(
        f"What the earlier task {quoted(task.name)} released without noise, such as its metrics."
        for task in history.tasks
        if task.releases_exact_values
    )
    _add_conditions(privacy, plan, history, records(report.task.targets))


def _add_conditions(
    privacy: PrivacyReport, plan: PrivacyPlan, history: History, targets: Sequence[Target]
) -> None:
    inherited = [task for task in history.tasks if task.conditions]
    if not (inherited or privacy.conditions):
        return
    served = as_served(plan, targets)
    privacy.unconditional_epsilon, privacy.unconditional_delta = served.epsilon, served.delta
    privacy.unconditional_total_epsilon = served.accountant.epsilon_of(unconditional_cost(privacy.tasks))
    for task in inherited:
        privacy.conditions.add(field=EARLIER_TASKS, description=_inherited(task))
    if privacy.verdict == PrivacyReport.GUARANTEED:
        privacy.verdict = PrivacyReport.CONDITIONAL


def _inherited(task: TaskRecord) -> str:
    return f"The earlier task {quoted(task.name)} has a conditional ε. {' '.join(task.conditions)}"


def inherited_warnings(plan: PrivacyPlan, history: History, targets: Sequence[Target]) -> list[Diagnostic]:
    inherited = [task for task in history.tasks if task.conditions]
    if history.why_no_total or not inherited:
        return []
    accountant = as_served(plan, targets).accountant
    holds = accountant.epsilon_of(unconditional_cost(history.tasks) + accountant.cost(plan.noise_multiplier))
    message = (
        f"the total is conditional. {' '.join(map(_inherited, inherited))} "
        f"What holds is a total of ε = {at_most(holds)} at δ = {at_most(accountant.request.delta)}"
    )
    help = "rely on that figure, unless the earlier task's server did meet the condition"
    return [warning(message, help, field=EARLIER_TASKS)]


def simulated(task: TaskRecord) -> TaskRecord:
    """What stands in a model's record for a simulation of the task."""
    return TaskRecord(
        id=digest([task.id, "simulated"]),
        name=task.name,
        simulated=True,
        no_guarantee="it was a simulation, which protects none of the data that it read",
    )


def _task_id(resolved: TaskConfig, report: TaskReport, history: History, weights: str) -> str:
    """The same for the same task, wherever its files lie."""
    config = TaskConfig()
    config.CopyFrom(resolved)
    config.model.ClearField("path")
    config.differential_privacy.ClearField("earlier_tasks")
    spec = config.SerializeToString(deterministic=True).hex()
    earlier = sorted(task.id for task in history.tasks)
    # The verdict tells apart a build with --skip_dp_aggregator, which no spec shows.
    return digest([spec, list(report.task.targets), report.privacy.verdict, weights, earlier])
