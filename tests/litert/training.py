"""Client graphs that train a real model with the product's own local training, and data for them."""

import numpy as np
import tensorflow as tf

from task_builder.compiler.processes import local
from task_builder.compiler.processes.measuring import Meter
from task_builder.models.loading import load_model
from task_builder.models.metrics.fitting import fit_metrics
from task_builder.privacy.server_steps import Schedule
from task_builder.spec.catalog import OPTIMIZERS
from task_builder.spec.metrics import choose_metric
from task_builder.spec.task import Algorithm, Cohort, ModelSettings, Optimizer, Training
from tests.litert import clients


def load(source, loss=None, from_logits=None, **settings):
    has_names = isinstance(getattr(source, "input", None), dict)
    return load_model(
        source, ModelSettings(None, loss, from_logits, "label" if has_names else "", **settings)
    )


def recipe(optimizer="SGD", *, epochs=1, proximal=0.0, privacy=None, **parameters):
    return Training(
        algorithm=Algorithm.FED_PROX if proximal else Algorithm.FED_AVG,
        client_optimizer=Optimizer(optimizer, 0.05, {**OPTIMIZERS[optimizer].defaults, **parameters}),
        server_optimizer=Optimizer("SGD", 1.0, OPTIMIZERS["SGD"].defaults),
        schedule=Schedule(),
        client_epochs=epochs,
        proximal_strength=proximal,
        cohort=Cohort(2, 2, ""),
        privacy=privacy,
        release_only_noised_values=False,
    )


def training_client(model, training=None, metrics=(), batch_size=3, max_batches=None):
    """Returns the client graph, and its inputs. It uploads the update as it is, and the metrics' sums."""
    inputs = {f"w{index}": w for index, w in enumerate(model.trainable + model.non_trainable)}
    meter = Meter(model.outputs, fit_metrics([choose_metric(*metric) for metric in metrics], model)[0])
    stored = {"bytes_list": tf.string, "float_list": tf.float32, "int64_list": tf.int64}
    features = model.schema.features

    @tf.autograph.experimental.do_not_convert
    def parse(serialized):
        spec = {f.name: tf.io.FixedLenFeature(f.shape, stored[f.stored_as]) for f in features}
        parsed = tf.io.parse_example(serialized, spec)
        return tf.nest.pack_sequence_as(
            model.batch_spec, [tf.cast(parsed[f.name], f.dtype) for f in features]
        )

    def work(examples, fed):
        values, count = list(fed.values()), len(model.trainable)
        weights = local.ModelWeights(values[:count], values[count:])
        batches = examples.batch(batch_size).map(parse)
        update, totals = local.model_delta(model, meter, training or recipe(), max_batches, weights, batches)
        return {"update": tf.concat(tf.nest.flatten(update), 0), **totals}

    return clients.client_graph(work, inputs), inputs


def made_up_examples(model, count=7):
    """With batches of 3, the last is a single example."""
    generator = np.random.default_rng(0)
    columns = {}
    for feature in model.schema.features:
        shape = (count, *feature.shape)
        columns[feature.name] = {
            "float_list": generator.random(shape, np.float32),
            "int64_list": generator.integers(0, 2, shape),
            "bytes_list": generator.choice([b"a", b"bb", b"", b"ccc"], shape),
        }[feature.stored_as]
    return clients.serialize(**columns)
