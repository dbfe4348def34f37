"""Turns a server checkpoint back into a model, or into statistics."""

import contextlib
import gzip
import json
import os
import pathlib
import re
import zlib
from collections.abc import Mapping
from typing import Any

from task_builder.bundle import layout
from task_builder.bundle.manifest import content_hash
from task_builder.bundle.reading import Bundle, load_bundle, read_config
from task_builder.runtime.stored import to_plain
from task_builder.support import toolchain
from task_builder.support.diagnostics import Diagnostic, InputError, Location, warning
from task_builder.support.disk import explaining_full_disk
from task_builder.support.user_files import Destination, PathLike, ends_with, file_path, user_path

_CHECKPOINT_END = (0xDB4775248B80FB57).to_bytes(8, "little")  # The magic number of TensorFlow's tables.


def export(bundle: Bundle | PathLike, checkpoint: PathLike, output: PathLike) -> tuple[Diagnostic, ...]:
    """Writes the weights in a server checkpoint as a model, and returns warnings.

    `output` ending in .npz or .tflite gives that; otherwise it is the kind of model that the bundle was built from.
    With data.columns, two files beside it prepare raw rows. A STATISTICS task gives a .json file, and a page
    beside it. It replaces only an earlier export of a task with the same name.

    Raises:
      InputError: The bundle is damaged, the checkpoint is not of its task, or `output` cannot be written.
      TaskBuilderError: TFLite cannot convert the model, or does not give the model's predictions.
    """
    with explaining_full_disk(user_path(output)):
        return _export(load_bundle(bundle), file_path(checkpoint, "--checkpoint"), output)


def claim_model(bundle: Bundle, output: PathLike) -> Destination:
    """Refuses an `output` that cannot take the bundle's model, or that holds anything but an earlier export."""
    toolchain.ensure_tff(lambda message: None)
    from task_builder.models.export import claim_output

    _claim_companions(bundle, user_path(output))
    if bundle.finds_statistics:
        if file_path(output, "--output").suffix.lower() != ".json":
            raise InputError.of(
                "a STATISTICS task has no model", "name a .json file for its result", at=output
            )
        return _claim_beside(bundle, user_path(output))
    return claim_output(
        output,
        bundle.path / layout.MODEL,
        bundle.report.task.population_name,
        lambda found: content_hash(found) == bundle.manifest.input_hashes.get("model"),
    )


def companions(bundle: Bundle, output: pathlib.Path) -> list[pathlib.Path]:
    """The files that go beside `output`. Each model has its own, under a name that Python can import."""
    if bundle.finds_statistics:
        return [output.parent / f"{output.stem}.html"]
    stem = re.sub(r"\W|^(?=\d)", "_", f"{output.name}_columns")
    return [output.parent / f"{stem}{end}" for end in (".json", ".py") if read_config(bundle).data.columns]


def _claim_companions(bundle: Bundle, output: pathlib.Path) -> list[Destination]:
    return [_claim_beside(bundle, path) for path in companions(bundle, output)]


def _claim_beside(bundle: Bundle, path: pathlib.Path) -> Destination:
    mark = _mark(bundle, path)
    objection = f"it is not a file that export wrote for {bundle.report.task.population_name}"
    return Destination.claim(
        path, "--output", "file", lambda found: "" if ends_with(found, mark) else objection
    )


def _mark(bundle: Bundle, path: pathlib.Path) -> bytes:
    """Ends such a file, in its own syntax. A population's name is safe in each."""
    words = f"build_task export {bundle.report.task.population_name}"
    forms = {
        ".json": f',\n  "written_by": "{words}"\n}}',
        ".html": f"\n<!-- {words} -->",
        ".py": f"\n\n# {words}",
    }
    return f"{forms[path.suffix.lower()]}\n".encode()


def _write_marked(bundle: Bundle, destination: Destination, text: str) -> None:
    is_json = destination.path.suffix.lower() == ".json"
    body = text.rstrip().removesuffix("\n}") if is_json else text.rstrip()
    destination.write(body.encode() + _mark(bundle, destination.path))


def _preparation(bundle: Bundle) -> list[str]:
    """The columns as JSON, and the code that applies them."""
    from task_builder.runtime import raw_columns
    from task_builder.spec.resolve.data import data_settings

    settings, row = data_settings(read_config(bundle)), bundle.report.example_schema[0]
    fields = {
        "format_version": 1,
        "dtype": row.dtype,
        "shape": list(row.shape),
        "columns": to_plain(settings.columns),
        "class_names": settings.class_names,
    }
    return [json.dumps(fields, indent=2), pathlib.Path(raw_columns.__file__).read_text(encoding="utf-8")]


