"""Puts the artifacts in their places, in an order that lets no task start with one missing or stale."""

from collections.abc import Callable, Mapping, Sequence

from task_builder.publishing.journal import Journal
from task_builder.publishing.shipment import SERVER_PLAN, Artifact
from task_builder.publishing.slots import Slot
from task_builder.storage.store import Holds, Store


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
