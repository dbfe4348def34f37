"""Makes the Keras 3 models in tests/models/keras3/fixtures, with the values that Keras 3 computes for them.

Keras 3 cannot be installed beside TensorFlow 2.14, so this runs in an environment of its own:

    python -m venv /tmp/keras3 && /tmp/keras3/bin/pip install keras tensorflow-cpu
    /tmp/keras3/bin/python -m tools.make_keras3_fixtures

With `--check FOLDER` it opens each NAME.keras there, exported from the fixture NAME with its initial weights,
and checks that Keras 3 predicts with it as with the fixture.
"""

import argparse
import os
import pathlib
import warnings
from collections.abc import Callable
from typing import Any

os.environ.setdefault("KERAS_BACKEND", "tensorflow")

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from tools.random_keras3.generate import save_compressed

FIXTURES = pathlib.Path(__file__).resolve().parents[1] / "tests" / "models" / "keras3" / "fixtures"
ACTIVATIONS = (
    "celu elu exponential gelu hard_sigmoid hard_silu hard_swish hard_tanh leaky_relu linear log_sigmoid "
    "log_softmax mish relu relu6 selu sigmoid silu softmax softplus softsign squareplus swish tanh tanh_shrink "
    "hard_shrink soft_shrink sparse_plus sparse_sigmoid"
)
BATCH = 3
TOKENS = {
    "city": (np.array([["Zürich", "Oslo"], ["Rome", ""], ["Lima", "Lima"]]), "string"),
    "number": (np.array([[7], [-3], [11]]), "int64"),
    "text": (np.array([["The cat, the CAT sat down"], [""], ["a dög"]]), "string"),
}

# A fixture's inputs, and its branches by name. The model's output is the branches, flattened and joined.
Branches = tuple[Any, dict[str, Any]]


def _applied(x: Any, *made: Any) -> dict[str, Any]:
    return {f"{type(layer).__name__}:{index}": layer(x) for index, layer in enumerate(made)}


def vectors() -> Branches:
    x = keras.Input((4,))
    adapted = layers.Normalization()
    adapted.adapt(np.random.default_rng(0).normal(2, 3, (20, 4)))
    branches = _applied(
        x,
        layers.Dense(2, kernel_regularizer=keras.regularizers.L1L2(0.1, 0.2), bias_regularizer="l1"),
        layers.Dense(2, layers.LeakyReLU(0.1), use_bias=False, activity_regularizer="l2"),
        layers.Dense(2, kernel_regularizer="l2", trainable=False, name="frozen dense"),
        layers.EinsumDense("ab,bcd->acd", (2, 2), bias_axes="d"),
        layers.BatchNormalization(trainable=False),
        layers.LayerNormalization(),
        layers.LayerNormalization(center=False),
        layers.UnitNormalization(),
        *(
            kind(0.5)
            for kind in (layers.Dropout, layers.AlphaDropout, layers.GaussianDropout, layers.GaussianNoise)
        ),
        layers.ActivityRegularization(0.01, 0.02),
        layers.Identity(),
        layers.ELU(0.5),
        layers.LeakyReLU(0.4),
        layers.PReLU(),
        layers.ReLU(2.0, 0.1, 0.5),
        layers.Softmax(),
        layers.RepeatVector(2),
        layers.Reshape((2, -1)),
        layers.Rescaling(0.5, -1.0),
        layers.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1]),
        adapted,
    )
    branches |= {f"Activation:{name}": layers.Activation(name)(x * 2) for name in ACTIVATIONS.split()}
    y = layers.Dense(4)(x)
    merges = layers.Add, layers.Average, layers.Maximum, layers.Minimum, layers.Multiply, layers.Subtract
    branches |= _applied([x, y], *(kind() for kind in merges), layers.Concatenate(), layers.Dot(1, True))
    return x, branches


