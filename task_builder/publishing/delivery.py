"""The two ways to deliver a shipment. Each goes on from wherever its journal has got to."""

import dataclasses
from collections.abc import Callable, Sequence

from task_builder.bundle import layout
from task_builder.diagnostics import Diagnostic, InputError, error, warning
from task_builder.publishing import creating
from task_builder.publishing.filling import Filling
from task_builder.publishing.journal import Journal, Stage, StuckError
from task_builder.publishing.shipment import CHECKPOINT, Artifact, Shipment, fresh_checkpoint
from task_builder.publishing.slots import Slot, slots_in_replies
from task_builder.publishing.task_server import TaskServer
from task_builder.storage import gcs
from task_builder.storage.places import Place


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
                if creating.has_started(server, task.population_name, phase, known):
                    started.add(phase)
            else:
                self.progress(f"Creating the {phase} task")
                creating.create_once(server, self.journal, phase, task, retry_create=retry_create)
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
