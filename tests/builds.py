"""Small specs, models and data for tests that build a task."""

import numpy as np
import tensorflow as tf
from google.protobuf import text_format

import task_builder
from task_builder.proto import spec_pb2
from task_builder.runtime.data import encode_examples

FEATURES, CLASSES, BATCH = 5, 3, 4
CLIP, GOAL, CLIENT_RATE, SERVER_RATE = 0.35, 3, 0.3, 0.7
CLIPPED = CLIP * (1 - 2**-15)  # The norm that a device clips to.
MECHANISMS = ("FIXED_GAUSSIAN", "ADAPTIVE_GAUSSIAN", "TREE_AGGREGATION", "ADAPTIVE_TREE", "BLT", "BANDED")

_BASE = f"""
mode: TRAINING_AND_EVAL
population_name: "test"
model {{ loss: "sparse_categorical_crossentropy" from_logits: true }}
policies {{
  min_separation_policy {{ minimum_separation: 1 }}
  model_release_policy {{ num_max_training_rounds: 8 }}
  dataset_policy {{ batch_size: {BATCH} }}
}}
federated_learning {{
  learning_process {{
    client_learning_rate: {CLIENT_RATE}
    server_learning_rate: {SERVER_RATE}
    runtime_config {{ report_goal: {GOAL} }}
    metrics {{ name: "sparse_categorical_accuracy" }}
  }}
  evaluation {{ report_goal: {GOAL} evaluation_traffic: 0.2 source_training_task_id: 1 }}
}}
differential_privacy {{ noise_multiplier: 1e-9 sampling: NONE }}
"""


def seed_weights():
    """The next model gets the same first weights each time. TensorFlow's ops stay unseeded, as for users."""
    tf.keras.utils.set_random_seed(0)
    tf.random.set_seed(None)


def make_spec(mechanism="FIXED_GAUSSIAN", *, process="", privacy="", more=""):
    """A spec with clipping on, noise off and, without a metrics_share, exact metrics. The text is merged over it."""
    clip = "init_clip_norm" if mechanism.startswith("ADAPTIVE") else "clip_norm"
    config = text_format.Parse(_BASE, task_builder.TaskConfig())
    privacy = "bands: 3 " * (mechanism == "BANDED") + privacy
    text_format.Merge(f"type: {mechanism} {clip}: {CLIP} {privacy}", config.differential_privacy)
    text_format.Merge(process, config.federated_learning.learning_process)
    settings = text_format.Merge(more, config).differential_privacy
    is_silent = settings.release_only_noised_values and config.mode == spec_pb2.TaskMode.TRAINING_ONLY
    settings.exact_metrics = not (settings.metrics_share or settings.unit or is_silent)
    return config


def linear_model(features=FEATURES, classes=CLASSES):
    """Softmax regression that gives logits, with the same weights every time."""
    layers = [tf.keras.Input([features], name="x"), tf.keras.layers.Dense(classes, name="logits")]
    model = tf.keras.Sequential(layers, name="linear")
    generator = np.random.default_rng(1)
    model.set_weights([generator.normal(0, 0.3, weight.shape) for weight in model.weights])
    return model


def build(folder, spec, model=None, **options):
    """For tff and odp, unless the spec or the options name targets."""
    if isinstance(spec, task_builder.TaskConfig) and not spec.targets:
        options.setdefault("targets", ("tff", "odp"))
    options = task_builder.Options(**{"skip_dp_check": True, **options})
    return task_builder.build(spec, options, model=model or linear_model(), output_dir=folder)


def make_clients(sizes=(3, 10, 17)):
    """(x, y) for each client. They are unequal, and under CLIP some are clipped and some are not."""
    generator = np.random.default_rng(2)
    return [
        (
            generator.normal(0, 1, (size, FEATURES)).astype(np.float32),
            generator.integers(0, CLASSES, (size, 1)),
        )
        for size in sizes
    ]


def to_examples(schema, client):
    return encode_examples(
        schema, dict(zip((feature.name for feature in schema.features), client, strict=True))
    )
