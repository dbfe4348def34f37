"""Opens the archives, HDF5 files and checkpoints that models come in, and refuses those that reach outside."""

import contextlib
import glob
import json
import math
import pathlib
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import h5py
import tensorflow as tf

from task_builder.models.weights import MAX_WEIGHT_BYTES, size_in_bytes
from task_builder.support.diagnostics import InputError

CONFIG_MEMBER = "config.json"
METADATA_MEMBER = "metadata.json"
WEIGHTS_MEMBER = "model.weights.h5"

# Beside the weights, a file may hold an optimizer's state: up to four more numbers for each.
MAX_STORED_BYTES = 5 * MAX_WEIGHT_BYTES
_MAX_JSON_BYTES = 64 * 2**20
_MAX_EXPANSION = 100
_ANY_EXPANSION_BELOW = 64 * 2**20
_AS_A_LIST = "make the layer with vocabulary=layer.get_vocabulary(), which Keras saves as a list"


def refuse_bomb(unpacked_bytes: int, packed_bytes: int) -> None:
    if unpacked_bytes > MAX_STORED_BYTES:
        raise InputError.of(
            f"the model holds {unpacked_bytes // 2**20:,} MiB of data, "
            f"and the plan format's limit for its weights is {MAX_WEIGHT_BYTES // 2**20} MiB",
            "use a smaller model",
        )
    if unpacked_bytes > max(_ANY_EXPANSION_BELOW, _MAX_EXPANSION * packed_bytes):
        raise InputError.of(
            f"the model's {packed_bytes:,} bytes would unpack to {unpacked_bytes:,}, "
            f"over {_MAX_EXPANSION} times as many",
            "save it again with model.save(), which does not compress",
        )


@contextlib.contextmanager
def _open_member(archive: pathlib.Path, name: str) -> Iterator[IO[bytes]]:
    """A .keras archive is a zip file, or a folder with the same members."""
    if archive.is_dir():
        with (archive / name).open("rb") as member:
            yield member
        return
    with zipfile.ZipFile(archive) as zipped:
        refuse_bomb(sum(info.file_size for info in zipped.infolist()), archive.stat().st_size)
        with zipped.open(name) as member:
            yield member


def read_member(archive: pathlib.Path, name: str) -> bytes:
    with _open_member(archive, name) as member:
        content = member.read(_MAX_JSON_BYTES + 1)
    if len(content) > _MAX_JSON_BYTES:
        raise InputError.of(
            f"its {name} is over {_MAX_JSON_BYTES // 2**20} MiB", "keep data out of layer settings"
        )
    return content


def read_json(archive: pathlib.Path, name: str) -> Any:
    return json.loads(read_member(archive, name))


@contextlib.contextmanager
def archived_weights(archive: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields a checked copy of the archive's weights file. HDF5 seeks too much to be read inside a zip file."""
    with tempfile.TemporaryDirectory() as scratch:
        path = pathlib.Path(scratch, WEIGHTS_MEMBER)
        with _open_member(archive, WEIGHTS_MEMBER) as member, path.open("wb") as copy:
            shutil.copyfileobj(member, copy)
        check_hdf5(path)
        yield path


def open_hdf5(path: pathlib.Path) -> h5py.File:
    # Locking fails on some network file systems, and nothing here writes.
    return h5py.File(path, "r", locking=False)


def check_hdf5(path: pathlib.Path) -> None:
    with open_hdf5(path) as file:
        links: list[tuple[bytes, int]] = []
        file.id.links.visit(lambda name, info: links.append((name, info.type)), info=True)
        total_bytes = 0
        for name, kind in links:
            item = file[name] if kind == h5py.h5l.TYPE_HARD else None
            is_dataset = isinstance(item, h5py.Dataset)
            if item is None or (is_dataset and (item.external or item.is_virtual)):
                raise InputError.of(
                    f"the HDF5 entry {name.decode(errors='replace')!r} is a link or has external storage, "
                    "so it could read another file",
                    "save the model again with model.save()",
                )
            if is_dataset:
                total_bytes += math.prod(item.shape or ()) * item.dtype.itemsize
    refuse_bomb(total_bytes, path.stat().st_size)


@contextlib.contextmanager
def aliased(path: pathlib.Path, name: str) -> Iterator[pathlib.Path]:
    """Yields a link to the path: Keras goes by a file's extension, and TensorFlow reads [ and * as a pattern."""
    parent = tempfile.gettempdir()
    with tempfile.TemporaryDirectory(dir=parent if glob.escape(parent) == parent else "/tmp") as scratch:
        link = pathlib.Path(scratch, name)
        link.symlink_to(path.resolve())
        yield link


@contextlib.contextmanager
def saved_variables(saved_model: pathlib.Path) -> Iterator[str]:
    """Yields the prefix of a SavedModel's checkpoint, once its size is checked."""
    if not (saved_model / "variables" / "variables.index").is_file():
        raise InputError.of("the SavedModel has no variables/variables.index", "copy the whole folder again")
    with aliased(saved_model / "variables", "variables") as folder:
        prefix = str(folder / "variables")
        reader = tf.train.load_checkpoint(prefix)
        dtypes = reader.get_variable_to_dtype_map()
        declared = sum(
            size_in_bytes(shape, dtypes[key]) for key, shape in reader.get_variable_to_shape_map().items()
        )
        refuse_bomb(declared, sum(file.stat().st_size for file in folder.iterdir()))
        yield prefix


def vocabulary_refusal(layer: str, found: str, way_out: str = _AS_A_LIST) -> InputError:
    return InputError.of(f"the vocabulary of the layer {layer!r} {found}", way_out)


def vocabulary_lines(layer: str, asset: bytes) -> list[str]:
    """Keras writes a token on each line, with the encoding and the line ends of the system that it runs on."""
    try:
        text = asset.decode()
    except UnicodeDecodeError:
        raise vocabulary_refusal(layer, "was not saved as UTF-8") from None
    return text.split("\r\n" if text.count("\r\n") == text.count("\n") else "\n")