def operations() -> Branches:
    x = keras.Input((2, 2))
    y = layers.Dense(2)(x)
    size = ops.abs(y) + 1
    results = [
        x + y,
        1 - y,
        x * y,
        y / 2,
        ops.divide(x, size),
        size**0.5,
        ops.maximum(x, y),
        ops.minimum(x, 0),
    ]
    results += [
        x @ y,
        -y,
        ops.square(y),
        ops.sqrt(size),
        ops.exp(x / 4),
        ops.log(size),
        ops.log1p(size),
        ops.tanh(y),
    ]
    results += [ops.sigmoid(y), ops.relu(y), ops.softmax(y, axis=1), ops.clip(y, -1, 1), ops.mean(y, axis=1)]
    results += [
        ops.sum(y, axis=(1, 2), keepdims=True),
        ops.max(y, axis=2),
        ops.min(y, axis=-1),
        y[:, 0],
        y[..., ::-1],
    ]
    results += [ops.squeeze(ops.expand_dims(y, 1), 1), ops.reshape(y, (-1, 4)), ops.transpose(y, (0, 2, 1))]
    results += [ops.concatenate([x, y], axis=2), ops.stack([x, y], axis=-1)]
    functions = keras.activations
    results += [
        getattr(functions, name)(y * 2)
        for name in ACTIVATIONS.split()
        if name not in ("linear", "mish", "hard_silu", "hard_swish")
    ]
    results.append(ops.hard_silu(y * 2))
    results += [
        functions.relu(y, 0.1, 1.0, 0.2),
        functions.leaky_relu(y, 0.4),
        functions.elu(y, 0.5),
        ops.gelu(y),
    ]
    results += [functions.celu(y, 2.0), functions.threshold(y, 0.1, -3), functions.log_softmax(y, 1)]
    results += [functions.soft_shrink(y, 0.2), functions.squareplus(y, 2)]
    results += [ops.cumsum(y, axis=1), ops.ones_like(y), ops.zeros_like(y), ops.where(x > 0, y, 2.0)]
    above, below = x > 0, y < 0
    tests = [ops.equal(above, below), ops.not_equal(above, below), ops.logical_and(above, below)]
    tests += [ops.logical_or(above, below), ops.any(above, axis=1), ops.all(above, axis=1)]
    tests += [ops.logical_not(above), x >= y, x <= y]
    results += [ops.cast(test, "float32") for test in tests]
    return x, {f"{type(y._keras_history.operation).__name__}:{index}": y for index, y in enumerate(results)}


def grids() -> Branches:
    image = keras.Input((5, 4, 2))
    branches = _applied(
        image,
        layers.Conv2D(2, 3, strides=2, padding="same", activation="relu"),
        layers.Conv2D(1, 2, dilation_rate=2),
        layers.Conv2DTranspose(1, 3, strides=2, padding="same"),
        layers.Conv2DTranspose(1, 2, strides=3),
        layers.DepthwiseConv2D(2, depth_multiplier=2),
        layers.SeparableConv2D(2, 3, depth_multiplier=2, padding="same"),
        layers.MaxPooling2D(),
        layers.AveragePooling2D(3, 2, "same"),
        layers.GlobalMaxPooling2D(),
        layers.GlobalAveragePooling2D(keepdims=True),
        layers.GroupNormalization(2),
        layers.LayerNormalization(axis=(1, 2)),
        layers.BatchNormalization(scale=False, trainable=False),
        layers.SpatialDropout2D(0.5),
        layers.Cropping2D(((1, 0), (0, 2))),
        layers.ZeroPadding2D((1, 0)),
        layers.UpSampling2D((2, 1)),
        layers.Permute((3, 1, 2)),
        layers.PReLU(shared_axes=[1, 2]),
        layers.Flatten(),
        layers.RandomFlip(),
        *(kind(0.2) for kind in (layers.RandomBrightness, layers.RandomContrast, layers.RandomRotation)),
        *(kind(0.2, 0.2) for kind in (layers.RandomTranslation, layers.RandomZoom)),
    )
    branches |= _applied(
        layers.Reshape((10, 4))(image),
        layers.Conv1D(2, 3, padding="causal", dilation_rate=2),
        layers.Conv1DTranspose(1, 3, strides=2, padding="same"),
        layers.DepthwiseConv1D(3, strides=2),
        layers.SeparableConv1D(2, 3),
        layers.MaxPooling1D(3, padding="same"),
        layers.AveragePooling1D(2),
        layers.GlobalMaxPooling1D(),
        layers.GlobalAveragePooling1D(),
        layers.SpatialDropout1D(0.5),
        layers.Cropping1D((1, 2)),
        layers.ZeroPadding1D((2, 1)),
        layers.UpSampling1D(2),
    )
    pools = layers.MaxPooling3D(), layers.AveragePooling3D(2), layers.GlobalMaxPooling3D()
    volume = layers.Reshape((5, 2, 2, 2))(image)
    return image, branches | _applied(volume, layers.Conv3D(1, 2), *pools, layers.GlobalAveragePooling3D())


