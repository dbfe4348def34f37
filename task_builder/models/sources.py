"""Tells the kinds of model file apart by their content, and says what a file is when it is none of them."""

import pathlib
import zipfile
from typing import Any

import h5py

from task_builder.compiler.graph.internals import SavedModel
from task_builder.models import containers
from task_builder.models.formats import FORMATS, Format, named
from task_builder.models.torch.archive import HOW_TO_EXPORT
from task_builder.support.diagnostics import InputError

KERAS_METADATA = "keras_metadata.pb"
_GRAPH = "saved_model.pb"

_ACCEPTED = (
    "give a .keras or .h5 file or a SavedModel folder from Keras's model.save(), a .pt2 file from PyTorch, "
    "or a saved TFF FunctionalModel"
)
_PORT = f"load it into its module, and then, {HOW_TO_EXPORT}"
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
    if not (path.is_dir() or path.is_file()):
        found = "is not a regular file" if path.exists() else "does not exist"
        raise InputError.of(
            f"the model {found}", "check model.path, which is relative to the spec, or --saved_model"
        )
    for file_format, entry in FORMATS.items():
        if entry.recognize and named(entry.recognize)(path):
            return file_format
    found, way_out = _other_folder(path) if path.is_dir() else _other_file(path)
    raise InputError.of(f"this is not a model that a task can be built from: it is {found}", way_out)


def is_functional(path: pathlib.Path) -> bool:
    objects = read_meta_graph(path).object_graph_def.nodes if (path / _GRAPH).is_file() else ()
    attributes = {child.local_name for child in objects[0].children} if objects else set()
    return {"_weights", "predict_on_batch_training", "loss"} <= attributes


def is_keras2_saved_model(path: pathlib.Path) -> bool:
    return (path / _GRAPH).is_file() and (path / KERAS_METADATA).is_file()


def is_keras2_h5(path: pathlib.Path) -> bool:
    return _is_hdf5(path) and (version := _hdf5_version(path)) is not None and not version.startswith("3")


def is_keras3_h5(path: pathlib.Path) -> bool:
    return _is_hdf5(path) and (_hdf5_version(path) or "").startswith("3")


def is_keras2_archive(path: pathlib.Path) -> bool:
    return (_archive_version(path) or "").partition(".")[0] == "2"


def is_keras3_archive(path: pathlib.Path) -> bool:
    return (_archive_version(path) or "").partition(".")[0] == "3"


def read_meta_graph(folder: pathlib.Path) -> Any:
    meta_graphs = SavedModel.FromString((folder / _GRAPH).read_bytes()).meta_graphs
    if not meta_graphs:
        raise ValueError("its saved_model.pb holds no graph")
    return meta_graphs[0]


def _start(path: pathlib.Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


def _is_hdf5(path: pathlib.Path) -> bool:
    return path.is_file() and (_start(path).startswith(b"\x89HDF") or h5py.is_hdf5(path))


def _hdf5_version(path: pathlib.Path) -> str | None:
    """Keras's. None if the file has no layers."""
    with containers.open_hdf5(path) as file:
        version = file.attrs.get("keras_version", "") if "model_config" in file.attrs else None
    return version.decode() if isinstance(version, bytes) else version and str(version)


def _members(path: pathlib.Path) -> list[str] | None:
    """Of a folder or a zip archive."""
    if path.is_dir():
        return sorted(entry.name for entry in path.iterdir())
    if not (_start(path).startswith(b"PK") and zipfile.is_zipfile(path)):
        return None
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


def _archive_version(path: pathlib.Path) -> str | None:
    """Keras's. None unless it is a .keras archive, packed or not."""
    if not {containers.CONFIG_MEMBER, containers.METADATA_MEMBER} <= set(_members(path) or ()):
        return None
    return str(containers.read_json(path, containers.METADATA_MEMBER)["keras_version"])


def _other_folder(folder: pathlib.Path) -> tuple[str, str]:
    """What it is, and the way out."""
    if (folder / _GRAPH).is_file():
        return (
            "a SavedModel for serving, with neither Keras's layers nor a FunctionalModel in it",
            'save it with model.save("model.keras") or tff.learning.models.save_functional_model()',
        )
    if _archive_version(folder) is not None:
        return _other_archive(folder)
    if not (names := _members(folder)):
        return "an empty folder", _ACCEPTED
    if any(name.endswith((".safetensors", "pytorch_model.bin")) for name in names):
        return "a folder with PyTorch's weights", _PORT
    return f"a folder with no saved_model.pb (it holds {', '.join(map(repr, names[:5]))})", _ACCEPTED


def _other_file(path: pathlib.Path) -> tuple[str, str]:
    if _is_hdf5(path):
        return "an HDF5 file with weights at most, and no layers", "use model.save(), not save_weights()"
    if _members(path) is not None:
        return _other_archive(path)
    if not (start := _start(path)):
        return "an empty file", "copy or save the model again"
    if path.name == _GRAPH:
        return "one file of a SavedModel", "give the folder that holds it"
    known = (
        (found, way_out)
        for magic, offset, found, way_out in _FOREIGN_FILES
        if start.startswith(magic, offset)
    )
    return next(known, ("a file of an unknown kind", _ACCEPTED))


def _other_archive(path: pathlib.Path) -> tuple[str, str]:
    names = _members(path) or []
    if (version := _archive_version(path)) is not None:
        return f"a file of Keras {version!r}", "save it with Keras 2 or 3"
    if any(name.endswith("data.pkl") for name in names):
        return "a PyTorch file", _PORT
    if names and all(name.endswith(".npy") for name in names):
        return "a NumPy archive, with arrays but no model", _ACCEPTED
    return "a zip archive that Keras did not write", "unpack it first, if the model is inside"
