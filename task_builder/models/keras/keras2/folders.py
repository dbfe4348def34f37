"""Where a Keras 2 .keras file keeps each layer's weights. Each release reads only the names that it writes.

A model's layers are under `_layer_checkpoint_dependencies` up to 2.14, and then under `layers`. Each is named by its
class and a number, which up to 2.13 has gaps. On Windows the names have backslashes.
"""

import collections
import pathlib
import posixpath
import re
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import h5py
import tensorflow as tf

from task_builder.compiler.graph.internals import all_layers
from task_builder.models import containers

_LISTS_OF_LAYERS = ("layers", "_layer_checkpoint_dependencies")
_VARIABLES = "/vars"
_ASSETS = "assets/"


def layer_folders(model: tf.keras.Model, file: h5py.File) -> list[str | None]:
    """For each of all_layers(model), its folder as the file spells it, or None."""
    names: list[str] = []
    file.visit(names.append)
    spelled = [name.removesuffix(_VARIABLES) for name in names if name.endswith(_VARIABLES)]
    stored = {_with_slashes(name): name for name in spelled}
    found: dict[int, str] = {}

    def visit(layer: Any, folder: str) -> None:
        found[id(layer)] = stored.get(folder, "")
        for name, members in _parts(layer):
            path = posixpath.join(folder, name)
            if not isinstance(members, list):
                if path in stored and id(members) not in found:
                    visit(members, path)
                continue
            by_class = _by_class(stored, path)
            for member in members:
                # A layer that is used twice is stored only where it first appears.
                if id(member) not in found and (left := by_class[type(member).__name__.lower()]):
                    visit(member, left.pop(0))

    visit(model, "")
    return [found.get(id(layer)) or None for layer in all_layers(model)]


def _with_slashes(name: str) -> str:
    return name.replace("\\", "/")


def _parts(layer: Any) -> Iterator[tuple[str, Any]]:
    """Each attribute that holds a layer or a list of them."""
    if isinstance(layer, tf.keras.Model):
        yield from ((name, list(layer.layers)) for name in _LISTS_OF_LAYERS)
        return
    for name, value in vars(layer).items():
        if isinstance(value, tf.keras.layers.Layer):
            yield name, value
        elif isinstance(value, list | tuple) and any(
            isinstance(each, tf.keras.layers.Layer) for each in value
        ):
            yield name, list(value)


def _by_class(folders: Collection[str], parent: str) -> Mapping[str, list[str]]:
    """The parent's own folders, in order, by their class's name in lower case."""
    pattern = re.compile(rf"{re.escape(parent)}/(\w+?)(?:_(\d+))?")
    matches = filter(None, map(pattern.fullmatch, folders))
    by_class = collections.defaultdict(list)
    for match in sorted(matches, key=lambda match: int(match[2] or 0)):
        by_class[match[1].replace("_", "")].append(match[0])
    return by_class


def load_weights(model: tf.keras.Model, weights_file: pathlib.Path) -> list[str | None]:
    """Returns the layers' folders."""
    with containers.open_hdf5(weights_file) as file:
        folders = layer_folders(model, file)
        for layer, folder in zip(all_layers(model), folders, strict=True):
            # A layer raises if it is not given as many arrays as it has weights.
            layer.load_own_variables(file[folder + _VARIABLES] if folder else {})
    return folders


def rename_folders(archive: pathlib.Path, model: tf.keras.Model, folders: Sequence[str | None]) -> None:
    """Gives the model's new archive the folders of the file that it came from, so that the same Keras opens it."""
    with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
        with zipfile.ZipFile(archive) as zipped:
            weights_file = zipped.extract(containers.WEIGHTS_MEMBER, scratch)
            others = {
                name: zipped.read(name) for name in zipped.namelist() if name != containers.WEIGHTS_MEMBER
            }
        with h5py.File(weights_file, "r+", locking=False) as file:
            pairs = zip(layer_folders(model, file), folders, strict=True)
            renamed = {old: new for old, new in pairs if old and new}
            groups = {new: file[old + _VARIABLES] for old, new in renamed.items()}
            file.move(_LISTS_OF_LAYERS[-1], "replaced")
            for new, group in groups.items():
                file[new + _VARIABLES] = group
            del file["replaced"]
        with zipfile.ZipFile(archive, "w") as zipped:
            for name, content in others.items():
                folder, base = posixpath.split(name.removeprefix(_ASSETS))
                moved = f"{_ASSETS}{_with_slashes(renamed[folder])}/{base}" if folder in renamed else name
                zipped.writestr(zipfile.ZipInfo(moved), content)
            with (
                open(weights_file, "rb") as source,
                zipped.open(zipfile.ZipInfo(containers.WEIGHTS_MEMBER), "w", force_zip64=True) as member,
            ):
                shutil.copyfileobj(source, member)