def sequences() -> Branches:
    ids = keras.Input((3,), dtype="int32")
    plain, masked = layers.Embedding(4, 2)(ids), layers.Embedding(4, 2, mask_zero=True)(ids)
    _, *state = layers.LSTM(2, return_state=True)(plain)
    attention = layers.MultiHeadAttention(2, 3)
    grid = layers.Reshape((3, 2, 2))(layers.Embedding(4, 4)(ids))
    return ids, {
        "Embedding": plain,
        "Hashing": layers.Embedding(5, 1)(layers.Hashing(5, mask_value=0, salt=7)(ids)),
        "Hashing:unsalted": layers.Embedding(5, 1)(layers.Hashing(5)(ids)),
        "SimpleRNN": layers.SimpleRNN(2, go_backwards=True)(plain),
        "GRU": layers.GRU(2, return_sequences=True)(masked),
        "GRU:reset before": layers.GRU(2, reset_after=False, recurrent_activation="hard_sigmoid")(plain),
        "LSTM": layers.LSTM(2, dropout=0.5)(masked + 0, initial_state=state),
        "Bidirectional": layers.Bidirectional(layers.LSTM(1, "leaky_relu", return_sequences=True))(masked),
        "Masking": layers.SimpleRNN(1)(layers.Masking()(ops.expand_dims(ops.cast(ids, "float32"), -1))),
        "GlobalAveragePooling1D:masked": layers.GlobalAveragePooling1D()(masked),
        "LSTM:stacked": layers.LSTM(1)(layers.SimpleRNN(1, return_sequences=True)(masked)),
        "TimeDistributed": layers.TimeDistributed(layers.Dense(2))(plain),
        "MultiHeadAttention": attention(plain, plain),
        "MultiHeadAttention:causal": attention(query=plain, value=plain, use_causal_mask=True),
        "MultiHeadAttention:over a grid": layers.MultiHeadAttention(
            2, 1, 3, output_shape=(1, 2), attention_axes=2
        )(grid, grid * 2, key=grid + 1),
        "MultiHeadAttention:over two axes": layers.MultiHeadAttention(1, 2, use_bias=False)(grid, grid),
        "Sequential:masked": keras.Sequential([layers.Embedding(4, 2, mask_zero=True), layers.GRU(1)])(ids),
    }


def nested() -> Branches:
    inputs = {"z-side": keras.Input((2,), name="first"), "a-side": keras.Input((2,), name="second")}
    twice = layers.Dense(2, "tanh")
    start = keras.Input((2,))
    tower = keras.Model(start, layers.Dense(2, "tanh")(start))
    base = keras.Sequential(
        [keras.Input((2,)), layers.Dense(2, kernel_regularizer="l2"), layers.BatchNormalization()]
    )
    base.trainable = False
    inner = keras.Model(start, layers.Dense(2)(start))
    outer = keras.Model(start, inner(keras.Sequential([layers.Dense(2)])(start)))
    left, right = inputs.values()
    return inputs, {
        "Functional": tower(left),
        "Functional:called again": tower(tower(right)),
        "Functional:as an output": outer(right),
        "Sequential:frozen": base(left),
        "Dense:shared": twice(twice(right)),
    }


def shared() -> Branches:
    """One layer in a model and in a model within it. Keras 3 saves this, but cannot open it again."""
    x, start, dense = keras.Input((2,)), keras.Input((2,)), layers.Dense(2)
    return x, {"Dense:inside": keras.Model(start, dense(start))(x), "Dense:outside": dense(dense(x))}


