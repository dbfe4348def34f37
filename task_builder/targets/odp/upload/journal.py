"""The record of an upload to ODP: its tasks, the files that are filled, and the checkpoint."""

import contextlib
import dataclasses
import enum
import pathlib
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from google.protobuf import json_format

from task_builder.proto.tasks_pb2 import Task
from task_builder.runtime.files import remove
from task_builder.support.diagnostics import TaskBuilderError
from task_builder.targets.journal import load_entry, locked_folder, save_entry, save_file

_CHECKPOINT = "checkpoint.ckp"


class Stage(enum.StrEnum):
    UNDER_WAY = "under way"
    STUCK = "stuck"  # The last attempt met something that trying again will not mend.
    COMPLETE = "complete"


@dataclasses.dataclass(frozen=True)
class JournalEntry:
    # The first two releases' had no prefix, which tells their tasks on a server from later ones.
    upload_id: str = dataclasses.field(default_factory=lambda: f"2-{secrets.token_hex(15)}")
    stage: Stage = Stage.UNDER_WAY
    unanswered: str = ""  # The phase whose task was asked for, and may or may not exist.
    tasks: dict[str, Task] = dataclasses.field(default_factory=dict)  # By phase, as the server answered.
    filled: tuple[str, ...] = ()
    # The phases whose server plan has been sent, whether or not it arrived.
    released: tuple[str, ...] = ()

    def correlation_id(self, phase: str) -> str:
        return f"task_builder-{self.upload_id}-{phase}"

    def what_exists(self) -> str:
        facts = [
            f"{phase} task {task.task_id} exists, and "
            + ("may have started" if phase in self.released else "cannot start yet")
            for phase, task in self.tasks.items()
        ]
        if self.unanswered:
            facts.append(
                f"the {self.unanswered} task may exist, with the correlation_id "
                f"{self.correlation_id(self.unanswered)}, but has no artifacts and cannot start"
            )
        files = {0: "no file is known to be uploaded", 1: "1 file is uploaded"}
        count = files.get(len(self.filled), f"{len(self.filled)} files are uploaded")
        return "; ".join([*(facts or ["no task was created"]), count])


def read_entry(folder: pathlib.Path) -> JournalEntry | None:
    return load_entry(folder, _parse)


def _parse(fields: dict[str, Any]) -> JournalEntry:
    return JournalEntry(
        str(fields["upload_id"]),
        Stage(fields["stage"]),
        str(fields["unanswered"]),
        {phase: json_format.ParseDict(task, Task()) for phase, task in fields["tasks"].items()},
        tuple(fields["filled"]),
        tuple(fields["released"]),
    )


class Journal:
    def __init__(self, folder: pathlib.Path) -> None:
        self._folder = folder
        self.earlier = read_entry(folder)
        self.record = self.earlier or JournalEntry()

    def start_again(self) -> None:
        self._forget_checkpoint()
        self.record = JournalEntry()

    def note(self, **changes: Any) -> None:
        record = dataclasses.replace(self.record, **changes)
        tasks = {
            phase: json_format.MessageToDict(task, preserving_proto_field_name=True)
            for phase, task in record.tasks.items()
        }
        save_entry(self._folder, {**vars(record), "tasks": tasks})
        self.record = record
        if record.stage is Stage.COMPLETE:
            self._forget_checkpoint()

    def checkpoint(self, make: Callable[[], bytes]) -> bytes:
        """The same bytes at each attempt. They hold the noise's seed, and are kept only until the end."""
        with contextlib.suppress(FileNotFoundError):
            return (self._folder / _CHECKPOINT).read_bytes()
        save_file(self._folder / _CHECKPOINT, data := make())
        return data

    def _forget_checkpoint(self) -> None:
        remove(*self._folder.glob(f"*{_CHECKPOINT}*"))  # And any part of one that a kill left.


@contextlib.contextmanager
def locked_journal(folder: pathlib.Path) -> Iterator[Journal]:
    with locked_folder(folder):
        yield Journal(folder)


class StuckError(TaskBuilderError):
    """The upload cannot be finished as it stands."""
