"""Delivers a shipment, going on from wherever its journal has got to.

Each task comes to exist exactly once, on a server whose create is not idempotent and cannot be undone. The
artifacts go in an order that lets no task start with one missing or stale.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence

from task_builder.bundle import layout
from task_builder.diagnostics import Diagnostic, InputError, error, warning
from task_builder.proto.tasks_pb2 import Task
from task_builder.storage import gcs
from task_builder.storage.places import Place
from task_builder.storage.store import Holds, Store
from task_builder.targets.odp.upload.journal import Journal, Stage, StuckError
from task_builder.targets.odp.upload.shipment import (
    CHECKPOINT,
    SERVER_PLAN,
    Artifact,
    Shipment,
    Slot,
    fresh_checkpoint,
    slots_in_replies,
)
from task_builder.targets.odp.upload.task_server import NotCreatedError, TaskServer, TaskServerError


class Filling:
    """Looks at every place before it writes to any."""

    def __init__(self, slots: Sequence[Slot], files: Mapping[tuple[str, Artifact], bytes]) -> None:
        self._store, self._files = Store(), files
        self._found = {slot: self._store.compare(slot.place, self._data(slot)) for slot in slots}

    @property
    def occupied(self) -> list[Slot]:
        """The places where `fill` would replace something."""
        return [slot for slot, found in self._found.items() if found is Holds.SOMETHING_ELSE]

    @property
    def server_plans(self) -> list[Slot]:
        """The places that already hold a server plan, ours or not."""
        return [
            s for s, found in self._found.items() if s.artifact is SERVER_PLAN and found is not Holds.NOTHING
        ]

    def fill(self, journal: Journal, progress: Callable[[str], None]) -> None:
        found = dict(self._found)
        if self.occupied:  # An old server plan must not meet new artifacts.
            for slot in self.server_plans:
                self._store.remove(slot.place)
                found[slot] = Holds.NOTHING
        for slot in found:
            if slot.artifact is SERVER_PLAN and slot.phase not in journal.record.released:
                journal.note(released=(*journal.record.released, slot.phase))
            if found[slot] is not Holds.THE_SAME:
                progress(f"Uploading {slot.title} to {slot.place}")
                self._store.write(slot.place, self._data(slot))
            if str(slot.place) not in journal.record.filled:
                journal.note(filled=(*journal.record.filled, str(slot.place)))

    def _data(self, slot: Slot) -> bytes:
        return self._files[slot.phase, slot.artifact]


@dataclasses.dataclass(frozen=True)
class Delivery:
    shipment: Shipment
    journal: Journal
    progress: Callable[[str], None]

    def to_server(
        self, server: TaskServer, local_folders: tuple[Place, ...], *, retry_create: bool = False
    ) -> list[Slot]:
        """Creates the tasks and fills the URLs that they are given. It never replaces a file."""
        if not local_folders:
            gcs.require_library()
        files = self._files()  # All that can fail on this machine comes before the first create.
        started = set()
        for phase, task in self.shipment.tasks.items():
            if known := self.journal.record.tasks.get(phase):
                if has_started(server, task.population_name, phase, known):
                    started.add(phase)
            else:
                self.progress(f"Creating the {phase} task")
                create_once(server, self.journal, phase, task, retry_create=retry_create)
            slots = slots_in_replies(self.journal.record.tasks, local_folders)

        # What a running task has been given is the server's now.
        filled = self.journal.record.filled
        filling = Filling([s for s in slots if s.phase not in started or str(s.place) not in filled], files)
        if filling.occupied:
            # A task starts from whatever is at its URLs, even if we did not put it there.
            released = {*self.journal.record.released, *(slot.phase for slot in filling.server_plans)}
            self.journal.note(released=tuple(sorted(released)))
            slot = filling.occupied[0]
            raise StuckError(error(f"{slot.place}, the place for {slot.title}, already holds something else"))
        self._finish(filling)
        return slots

    def to_slots(self, slots: Sequence[Slot], *, replace: bool) -> None:
        filling = Filling(slots, self._files())
        if filling.occupied and not replace:
            message = f"{filling.occupied[0].place} already holds something else"
            help = (
                "choose another place; or, if no task runs from these files, replace them with --allow_repeat"
            )
            raise InputError(error(message, help))
        self._finish(filling)

    def _files(self) -> dict[tuple[str, Artifact], bytes]:
        files = dict(self.shipment.files)
        if layout.TRAINING in self.shipment.tasks:
            files[layout.TRAINING, CHECKPOINT] = self.journal.checkpoint(self._fresh_checkpoint)
        return files

    def _fresh_checkpoint(self) -> bytes:
        self.progress("Making a checkpoint with fresh noise")
        return fresh_checkpoint(self.shipment.bundle)

    def _finish(self, filling: Filling) -> None:
        filling.fill(self.journal, self.progress)
        self.journal.note(stage=Stage.COMPLETE)


def check_evaluation(shipment: Shipment) -> list[Diagnostic]:
    """Warns of what a server would make of the evaluation task, or refuses it."""
    if not (task := shipment.tasks.get(layout.EVALUATION)):
        return []
    source, warnings = task.info.evaluation_info, []
    if layout.TRAINING not in shipment.tasks:
        if not source.training_task_id:
            help = "set evaluation.source_training_task_id in the spec, and build again"
            raise InputError(error("the evaluation task names no training task", help))
        warnings.append(warning("an evaluation's metrics leave devices without noise, and no ε covers them"))
    elif source.training_population_name != task.population_name:
        message = "the evaluation follows the training task of this upload, not source_training_population"
        warnings.append(warning(message, "to evaluate another task, build with mode: EVAL_ONLY"))
    if not task.info.traffic_weight:
        message = "the evaluation task has a traffic weight of 0, so no device will run it"
        warnings.append(warning(message, "raise evaluation_traffic, and build again"))
    return warnings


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
