"""The privacy record in a model's file, kept where Keras and TensorFlow do not look."""

import pathlib
import zipfile
import zlib
from collections.abc import Sequence

from google.protobuf import json_format

from task_builder.diagnostics import InputError, Location, error
from task_builder.privacy.history import is_sound
from task_builder.proto.privacy_report_pb2 import PrivacyRecord, TaskRecord

FORMAT_VERSION = 1
NAME = "task_builder_privacy.json"  # A member of a .keras archive, or an attribute of an .h5 file.
EXTRA_ASSETS = "assets.extra"  # The folder that a SavedModel keeps for other programs' files.
_MAX_BYTES = 1 << 20


def attach_record(model: pathlib.Path, tasks: Sequence[TaskRecord]) -> None:
    """A form that no task can be built from, such as .tflite, is left as it is."""
    record = PrivacyRecord(format_version=FORMAT_VERSION, tasks=tasks)
    text = json_format.MessageToJson(record, preserving_proto_field_name=True)
    if model.is_dir():
        (model / EXTRA_ASSETS).mkdir(exist_ok=True)
        (model / EXTRA_ASSETS / NAME).write_text(text, encoding="utf-8")
    elif model.suffix == ".keras":
        with zipfile.ZipFile(model, "a") as archive:
            archive.writestr(zipfile.ZipInfo(NAME), text)
    elif model.suffix == ".h5":
        import h5py

        with h5py.File(model, "r+", locking=False) as file:
            file.attrs[NAME] = text


def read_record(model: pathlib.Path) -> list[TaskRecord]:
    """The tasks behind the model's weights, oldest first. Empty if it has no record."""

    def refusal(fault: str, help: str = "export the model again") -> InputError:
        return InputError(error(f"the model's privacy record {fault}", help, location=Location(str(model))))

    try:
        if (text := _stored_text(model)) is None:
            return []
        record = json_format.Parse(text, PrivacyRecord(), ignore_unknown_fields=True)
    except (json_format.ParseError, ValueError, TypeError, RuntimeError, zipfile.BadZipFile, zlib.error):
        raise refusal("is damaged") from None
    except OSError as failure:
        raise refusal(f"cannot be read: {failure.strerror or failure}") from None
    if record.format_version > FORMAT_VERSION:
        raise refusal("is from a newer task_builder", "upgrade task_builder")
    if not (record.tasks and all(map(is_sound, record.tasks))):
        raise refusal("is damaged")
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
