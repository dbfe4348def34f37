"""An upload in words."""

from collections.abc import Mapping, Sequence

from task_builder.bundle import layout
from task_builder.publishing.journal import Record
from task_builder.publishing.shipment import Shipment
from task_builder.publishing.slots import Slot
from task_builder.publishing.task_server import TaskServer
from task_builder.spec.wording import printable


def intent(
    shipment: Shipment, server: TaskServer | None, slots: Sequence[Slot], resumed: Record | None
) -> str:
    lines = ["Dry run: nothing was contacted or changed."]
    if resumed:
        lines.append(f"Would go on with an unfinished upload: {resumed.what_exists()}.")
    if layout.TRAINING in shipment.tasks and not resumed:
        lines.append("Would make a checkpoint with fresh noise.")
    if server:
        for phase in shipment.tasks:
            if not (resumed and phase in resumed.tasks):
                verb = "look for" if resumed and resumed.unanswered == phase else "create"
                lines.append(f"Would {verb} the {phase} task on {server.url}: {_task(shipment, phase, {})}.")
        lines.append("Would fill every URL that the server gives, the server plans last.")
    lines += [f"Would upload {slot.title} to {slot.place}" for slot in slots]
    return "\n".join(map(printable, lines))


def outcome(shipment: Shipment, task_ids: Mapping[str, int], slots: Sequence[Slot]) -> str:
    lines = [
        f"{phase.capitalize()} task {task_id} has all its artifacts: {_task(shipment, phase, task_ids)}."
        for phase, task_id in task_ids.items()
    ] or [f"Uploaded {slot.title} to {slot.place}" for slot in slots]
    if not task_ids and shipment.bundle.report.privacy.HasField("epsilon"):
        lines.append(
            "The report's ε holds for one task on these files, with the rounds, sizes and policies in "
            f"odp/{layout.TRAINING}/{layout.ODP_TASK}."
        )
    return "\n".join(map(printable, lines))


def _task(shipment: Shipment, phase: str, task_ids: Mapping[str, int]) -> str:
    task = shipment.tasks[phase]
    text = f"population {task.population_name}, {task.total_iteration:,} rounds"
    text += f", report goal {task.min_aggregation_size:,}"
    if phase == layout.TRAINING:
        return text
    if layout.TRAINING in shipment.tasks:
        return f"{text}, evaluating " + (
            f"task {task_ids[layout.TRAINING]}" if task_ids else "the training task"
        )
    source = task.info.evaluation_info
    return f"{text}, evaluating task {source.training_task_id} of {source.training_population_name}"
