"""Writes the small models in tests/models/keras3/steps: one for each way in which a training step has gone wrong.

It writes those that belong to the installed release of Keras 3, so run it once with each release in MODELS.
"""

import pathlib
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from tools.random_keras3.generate import ALL, LEARNING_RATE, NOTHING, keras, layers, ops, write_step

FOLDER = pathlib.Path(__file__).resolve().parents[2] / "tests" / "models" / "keras3" / "steps"
IDS = np.array([[1, 2, 3, 2], [3, 1, 0, 0], [0, 2, 0, 1]], "int32")
IMAGES = np.random.default_rng(0).uniform(0, 1, (3, 5, 4, 2)).astype("float32")


def _embedded(ids: Any, **options: Any) -> Any:
    return layers.Embedding(5, 2, mask_zero=True, **options)(ids)


def transformer(ids: Any) -> Any:
    """Positions count from 1, and are 0 at padding, so that both embeddings have the mask."""
    real = ops.cast(ops.not_equal(ids, 0), "int32")
    x = layers.Add()([_embedded(ids), _embedded(ops.cumsum(real, axis=1) * real)])
    attended = layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True)
    return layers.LayerNormalization()(layers.Add()([x, attended]))


def attention(ids: Any) -> Any:
    """Queries with nothing to attend to, in both forms, with an activity loss and with a given mask."""
    plain = layers.Embedding(5, 2)(ids)
    first = layers.MultiHeadAttention(1, 2, dropout=NOTHING, activity_regularizer="l2")(_embedded(ids), plain)
    second = layers.MultiHeadAttention(1, 2)(_embedded(ids), _embedded(ids))
    given = layers.MultiHeadAttention(1, 2)(plain, plain, attention_mask=ops.expand_dims(ids > 1, 1))
    return first + second + given


def merges(ids: Any) -> Any:
    x, y, plain = _embedded(ids), _embedded(ops.maximum(ids - 1, 0)), layers.Embedding(5, 2)(ids)
    both = layers.Add()([kind()([x, y]) for kind in (layers.Multiply, layers.Maximum, layers.Average)])
    mixed = layers.Concatenate()([layers.Minimum()([x, plain]), layers.Multiply()([plain, y])])
    return layers.Add()([layers.GlobalAveragePooling1D()(both), layers.GRU(2)(mixed)])


def recurrence(ids: Any) -> Any:
    x = layers.GRU(2, return_sequences=True)(_embedded(ids), initial_state=layers.GRU(2)(_embedded(ids)))
    return layers.GroupNormalization(1)(layers.TimeDistributed(layers.Dense(2))(x))


def softmax(ids: Any) -> Any:
    x = layers.Embedding(5, 2)(ids)
    return layers.Dot(1)([layers.Softmax()(ops.squeeze(layers.Dense(1)(x), -1), mask=ids > 2), x])


def unfrozen(ids: Any) -> Any:
    base = keras.Sequential(
        [layers.Embedding(5, 2), *(layers.Dense(2, kernel_regularizer="l2") for _ in range(2))]
    )
    x = base(ids)
    base.trainable = False
    base.layers[-1].trainable = True
    return x


def stored_training(ids: Any) -> Any:
    base = keras.Sequential([layers.Embedding(5, 2), layers.Dropout(ALL)])
    x = base(ids, training=False)
    return layers.Add()([x, layers.Dropout(ALL)(layers.Dense(2)(x))])


def activity(ids: Any) -> Any:
    x = layers.EinsumDense("abc,cd->abd", (4, 2), activity_regularizer="l2")(layers.Embedding(5, 2)(ids))
    x = layers.TimeDistributed(layers.Dense(2, activity_regularizer="l2"))(x)
    return layers.ActivityRegularization(0.1, 0.1)(layers.Dense(2, activity_regularizer="l1")(x))


def lora(ids: Any) -> Any:
    x = layers.Conv1D(2, 2, lora_rank=1, kernel_regularizer="l2")(_embedded(ids, lora_rank=1))
    x = layers.EinsumDense("abc,cde->abde", (3, 2, 2), lora_rank=2, lora_alpha=3)(x)
    return layers.Dense(2, lora_rank=1, lora_alpha=4)(layers.Flatten()(x))


