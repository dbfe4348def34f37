"""A simulation's numbers, against NumPy and against an outside replay of the ODP plans."""

import numpy as np
import pytest
import tensorflow as tf

from task_builder import InputError
from task_builder.bundle.contents import initial_weights, read_round
from task_builder.local.simulate.loops import with_plain_loops
from task_builder.local.simulate.player import GraphDevice
from task_builder.runtime.data import write_records
from task_builder.runtime.round.runner import Runner
from tests import builds, numpy_rounds, outside
from tests.local import runs

pytestmark = pytest.mark.slow
CLIENTS = builds.make_clients()
CLIP = 0.5  # Between the clients' norms.


@pytest.fixture
def data(tmp_path):
    return runs.write_clients(tmp_path / "data.npz", CLIENTS)


@pytest.mark.parametrize(
    ("mechanism", "runtime"),
    [*((each, "tensorflow") for each in builds.MECHANISMS), ("FIXED_GAUSSIAN", "tflite")],
)
def test_it_matches_numpy(mechanism, runtime, data, tmp_path):
    simulation = runs.run(mechanism, data, tmp_path / "run", rounds=3, device_runtime=runtime)
    history = numpy_rounds.train(
        numpy_rounds.Recipe(clip=CLIP, adaptive=mechanism == "ADAPTIVE_GAUSSIAN"), CLIENTS
    )
    np.testing.assert_allclose(runs.weights(simulation.checkpoint), history[-1][0], atol=1e-5, rtol=0)
    for name in ("loss", "sparse_categorical_accuracy", "num_examples"):
        trained = [metrics[name] for _, metrics, _ in history]
        evaluated = [numpy_rounds.evaluate(weights, CLIENTS)[name] for weights, _, _ in history]
        assert runs.values(simulation, f"train/{name}") == pytest.approx(trained, abs=1e-5)
        assert runs.values(simulation, f"eval/{name}") == pytest.approx(evaluated, abs=1e-5)
    shares = [np.mean(ratios > 1) for *_, ratios in history]
    assert 0 < shares[0] < 1
    assert runs.values(simulation, "clipped_share") == pytest.approx(shares)
    assert not simulation.warnings


@outside.needs_shared
def test_it_matches_the_outside_check(tmp_path):
    bundle = runs.bundle("FIXED_GAUSSIAN")
    records = [tmp_path / "data" / f"{index}.tfrecord" for index in range(len(CLIENTS))]
    for path, client in zip(records, CLIENTS, strict=True):
        write_records(path, builds.to_examples(read_round(bundle, "training").schema, client))
    names = ("plan.pb", "client_only_plan.pb", "checkpoint.ckp")
    *plans, state = ((bundle.path / "odp" / "training" / name).read_bytes() for name in names)
    for _ in range(3):
        state, metrics = outside.load_odp_round().run_round(*plans, state, records)
    (tmp_path / "odp.ckp").write_bytes(state)

    simulation = runs.run("FIXED_GAUSSIAN", tmp_path / "data", tmp_path / "run", rounds=3)
    np.testing.assert_allclose(
        runs.weights(simulation.checkpoint), runs.weights(tmp_path / "odp.ckp"), atol=1e-5, rtol=0
    )
    loss = metrics["server/client_work/train/loss"]
    assert runs.values(simulation, "train/loss")[-1] == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "phase"), [("noisy", "training"), ("recurrent", "training"), ("evaluation", "evaluation")]
)
def test_plain_loops_give_what_the_graph_as_built_gives(name, phase):
    round_ = read_round(runs.bundle(name), phase)
    graph = tf.compat.v1.GraphDef.FromString(with_plain_loops(round_.client).work.graph_def)
    ops = {node.op for nodes in (graph.node, *(f.node_def for f in graph.library.function)) for node in nodes}
    assert not ops & {"MapDataset", "TakeDataset", "ReduceDataset"}
    device = GraphDevice(round_.client)
    with Runner(round_) as runner:
        broadcast = runner.broadcast(runner.initialize(initial_weights(runs.bundle(name))))
        for x, y in builds.make_clients((0, 1, 4, 9, 16, 23)):
            examples = builds.to_examples(round_.schema, (np.abs(x).round(), y))
            found, expected = device.run(broadcast, examples, [1]), runner.client(broadcast, examples, [1])
            assert found.keys() == expected.keys()
            for port, value in expected.items():  # TensorFlow may pick other kernels for the two graphs.
                np.testing.assert_allclose(found[port], value, rtol=1e-6, atol=1e-6)
    device.close()


