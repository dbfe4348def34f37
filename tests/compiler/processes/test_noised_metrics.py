"""With metrics_share: what devices send, what the server makes of it, and how far off that is."""

import math

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format

import task_builder
from task_builder.bundle.contents import initial_weights, read_round
from task_builder.proto.tasks_pb2 import Task
from task_builder.runtime.round.runner import Runner
from tests import builds, numpy_rounds
from tests.local.runs import write_clients
from tests.odp_server import OdpTask
from tests.tff_executor import run_processes

pytestmark = pytest.mark.slow
VECTOR = "upload/statistics"
NAMES = ("binary_accuracy", "precision", "recall", "auc-roc", "auc-pr", "root_mean_squared_error", "mean")
_KERAS = tf.keras.metrics


def binary_task(folder, noise, goal=3, more=""):
    model = tf.keras.Sequential([tf.keras.Input([1], name="x"), tf.keras.layers.Dense(1, "sigmoid")])
    model.set_weights([np.ones((1, 1)), np.zeros(1)])
    spec = builds.make_spec(privacy=f"metrics_share: 0.5 metrics_cap: 2 noise_multiplier: {noise}", more=more)
    spec.federated_learning.evaluation.report_goal = goal
    del spec.federated_learning.learning_process.metrics[:]
    for name in NAMES:
        spec.federated_learning.learning_process.metrics.add(name=name)
    spec.model.loss, spec.model.from_logits = "binary_crossentropy", False
    return builds.build(folder, spec, model), model


def binary_clients(sizes):
    generator = np.random.default_rng(3)
    labels = [generator.integers(0, 2, (size, 1)) for size in sizes]
    return [(generator.normal(y - 0.5, 1).astype(np.float32), y.astype(np.float32)) for y in labels]


@pytest.mark.parametrize("use_daf", [False, True])
def test_with_the_noise_off_odp_gives_keras_s_figures_with_each_device_counting_once(use_daf, tmp_path):
    more = (
        f'use_daf: {use_daf} federated_learning {{ evaluation {{ checkpoint_selector: "every_3_round" }} }}'
    )
    (bundle, model), clients = binary_task(tmp_path / "bundle", 1e-9, more=more), binary_clients([4, 9, 30])
    schema = read_round(bundle, "evaluation").schema
    checkpoint = (bundle.path / "odp/training/checkpoint.ckp").read_bytes()
    examples = [builds.to_examples(schema, client) for client in clients]
    _, found = OdpTask(bundle.path / "odp/evaluation", tmp_path).run_round(checkpoint, [*examples, []])

    x, y = (np.concatenate(part) for part in zip(*clients, strict=True))
    weights = np.concatenate([np.full(len(labels), 1 / len(labels)) for _, labels in clients])
    references = (
        _KERAS.BinaryAccuracy(),
        _KERAS.Precision(),
        _KERAS.Recall(),
        _KERAS.AUC(),
        _KERAS.AUC(curve="PR"),
        _KERAS.RootMeanSquaredError(),
    )
    expected = {
        name: each(y, model(x), weights[:, None]) for name, each in zip(NAMES, references, strict=False)
    }
    expected |= {
        "mean": np.average(model(x)[:, 0], weights=weights),
        "loss": _KERAS.BinaryCrossentropy()(y, model(x), weights),
    }
    for name, value in expected.items():
        assert found[f"server/eval/{name}"] == pytest.approx(float(value), abs=1e-5), name
    assert found["server/eval/participants"] == pytest.approx(3)
    assert not any("num_examples" in name or "non_finite" in name for name in found)
    # ODP evaluates until it has done this many, whatever the selector says.
    task = text_format.Parse((bundle.path / "odp/evaluation/task.textproto").read_text(), Task())
    assert task.total_iteration == bundle.report.privacy.metrics.evaluations == 3


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    return binary_task(tmp_path_factory.mktemp("noisy"), 1, goal=2000)[0]


