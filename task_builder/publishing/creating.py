"""Makes each task exist exactly once, on a server whose create is not idempotent and cannot be undone."""

import contextlib
import copy
from collections.abc import Mapping

from task_builder.bundle import layout
from task_builder.diagnostics import Diagnostic, error
from task_builder.proto.tasks_pb2 import Task
from task_builder.publishing.journal import Journal, StuckError
from task_builder.publishing.task_server import NotCreatedError, TaskServer, TaskServerError


def create_once(server: TaskServer, journal: Journal, phase: str, task: Task, *, retry_create: bool) -> None:
    """Leaves the server's own copy of the task in the journal."""
    request = _request(task, journal.record.correlation_id(phase), journal.record.tasks)
    created = None
    if journal.record.unanswered == phase:
        try:
            created = server.search(request.population_name, request.correlation_id)
        except TaskServerError as failure:
            if not retry_create:
                raise TaskServerError(*failure.diagnostics, _not_found(phase)) from None
        if not created and not retry_create:
            raise TaskServerError(_not_found(phase))
    created = created or _create(server, journal, phase, request)
    journal.note(unanswered="", tasks={**journal.record.tasks, phase: created})


def has_started(server: TaskServer, population: str, phase: str, known: Task) -> bool:
    """Checks that a task from an earlier attempt is still ours, and can still run."""
    task = server.get(population, known.task_id)
    if task is None or task.correlation_id != known.correlation_id:
        raise StuckError(error(f"{server.url} no longer has the {phase} task {known.task_id} of this upload"))
    if task.status in (Task.CANCELED, Task.FAILED):
        raise StuckError(error(f"{phase} task {known.task_id} is {Task.Status.Name(task.status)}"))
    return task.status in (Task.OPEN, Task.COMPLETED)


def _request(task: Task, correlation_id: str, created: Mapping[str, Task]) -> Task:
    request = copy.deepcopy(task)
    request.correlation_id = correlation_id
    if training := created.get(layout.TRAINING):
        request.info.evaluation_info.training_population_name = task.population_name
        request.info.evaluation_info.training_task_id = training.task_id
    return request


def _create(server: TaskServer, journal: Journal, phase: str, request: Task) -> Task:
    doubted_before = journal.record.unanswered
    journal.note(unanswered=phase)
    try:
        return server.create(request)
    except NotCreatedError:
        journal.note(unanswered=doubted_before)
        raise
    except TaskServerError as failure:
        with contextlib.suppress(TaskServerError):
            if found := server.search(request.population_name, request.correlation_id):
                return found
        raise TaskServerError(*failure.diagnostics, _not_found(phase)) from None


def _not_found(phase: str) -> Diagnostic:
    return error(f"the {phase} task was asked for, but no answer came and a search did not find it")