@pytest.mark.parametrize("name", ["ADAPTIVE_GAUSSIAN", "ADAPTIVE_TREE", "recurrent"])
def test_one_client_stands_in_for_three_like_it(name, tmp_path):
    x, y = CLIENTS[2]
    data = runs.write_clients(tmp_path / "data.npz", [(np.abs(x).round(), y)] * builds.GOAL)
    real, stand_in = (runs.run(name, data, tmp_path / str(n), rounds=3, cohort=n) for n in (builds.GOAL, 1))
    np.testing.assert_allclose(runs.weights(stand_in.checkpoint), runs.weights(real.checkpoint), atol=1e-6)
    counts = (np.array(runs.values(each, "train/num_examples")) for each in (real, stand_in))
    assert next(counts).tolist() == (builds.GOAL * next(counts)).tolist()
    assert "stand-in cohort of 1" in (stand_in.path / "NOT_PRIVATE.txt").read_text()
    assert not (real.path / "NOT_PRIVATE.txt").exists()


def test_a_stand_in_scales_the_separation_to_the_data_and_says_so(tmp_path):
    data = runs.write_clients(tmp_path / "data.npz", builds.make_clients())
    run = runs.run("noisy", data, tmp_path / "run", rounds=3, cohort=2)
    assert runs.values(run, "train/clients") == [2, 2, 2]
    assert "With only 3 clients, the minimum separation is 1 here, not 2." in " ".join(run.caveats)


def test_a_stand_in_gets_the_real_cohorts_noise(tmp_path):
    # Inputs of zero leave the first kernel with no gradient, so all that moves it is noise.
    data = runs.write_clients(tmp_path / "data.npz", [(0 * x, y) for x, y in CLIENTS])
    kernel = initial_weights(runs.bundle("noisy"))["server/global_model_weights/trainable/0"].ravel()
    real, stand_in = (
        runs.weights(runs.run("noisy", data, tmp_path / str(n), rounds=1, cohort=n, seed=1).checkpoint)[
            : kernel.size
        ]
        for n in (builds.GOAL, 1)
    )
    np.testing.assert_array_equal(stand_in, real)
    stddev = runs.bundle("noisy").report.privacy.noise.first_round_stddev * builds.SERVER_RATE
    assert np.std(stand_in - kernel) == pytest.approx(stddev, rel=0.35)  # Three standard errors for 40 draws.


@pytest.mark.parametrize("runtime", ["tensorflow", "tflite"])
@pytest.mark.parametrize("label", [-1, builds.CLASSES])
def test_a_label_out_of_range_names_the_client(runtime, label, tmp_path):
    clients = builds.make_clients()
    clients[1][1][7] = label
    data = runs.write_clients(tmp_path / "data.npz", clients)
    with pytest.raises(
        InputError, match=r'(?s)cannot train on the examples of client "1".*out of range'
    ) as caught:
        runs.run("FIXED_GAUSSIAN", data, tmp_path / "run", device_runtime=runtime)
    cause = "gather index out of bounds" if runtime == "tflite" else f"label value of {label}"
    assert cause in caught.value.diagnostics[0].message


def test_an_id_out_of_range_is_quoted(tmp_path):
    data = runs.write_clients(tmp_path / "data.npz", [(np.full(x.shape, 9), y) for x, y in CLIENTS])
    with pytest.raises(InputError, match=r"client \"0\": .* = 9 is not in \[0, 7\)"):
        runs.run("recurrent", data, tmp_path / "run")


def test_results_that_are_not_finite_draw_a_warning_and_leave_a_gap(tmp_path):
    data = runs.write_clients(
        tmp_path / "data.npz", [(x * 1e30, y) for x, y in builds.make_clients((9, 9, 9))]
    )
    simulation = runs.run("FIXED_GAUSSIAN", data, tmp_path / "run", rounds=2)
    assert "NaN or infinity in training (6 in all, first in round 1)" in simulation.warnings[1].message
    assert simulation.metrics["train/loss"] == []
    assert "NaN or infinity in training" in (simulation.path / "report.html").read_text()
