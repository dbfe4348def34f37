"""The models, and what each release of Keras 3 made of one training step, come from tools/random_keras3/fixtures.py."""

import functools
import json
import pathlib
import zipfile

import numpy as np
import pytest
import tensorflow as tf

from task_builder.models.keras.keras3 import layers
from task_builder.models.keras.keras3.archive import read_keras3
from tests.models.builders import load, refusal
from tests.models.keras3.test_keras3_files import members_of
from tools.random_keras3.compare import errors

pytestmark = pytest.mark.slow
STEPS = pathlib.Path(__file__).parent / "steps"


def edited(tmp_path, fixture, version=None, change=lambda config: None):
    members = members_of(STEPS / f"{fixture}.keras")
    config = json.loads(members["config.json"])
    change(config["config"])
    members["config.json"] = json.dumps(config)
    if version:
        members["metadata.json"] = json.dumps({"keras_version": version})
    with zipfile.ZipFile(tmp_path / "edited.keras", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return tmp_path / "edited.keras"


@functools.cache
def warnings_of(fixture):
    return [found.message for found in read_keras3(STEPS / f"{fixture}.keras").origin.warnings]


@pytest.mark.parametrize("path", sorted(STEPS.glob("*.keras")), ids=lambda path: path.stem)
def test_one_step_gives_the_weights_that_keras_3_gives(path):
    assert {name: error for name, error in errors(path) if not error < 1e-5} == {}


@pytest.mark.parametrize(
    ("fixture", "expected"),
    [
        ("transformer-3.7", []),
        (
            "transformer-3.16",
            ["at the layer 'multi_head_attention', so the loss and the metrics count the padding"],
        ),
        ("recurrence-3.13", ["no mask, as it has an initial_state"]),
        (
            "recurrence-3.16",
            ["no mask, as it has an initial_state", "drops the padding mask at the layer 'gru'"],
        ),
        ("merges-3.16", ["so 'gru' reads the padding"]),
        ("stored_training-3.13", []),
        (
            "stored_training-3.16",
            ["that 'sequential' is called with for the layers that run after it, so 'dropout_1'"],
        ),
        ("unfrozen-3.16", []),
    ],
)
def test_what_keras_3_does_against_expectation_is_warned_of(fixture, expected):
    found = warnings_of(fixture)
    assert len(found) == len(expected) and all(map(str.__contains__, found, expected)), found


@pytest.mark.parametrize("fixture", ["transformer-3.16", "recurrence-3.16", "stored_training-3.16"])
def test_a_later_release_is_not_assumed_to_share_those_faults(fixture, tmp_path):
    assert "3.16" in refusal(edited(tmp_path, fixture, "3.17.0")).message


def test_a_later_release_is_read_otherwise(tmp_path):
    assert len(load(edited(tmp_path, "unfrozen-3.16", "3.17.0")).trainable) == 4


def test_a_model_that_is_frozen_as_a_whole_is_refused_for_that(tmp_path):
    path = edited(tmp_path, "unfrozen-3.16", change=lambda config: config.update(trainable=False))
    assert "frozen as a whole" in refusal(path).message


def test_a_mask_that_would_cross_examples_is_refused(tmp_path):
    def without_expand_dims(config):
        by_name = {layer["name"]: layer for layer in config["layers"]}
        given = by_name["multi_head_attention_2"]["inbound_nodes"][0]["kwargs"]
        given["attention_mask"] = by_name["expand_dims"]["inbound_nodes"][0]["args"][0]

    message = refusal(edited(tmp_path, "attention-3.16", change=without_expand_dims)).message
    assert (
        "'multi_head_attention_2'" in message and "one example's mask would be applied to another" in message
    )


@pytest.mark.parametrize(
    ("release", "mode", "expected"),
    [
        ((3, 16), "horizontal", {(1, 2, 3, 4), (2, 1, 4, 3)}),
        ((3, 16), "vertical", {(1, 2, 3, 4), (3, 4, 1, 2)}),
        ((3, 16), "horizontal_and_vertical", {(1, 2, 3, 4), (4, 3, 2, 1)}),
        ((3, 5), "horizontal_and_vertical", {(1, 2, 3, 4), (2, 1, 4, 3), (3, 4, 1, 2), (4, 3, 2, 1)}),
    ],
)
def test_each_image_gets_its_own_flip(release, mode, expected):
    batch = tf.tile(tf.reshape([1.0, 2.0, 3.0, 4.0], [1, 2, 2, 1]), [200, 1, 1, 1])
    flipped = layers.RandomFlip(release, "flip", mode)(batch, training=True)
    assert set(map(tuple, flipped.numpy().reshape(-1, 4))) == expected


@pytest.mark.parametrize(("release", "is_per_image"), [((3, 5), False), ((3, 16), True)])
def test_contrast_is_drawn_from_its_range(release, is_per_image):
    batch = tf.tile(tf.reshape([9.0, 11.0], [1, 1, 2, 1]), [500, 1, 1, 1])
    factors = (
        layers.RandomContrast(release, "contrast", (0.25, 0.5))(batch, training=True).numpy()[:, 0, 1] - 10
    )
    assert factors.min() >= 0.75 and factors.max() <= 1.5
    assert np.ptp(factors) > 0.65 if is_per_image else np.ptp(factors) == 0
