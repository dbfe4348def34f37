"""Tasks to predict with, for every client: raw examples, and what the exported model makes of them."""

import dataclasses
import functools
import pathlib
import runpy
import tempfile

import numpy as np
import tensorflow as tf

import task_builder
from task_builder.bundle.contents import initial_weights, read_round
from task_builder.runtime.round.checkpoints import encode_checkpoint
from task_builder.runtime.round.runner import Runner
from task_builder.runtime.server.replies import trainable, weights_of
from tests import builds
from tests.columns import tasks as raw

NAMES = ("keras", "pytorch", "raw_columns", "vocabulary")
_FOLDER = tempfile.TemporaryDirectory()
layers = tf.keras.layers


@dataclasses.dataclass(frozen=True)
class Case:
    population_name: str
    folder: pathlib.Path  # With program.json and program.tflite.
    weights: bytes  # As a gateway serves them. They are not those of the build.
    examples: dict  # Plain lists, with a row for each example.
    values: np.ndarray  # The exported model's.
    probabilities: np.ndarray
    class_names: list  # Of each example's most likely class.


def _keras():
    """With a softmax that training looks behind, Dropout, and frozen weights."""
    model = tf.keras.Sequential(
        [
            tf.keras.Input([6, 6, 1]),
            layers.Conv2D(3, 3, activation="relu", trainable=False),
            layers.Flatten(),
            layers.Dropout(0.5),
            layers.Dense(3, activation="softmax"),
        ]
    )
    examples = {"x": np.random.default_rng(0).normal(size=(7, 6, 6, 1)).tolist()}
    return model, "model { from_logits: false }", ["red", "green", "blue"], examples


def _pytorch():
    path = pathlib.Path(__file__).parent / "models/torch/saved_by_2_13/mlp.pt2"
    return path, "", ["a", "b", "c"], {"x": np.random.default_rng(0).normal(size=(7, 5)).tolist()}


def _raw_columns():
    """One unit, for two classes."""
    model = tf.keras.Sequential([tf.keras.Input([6]), layers.Dense(1, activation="sigmoid")])
    more = f'model {{ loss: "binary_crossentropy" from_logits: false }} data {{ {raw.AGE} {raw.SEX} }}'
    examples = {"age": [31, None, 140, 12.5], "sex": [" MALE", "female", "x", None]}
    return model, more, ["well", "ill"], examples


def _vocabulary():
    words = layers.TextVectorization(vocabulary=["good", "bad", "film", "café"], output_sequence_length=4)
    text = tf.keras.Input([1], dtype=tf.string, name="text")
    pooled = layers.GlobalAveragePooling1D()(layers.Embedding(6, 4, mask_zero=True)(words(text)))
    examples = {"text": [["A good, GOOD film!"], ["bad café"], ["unheard of"], ["film bad bad bad good"]]}
    return (
        tf.keras.Model({"text": text}, layers.Dense(2)(pooled)),
        'label_name: "y" model { adapted_to_public_data: true }',
        ["against", "for"],
        examples,
    )


@functools.cache
def case(name):
    folder = pathlib.Path(tempfile.mkdtemp(dir=_FOLDER.name))
    builds.seed_weights()
    model, more, classes, examples = globals()[f"_{name}"]()
    named = " ".join(f'class_names: "{each}"' for each in classes)
    spec = builds.make_spec(more=f"mode: TRAINING_ONLY {more} model {{ {named} }}")
    spec.federated_learning.ClearField("evaluation")
    spec.federated_learning.learning_process.ClearField("metrics")
    bundle = builds.build(folder / "bundle", spec, model, targets=["litert"])
    weights = _write_checkpoint(bundle, folder / "trained.ckp")
    values = _exported_values(bundle, folder, name, examples)
    if name == "raw_columns":
        probabilities = np.concatenate([1 - values, values], axis=1)
    else:
        probabilities = values if name == "keras" else tf.nn.softmax(values).numpy()
    class_names = [classes[index] for index in probabilities.argmax(axis=1)]
    return Case(
        "test", bundle.path / "litert/prediction", weights, examples, values, probabilities, class_names
    )


def _write_checkpoint(bundle, path):
    """Returns its trainable weights."""
    chance = np.random.default_rng(1)
    moved = {
        name: (each + chance.normal(0, 0.3, each.shape)).astype(np.float32) if "/trainable/" in name else each
        for name, each in initial_weights(bundle).items()
    }
    with Runner(read_round(bundle, "training")) as runner:
        state = runner.initialize(moved)
    path.write_bytes(encode_checkpoint(state))
    return b"".join(each.astype("<f4").tobytes() for each in trainable(weights_of(state)).values())


def _exported_values(bundle, folder, name, examples):
    output = folder / ("trained.npz" if name == "pytorch" else "trained.keras")
    task_builder.export(bundle, folder / "trained.ckp", output)
    if name == "pytorch":
        with np.load(output) as stored:
            return _mlp(np.array(examples["x"]), *(stored[f"trainable/{index}"] for index in range(8)))
    model = tf.keras.models.load_model(output, compile=False)
    if name == "raw_columns":
        return model(runpy.run_path(folder / "trained_keras_columns.py")["prepare"](examples)).numpy()
    given = {key: tf.constant(rows) for key, rows in examples.items()}
    return model(given.get("x", given)).numpy()


def _mlp(x, first, first_bias, scale, shift, second, second_bias, last, last_bias):
    """PyTorch is not installed for the tests, so this is the saved module, written again."""
    x = x @ first.T + first_bias
    x = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5) * scale + shift
    return np.tanh(tf.nn.gelu(x).numpy() @ second.T + second_bias) @ last.T + last_bias
