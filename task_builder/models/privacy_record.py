"""The privacy record in a model's file, kept where Keras, TensorFlow and PyTorch pass over it."""

import contextlib
import dataclasses
import functools
import json
import pathlib
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from google.protobuf import json_format

from task_builder.models.formats import FORMATS, named
from task_builder.privacy.history import is_sound
from task_builder.proto.privacy_report_pb2 import PrivacyRecord, TaskRecord
from task_builder.runtime.stored import NewerFormatError, require_readable
from task_builder.support.diagnostics import InputError

FORMAT_VERSION = 1
NAME = "task_builder_privacy.json"  # A member of an archive, an attribute of an .h5 file, or safetensors metadata.
EXTRA_ASSETS = "assets.extra"  # The folder that a SavedModel keeps for other programs' files.
PT2_ROOT = "model"  # The folder that holds all the members of a .pt2 file that we write.
_MAX_BYTES, _LONGEST_HEADER = 1 << 20, 100_000_000


@dataclasses.dataclass(frozen=True)
class Place:
    """Where one kind of file keeps the record's text."""

    put: Callable[[pathlib.Path, str], object]
    # None also for a file of another kind, or one that is no model, since loading it says what it is.
    get: Callable[[pathlib.Path], str | bytes | None]


def record_fields(tasks: Sequence[TaskRecord]) -> dict[str, Any]:
    record = PrivacyRecord(format_version=FORMAT_VERSION, tasks=tasks)
    return json_format.MessageToDict(record, preserving_proto_field_name=True)


def write_record(path: pathlib.Path, tasks: Sequence[TaskRecord]) -> None:
    path.write_text(_text(tasks), encoding="utf-8")


def _text(tasks: Sequence[TaskRecord]) -> str:
    return json.dumps(record_fields(tasks), indent=2)


def attach_record(model: pathlib.Path, tasks: Sequence[TaskRecord], place: Place) -> None:
    place.put(model, _text(tasks))


def read_record(model: pathlib.Path) -> list[TaskRecord]:
    """The tasks behind the model's weights, oldest first. Empty if it has no record."""

    def refusal(fault: str, help: str = "export the model again") -> InputError:
        return InputError.of(f"the model's privacy record {fault}", help, at=model)

    try:
        return [] if (text := _stored_text(model)) is None else parse_record(text)
    except NewerFormatError:
        raise refusal("is from a newer task_builder", "upgrade task_builder") from None
    except (ValueError, TypeError, RuntimeError, zipfile.BadZipFile, zlib.error):
        raise refusal("is damaged") from None
    except OSError as failure:
        raise refusal(f"cannot be read: {failure.strerror or failure}") from None


def parse_record(text: str | bytes) -> list[TaskRecord]:
    """Raises NewerFormatError, or ValueError if it is damaged."""
    try:
        record = json_format.Parse(text, PrivacyRecord(), ignore_unknown_fields=True)
    except json_format.ParseError as cause:
        raise ValueError("it is no privacy record") from cause
    require_readable(record.format_version, FORMAT_VERSION)
    if not (record.tasks and all(map(is_sound, record.tasks))):
        raise ValueError("no build writes such figures")
    return list(record.tasks)


def _stored_text(model: pathlib.Path) -> str | bytes | None:
    places = sorted({form.record for entry in FORMATS.values() for form in entry.forms.values()})
    return next((text for place in places if (text := named(place).get(model)) is not None), None)


def _put_in_folder(model: pathlib.Path, text: str) -> None:
    (model / EXTRA_ASSETS).mkdir(exist_ok=True)
    (model / EXTRA_ASSETS / NAME).write_text(text, encoding="utf-8")


def _from_folder(model: pathlib.Path) -> bytes | None:
    """A SavedModel, or an unpacked .keras archive."""
    for path in filter(pathlib.Path.is_file, (model / EXTRA_ASSETS / NAME, model / NAME)):
        with path.open("rb") as file:
            return file.read(_MAX_BYTES)
    return None


def _put_in_zip(name: str, model: pathlib.Path, text: str) -> None:
    with zipfile.ZipFile(model, "a") as archive:
        archive.writestr(zipfile.ZipInfo(name), text)


def _from_zip(name: str, model: pathlib.Path) -> bytes | None:
    try:
        if not model.is_file():
            return None
        archive = zipfile.ZipFile(model)
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return None
    with archive:
        if name not in archive.namelist():
            return None
        with archive.open(name) as member:
            return member.read(_MAX_BYTES)


def _put_in_hdf5(model: pathlib.Path, text: str) -> None:
    import h5py

    with h5py.File(model, "r+", locking=False) as file:
        file.attrs[NAME] = text


def _from_hdf5(model: pathlib.Path) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        if model.is_file():
            with model.open("rb") as file:
                if file.read(4) != b"\x89HDF":
                    return None
            import h5py  # It takes a while.

            with h5py.File(model, "r", locking=False) as weights:
                return weights.attrs.get(NAME)
    return None


def safetensors_header(header: Mapping[str, Any]) -> bytes:
    """What comes before the tensors' bytes. Its padding aligns them."""
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _put_in_safetensors(model: pathlib.Path, text: str) -> None:
    with model.open("rb") as file:
        header, tensors = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.read()
    header["__metadata__"][NAME] = text
    model.write_bytes(safetensors_header(header) + tensors)


def _from_safetensors(model: pathlib.Path) -> str | None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if model.is_file():
            with model.open("rb") as file:
                if (length := int.from_bytes(file.read(8), "little")) <= _LONGEST_HEADER:
                    return json.loads(file.read(length)).get("__metadata__", {}).get(NAME)
    return None


def _in_zip(name: str) -> Place:
    return Place(functools.partial(_put_in_zip, name), functools.partial(_from_zip, name))


IN_FOLDER = Place(_put_in_folder, _from_folder)
IN_ZIP = _in_zip(NAME)
IN_PT2 = _in_zip(f"{PT2_ROOT}/extra/{NAME}")
IN_SAFETENSORS = Place(_put_in_safetensors, _from_safetensors)
IN_HDF5 = Place(_put_in_hdf5, _from_hdf5)
