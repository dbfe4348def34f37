"""Tells the kinds of model file apart by their content, and says what a file is when it is none of them."""

import pathlib
import zipfile
from typing import Any

import h5py

from task_builder.compiler.graph.internals import SavedModel
from task_builder.models import containers
from task_builder.models.saving import Format
from task_builder.support.diagnostics import InputError, error

KERAS_METADATA = "keras_metadata.pb"

_ACCEPTED = "give a .keras or .h5 file or a SavedModel folder from Keras's model.save(), or a saved TFF FunctionalModel"
_PORT = "build the same model in Keras, copy the weights into it, and save it as a .keras file"
# What starts a file, at which offset, what the file then is, and the way out.
_FOREIGN_FILES = (
    (b"PK\x03\x04", 0, "a zip archive that is cut short or damaged", "copy or save the model again"),
    (b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46", 0, "a PyTorch file", _PORT),
    *(
        (bytes([0x80, protocol]), 0, "a Python pickle, which is never loaded", _ACCEPTED)
        for protocol in range(2, 6)
    ),
    (
        b"TFL3",
        4,
        "a TFLite model, which cannot be trained",
        "give the Keras model that it was converted from",
    ),
    (b'{"', 8, "a safetensors file, with weights but no model", _PORT),
    (b"\x1f\x8b", 0, "a gzip archive", "unpack it first"),
    (b"ustar", 257, "a tar archive", "unpack it first"),
    (b"version https://git-lfs", 0, "a Git LFS pointer", "fetch the model with `git lfs pull`"),
)


def identify(path: pathlib.Path) -> Format:
    if path.is_dir():
        return _identify_folder(path)
    if not path.is_file():
        found = "is not a regular file" if path.exists() else "does not exist"
        raise InputError(
            error(f"the model {found}", "check model.path, which is relative to the spec, or --saved_model")
        )
    with path.open("rb") as file:
        start = file.read(512)
    if start.startswith(b"\x89HDF") or h5py.is_hdf5(path):
        return _identify_hdf5(path)
    if start.startswith(b"PK") and zipfile.is_zipfile(path):
        return _identify_zip(path)
    if not start:
        raise _not_a_model("an empty file", "copy or save the model again")
    if path.name == "saved_model.pb":
        raise _not_a_model("one file of a SavedModel", "give the folder that holds it")
    for magic, offset, found, way_out in _FOREIGN_FILES:
        if start.startswith(magic, offset):
            raise _not_a_model(found, way_out)
    raise _not_a_model("a file of an unknown kind", _ACCEPTED)


def read_meta_graph(folder: pathlib.Path) -> Any:
    meta_graphs = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs
    if not meta_graphs:
        raise ValueError("its saved_model.pb holds no graph")
    return meta_graphs[0]


def _not_a_model(found: str, way_out: str) -> InputError:
    return InputError(error(f"this is not a model that a task can be built from: it is {found}", way_out))


def _identify_folder(folder: pathlib.Path) -> Format:
    if (folder / "saved_model.pb").is_file():
        objects = read_meta_graph(folder).object_graph_def.nodes
        attributes = {child.local_name for child in objects[0].children} if objects else set()
        if {"_weights", "predict_on_batch_training", "loss"} <= attributes:
            return Format.FUNCTIONAL
        if (folder / KERAS_METADATA).is_file():
            return Format.KERAS2_SAVED_MODEL
        raise _not_a_model(
            "a SavedModel for serving, with neither Keras's layers nor a FunctionalModel in it",
            'save it with model.save("model.keras") or tff.learning.models.save_functional_model()',
        )
    names = sorted(entry.name for entry in folder.iterdir())
    if {containers.CONFIG_MEMBER, containers.METADATA_MEMBER} <= set(names):
        return _archive_format(folder)
    if not names:
        raise _not_a_model("an empty folder", _ACCEPTED)
    raise _not_a_model(
        f"a folder with no saved_model.pb (it holds {', '.join(map(repr, names[:5]))})", _ACCEPTED
    )


def _identify_zip(path: pathlib.Path) -> Format:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if {containers.CONFIG_MEMBER, containers.METADATA_MEMBER} <= set(names):
        return _archive_format(path)
    if any(name.endswith("data.pkl") for name in names):
        raise _not_a_model("a PyTorch file", _PORT)
    if names and all(name.endswith(".npy") for name in names):
        raise _not_a_model("a NumPy archive, with arrays but no model", _ACCEPTED)
    raise _not_a_model("a zip archive that Keras did not write", "unpack it first, if the model is inside")


def _archive_format(archive: pathlib.Path) -> Format:
    version = str(containers.read_json(archive, containers.METADATA_MEMBER)["keras_version"])
    formats = {"2": Format.KERAS2_ARCHIVE, "3": Format.KERAS3_ARCHIVE}
    if (major := version.partition(".")[0]) not in formats:
        raise _not_a_model(f"a file of Keras {version!r}", "save it with Keras 2 or 3")
    return formats[major]


def _identify_hdf5(path: pathlib.Path) -> Format:
    with containers.open_hdf5(path) as file:
        has_model = "model_config" in file.attrs
        version = file.attrs.get("keras_version", "")
    if not has_model:
        raise _not_a_model(
            "an HDF5 file with weights at most, and no layers", "use model.save(), not save_weights()"
        )
    if (version.decode() if isinstance(version, bytes) else str(version)).startswith("3"):
        raise _not_a_model(
            "an .h5 file from Keras 3, whose models are read from .keras files only",
            'in Keras 3, run keras.models.load_model("model.h5").save("model.keras")',
        )
    return Format.KERAS2_H5
