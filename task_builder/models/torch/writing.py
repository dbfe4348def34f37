"""Gives trained weights back to PyTorch: as a .safetensors state_dict, or in the program that they came from."""

import json
import pathlib
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from task_builder.models import saving
from task_builder.models.privacy_record import PT2_ROOT, safetensors_header
from task_builder.models.torch.archive import Place, Stored, stored_tensors

# In a bundle's model folder.
DESCRIPTION, OTHER_TENSORS = "program.json", "other_tensors.npz"
_FIXED_MEMBERS = {
    "archive_format": "pt2",
    "archive_version": "0",
    "byteorder": "little",
    ".data/version": "6\n",
    "data/sample_inputs/model.pt": "",  # PyTorch needs the member, and not the rows.
}
_KINDS = {"f": "F", "i": "I", "u": "U"}

Arrays = Sequence[np.ndarray]


def _contents(
    folder: pathlib.Path, trainable: Arrays, frozen: Arrays
) -> tuple[Any, dict[str, Stored], dict[Place, np.ndarray]]:
    description = json.loads((folder / DESCRIPTION).read_bytes())
    stored, arrays = (
        stored_tensors(description["documents"]),
        [*trainable, *frozen, *saving.read_weights(folder / OTHER_TENSORS)[1]],
    )
    values = {stored[name].place: array for name, array in zip(description["order"], arrays, strict=True)}
    return description["documents"], stored, values


def write_safetensors(folder: pathlib.Path, trainable: Arrays, frozen: Arrays, output: pathlib.Path) -> None:
    """Each name has its own copy, tied ones too. Parameters stay in float32, so no small update is rounded away."""
    _, stored, values = _contents(folder, trainable, frozen)
    arrays = {name: values[each.place] for name, each in stored.items() if each.in_state_dict}
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in (
        order := sorted(arrays, key=lambda name: -arrays[name].itemsize)
    ):  # So that each is aligned.
        array = arrays[name]
        kind = "BOOL" if array.dtype == bool else f"{_KINDS[array.dtype.kind]}{8 * array.itemsize}"
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": [end, end := end + array.nbytes]}
    with output.open("wb") as file:
        file.write(safetensors_header(header))
        file.writelines(arrays[name].tobytes() for name in order)


def write_pt2(folder: pathlib.Path, trainable: Arrays, frozen: Arrays, output: pathlib.Path) -> None:
    documents, _, values = _contents(folder, trainable, frozen)
    with zipfile.ZipFile(output, "w") as archive:

        def write(name: str, data: bytes | str) -> None:
            archive.writestr(zipfile.ZipInfo(f"{PT2_ROOT}/{name}"), data)

        for name, text in (
            _FIXED_MEMBERS | {name: json.dumps(each) for name, each in documents.items()}
        ).items():
            write(name, text)
        for file in dict.fromkeys(place.file for place in values):
            places = [place for place in values if place.file == file]
            storage = np.zeros(max(place.end for place in places), places[0].dtype)
            for place in places:
                place.within(storage)[...] = values[place].astype(place.dtype)
            write(file, storage.tobytes())
