"""The privacy record in a model's file, kept where Keras and TensorFlow do not look."""

import json
import pathlib
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

from google.protobuf import json_format

from task_builder.privacy.history import is_sound
from task_builder.proto.privacy_report_pb2 import PrivacyRecord, TaskRecord
from task_builder.support.diagnostics import InputError, Location, error

FORMAT_VERSION = 1
NAME = "task_builder_privacy.json"  # A member of a .keras archive, or an attribute of an .h5 file.
EXTRA_ASSETS = "assets.extra"  # The folder that a SavedModel keeps for other programs' files.
_MAX_BYTES = 1 << 20


class NewerRecordError(Exception):
    """A later release wrote the record."""


def record_fields(tasks: Sequence[TaskRecord]) -> dict[str, Any]:
    record = PrivacyRecord(format_version=FORMAT_VERSION, tasks=tasks)
    return json_format.MessageToDict(record, preserving_proto_field_name=True)


def write_record(path: pathlib.Path, tasks: Sequence[TaskRecord]) -> None:
    path.write_text(_text(tasks), encoding="utf-8")


def _text(tasks: Sequence[TaskRecord]) -> str:
    return json.dumps(record_fields(tasks), indent=2)


def attach_record(model: pathlib.Path, tasks: Sequence[TaskRecord]) -> None:
    """A form that no task can be built from, such as .tflite, is left as it is."""
    if model.is_dir():
        (model / EXTRA_ASSETS).mkdir(exist_ok=True)
        write_record(model / EXTRA_ASSETS / NAME, tasks)
    elif model.suffix == ".keras":
        with zipfile.ZipFile(model, "a") as archive:
            archive.writestr(zipfile.ZipInfo(NAME), _text(tasks))
    elif model.suffix == ".h5":
        import h5py

        with h5py.File(model, "r+", locking=False) as file:
            file.attrs[NAME] = _text(tasks)


def read_record(model: pathlib.Path) -> list[TaskRecord]:
    """The tasks behind the model's weights, oldest first. Empty if it has no record."""

    def refusal(fault: str, help: str = "export the model again") -> InputError:
        return InputError(error(f"the model's privacy record {fault}", help, location=Location(str(model))))

    try:
        return [] if (text := _stored_text(model)) is None else parse_record(text)
    except NewerRecordError:
        raise refusal("is from a newer task_builder", "upgrade task_builder") from None
    except (ValueError, TypeError, RuntimeError, zipfile.BadZipFile, zlib.error):
        raise refusal("is damaged") from None
    except OSError as failure:
        raise refusal(f"cannot be read: {failure.strerror or failure}") from None


def parse_record(text: str | bytes) -> list[TaskRecord]:
    """Raises NewerRecordError, or ValueError if it is damaged."""
    try:
        record = json_format.Parse(text, PrivacyRecord(), ignore_unknown_fields=True)
    except json_format.ParseError as cause:
        raise ValueError("it is no privacy record") from cause
    if record.format_version > FORMAT_VERSION:
        raise NewerRecordError
    if not (record.tasks and all(map(is_sound, record.tasks))):
        raise ValueError("no build writes such figures")
    return list(record.tasks)


def _stored_text(model: pathlib.Path) -> str | bytes | None:
    """None also for a file that is no model, since loading it says what it is."""
    if model.is_dir():  # A SavedModel, or an unpacked .keras archive.
        for path in filter(pathlib.Path.is_file, (model / EXTRA_ASSETS / NAME, model / NAME)):
            with path.open("rb") as file:
                return file.read(_MAX_BYTES)
        return None
    try:
        if not model.is_file():
            return None
        with model.open("rb") as file:
            is_hdf5 = file.read(4) == b"\x89HDF"
        if is_hdf5:
            import h5py

            with h5py.File(model, "r", locking=False) as weights:
                return weights.attrs.get(NAME)
        archive = zipfile.ZipFile(model)
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return None
    with archive:
        if NAME not in archive.namelist():
            return None
        with archive.open(NAME) as member:
            return member.read(_MAX_BYTES)