def _export(opened: Bundle, checkpoint: pathlib.Path, output: PathLike) -> tuple[Diagnostic, ...]:
    try:
        data = _checkpoint_bytes(checkpoint)
    except OSError as failure:
        raise _refusal(f"cannot read the checkpoint: {failure.strerror or failure}", checkpoint) from None

    destination = claim_model(opened, output)
    from task_builder.runtime.round.checkpoints import CheckpointError, decode_checkpoint

    try:
        state = decode_checkpoint(data)
    except CheckpointError as failure:
        raise _refusal(f"cannot read the checkpoint: {failure}", checkpoint) from None
    return export_weights(opened, state, destination, checkpoint)


def _refusal(message: str, checkpoint: pathlib.Path | None) -> InputError:
    if not checkpoint:
        return InputError.of(message)
    help = "give a server checkpoint of this task: a .ckp file from a run folder, or one from the server"
    return InputError.of(message, help, at=checkpoint)


def _checkpoint_bytes(path: pathlib.Path) -> bytes:
    """A checkpoint may be of any size, so a file is read whole only if it ends as one does. Otherwise empty."""
    with path.open("rb") as file, contextlib.suppress(gzip.BadGzipFile, EOFError, zlib.error):
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        stream.seek(max(stream.seek(0, os.SEEK_END) - len(_CHECKPOINT_END), 0))
        if stream.read(len(_CHECKPOINT_END)) == _CHECKPOINT_END:
            stream.seek(0)
            return stream.read()
    return b""


def export_weights(
    bundle: Bundle,
    state: Mapping[str, Any] | None,
    output: Destination,
    checkpoint: pathlib.Path | None = None,
) -> tuple[Diagnostic, ...]:
    """Writes the weights in a server's state or, without one, those that the task starts from.

    `output` is from `claim_model`. `checkpoint` is the file that held the state. Without one, the state is from
    the ledger of the bundle's job.
    """
    from task_builder.api.checkpoint_record import checkpoint_record
    from task_builder.bundle.contents import initial_weights
    from task_builder.compiler.litert.export import checked_tflite
    from task_builder.local.runs.statistics import file_and_page
    from task_builder.models.export import export_model
    from task_builder.runtime.round import graphs

    expected = initial_weights(bundle)
    found = expected if state is None else {n: v for n, v in state.items() if n.startswith(graphs.WEIGHTS)}
    if found.keys() != expected.keys():
        raise _refusal(
            f"the checkpoint has {len(found)} weight tensors, and the bundle's model {len(expected)}",
            checkpoint,
        )
    for name, weight in expected.items():
        if found[name].shape != weight.shape:
            raise _refusal(
                f"{name} has shape {found[name].shape}, but {weight.shape} in the bundle's model", checkpoint
            )
    trainable, non_trainable = (
        [found[name] for name in expected if name.startswith(f"{graphs.WEIGHTS}{kind}/")]
        for kind in ("trainable", "non_trainable")
    )
    tasks, warnings = checkpoint_record(bundle, state or {}, checkpoint)
    others = _claim_companions(bundle, output.path)
    if bundle.finds_statistics:
        for destination, text in zip((output, *others), file_and_page(bundle, found, tasks), strict=True):
            _write_marked(bundle, destination, text)
        return warnings
    is_tflite = output.path.suffix.lower() == ".tflite"
    options = {"convert": checked_tflite} if is_tflite else {}
    with output.staged() as new:
        export_model(bundle.path / layout.MODEL, trainable, non_trainable, new, tasks, **options)
    for destination, text in zip(others, _preparation(bundle) if others else (), strict=True):
        _write_marked(bundle, destination, text)
    if is_tflite:
        warnings += _needed_tensorflow_ops(output.path)
    return warnings


def _needed_tensorflow_ops(path: pathlib.Path) -> tuple[Diagnostic, ...]:
    from task_builder.compiler.litert import blame, tflite

    if not (ops := blame.tensorflow_ops(tflite.unpack(path.read_bytes()))):
        return ()
    message = (
        "this model needs TensorFlow's ops beside the built-in ones, so LiteRT alone cannot run it: "
        + ", ".join(op.name for op in ops)
    )
    help = 'link the Flex delegate ("Select TF ops") into the app, or do that part of the model in the app'
    return (warning(message, help, location=Location(str(path))),)
