"""Writes trained weights as a model of the kind that the user brought, as .npz, or as a TFLite model."""

import contextlib
import dataclasses
import os
import pathlib
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from task_builder.models import containers, failures, inference, privacy_record, saving, sources
from task_builder.models.formats import FOLDER, FOR_EVERY_MODEL, FORMATS, Form, named
from task_builder.models.keras.tracing import unrolled_inference
from task_builder.models.loading import read_keras
from task_builder.proto.privacy_report_pb2 import TaskRecord
from task_builder.support.diagnostics import InputError
from task_builder.support.user_files import Destination, PathLike, ends_with, user_path

Arrays = Sequence[np.ndarray]

# Any other name is a folder's.
_EXTENSIONS = {".onnx", ".pb", ".pt", ".pth", ".safetensors", ".zip", *FOR_EVERY_MODEL}.union(
    *(entry.forms for entry in FORMATS.values())
)
_SAVED_MODEL_ENTRIES = {"assets", "fingerprint.pb", "keras_metadata.pb", "saved_model.pb", "variables"}


def write_npz(_: pathlib.Path, trainable: Arrays, non_trainable: Arrays, output: pathlib.Path) -> None:
    saving.write_weights(output, trainable, non_trainable)


def write_tflite(
    folder: pathlib.Path,
    trainable: Arrays,
    non_trainable: Arrays,
    output: pathlib.Path,
    *,
    convert: Callable[[inference.Predictor], bytes],
) -> None:
    """A loop would need TensorFlow's ops, so a Keras model that was traced with one is traced again."""
    predictor = inference.read_predictor(folder, [*trainable, *non_trainable])
    file_format, _ = saving.read_description(folder)
    if inference.has_recurrent_loop(predictor.graph) and FORMATS[file_format].is_keras:
        extension, form = next(iter(FORMATS[file_format].forms.items()))
        with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
            named(form.write)(
                folder, trainable, non_trainable, path := pathlib.Path(scratch, f"model{extension}")
            )
            graph = unrolled_inference(read_keras(path, sources.identify(path)).model)
        predictor = dataclasses.replace(predictor, graph=graph)
    output.write_bytes(convert(predictor))


def claim_output(
    given: PathLike, model_folder: pathlib.Path, task_name: str, is_start: Callable[[pathlib.Path], bool]
) -> Destination:
    """An export replaces only an earlier export of a task with this name, and never the task's starting model."""

    def objection(found: pathlib.Path) -> str:
        if not _is_export(found, task_name):
            return f"it is not a model that export wrote for {task_name}"
        return "it is the model that this task starts from" if is_start(found) else ""

    if not os.fspath(given):
        raise InputError.of("--output is empty", "give the path of the model to write")
    extension, _ = _form(model_folder, user_path(given))
    return Destination.claim(given, "--output", "model", objection, is_folder=extension == FOLDER)


def export_model(
    model_folder: pathlib.Path,
    trainable: Arrays,
    non_trainable: Arrays,
    output: pathlib.Path,
    tasks: Sequence[TaskRecord] = (),
    **options: Any,
) -> None:
    """Writes straight to `output`. `tasks` are those that made the weights, for the model's privacy record.

    `options` go to the form's writer. That of a .tflite needs the compiler's `convert`, which is a layer above.
    """
    extension, form = _form(model_folder, output)
    with _reading(model_folder):
        initial = saving.read_weights(model_folder / saving.WEIGHTS_FILE)
    trainable = _fitted("trainable", trainable, initial[0])
    non_trainable = _fitted("non-trainable", non_trainable, initial[1])
    output.parent.mkdir(parents=True, exist_ok=True)
    # TensorFlow reads characters such as [ in a path as a pattern, so it is given a plain link.
    with containers.aliased(output.parent, "export") as link:
        made = link / f"exported{extension}"
        named(form.write)(model_folder, trainable, non_trainable, made, **options)
        if tasks and form.record:
            privacy_record.attach_record(made, tasks, named(form.record))
        elif tasks:
            _add_mark(made, tasks[-1].name)
        made.rename(output)


def _reading(model_folder: pathlib.Path) -> contextlib.AbstractContextManager[None]:
    return failures.explained(model_folder, "the bundle's model cannot be read", "build the bundle again")


def _form(model_folder: pathlib.Path, output: pathlib.Path) -> tuple[str, Form]:
    with _reading(model_folder):
        file_format, _ = saving.read_description(model_folder)
    suffix = output.suffix.lower().replace(".hdf5", ".h5")
    extension = suffix if suffix in _EXTENSIONS else FOLDER
    forms = {**FORMATS[file_format].forms, **FOR_EVERY_MODEL}
    if extension not in forms:
        choices = ", ".join(
            f"a {name} file" if name else "a folder (a name with no extension)" for name in forms
        )
        found = f"a {extension} file" if extension else "a folder"
        raise InputError.of(
            f"a {FORMATS[file_format].kind} cannot be exported as {found}",
            f"name one of: {choices}",
            at=output,
        )
    return extension, forms[extension]


def _fitted(group: str, arrays: Arrays, initial: Arrays) -> list[np.ndarray]:
    way_out = "export a checkpoint of the task that this bundle was built for"
    if len(arrays) != len(initial):
        raise InputError.of(
            f"there are {len(arrays)} {group} weights, and the model has {len(initial)}", way_out
        )
    for index, (array, expected) in enumerate(zip(map(np.asarray, arrays), initial, strict=True)):
        if array.shape != expected.shape or not np.can_cast(array.dtype, expected.dtype, "same_kind"):
            raise InputError.of(
                f"{group} weight {index} is {array.dtype} of shape {array.shape}, "
                f"and the model's is {expected.dtype} of shape {expected.shape}",
                way_out,
            )
    return [np.asarray(array, expected.dtype) for array, expected in zip(arrays, initial, strict=True)]


def _mark(task_name: str) -> bytes:
    return f"\nbuild_task export {task_name}\n".encode()


def _add_mark(model: pathlib.Path, task_name: str) -> None:
    """Ends the forms that have no privacy record with words that their readers pass over."""
    if model.suffix == ".npz":
        with zipfile.ZipFile(model, "a") as archive:
            archive.comment = _mark(task_name)
    elif model.suffix == ".tflite":
        with model.open("ab") as file:
            file.write(_mark(task_name))


def _is_export(path: pathlib.Path, task_name: str) -> bool:
    if path.is_dir():
        extras = {entry.name for entry in path.glob(f"{privacy_record.EXTRA_ASSETS}/*")}
        names = {entry.name for entry in path.iterdir()} - {privacy_record.EXTRA_ASSETS}
        if extras != {privacy_record.NAME} or not names <= _SAVED_MODEL_ENTRIES:
            return False
    elif ends_with(path, _mark(task_name)):
        return True
    try:
        return [task.name for task in privacy_record.read_record(path)[-1:]] == [task_name]
    except InputError:
        return False
