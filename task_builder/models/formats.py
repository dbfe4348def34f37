"""The table of model formats. It names its functions, as "file:function" in this package, so it needs no TensorFlow."""

import dataclasses
import enum
import pkgutil
from collections.abc import Mapping
from typing import Any

FOLDER = ""  # The extension of a form that is one.


@dataclasses.dataclass(frozen=True)
class Form:
    """One way to write trained weights."""

    # Takes the bundle's model/ folder, the trainable and the other weights, and the path to make.
    write: str
    record: str = ""  # A privacy_record.Place. Empty if no task can be built from this form.


@dataclasses.dataclass(frozen=True)
class Entry:
    kind: str  # In a sentence.
    forms: Mapping[str, Form]  # By the output's extension.
    # These are empty for an object in memory. Each takes the path.
    recognize: str = ""  # Whether it has this format, by its content.
    load: str = ""  # Also takes the format, the ModelSettings and `unroll`, and returns a Model.
    screen: str = ""  # Also takes the format, and refuses a stranger's file that could run code.
    is_keras: bool = False  # Whether what its first form writes can be traced again, as Keras's layers.


class Format(enum.StrEnum):
    """Where a model came from. The values are written into bundles."""

    FUNCTIONAL = "functional_model"
    TORCH = "torch_program"
    KERAS2_ARCHIVE = "keras2_archive"
    KERAS2_H5 = "keras2_h5"
    KERAS2_SAVED_MODEL = "keras2_saved_model"
    KERAS2_OBJECT = "keras2_object"
    KERAS2_CUSTOM_OBJECT = "keras2_custom_object"  # Has Python code of its own, so it cannot be built again.
    KERAS3_ARCHIVE = "keras3_archive"
    KERAS3_H5 = "keras3_h5"


_IN_FOLDER, _IN_ZIP, _IN_HDF5 = (f"privacy_record:IN_{name}" for name in ("FOLDER", "ZIP", "HDF5"))
_ARCHIVE, _H5, _SAVED_MODEL = (
    {extension: Form("keras.keras2.files:write_keras2", place)}
    for extension, place in ((".keras", _IN_ZIP), (".h5", _IN_HDF5), (FOLDER, _IN_FOLDER))
)
_KERAS2 = ("loading:load_keras", "screening:screen_keras2")

FORMATS = {
    Format.FUNCTIONAL: Entry(
        "TFF FunctionalModel",
        {FOLDER: Form("functional.tracing:write_functional_model", _IN_FOLDER)},
        "sources:is_functional",
        "loading:load_functional",
        "screening:screen_saved_model",
    ),
    Format.TORCH: Entry(
        "PyTorch .pt2 file",
        {
            ".safetensors": Form("torch.writing:write_safetensors", "privacy_record:IN_SAFETENSORS"),
            ".pt2": Form("torch.writing:write_pt2", "privacy_record:IN_PT2"),
        },
        "torch.archive:is_pt2",
        "torch.loading:load_pt2",
        "torch.loading:screen_pt2",
    ),
    Format.KERAS2_SAVED_MODEL: Entry(
        "Keras 2 SavedModel", _SAVED_MODEL, "sources:is_keras2_saved_model", *_KERAS2, is_keras=True
    ),
    Format.KERAS2_H5: Entry("Keras 2 .h5 file", _H5, "sources:is_keras2_h5", *_KERAS2, is_keras=True),
    Format.KERAS2_ARCHIVE: Entry(
        "Keras 2 .keras file", _ARCHIVE, "sources:is_keras2_archive", *_KERAS2, is_keras=True
    ),
    Format.KERAS2_OBJECT: Entry("Keras 2 model", _ARCHIVE | _H5 | _SAVED_MODEL, is_keras=True),
    Format.KERAS2_CUSTOM_OBJECT: Entry(
        "Keras 2 model with custom code", {FOLDER: Form("inference:write_saved_model", _IN_FOLDER)}
    ),
    Format.KERAS3_H5: Entry(
        "Keras 3 .h5 file",
        {".h5": Form("keras.keras3.h5:write_keras3_h5", _IN_HDF5)},
        "sources:is_keras3_h5",
        "loading:load_keras",
        "loading:read_keras",
        is_keras=True,
    ),
    Format.KERAS3_ARCHIVE: Entry(
        "Keras 3 .keras file",
        {".keras": Form("keras.keras3.archive:write_keras3", _IN_ZIP)},
        "sources:is_keras3_archive",
        "loading:load_keras",
        "loading:read_keras",  # It builds only the layers in our own table.
        is_keras=True,
    ),
}
FOR_EVERY_MODEL = {".npz": Form("export:write_npz"), ".tflite": Form("export:write_tflite")}


def named(name: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{name}")
