"""Keras 3 saved one model in both forms, and test_keras3_steps.py compares the .keras file with its training."""

import json
import shutil

import h5py
import numpy as np

from task_builder.models.export import export_model
from task_builder.models.saving import INFERENCE_FILE, save_model
from task_builder.models.screening import refuse_unsafe_model
from tests.models.builders import load, refusal
from tests.models.keras3.test_keras3_steps import STEPS

H5 = STEPS / "old_format-3.16.h5"


def contents(path):
    def content(entry):
        return entry[()] if isinstance(entry, h5py.Dataset) else {k: list(v) for k, v in entry.attrs.items()}

    with h5py.File(path) as file:
        found = {"/": dict(file.attrs)}
        file["model_weights"].visititems(lambda name, entry: found.update({name: content(entry)}))
    return found


def test_it_is_the_same_model_as_the_keras_file():
    refuse_unsafe_model(H5)
    model, expected = load(H5), load(H5.with_suffix(".keras"))
    np.testing.assert_equal(
        [model.trainable, model.non_trainable], [expected.trainable, expected.non_trainable]
    )
    assert model.source_files[INFERENCE_FILE] == expected.source_files[INFERENCE_FILE]
    assert (model.loss_name, model.outputs[0].logits) == (expected.loss_name, True)


def test_it_is_exported_as_keras_3_wrote_it(tmp_path):
    model = load(H5)
    save_model(model, tmp_path)
    export_model(tmp_path, model.trainable, model.non_trainable, tmp_path / "same.h5")
    np.testing.assert_equal(contents(tmp_path / "same.h5"), contents(H5))
    trained = [weight + 1 + index for index, weight in enumerate(model.trainable)]
    export_model(tmp_path, trained, model.non_trainable, tmp_path / "trained.h5")
    np.testing.assert_equal(load(tmp_path / "trained.h5").trainable, trained)


def test_a_custom_class_is_named(tmp_path):
    with h5py.File(shutil.copy(H5, tmp_path), "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][-1]["class_name"] = "Custom>Head"
        file.attrs["model_config"] = json.dumps(config)
    assert "'head' is of the class 'Custom>Head'" in refusal(tmp_path / H5.name).message
