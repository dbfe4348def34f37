"""Writes seeded random models, each with what Keras 3 makes of one training step. Runs in an environment with Keras 3.

For the seed N it writes N.keras, and N.npz with the batch, the predictions, the loss and the weights after the step.
"""

import argparse
import os
import pathlib
import random
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from typing import Any

os.environ.setdefault("KERAS_BACKEND", "tensorflow")  # Run eagerly, it compiles nothing.

import h5py
import keras
import numpy as np
from keras import layers, ops

BATCH, STEPS, WIDTH, TOKENS = 3, 5, 4, 6
LEARNING_RATE = 0.1
# Dropout at these rates drops everything or nothing, so that the step does not depend on the draw.
ALL, NOTHING = 1 - 1e-7, 1e-9
ACTIVATIONS = (None, None, "tanh", "relu", "gelu", "sigmoid", "silu", "elu", "softplus", "hard_sigmoid")
# Early releases leave them out of the file.
SAVES_ACTIVITY_REGULARIZERS = (
    "activity_regularizer" in layers.Dense(1, activity_regularizer="l2").get_config()
)


class Maker:
    """Every tensor that it passes around is a vector or a sequence of vectors, all of one width."""

    def __init__(self, seed: str) -> None:
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(self.random.getrandbits(32))
        self.reusable: dict[int, list[Any]] = {2: [], 3: []}  # Layers and models, by the rank that they take.
        self.inputs: dict[str, Any] = {}
        self.x: dict[str, np.ndarray] = {}
        self.ids: Any = None

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def one_of(self, *choices: Any) -> Any:
        return self.random.choice(choices)

    def regularizers(self, *names: str) -> dict[str, Any]:
        choices = (
            keras.regularizers.L1(0.02),
            keras.regularizers.L2(0.05),
            keras.regularizers.L1L2(0.01, 0.02),
        )
        names = tuple(name for name in names if name != "activity" or SAVES_ACTIVITY_REGULARIZERS)
        return {f"{name}_regularizer": self.one_of(*choices) for name in names if self.chance(0.15)}

    def frozen(self) -> dict[str, bool]:
        return {"trainable": False} if self.chance(0.1) else {}

    def dense(self, units: int = WIDTH) -> Any:
        options = self.regularizers("kernel", "bias", "activity") | self.frozen()
        return layers.Dense(units, self.one_of(*ACTIVATIONS), use_bias=self.chance(0.9), **options)

    def recurrent(self, units: int = WIDTH, **options: Any) -> Any:
        options |= self.regularizers("kernel", "recurrent", "activity") | self.frozen()
        return self.one_of(layers.LSTM, layers.GRU, layers.SimpleRNN)(units, **options)

    def bidirectional(self, **options: Any) -> Any:
        mode = self.one_of("concat", "sum", "ave", "mul")
        inner = self.recurrent(WIDTH // 2 if mode == "concat" else WIDTH, **options)
        return layers.Bidirectional(inner, merge_mode=mode, **self.frozen())

    def layer(self, rank: int) -> Any:
        """A layer that keeps the shape of its one input."""
        makers: list[Callable[[], Any]] = [
            *[self.dense] * 4,
            lambda: layers.LayerNormalization(**self.regularizers("gamma"), **self.frozen()),
            lambda: layers.BatchNormalization(trainable=self.chance(0.15)),
            lambda: layers.GroupNormalization(self.one_of(1, 2)),
            lambda: layers.Activation(self.one_of("linear", "tanh", "softmax", "mish")),
            lambda: self.one_of(layers.PReLU, layers.LeakyReLU, layers.ELU, layers.Identity)(),
            lambda: layers.Dropout(self.one_of(0.0, NOTHING)),
            lambda: layers.ActivityRegularization(0.01, 0.02),
            lambda: layers.Rescaling(0.5, 0.1),
        ]
        if rank == 3:
            makers += [
                lambda: self.recurrent(return_sequences=True, go_backwards=self.chance(0.3)),
                lambda: self.bidirectional(return_sequences=True),
                lambda: layers.TimeDistributed(self.dense(), **self.frozen()),
                lambda: layers.Conv1D(WIDTH, 2, padding="causal", **self.regularizers("kernel", "activity")),
                lambda: layers.EinsumDense(
                    "abc,cd->abd", (STEPS, WIDTH), bias_axes="d", **self.regularizers("activity")
                ),
            ]
        return self.one_of(*makers)()

    def nested(self, rank: int, depth: int) -> Any:
        start = keras.Input((STEPS, WIDTH)[3 - rank :])
        if self.chance(0.5):
            return keras.Sequential([start, *(self.layer(rank) for _ in range(self.random.randint(1, 3)))])
        return keras.Model(start, self.grown([start], self.random.randint(1, 3), depth + 1))

    def called(self, layer: Any, x: Any) -> Any:
        takes_flag = isinstance(layer, keras.Model | layers.Dropout | layers.BatchNormalization)
        return layer(x, training=self.chance(0.2)) if takes_flag and self.chance(0.3) else layer(x)

    def merged(self, x: Any, other: Any) -> Any:
        pair = self.random.sample([x, other], 2)
        if self.chance(0.2):
            return self.dense()(layers.Concatenate()(pair))
        if self.chance(0.15):
            return pair[0] + pair[1]
        kinds = layers.Add, layers.Average, layers.Subtract, layers.Multiply, layers.Maximum, layers.Minimum
        return self.one_of(layers.Add, *kinds)()(pair)

    def attended(self, x: Any, other: Any, depth: int) -> Any:
        if self.chance(0.04):
            return layers.Attention()([x, other])
        options = self.regularizers("kernel", "activity")
        layer = layers.MultiHeadAttention(2, 3, dropout=self.one_of(0.0, NOTHING), **options)
        call: dict[str, Any] = {"use_causal_mask": True} if self.chance(0.5) else {}
        if depth == 0 and self.ids is not None and self.chance(0.3):
            call["attention_mask"] = ops.expand_dims(ops.not_equal(self.ids, 0), self.one_of(1, 1, 2))
        if self.chance(0.2):
            call["key"] = self.one_of(x, other)
        if self.chance(0.15):
            output = layer(x, other, return_attention_scores=True, **call)[0]
        else:
            output = layer(x, self.one_of(x, other), **call)
        return layers.Add()([x, output]) if self.chance(0.6) else output

    def function(self, x: Any) -> Any:
        functions = keras.activations
        return self.one_of(
            functions.relu,
            lambda x: functions.relu(x, 0.1, 1.5),
            functions.gelu,
            functions.silu,
            functions.softplus,
            functions.leaky_relu,
            functions.tanh,
            lambda x: x * 0.5 + 0.1,
            lambda x: ops.cast(x, "float32"),
        )(x)

    def grown(self, tensors: list[Any], steps: int, depth: int) -> Any:
        """Adds to the tensors, which are of one rank, and returns the last."""
        rank = len(tensors[0].shape)
        for _ in range(steps):
            x, other = tensors[-1], self.random.choice(tensors)
            kind = self.one_of(
                *["layer"] * 3, "reuse", "nest", "nest", "merge", "merge", "attend", "attend", "drop", "op"
            )
            if kind == "reuse" and self.reusable[rank]:
                y = self.called(self.random.choice(self.reusable[rank]), x)
            elif kind == "merge":
                y = self.merged(x, self.layer(rank)(other) if other is x or self.chance(0.5) else other)
            elif kind == "attend" and rank == 3:
                y = self.attended(x, other, depth)
            elif kind == "drop":
                y = layers.Add()([x, self.called(layers.Dropout(ALL), self.dense()(other))])
            elif kind == "op":
                y = self.function(x)
            else:
                layer = self.nested(rank, depth) if kind == "nest" and depth < 2 else self.layer(rank)
                y = self.called(layer, x)
                self.reusable[rank].append(layer)
            tensors.append(y)
        return tensors[-1]

    def new_input(self, values: np.ndarray) -> Any:
        name = f"{self.one_of('a', 'z')}{len(self.inputs)}"
        self.x[name] = values
        self.inputs[name] = keras.Input(values.shape[1:], dtype=values.dtype.name, name=name)
        return self.inputs[name]

    def floats(self, *shape: int) -> np.ndarray:
        return self.numbers.normal(size=(BATCH, *shape)).astype("float32")

    def real_steps(self) -> np.ndarray:
        """Padding at the end, at the start or anywhere."""
        real = np.arange(STEPS) < self.numbers.integers(1, STEPS + 1, (BATCH, 1))
        return self.one_of(real, real, real[:, ::-1], self.numbers.permuted(real, axis=1))

    def sequence(self) -> Any:
        if self.chance(0.25):
            steps = self.new_input(self.floats(STEPS, WIDTH) * self.real_steps()[..., None])
            return layers.Masking()(steps) if self.chance(0.7) else steps
        ids = self.numbers.integers(1, TOKENS, (BATCH, STEPS)) * self.real_steps()
        self.ids = self.new_input(ids.astype("int32"))
        options = self.regularizers("embeddings", "activity") | self.frozen()
        tokens = layers.Embedding(TOKENS, WIDTH, mask_zero=self.chance(0.85), **options)(self.ids)
        if self.chance(0.8):
            return tokens
        real = ops.cast(ops.not_equal(self.ids, 0), "int32")
        positions = layers.Embedding(STEPS + 1, WIDTH, mask_zero=self.chance(0.6))(
            ops.cumsum(real, axis=1) * real
        )
        return layers.Add()([tokens, positions])

    def pooled(self, sequences: list[Any]) -> Any:
        x = sequences[-1]
        if self.chance(0.1):
            _, state = layers.GRU(WIDTH, return_state=True)(self.random.choice(sequences))
            return layers.GRU(WIDTH)(x, initial_state=state)
        if self.ids is not None and self.chance(0.2):
            mask = ops.not_equal(self.ids, 0)
            if self.chance(0.5):
                return self.one_of(self.recurrent, layers.GlobalAveragePooling1D)()(x, mask=mask)
            shares = layers.Softmax()(ops.squeeze(layers.Dense(1)(x), -1), mask=mask)
            return layers.Dot(1)([shares, x])
        makers = self.recurrent, self.bidirectional, layers.GlobalAveragePooling1D, layers.GlobalMaxPooling1D
        return self.one_of(*makers, layers.GlobalAveragePooling1D)()(x)

    def image(self) -> Any:
        x = self.new_input(self.floats(4, 4, 2))
        x = layers.Conv2D(2, 2, padding="same", activation="tanh", **self.regularizers("kernel", "activity"))(
            x
        )
        x = self.one_of(layers.MaxPooling2D, layers.AveragePooling2D, layers.DepthwiseConv2D)(2)(x)
        return self.dense()(self.one_of(layers.Flatten, layers.GlobalAveragePooling2D)()(x))

    def ends(self) -> list[Any]:
        if self.chance(0.25):
            vectors = [self.image() if self.chance(0.3) else self.new_input(self.floats(WIDTH))]
            return [self.grown(vectors, self.random.randint(2, 6), 0)]
        sequences = [self.sequence()]
        if self.chance(0.25):
            sequences.append(self.sequence())
            sequences.append(self.merged(*sequences))
        sequence = self.grown(sequences, self.random.randint(1, 5), 0)
        if self.chance(0.45):
            return [sequence]
        vector = self.grown([self.pooled(sequences)], self.random.randint(0, 2), 0)
        return [sequence, vector] if self.chance(0.2) else [vector]

    def model(self) -> tuple[Any, dict[str, np.ndarray]]:
        """Returns the compiled model, and the labels by the names of its outputs."""
        outputs, losses, labels = {}, {}, {}
        for name, end in zip(("z_head", "a_head"), self.ends(), strict=False):
            if self.chance(0.6):
                from_logits = self.chance(0.6)
                outputs[name] = layers.Dense(3, None if from_logits else "softmax", name=name)(end)
                losses[name] = keras.losses.SparseCategoricalCrossentropy(from_logits)
                labels[name] = self.numbers.integers(0, 3, (BATCH, *end.shape[1:-1]))
            else:
                outputs[name] = layers.Dense(2, name=name)(end)
                losses[name], labels[name] = keras.losses.MeanSquaredError(), self.floats(*end.shape[1:-1], 2)
        packed = self.one_of(dict, lambda named: list(named.values())) if len(outputs) > 1 else _only
        model = keras.Model(self.inputs if len(self.inputs) > 1 else _only(self.inputs), packed(outputs))
        self.fine_tune(model)
        model.compile(
            keras.optimizers.SGD(LEARNING_RATE), packed(losses), run_eagerly=True, jit_compile=False
        )
        for weight in model.weights:
            if "lora" not in weight.name:
                self.shuffle(weight)
        return model, labels

    def fine_tune(self, model: Any) -> None:
        parts = list(dict.fromkeys(_parts(model)))
        for part in parts:
            if self.chance(0.4 if isinstance(part, keras.Model) else 0.05):
                part.trainable = False
                if (inner := list(_parts(part))) and self.chance(0.6):
                    self.random.choice(inner).trainable = True
        for part in parts:
            if hasattr(part, "enable_lora") and part.trainable and self.chance(0.08):
                has_alpha = hasattr(part, "lora_alpha") and self.chance(0.5)
                part.enable_lora(2, **({"lora_alpha": 3} if has_alpha else {}))

    def shuffle(self, weight: Any) -> None:
        is_variance = "variance" in weight.name
        values = (
            self.numbers.uniform(0.5, 2, weight.shape)
            if is_variance
            else self.numbers.normal(0, 0.5, weight.shape)
        )
        weight.assign(values.astype("float32"))


def _only(named: dict[str, Any]) -> Any:
    (value,) = named.values()
    return value


def _parts(model: Any) -> Any:
    for layer in getattr(model, "layers", ()):
        yield layer
        yield from _parts(layer)


def _stored_weights(model: Any) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as scratch:
        model.save_weights(f"{scratch}/model.weights.h5")
        with h5py.File(f"{scratch}/model.weights.h5") as file:
            names: list[str] = []
            file["layers"].visit(names.append)
            entries = {f"layers/{name}": file["layers"][name] for name in names}
            return {name: entry[()] for name, entry in entries.items() if isinstance(entry, h5py.Dataset)}


def save_compressed(model: Any, path: pathlib.Path) -> None:
    """Most of a small HDF5 file is padding."""
    with tempfile.TemporaryDirectory() as scratch:
        model.save(f"{scratch}/model.keras")
        with (
            zipfile.ZipFile(f"{scratch}/model.keras") as saved,
            zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as compressed,
        ):
            for member in saved.namelist():
                compressed.writestr(member, saved.read(member))


def write_step(
    model: Any, x: dict[str, np.ndarray], labels: dict[str, np.ndarray], path: pathlib.Path
) -> None:
    """Saves the model, and beside it what one step on the batch gives. Labels are by the names of the outputs."""
    save_compressed(model, path)
    found = {f"x/{name}": value for name, value in x.items()} | {f"y/{name}": y for name, y in labels.items()}
    # A file holds no adapters. These stand for trained ones, so that both have a gradient.
    numbers = np.random.default_rng(0)
    for index, weight in enumerate(model.trainable_weights):
        if "lora" in weight.name:
            found[f"adapter/{index}"] = numbers.normal(0, 0.5, weight.shape).astype("float32")
            weight.assign(found[f"adapter/{index}"])
    inputs = x if len(x) > 1 else _only(x)
    outputs = model(keras.tree.map_structure(ops.convert_to_tensor, inputs), training=False)
    names = getattr(model, "output_names", labels)
    found |= {
        f"output/{name}": np.asarray(y) for name, y in zip(names, keras.tree.flatten(outputs), strict=True)
    }
    y = keras.tree.pack_sequence_as(outputs, [labels[name] for name in names])
    found["loss"] = np.asarray(model.train_on_batch(inputs, y, return_dict=True)["loss"])
    found |= {f"after/{name}": value for name, value in _stored_weights(model).items()}
    if not all(np.isfinite(value).all() for value in found.values()):
        raise ValueError("the step is not finite")
    np.savez_compressed(path.with_suffix(".npz"), **found)


def write_random(seed: int, folder: pathlib.Path) -> None:
    """Draws again while Keras itself cannot build or train what was drawn."""
    for attempt in range(20):
        keras.utils.clear_session(free_memory=False)  # A seed then has the same layer names in every run.
        maker = Maker(f"{seed}/{attempt}")
        try:
            model, labels = maker.model()
            if model.trainable_weights:
                return write_step(model, maker.x, labels, folder / f"{seed}.keras")
        except Exception as cause:  # Keras and its back ends raise exceptions of every type.
            print(f"{seed}: drawn again, as Keras fails: {' '.join(str(cause).split())[:200]}")
    raise SystemExit(f"Keras fails on every model of the seed {seed}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=300)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    for each in range(arguments.first, arguments.first + arguments.count):
        write_random(each, arguments.folder)
    print(f"Keras {keras.__version__} wrote {arguments.count} models")
