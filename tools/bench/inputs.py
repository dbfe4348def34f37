"""The models and specs that are measured. Run as a module, it writes them into a folder."""

import pathlib
import runpy
import sys
from typing import Any

PLANS = pathlib.Path(__file__).resolve().parents[2] / "plans"
# ODP's sample, if it lies beside the checkout. Otherwise a model and a spec of the same size stand in.
ODP_SAMPLE = pathlib.Path(__file__).resolve().parents[3] / "shared" / "odp-sample"

_SPEC = """
mode: TRAINING_AND_EVAL
population_name: "bench"
use_daf: true
policies {{
  min_separation_policy {{ minimum_separation: {separation} }}
  model_release_policy {{ num_max_training_rounds: {rounds} }}
  dataset_policy {{ batch_size: {batch_size} }}
}}
federated_learning {{
  learning_process {{ runtime_config {{ report_goal: {goal} }} }}
  evaluation {{ evaluation_traffic: 0.2 report_goal: 2 }}
}}
differential_privacy {{ type: {mechanism} clip_norm: 0.1 }}
"""


def write_spec(path: pathlib.Path, **changes: Any) -> pathlib.Path:
    settings = {"separation": 0, "rounds": 1000, "batch_size": 3, "goal": 2, "mechanism": "FIXED_GAUSSIAN"}
    path.write_text(_SPEC.format(**settings | changes))
    return path


def sample(folder: pathlib.Path) -> tuple[pathlib.Path, pathlib.Path]:
    """The spec and the model."""
    if ODP_SAMPLE.is_dir():
        return ODP_SAMPLE / "configs" / "keras_task_config.pbtxt", ODP_SAMPLE / "keras_model"
    return write_spec(folder / "sample.textproto"), folder / "mlp.keras"


def write_models(folder: pathlib.Path) -> None:
    import tensorflow as tf

    layers = tf.keras.layers

    def dense(inputs: int, *widths: int) -> list[Any]:
        return [
            tf.keras.Input([inputs]),
            *(layers.Dense(width, "relu") for width in widths),
            layers.Dense(10),
        ]

    def recurrent(steps: int) -> list[Any]:
        ids = tf.keras.Input([steps], dtype="int32")
        return [ids, layers.Embedding(100, 16, mask_zero=True), layers.LSTM(64), layers.Dense(10)]

    def embedded(rows: int) -> list[Any]:
        ids = tf.keras.Input([20], dtype="int32")
        return [ids, layers.Embedding(rows, 64), layers.GlobalAveragePooling1D(), layers.Dense(10)]

    convolutions = [
        [layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D()] for filters in (8, 16)
    ]
    models = {
        "mlp": dense(784, 256),
        "cnn": [
            tf.keras.Input([28, 28, 1]),
            *convolutions[0],
            *convolutions[1],
            layers.Flatten(),
            layers.Dense(10),
        ],
        "50_layers": dense(32, *[32] * 49),
        "500_layers": dense(32, *[32] * 499),
        "2.5M": dense(2500, 1000),
        "5M": dense(2500, 2000),
        "25M": dense(2500, 10_000),
        "20_steps": recurrent(20),
        "200_steps": recurrent(200),
        "1000_rows": embedded(1000),
        "10000_rows": embedded(10_000),
        "100000_rows": embedded(100_000),
    }
    for name, stack in models.items():
        model = tf.keras.Sequential(stack)
        model.compile(loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.save(folder / f"{name}.keras")
    runpy.run_path(str(PLANS / "keyboard/make_inputs.py"))["recurrent_model"]().save(
        folder / "keyboard.keras"
    )
    (folder / "digits").mkdir(exist_ok=True)
    runpy.run_path(str(PLANS / "digits/make_inputs.py"))["make_inputs"](folder / "digits")


if __name__ == "__main__":
    write_models(pathlib.Path(sys.argv[1]))
