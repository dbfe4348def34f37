"""ODP's server allows a population one active task of each kind, and answers a second create with a bare 500."""

import re
from collections.abc import Iterable, Mapping

from task_builder.bundle import layout
from task_builder.proto.tasks_pb2 import Task
from task_builder.support.diagnostics import Diagnostic, InputError, TaskBuilderError, error
from task_builder.targets.odp.upload.journal import JournalEntry

_FROM_AN_EARLIER_RELEASE = re.compile(r"task_builder-[0-9a-f]{32}-training")  # A correlation_id.


class BlockedError(TaskBuilderError):
    """Another upload's task is in the way. Asking again is of no use until it has ended."""

    phases: frozenset[str] = frozenset()


def refuse_if_blocked(existing: Iterable[Task], wanted: Mapping[str, Task], record: JournalEntry) -> None:
    """`existing` are the population's tasks. Only those of `wanted` that are still to be created count."""
    to_create = {phase: task for phase, task in wanted.items() if phase not in record.tasks}
    blockers = {
        phase: task
        for task in existing
        for phase in to_create
        if task.status in (Task.CREATED, Task.OPEN)
        and task.info.HasField(f"{phase}_info")
        and task.correlation_id != record.correlation_id(phase)
    }
    if blockers:
        refusal = BlockedError(*(_in_the_way(phase, task, to_create) for phase, task in blockers.items()))
        refusal.phases = frozenset(blockers)
        raise refusal


def refuse_if_begun_earlier(existing: Iterable[Task], wanted: Mapping[str, Task]) -> None:
    """A spec that an earlier release built gives other files now, so no journal knows that it was uploaded."""
    for task in existing:
        if layout.TRAINING in wanted and _FROM_AN_EARLIER_RELEASE.fullmatch(task.correlation_id):
            message = (
                f"an earlier release uploaded training task {task.task_id} of the population {task.population_name}, "
                "so this upload cannot tell whether it is the same task, and would spend its privacy budget again"
            )
            help = (
                "to start a new task on purpose, whose privacy cost adds to the old one's, "
                "add --allow_repeat, or build with another --population_name"
            )
            raise InputError.of(message, help)


def _in_the_way(phase: str, task: Task, to_create: Mapping[str, Task]) -> Diagnostic:
    message = (
        f"the population {to_create[phase].population_name} has {phase} task {task.task_id}, which is "
        f"{Task.Status.Name(task.status)}, and the server allows it only one active {phase} task"
    )
    help = "wait for that task to end, or build with another --population_name"
    if task.status == Task.CREATED:
        help = (
            "that task is waiting for its artifacts, and nothing cancels it: finish the upload that created it, "
            "or build with another --population_name"
        )
    if phase == layout.EVALUATION and layout.TRAINING in to_create:
        help += "; mode: TRAINING_ONLY needs no evaluation task"
    return error(message, help)
