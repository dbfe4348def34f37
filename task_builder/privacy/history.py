"""The tasks that came before this one: those that its spec lists, and those that made its initial weights."""

import dataclasses
import json
from collections.abc import Iterable

from task_builder.proto.privacy_report_pb2 import TaskRecord
from task_builder.runtime.accounting.cost import Cost, Sampled
from task_builder.support.diagnostics import Diagnostic

# The fields of some of a report's conditions.
SAMPLING = "differential_privacy.sampling"
SEPARATION = "policies.min_separation_policy.minimum_separation"
DELTA = "policies.model_release_policy.dp_delta"
EXACT_METRICS = "differential_privacy.exact_metrics"
PUBLIC_DATA_TASKS = "differential_privacy.public_data_tasks"
ADAPTED = "model.adapted_to_public_data"
FORMAT = "format_version"  # The bundle's.
STATISTICS = "data.statistics"
EARLIER_TASKS = "differential_privacy.earlier_tasks"

UNKNOWN_ORIGIN = (
    "Not known: the model carries no privacy record. If it was trained on the same people's data, "
    "that is counted only if earlier_tasks lists it."
)
UNREAD_ORIGIN = "Not known: the model was not read. A build counts any privacy record that it carries."


@dataclasses.dataclass(frozen=True)
class History:
    tasks: tuple[TaskRecord, ...] = ()  # Each once.
    initial_weights: str = UNKNOWN_ORIGIN  # Where they came from, in a sentence.
    why_no_total: str = ""  # Empty if these tasks and the new one can be added up.
    problems: tuple[Diagnostic, ...] = ()
    counted: tuple[TaskRecord, ...] = ()  # Those of them with a guarantee for the new task's unit of privacy.

    @property
    def uncounted(self) -> list[TaskRecord]:
        """Those that may have read private data, and that no total can include."""
        return [task for task in self.tasks if not (task.public_data or task in self.counted)]


def stated_cost(tasks: Iterable[TaskRecord]) -> Cost:
    return sum((_from_message(task.cost) for task in tasks), Cost())


def unconditional_cost(tasks: Iterable[TaskRecord]) -> Cost:
    return sum((_from_message(t.unconditional_cost if t.conditions else t.cost) for t in tasks), Cost())


def as_message(cost: Cost) -> TaskRecord.Cost:
    return TaskRecord.Cost(mu=cost.mu, sampled=[TaskRecord.Sampled(**s._asdict()) for s in cost.sampled])


def _from_message(cost: TaskRecord.Cost) -> Cost:
    return Cost(cost.mu, tuple(Sampled(s.noise_multiplier, s.probability, s.times) for s in cost.sampled))


def is_sound(task: TaskRecord) -> bool:
    """Whether a record from a file holds what a build could have written. NaN fails every comparison."""
    if task.no_guarantee:
        return bool(task.id)
    costs = [task.cost, *([task.unconditional_cost] if task.conditions else [])]
    return bool(task.id and 0 <= task.epsilon < 1e300 and 0 < task.delta < 1) and all(
        0 <= cost.mu <= 1e100
        and (cost.mu or cost.sampled)
        and len(cost.sampled) <= 1
        and all(
            1e-100 <= each.noise_multiplier <= 1e100 and 1e-30 <= each.probability <= 1 and each.times > 0
            for each in cost.sampled
        )
        for cost in costs
    )


def way_to_a_total(history: History) -> str:
    names = dict.fromkeys(task.name for task in history.uncounted)
    return (
        "start from another model or other data.statistics, or take that task out of earlier_tasks. If it read only "
        f"public data, write differential_privacy {{ public_data_tasks: [{', '.join(map(json.dumps, names))}] }}"
    )
