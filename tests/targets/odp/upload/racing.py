"""Two artifact-only uploads to one place, from machines that share nothing else."""

import concurrent.futures
import contextlib
import tempfile
import types
from pathlib import Path

from task_builder.support.diagnostics import TaskBuilderError
from task_builder.support.storage.places import parse_place
from task_builder.targets.odp.upload.artifacts import ARTIFACTS, Slot
from task_builder.targets.odp.upload.delivery import Delivery
from task_builder.targets.odp.upload.journal import locked_journal


def slots_at(root):
    return [Slot("evaluation", each, parse_place(f"{root}/{each.spec_field}")) for each in ARTIFACTS]


def send(name, root, *, replace, progress=lambda stage: None):
    """Uploads a set in which each file holds `name`."""
    slots = slots_at(root)
    shipment = types.SimpleNamespace(tasks={}, files={(slot.phase, slot.artifact): name for slot in slots})
    with tempfile.TemporaryDirectory() as folder, locked_journal(Path(folder)) as journal:
        Delivery(shipment, journal, progress).to_slots(slots, replace=replace)


def contents(root, storage):
    places = [slot.place for slot in slots_at(root)]
    return [place.read_bytes() if isinstance(place, Path) else storage.get(str(place)) for place in places]


def race(root, replace):
    """Returns the names of those that succeeded. `replace` has a value for each of the two."""
    names, succeeded = (b"first", b"second"), set()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        uploads = [
            threads.submit(send, name, root, replace=r) for name, r in zip(names, replace, strict=True)
        ]
    for name, upload in zip(names, uploads, strict=True):
        with contextlib.suppress(TaskBuilderError):
            upload.result()
            succeeded.add(name)
    return succeeded
