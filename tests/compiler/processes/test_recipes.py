"""Optimizers, schedules and local training, through the emitted plans, against NumPy."""

import functools
import math

import numpy as np
import pytest

from task_builder.bundle.contents import read_round
from task_builder.spec.catalog import OPTIMIZERS
from tests import builds, numpy_rounds
from tests.numpy_rounds import Optimizer, Recipe, flat
from tests.odp_server import OdpTask, weights_in

pytestmark = pytest.mark.slow
CLIENTS = builds.make_clients()
RATE = builds.SERVER_RATE
# None is a default, so each must take effect.
SETTINGS = {
    "beta_1": 0.8,
    "beta_2": 0.9,
    "epsilon": 0.01,
    "weight_decay": 0.1,
    "initial_preconditioner_value": 0.02,
    "decay": 0.7,
    "momentum": 0.6,
}


def assert_matches(tmp_path, spec, recipe, **options):
    spec.mode = "TRAINING_ONLY"
    bundle = builds.build(tmp_path / "bundle", spec, **options)
    task = OdpTask(bundle.path / "odp" / "training", tmp_path)
    examples = [builds.to_examples(read_round(bundle, "training").schema, client) for client in CLIENTS]
    state = task.checkpoint
    for weights, expected, _ in numpy_rounds.train(recipe, CLIENTS):
        state, metrics = task.run_round(state, examples)
        np.testing.assert_allclose(flat(weights_in(state)), weights, atol=1e-5, rtol=0)
        found = {name: metrics[f"server/client_work/train/{name}"] for name in expected}
        assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_on_both_sides(name, tmp_path):
    settings = {key: SETTINGS[key] for key in OPTIMIZERS[name].defaults}
    fields = " ".join(f"{key}: {value}" for key, value in settings.items())
    process = "client_learning_rate: 0.05 server_learning_rate: 0.1"
    for side in ("client", "server"):
        parameters = f"{side}_{fields}" if name == "SGD" else f"{side}_optimizer_parameters {{ {fields} }}"
        process += f" {side}_optimizer: {name} {parameters}"
    optimizer = functools.partial(Optimizer, name, **settings)
    recipe = Recipe(
        client_optimizer=optimizer, server_optimizer=optimizer, client_rate=0.05, server_rates=(0.1,) * 3
    )
    assert_matches(tmp_path, builds.make_spec(process=process), recipe)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (
            "warmup_rounds: 2 decay: COSINE decay_rounds: 3 final_fraction: 0.2",
            (0.5, 1, 1, 0.8, 0.4, 0.2, 0.2),
        ),
        ("decay: EXPONENTIAL decay_rounds: 2 final_fraction: 0.1", (1, math.sqrt(0.1), 0.1, 0.1)),
    ],
    ids=["cosine", "exponential"],
)
def test_schedule(schedule, factors, tmp_path):
    spec = builds.make_spec(process=f"server_learning_rate_schedule {{ {schedule} }}")
    assert_matches(tmp_path, spec, Recipe(server_rates=tuple(RATE * factor for factor in factors)))


def test_fed_prox_over_epochs_with_a_cap_on_all_batches(tmp_path):
    spec = builds.make_spec(
        process="type: FED_PROX proximal_strength: 0.5 client_epochs: 3",
        more="policies { dataset_policy { max_training_batches_per_client: 7 } }",
    )
    assert_matches(tmp_path, spec, Recipe(proximal_strength=0.5, epochs=3, max_batches=7))


def test_without_a_dp_aggregator_the_mean_is_plain_and_unweighted(tmp_path):
    spec = builds.make_spec(process="runtime_config { report_goal: 2 }")
    assert_matches(tmp_path, spec, Recipe(clip=None), skip_dp_aggregator=True)