def augmentation(images: Any) -> Any:
    """Each range holds one value, so the step does not depend on the draws."""
    x = layers.RandomTranslation((0.2, 0.2), (-0.3, -0.3), "nearest")(
        layers.RandomRotation((0.1, 0.1))(images)
    )
    x = layers.RandomBrightness((0.3, 0.3), (0, 1))(layers.RandomZoom((0.2, 0.2), (-0.1, -0.1))(x))
    return layers.Flatten()(layers.RandomContrast(0, (0, 0.9))(x))


def groups(ids: Any) -> Any:
    x = layers.Conv1D(4, 2, groups=2, padding="causal")(layers.Embedding(5, 4)(ids))
    images = layers.Reshape((2, 4, 2))(x)
    return layers.Flatten()(layers.Conv2D(4, 2, groups=2, padding="same")(images))


def encoding(ids: Any) -> Any:
    modes = ("multi_hot", "count", "one_hot")
    parts = [layers.CategoryEncoding(4, mode)(each) for mode in modes for each in (ids, ids[:, :1])]
    return layers.Concatenate()([layers.Flatten()(part) for part in parts])


def stepped_model(ids: Any) -> Any:
    """Two sentences of two words. The inner model reads each with its mask."""
    inner = keras.Sequential([layers.Dense(2, kernel_regularizer="l2"), layers.GRU(2)])
    return layers.Flatten()(layers.TimeDistributed(inner)(_embedded(layers.Reshape((2, 2))(ids))))


def unreduced(ids: Any) -> Any:
    return layers.Embedding(5, 2)(ids)


def old_format(ids: Any) -> Any:
    """An .h5 file lists an inner model's trainable weights before its frozen ones."""
    inner = keras.Sequential([layers.Dense(2, trainable=False), layers.Normalization(), layers.Dense(2)])
    x = layers.TimeDistributed(inner)(layers.Embedding(5, 2)(ids))
    x = layers.Add()([x, layers.MultiHeadAttention(1, 2)(x, x)]) + x
    return layers.Bidirectional(layers.SimpleRNN(2))(x)


# With the releases on each side of a change in what they compute.
MODELS: dict[Callable[[Any], Any], str] = {
    transformer: "3.7 3.16",
    attention: "3.6 3.7 3.9 3.16",
    merges: "3.3 3.16",
    recurrence: "3.13 3.16",
    softmax: "3.9 3.16",
    unfrozen: "3.16",
    stored_training: "3.13 3.16",
    activity: "3.13 3.16",
    lora: "3.16",
    augmentation: "3.16",
    groups: "3.16",
    encoding: "3.16",
    stepped_model: "3.16",
    unreduced: "3.16",
    old_format: "3.16",
}


def write(body: Callable[[Any], Any], path: pathlib.Path) -> None:
    keras.utils.clear_session()
    x, numbers = IMAGES if body is augmentation else IDS, np.random.default_rng(0)
    start = keras.Input(x.shape[1:], dtype=x.dtype.name)
    model = keras.Model(start, layers.Dense(3, name="head")(body(start)))
    reduction = None if body is unreduced else "sum_over_batch_size"
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=reduction)
    model.compile(keras.optimizers.SGD(LEARNING_RATE), loss, run_eagerly=True, jit_compile=False)
    for weight in model.weights:
        if "lora" not in weight.name and weight.name not in ("mean", "variance", "count"):
            weight.assign(numbers.normal(0, 0.7, weight.shape).astype("float32"))
    if body is old_format:
        model.save(path.with_suffix(".h5"))
    write_step(
        model, {"x": x}, {"head": numbers.integers(0, 3, (len(x), *model.outputs[0].shape[1:-1]))}, path
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    FOLDER.mkdir(exist_ok=True)
    release = keras.__version__.rpartition(".")[0]
    for each, releases in MODELS.items():
        if release in releases.split():
            write(each, FOLDER / f"{each.__name__}-{release}.keras")