def lookups() -> Branches:
    """Each kind of vocabulary: given as a list, and adapted, which Keras saves as an asset."""
    inputs = {name: keras.Input(x.shape[1:], dtype=dtype, name=name) for name, (x, dtype) in TOKENS.items()}
    cities, numbers = ["Oslo", "Zürich", "Lima"], [7, -3, 2**40]
    texts = ["the cat sat", "The dog, the cat", "a dog"]

    def adapted(layer: Any, data: Any) -> Any:
        layer.adapt(data)
        return layer

    made = {
        "city": [
            layers.StringLookup(vocabulary=cities),
            layers.StringLookup(vocabulary=np.array(cities), mask_token="", num_oov_indices=3),
            layers.StringLookup(vocabulary=cities, output_mode="multi_hot", mask_token=""),
            layers.StringLookup(vocabulary=cities, output_mode="tf_idf", idf_weights=[0.5, 2.0, 3.0]),
            adapted(layers.StringLookup(), [*cities, "Lima"]),
            adapted(layers.StringLookup(6, output_mode="count", pad_to_max_tokens=True), cities),
        ],
        "number": [
            layers.IntegerLookup(vocabulary=numbers, num_oov_indices=2),
            layers.IntegerLookup(vocabulary=[5, 7], mask_token=-3, output_mode="one_hot"),
            adapted(layers.IntegerLookup(mask_token=0), np.array([*numbers, 7])),
        ],
        "text": [
            layers.TextVectorization(vocabulary=["the", "cat"], output_sequence_length=4),
            adapted(layers.TextVectorization(output_sequence_length=3), texts),
            adapted(layers.TextVectorization(None, None, "character", output_sequence_length=6), texts),
            adapted(layers.TextVectorization(ngrams=(1, 2), output_mode="multi_hot"), texts),
            adapted(layers.TextVectorization(output_mode="tf_idf"), texts),
        ],
    }
    return inputs, {
        f"{branch}:{name}": ops.cast(tensor, "float32")
        for name, members in made.items()
        for branch, tensor in _applied(inputs[name], *members).items()
    } | {"Embedding": layers.Embedding(4, 2)(made["city"][0](inputs["city"]))}


def _joined(make: Callable[[], Branches], rng: np.random.Generator) -> tuple[Any, dict[str, Any]]:
    inputs, branches = make()
    flat = [ops.reshape(tensor, (-1, int(np.prod(tensor.shape[1:])))) for tensor in branches.values()]
    model = keras.Model(inputs, ops.concatenate(flat, axis=1))
    model.compile(keras.optimizers.Adam(), keras.losses.Huber(0.5))
    for weight in model.weights:
        if "variance" in weight.name:
            weight.assign(rng.uniform(0.5, 2, weight.shape))
        elif weight.name != "count":
            weight.assign(rng.normal(0, 0.5, weight.shape))
    for layer in model.layers:
        if isinstance(layer, layers.Normalization):
            layer.finalize_state()
    model.optimizer.build(model.trainable_weights)
    return model, {"branches": list(branches), "widths": [tensor.shape[1] for tensor in flat]}


def _predict(model: Any, x: Any) -> np.ndarray:
    return np.asarray(model(keras.tree.map_structure(tf.constant, x), training=False))


def make_fixtures() -> None:
    rng = np.random.default_rng(0)
    values: dict[str, Any] = {}
    for make in (vectors, operations, grids, sequences, nested, shared, lookups):
        model, found = _joined(make, rng)
        save_compressed(model, FIXTURES / f"{make.__name__}.keras")
        x = keras.tree.map_structure(
            lambda t: rng.normal(0, 2, (BATCH, *t.shape[1:])).astype("float32"), model.input
        )
        if make is lookups:
            x = {name: tokens for name, (tokens, _) in TOKENS.items()}
        if make is sequences:
            x = np.array([[1, 2, 3], [3, 0, 0], [0, 2, 0]], "int32")
        output = _predict(model, x)
        found |= {"output": output, "regularization": float(sum(model.losses))}
        found |= {"loss_on_zeros": float(model.loss(np.zeros_like(output), output))}
        found |= {"trainable": np.concatenate([np.ravel(weight) for weight in model.trainable_weights])}
        found |= {f"x/{key}": value for key, value in x.items()} if isinstance(x, dict) else {"x": x}
        values |= {f"{make.__name__}/{key}": value for key, value in found.items()}
    np.savez_compressed(FIXTURES / "values.npz", **values)


def check_exports(folder: pathlib.Path) -> None:
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("ignore", ".*(does not support masking|keys in the dict)")
    values = np.load(FIXTURES / "values.npz")
    for path in sorted(folder.glob("*.keras")):
        if path.stem == shared.__name__:
            continue
        named = {key.split("/")[2]: values[key] for key in values if key.startswith(f"{path.stem}/x/")}
        output = _predict(keras.models.load_model(path), named or values[f"{path.stem}/x"])
        np.testing.assert_array_equal(output, values[f"{path.stem}/output"])
        print(f"{path}: Keras {keras.__version__} opens it and predicts the same")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--check", type=pathlib.Path, metavar="FOLDER")
    if exported := parser.parse_args().check:
        check_exports(exported)
    else:
        make_fixtures()
