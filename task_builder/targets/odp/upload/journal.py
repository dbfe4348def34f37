"""The record of one bundle's upload to one destination, from which a broken upload goes on.

Whatever cannot be undone is written here before it is tried. The journal is kept outside the bundle, so a
moved or copied bundle finds it too.
"""

import contextlib
import dataclasses
import enum
import hashlib
import json
import os
import pathlib
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from google.protobuf import json_format

from task_builder.diagnostics import InputError, Location, TaskBuilderError, error
from task_builder.proto.tasks_pb2 import Task
from task_builder.runtime.files import locked, remove, write_private

FORMAT_VERSION = 1
_RECORD = "journal.json"
_CHECKPOINT = "checkpoint.ckp"


class Stage(enum.StrEnum):
    UNDER_WAY = "under way"
    STUCK = "stuck"  # The last attempt met something that trying again will not mend.
    COMPLETE = "complete"


@dataclasses.dataclass(frozen=True)
class Record:
    upload_id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(16))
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


def journal_folder(fingerprint: str, destination: str) -> pathlib.Path:
    state = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):
        state = os.path.expanduser("~/.local/state")
    key = hashlib.sha256(f"{fingerprint}\n{destination}".encode(errors="surrogateescape")).hexdigest()
    return pathlib.Path(state, "task_builder", "uploads", key[:32])


def read_record(folder: pathlib.Path) -> Record | None:
    path = folder / _RECORD
    try:
        fields = json.loads(path.read_bytes())
        if fields["format_version"] > FORMAT_VERSION:
            message = "a newer task_builder wrote this record of the upload"
            raise InputError(error(message, "upgrade task_builder", location=Location(str(path))))
        return Record(
            str(fields["upload_id"]),
            Stage(fields["stage"]),
            str(fields["unanswered"]),
            {phase: json_format.ParseDict(task, Task()) for phase, task in fields["tasks"].items()},
            tuple(fields["filled"]),
            tuple(fields["released"]),
        )
    except FileNotFoundError:
        return None
    except OSError as failure:
        raise _unusable(folder, failure) from failure
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, json_format.ParseError):
        message = "this record of an earlier upload is damaged, so its tasks may or may not exist"
        help = "look for them on the server; to upload as if for the first time, delete the file's folder"
        raise InputError(error(message, help, location=Location(str(path)))) from None


class Journal:
    def __init__(self, folder: pathlib.Path) -> None:
        self._folder = folder
        self.earlier = read_record(folder)
        self.record = self.earlier or Record()

    def start_again(self) -> None:
        self._forget_checkpoint()
        self.record = Record()

    def note(self, **changes: Any) -> None:
        record = dataclasses.replace(self.record, **changes)
        tasks = {
            phase: json_format.MessageToDict(task, preserving_proto_field_name=True)
            for phase, task in record.tasks.items()
        }
        fields = {"format_version": FORMAT_VERSION, **vars(record), "tasks": tasks}
        self._write(_RECORD, json.dumps(fields, indent=2).encode())
        self.record = record
        if record.stage is Stage.COMPLETE:
            self._forget_checkpoint()

    def checkpoint(self, make: Callable[[], bytes]) -> bytes:
        """The same bytes at each attempt. They hold the noise's seed, and are kept only until the end."""
        with contextlib.suppress(FileNotFoundError):
            return (self._folder / _CHECKPOINT).read_bytes()
        self._write(_CHECKPOINT, data := make())
        return data

    def _forget_checkpoint(self) -> None:
        remove(*self._folder.glob(f"*{_CHECKPOINT}*"))  # And any part of one that a kill left.

    def _write(self, name: str, data: bytes) -> None:
        try:
            write_private(self._folder / name, data)
        except OSError as failure:
            raise _unusable(self._folder, failure) from failure


@contextlib.contextmanager
def locked_journal(folder: pathlib.Path) -> Iterator[Journal]:
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            stack.enter_context(locked(folder / "lock"))
        except BlockingIOError:
            message = "another process is uploading this bundle to the same place"
            raise TaskBuilderError(error(message, "wait for it to end")) from None
        except OSError as failure:
            raise _unusable(folder, failure) from failure
        yield Journal(folder)


def _unusable(folder: pathlib.Path, failure: OSError) -> TaskBuilderError:
    message = f"cannot keep the record of the upload in {folder}: {failure.strerror}"
    return TaskBuilderError(error(message, "make that folder writable, or set XDG_STATE_HOME to another"))


class StuckError(TaskBuilderError):
    """The upload cannot be finished as it stands."""
