"""Turns whatever goes wrong with a model into one diagnostic that names its file."""

import contextlib
import dataclasses
import pathlib
from collections.abc import Iterator

from task_builder.support.diagnostics import Diagnostic, InputError, Location, TaskBuilderError, error
from task_builder.support.disk import explaining_full_disk


def summary_of(cause: BaseException) -> str:
    """Returns the gist of an exception from TensorFlow or Keras, on one line and safe for a terminal."""
    if isinstance(cause, KeyError):
        return f"{cause} is missing"
    text = str(cause).split("Call arguments received")[0]
    # AutoGraph puts a traceback first.
    if "in user code:" in text:
        text = text.strip().rsplit("\n\n", 1)[-1]
    line = "".join(character for character in " ".join(text.split()) if character.isprintable())
    return (line[:400] + "…" if len(line) > 400 else line) or type(cause).__name__


def located(diagnostic: Diagnostic, path: pathlib.Path | None) -> Diagnostic:
    """Places a diagnostic in the model's file, unless it is about a field of the spec."""
    if path is None or diagnostic.field or diagnostic.location:
        return diagnostic
    return dataclasses.replace(diagnostic, location=Location(str(path)))


@contextlib.contextmanager
def explained(path: pathlib.Path | None, problem: str, way_out: str) -> Iterator[None]:
    try:
        with explaining_full_disk():  # Reading a model takes temporary files.
            yield
    except InputError as refusal:
        raise InputError(*(located(diagnostic, path) for diagnostic in refusal.diagnostics)) from refusal
    except (TaskBuilderError, MemoryError):
        raise
    except Exception as cause:
        # Keras, h5py, zipfile and protobuf answer a damaged file with exceptions of every type.
        raise InputError(located(error(f"{problem}: {summary_of(cause)}", way_out), path)) from cause


def reading(path: pathlib.Path) -> contextlib.AbstractContextManager[None]:
    return explained(
        path, "the model cannot be read", "if it is damaged or incomplete, copy or save it again"
    )


PYTHON_API = "build the model with tf.keras and pass that object to the Python API"


def custom_code_refusal(layer: str, found: str) -> InputError:
    """found completes "the layer ...", as in "is a Lambda"."""
    return InputError.of(
        f"the layer {layer!r} {found}, and loading a model runs no Python code from its file",
        f"use standard layers, or {PYTHON_API}",
    )
