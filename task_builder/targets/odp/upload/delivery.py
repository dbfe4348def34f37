"""Delivers a bundle's artifacts, going on from wherever the journal has got to.

Each task comes to exist exactly once, on a server whose create is not idempotent and cannot be undone. The
artifacts go in an order that lets no task start with one missing or stale.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence

from task_builder.bundle import layout
from task_builder.proto.tasks_pb2 import Task
from task_builder.support.diagnostics import Diagnostic, InputError, error, warning
from task_builder.support.disk import explaining_full_disk
from task_builder.support.storage.places import Place
from task_builder.targets.odp.limits import LONGEST_NAME
from task_builder.targets.odp.upload.artifacts import (
    CHECKPOINT,
    SERVER_PLAN,
    Artifact,
    Artifacts,
    Slot,
    fresh_checkpoint,
    slots_in_replies,
)
from task_builder.targets.odp.upload.journal import Journal, Stage, StuckError
from task_builder.targets.odp.upload.population import BlockedError, refuse_if_blocked
from task_builder.targets.odp.upload.store import Holds, Store
from task_builder.targets.odp.upload.task_server import NotCreatedError, TaskServer, TaskServerError


class Filling:
    """Looks at every place before it writes to any."""

    def __init__(
        self, store: Store, slots: Sequence[Slot], files: Mapping[tuple[str, Artifact], bytes]
    ) -> None:
        self._store, self._files = store, files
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

    def fill(self, journal: Journal, progress: Callable[[str], None], *, replace: bool) -> None:
        """Every upload writes in one order. So of two that do not replace, the loser stops before it adds a file."""
        found, write = dict(self._found), self._store.write if replace else self._store.create
        if self.occupied:  # An old server plan must not meet new artifacts.
            for slot in self.server_plans:
                self._store.remove(slot.place)
                found[slot] = Holds.NOTHING
        for slot in found:
            if slot.artifact is SERVER_PLAN and slot.phase not in journal.record.released:
                journal.note(released=(*journal.record.released, slot.phase))
            if found[slot] is not Holds.THE_SAME:
                progress(f"Uploading {slot.title} to {slot.place}")
                write(slot.place, self._data(slot))
            if str(slot.place) not in journal.record.filled:
                journal.note(filled=(*journal.record.filled, str(slot.place)))

    def _data(self, slot: Slot) -> bytes:
        return self._files[slot.phase, slot.artifact]


@dataclasses.dataclass(frozen=True)
class Delivery:
    artifacts: Artifacts
    journal: Journal
    progress: Callable[[str], None]
    store: Store = dataclasses.field(default_factory=Store)

    def to_server(
        self, server: TaskServer, local_folders: tuple[Place, ...], *, retry_create: bool = False
    ) -> list[Slot]:
        """Creates the tasks and fills the URLs that they are given. It never replaces a file."""
        if not local_folders:
            self.store.sign_in()
        files = self._files()  # All that can fail on this machine comes before the first create.
        if self.artifacts.tasks.keys() - self.journal.record.tasks.keys():
            self._look_before_creating(server, retry_create=retry_create)
        started = set()
        for phase, task in self.artifacts.tasks.items():
            if known := self.journal.record.tasks.get(phase):
                if has_started(server, task.population_name, phase, known):
                    started.add(phase)
            else:
                self.progress(f"Creating the {phase} task")
                self._create(server, phase)
            slots = slots_in_replies(self.journal.record.tasks, local_folders)

        # What a running task has been given is the server's now.
        filled = self.journal.record.filled
        filling = Filling(
            self.store, [s for s in slots if s.phase not in started or str(s.place) not in filled], files
        )
        if filling.occupied:
            # A task starts from whatever is at its URLs, even if we did not put it there.
            released = {*self.journal.record.released, *(slot.phase for slot in filling.server_plans)}
            self.journal.note(released=tuple(sorted(released)))
            slot = filling.occupied[0]
            raise StuckError.of(f"{slot.place}, the place for {slot.title}, already holds something else")
        self._finish(filling, replace=False)
        return slots

    def to_slots(self, slots: Sequence[Slot], *, replace: bool) -> None:
        files = self._files()
        if replace:  # Only this takes a lock, which in a bucket needs the right to delete.
            with self.store.alone_at((slot.place for slot in slots), self._tell_of_wait):
                self._finish(Filling(self.store, slots, files), replace=True)
            return
        filling = Filling(self.store, slots, files)
        if filling.occupied:
            message = f"{filling.occupied[0].place} already holds something else"
            help = (
                "choose another place; or, if no task runs from these files, replace them with --allow_repeat"
            )
            raise InputError.of(message, help)
        self._finish(filling, replace=False)

    def _tell_of_wait(self, folder: Place) -> None:
        self.progress(f"Waiting for another upload to {folder}")

    def _look_before_creating(self, server: TaskServer, *, retry_create: bool) -> None:
        in_doubt = self.journal.record.unanswered
        try:
            self._look(server)
        except TaskServerError:
            if not (in_doubt and retry_create):
                raise
        if self.journal.record.unanswered and not retry_create:
            raise TaskServerError(_not_found(in_doubt))

    def _look(self, server: TaskServer) -> None:
        """Adopts a task whose answer was lost, and refuses to go on if somebody else's is in the way.

        Finding neither proves nothing, since the request may still be on its way.
        """
        existing, record = server.tasks_of(self.artifacts.population), self.journal.record
        for task in existing:
            if record.unanswered and task.correlation_id == record.correlation_id(record.unanswered):
                self._note_created(record.unanswered, task)
        try:
            refuse_if_blocked(existing, self.artifacts.tasks, self.journal.record)
        except BlockedError as refusal:
            if record.unanswered in refusal.phases:
                self.journal.note(unanswered="")
            raise

    def _create(self, server: TaskServer, phase: str) -> None:
        """Leaves the server's own copy of the task in the journal."""
        record = self.journal.record
        request = _request(self.artifacts.tasks[phase], record.correlation_id(phase), record.tasks)
        self.journal.note(unanswered=phase)
        try:
            self._note_created(phase, server.create(request))
        except NotCreatedError:
            self.journal.note(unanswered=record.unanswered)
            raise
        except TaskServerError as failure:
            with contextlib.suppress(TaskServerError):
                self._look(server)
            if phase not in self.journal.record.tasks:
                raise TaskServerError(*failure.diagnostics, _not_found(phase)) from None

    def _note_created(self, phase: str, task: Task) -> None:
        self.journal.note(unanswered="", tasks={**self.journal.record.tasks, phase: task})

    def _files(self) -> dict[tuple[str, Artifact], bytes]:
        files = dict(self.artifacts.files)
        if layout.TRAINING in self.artifacts.tasks:
            files[layout.TRAINING, CHECKPOINT] = self.journal.checkpoint(self._fresh_checkpoint)
        return files

    def _fresh_checkpoint(self) -> bytes:
        self.progress("Making a checkpoint with fresh noise")
        with explaining_full_disk():
            return fresh_checkpoint(self.artifacts.bundle)

    def _finish(self, filling: Filling, *, replace: bool) -> None:
        filling.fill(self.journal, self.progress, replace=replace)
        self.journal.note(stage=Stage.COMPLETE)


