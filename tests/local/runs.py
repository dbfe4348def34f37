"""Bundles that the simulator's tests share, and data for them."""

import functools
import pathlib
import subprocess
import sys
import tempfile

import numpy as np
import tensorflow as tf

from task_builder.api.simulate import simulate
from task_builder.local.runs.options import SimulationOptions
from task_builder.runtime.round.checkpoints import decode_checkpoint
from tests import builds

COMMAND = [str(pathlib.Path(sys.executable).with_name("build_task")), "simulate"]
_FOLDER = tempfile.TemporaryDirectory()
_EVERY = 'federated_learning {{ evaluation {{ checkpoint_selector: "every_{}" }} }}'


def _dropout_model():
    tf.keras.utils.set_random_seed(0)
    layers = tf.keras.layers
    return tf.keras.Sequential(
        [layers.Input([builds.FEATURES]), layers.Dense(8), layers.Dropout(0.5), layers.Dense(builds.CLASSES)]
    )


def _recurrent_model():
    layers = tf.keras.layers
    inputs = layers.Input([builds.FEATURES], dtype="int64")
    return tf.keras.Sequential([inputs, layers.Embedding(7, 2), layers.SimpleRNN(builds.CLASSES)])


def _recipe(name):
    """The spec, the model, and the build's options."""
    no_phone = {"targets": ["tff"]}
    match name:
        case "FIXED_GAUSSIAN":
            return builds.make_spec(name, privacy="clip_norm: 0.5"), None, {}
        case "ADAPTIVE_GAUSSIAN" | "ADAPTIVE_TREE":
            return builds.make_spec(name, privacy="init_clip_norm: 0.5"), None, no_phone
        case "TREE_AGGREGATION" | "BLT" | "BANDED":
            return builds.make_spec(name, privacy="clip_norm: 0.5"), None, no_phone
        case "noisy":
            policies = """policies {
                min_separation_policy { minimum_separation: 2 }
                data_availability_policy { min_example_count: 3 }
                model_release_policy { num_max_training_rounds: 300 }
            }"""
            spec = builds.make_spec(
                "BLT", privacy="noise_multiplier: 0.5", more=policies + _EVERY.format("3_round")
            )
            return spec, _dropout_model(), {}
        case "sampled":
            spec = builds.make_spec(
                process="runtime_config { report_goal: 12 }",
                privacy="noise_multiplier: 1 sampling: POISSON population_size: 1000 release_only_noised_values: true",
                more=_EVERY.format("2_hour"),
            )
            return spec, None, no_phone
        case "recurrent":
            more = "mode: TRAINING_ONLY policies { dataset_policy { max_training_batches_per_client: 4 } }"
            spec = builds.make_spec(process="client_epochs: 2", more=more)
            return spec, _recurrent_model(), {**no_phone, "skip_dp_aggregator": True}
        case "evaluation":
            more = "mode: EVAL_ONLY policies { dataset_policy { max_training_batches_per_client: 5 } }"
            return builds.make_spec(more=more), None, no_phone


@functools.cache
def bundle(name):
    spec, model, options = _recipe(name)
    return builds.build(pathlib.Path(_FOLDER.name, name), spec, model, **options)


def write_clients(path, clients):
    x, y = (np.concatenate(part) for part in zip(*clients, strict=True))
    np.savez(path, x=x, y=y, client=np.repeat(np.arange(len(clients)), [len(each[1]) for each in clients]))
    return path


def run(name, data, folder, **options):
    return simulate(bundle(name), data, SimulationOptions(run_dir=folder, **options))


def start_command(name, *flags):
    arguments = [*COMMAND, *map(str, (bundle(name).path, *flags))]
    return subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def weights(checkpoint):
    values = decode_checkpoint(checkpoint.read_bytes())
    return np.concatenate([value.ravel() for name, value in values.items() if "global_model_weights" in name])


def values(simulation, metric):
    return [value for _, value in simulation.metrics[metric]]