def test_all_that_leaves_a_device_is_bounded_and_noised(noisy):
    report = noisy.report
    assert not report.privacy.not_covered
    assert report.privacy.metrics.bound == math.sqrt(1 + 1 + len(NAMES) + 2)
    for traffic in (report.training_traffic, report.evaluation_traffic):
        assert all(each.clipped and each.noised for each in traffic.aggregations)
    with Runner(read_round(noisy, "evaluation")) as runner:
        broadcast = runner.broadcast(runner.initialize(initial_weights(noisy)))

        def sent(x):
            client = (np.array([[x]], np.float32), np.zeros((1, 1), np.float32))
            return runner.client(broadcast, builds.to_examples(runner.round.schema, client))[VECTOR]

        assert (
            list(sent(50)[:2]) == [1, 1] and sent(50).min() == 0 and sent(50).max() == 1
        )  # The loss is capped.
        assert not sent(3e38).any() and not runner.client(broadcast, [])[VECTOR].any()


def test_standard_errors_are_the_spread_of_the_readings_and_the_report_foretells_them(noisy):
    with Runner(read_round(noisy, "evaluation")) as runner:
        state = runner.initialize(initial_weights(noisy))
        broadcast = runner.broadcast(state)
        examples = [builds.to_examples(runner.round.schema, client) for client in binary_clients([50] * 20)]
        sums = runner.add_up(runner.client(broadcast, each) for each in examples)
        readings = [runner.finish(state, {VECTOR: 100 * sums[VECTOR]}, (seed,))[1] for seed in range(800)]
        drowned = [runner.finish(state, runner.add_up([]), (seed,))[1] for seed in range(50)]

    metrics = noisy.report.privacy.metrics
    spread = np.std([each["eval/participants"] for each in readings])
    assert spread == pytest.approx(metrics.bound * metrics.evaluation_noise_multiplier, rel=0.08)
    foretold = {each.metric: each.evaluation for each in metrics.standard_errors}
    for name in ("loss", *NAMES):
        values, errors = ([each[f"eval/{name}{end}"] for each in readings] for end in ("", "_standard_error"))
        assert np.std(values) == pytest.approx(np.mean(errors), rel=0.3 if name == "auc-pr" else 0.08), name
        if name not in ("loss", "root_mean_squared_error"):
            assert 0.5 < np.mean(errors) / foretold[name] < 2, name
        assert np.isfinite([each[f"eval/{name}"] for each in drowned]).all()
        assert np.median([each[f"eval/{name}_standard_error"] for each in drowned]) > 0.2, name


def test_tff_and_the_simulator_give_means_over_devices(tmp_path):
    bundle = builds.build(tmp_path / "bundle", builds.make_spec("BLT", privacy="metrics_share: 0.1"))
    clients = builds.make_clients()
    weights = numpy_rounds.train(numpy_rounds.Recipe(), clients)[0][0]
    loss = np.mean([numpy_rounds.evaluate(weights, [client])["loss"] for client in clients])
    from_tff = run_processes({0: (bundle.path, clients)}, builds.BATCH, 1, tmp_path)[0]
    assert from_tff["evaluation"]["loss"] == pytest.approx(loss, abs=1e-5)

    options = task_builder.SimulationOptions(rounds=1, run_dir=tmp_path / "run")
    metrics = task_builder.simulate(bundle, write_clients(tmp_path / "data.npz", clients), options).metrics
    assert [metrics[name][0][1] for name in ("eval/loss", "eval/loss_exact")] == pytest.approx(
        [loss] * 2, abs=1e-5
    )
    assert metrics["train/loss_exact"][0][1] == pytest.approx(from_tff["rounds"][0][1]["loss"], abs=1e-5)
    assert "eval/loss_standard_error" in (tmp_path / "run/metrics.csv").read_text()
    page = (tmp_path / "run/report.html").read_text()
    assert 'class="band"' in page and "Evaluation without noise" in page


def test_a_simulation_still_tells_of_devices_that_are_not_finite(noisy, tmp_path):
    clients = binary_clients([4, 4, 4])
    clients[0] = (clients[0][0] * 1e38, clients[0][1])
    options = task_builder.SimulationOptions(rounds=1, run_dir=tmp_path / "run")
    run = task_builder.simulate(noisy, write_clients(tmp_path / "data.npz", clients), options)
    assert any("NaN or infinity in evaluation" in each.message for each in run.warnings)
