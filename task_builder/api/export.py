"""Turns a server checkpoint back into a model."""

import os
import pathlib

from task_builder import toolchain
from task_builder.bundle import layout
from task_builder.bundle.reading import Bundle, load_bundle
from task_builder.diagnostics import InputError, Location, error
from task_builder.diagnostics.disk import explaining_full_disk

PathLike = str | os.PathLike[str]


def export(bundle: Bundle | PathLike, checkpoint: PathLike, output: PathLike) -> None:
    """Writes the weights in a server checkpoint as a model.

    `output` ending in .npz or .tflite gives that; otherwise it is the kind of model that the bundle was built from.
    """
    with explaining_full_disk(pathlib.Path(output)):
        _export(load_bundle(bundle), checkpoint, output)


def _export(opened: Bundle, checkpoint: PathLike, output: PathLike) -> None:
    if pathlib.Path(output).resolve().is_relative_to(opened.path.resolve()):
        raise InputError(error("the output is inside the bundle", "choose a path outside it"))

    def refusal(message: str, help: str) -> InputError:
        return InputError(error(message, help, location=Location(os.fspath(checkpoint))))

    help = "give a server checkpoint of this task: a .ckp file from a run folder, or one from the server"
    try:
        data = pathlib.Path(checkpoint).read_bytes()
    except OSError as failure:
        raise refusal(f"cannot read the checkpoint: {failure.strerror}", help) from None

    toolchain.ensure_tff(lambda message: None)
    from task_builder.bundle.contents import initial_weights
    from task_builder.models.export import export_model
    from task_builder.runtime import graphs
    from task_builder.runtime.checkpoints import CheckpointError, decode_checkpoint

    try:
        found = {n: value for n, value in decode_checkpoint(data).items() if n.startswith(graphs.WEIGHTS)}
    except CheckpointError as failure:
        raise refusal(f"cannot read the checkpoint: {failure}", help) from None
    expected = initial_weights(opened)
    if found.keys() != expected.keys():
        raise refusal(
            f"the checkpoint has {len(found)} weight tensors, and the bundle's model {len(expected)}", help
        )
    for name, weight in expected.items():
        if found[name].shape != weight.shape:
            raise refusal(
                f"{name} has shape {found[name].shape}, but {weight.shape} in the bundle's model", help
            )
    trainable, non_trainable = (
        [found[name] for name in expected if name.startswith(f"{graphs.WEIGHTS}{kind}/")]
        for kind in ("trainable", "non_trainable")
    )
    export_model(opened.path / layout.MODEL, trainable, non_trainable, pathlib.Path(output))