def check_tasks(artifacts: Artifacts) -> list[Diagnostic]:
    """Warns of what a server would make of the tasks, or refuses them."""
    if (length := len(artifacts.population)) > LONGEST_NAME:
        message = f"the population's name has {length} characters, and the server stores only {LONGEST_NAME}"
        raise InputError.of(message, "build with a shorter --population_name")
    if not (task := artifacts.tasks.get(layout.EVALUATION)):
        return []
    source, warnings = task.info.evaluation_info, []
    if layout.TRAINING not in artifacts.tasks:
        if not source.training_task_id:
            help = "set evaluation.source_training_task_id in the spec, and build again"
            raise InputError.of("the evaluation task names no training task", help)
    elif source.training_population_name != task.population_name:
        message = "the evaluation follows the training task of this upload, not source_training_population"
        warnings.append(warning(message, "to evaluate another task, build with mode: EVAL_ONLY"))
    if not task.info.traffic_weight:
        message = "the evaluation task has a traffic weight of 0, so no device will run it"
        warnings.append(warning(message, "raise evaluation_traffic, and build again"))
    return warnings


def has_started(server: TaskServer, population: str, phase: str, known: Task) -> bool:
    """Checks that a task from an earlier attempt is still ours, and can still run."""
    task = server.get(population, known.task_id)
    if task is None or task.correlation_id != known.correlation_id:
        raise StuckError.of(f"{server.url} no longer has the {phase} task {known.task_id} of this upload")
    if task.status in (Task.CANCELED, Task.FAILED):
        raise StuckError.of(f"{phase} task {known.task_id} is {Task.Status.Name(task.status)}")
    return task.status in (Task.OPEN, Task.COMPLETED)


def _request(task: Task, correlation_id: str, created: Mapping[str, Task]) -> Task:
    request = copy.deepcopy(task)
    request.correlation_id = correlation_id
    if training := created.get(layout.TRAINING):
        request.info.evaluation_info.training_population_name = task.population_name
        request.info.evaluation_info.training_task_id = training.task_id
    return request


def _not_found(phase: str) -> Diagnostic:
    return error(f"the {phase} task was asked for, but no answer came and a search did not find it")
