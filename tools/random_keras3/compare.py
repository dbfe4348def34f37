"""Takes one training step with each model that generate.py wrote, and compares the exported weights with Keras 3's."""

import argparse
import collections
import io
import pathlib
import re
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import h5py
import numpy as np
import tensorflow as tf

from task_builder.models.export import export_model
from task_builder.models.loading import load_model
from task_builder.models.model import Model
from task_builder.models.saving import save_model
from task_builder.spec.task import ModelSettings
from task_builder.support.diagnostics import InputError

LEARNING_RATE = 0.1  # As in generate.py, which cannot be imported beside Keras 2.
TOLERANCE = 1e-4  # Of the largest value in an array, or of 1 if that is more.


def _group(found: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {
        key.removeprefix(f"{prefix}/"): found[key] for key in sorted(found) if key.startswith(f"{prefix}/")
    }


def _step(model: Model, found: Mapping[str, np.ndarray]) -> tuple[Any, Any, list[np.ndarray]]:
    """Returns the predictions and the loss before the step, and the trainable weights after it."""
    adapters = _group(found, "adapter")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x, y = (
            tf.nest.pack_sequence_as(spec, [tf.constant(value) for value in _group(found, name).values()])
            for spec, name in zip(model.batch_spec, "xy", strict=True)
        )
        weights = [
            tf.constant(adapters.get(str(index), value)) for index, value in enumerate(model.trainable)
        ]
        outputs = model.forward(weights, model.non_trainable, x, False).outputs
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = model.score(weights, model.non_trainable, (x, y), training=True).loss
        gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
        after = [w - LEARNING_RATE * tf.convert_to_tensor(g) for w, g in zip(weights, gradients, strict=True)]
        return session.run((outputs, loss, after))


def _exported(model: Model, trainable: list[np.ndarray], names: Any) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch)
        save_model(model, folder)
        export_model(folder, trainable, model.non_trainable, folder / "after.keras")
        with zipfile.ZipFile(folder / "after.keras") as archive:
            stored = io.BytesIO(archive.read("model.weights.h5"))
    with h5py.File(stored) as file:
        return {name: file[name][()] for name in names}


def errors(path: pathlib.Path) -> Iterator[tuple[str, float]]:
    """Yields how far each prediction, the loss and each stored weight is from Keras 3's. Raises if it is refused."""
    found = dict(np.load(path.with_suffix(".npz")))
    is_named = len(_group(found, "x")) > 1 and len(_group(found, "y")) == 1
    model = load_model(path, ModelSettings(None, None, None, label_name="y" if is_named else ""))
    outputs, loss, trainable = _step(model, found)
    predicted, after = _group(found, "output"), _group(found, "after")
    expected = {"loss": found["loss"], **predicted, **after}
    ours = {"loss": loss, **dict(zip(predicted, outputs, strict=True)), **_exported(model, trainable, after)}
    for name, value in expected.items():
        yield name, float(np.abs(ours[name] - value).max() / max(1, np.abs(value).max()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("names", nargs="*", help="only these models")
    arguments = parser.parse_args()
    refusals: dict[str, list[str]] = collections.defaultdict(list)
    matched, differing = [], 0
    for name in arguments.names or sorted(path.stem for path in arguments.folder.glob("*.keras")):
        try:
            found = dict(errors(arguments.folder / f"{name}.keras"))
        except InputError as refusal:
            refusals[re.sub(r"'[a-z_0-9]+'(, '\w+')*", "…", refusal.diagnostics[0].message)].append(name)
            continue
        if far := {key: f"{error:.1e}" for key, error in found.items() if not error <= TOLERANCE}:
            differing += 1
            print(f"{name} differs in {len(far)} of {len(found)}: {dict(list(far.items())[:4])}")
        else:
            matched.append(max(found.values()))
    for message, names in refusals.items():
        print(f"{len(names)} refused ({' '.join(names)}): {message}")
    refused = sum(map(len, refusals.values()))
    print(
        f"{len(matched)} match, to {max(matched, default=0):.1e}; {refused} are refused; {differing} differ"
    )
    return int(differing > 0)


if __name__ == "__main__":
    raise SystemExit(main())
