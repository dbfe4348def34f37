"""The refusal of a model file that needs Python code to be loaded."""

from task_builder.diagnostics import InputError, error

PYTHON_API = "build the model with tf.keras and pass that object to the Python API"


def custom_code_refusal(layer: str, found: str) -> InputError:
    """found completes "the layer ...", as in "is a Lambda"."""
    return InputError(
        error(
            f"the layer {layer!r} {found}, and loading a model runs no Python code from its file",
            f"use standard layers, or {PYTHON_API}",
        )
    )
