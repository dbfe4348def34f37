"""A target's limit applies only to that target: loops and vocabularies train as in Keras wherever they can run."""

import numpy as np
import pytest
import tensorflow as tf

import task_builder
from task_builder import InputError
from task_builder.api.starter.spec import starter_spec
from task_builder.compiler.graph.internals import GraphDef
from task_builder.compiler.litert import blame, tflite
from task_builder.runtime.round import graphs
from task_builder.runtime.round.runner import Runner
from task_builder.runtime.round.seeding import all_nodes
from task_builder.runtime.server.rules import WEIGHTS, Rules
from task_builder.targets.nvflare.job.settings import ASSETS
from tests import builds, tff_executor
from tests.local import runs
from tests.models.builders import layers, sequential
from tests.numpy_rounds import flat

pytestmark = pytest.mark.slow
IDS = np.array([[1, 2, 3, 0, 0], [4, 0, 5, 6, 7], [0, 0, 2, 2, 1], [8, 7, 6, 5, 4]], np.int32)
TEXT = np.array([["The cat, the HAT"], ["hat"], ["a é cat"], ["é é"]], object)
Y = np.array([[0], [2], [1], [2]])
ONE_ROUND = "policies { model_release_policy { num_max_training_rounds: 1 } }"


def spec(more=ONE_ROUND):
    process = "runtime_config { report_goal: 1 } server_learning_rate: 1"
    more += " federated_learning { evaluation { report_goal: 1 } } model { adapted_to_public_data: true }"
    return builds.make_spec(process=process, privacy="noise_multiplier: 1e-14 clip_norm: 1e3", more=more)


def recurrent(steps=5, dropout=0.0):
    rates = {"dropout": dropout, "recurrent_dropout": dropout}
    return sequential(
        layers.Embedding(9, 3, mask_zero=True),
        layers.Bidirectional(layers.LSTM(3, return_sequences=True, **rates)),
        layers.GRU(3, return_sequences=True, go_backwards=True, **rates),
        layers.SimpleRNN(2, **rates),
        layers.Dense(3),
        shape=(steps,),
        dtype="int32",
    )


def reading_text(vocabulary=("the", "cat", "hat", "é"), length=4):
    return sequential(
        layers.TextVectorization(vocabulary=list(vocabulary), output_sequence_length=length, name="words"),
        layers.Embedding(6, 3, mask_zero=True),
        layers.LSTM(2),
        layers.Normalization(mean=0.1, variance=2, name="scale"),
        layers.Dense(3),
        shape=(1,),
        dtype="string",
    )


def after_a_step_in_keras(model, x):
    with tf.GradientTape() as tape:
        output = model(tf.constant(x), training=True)
        loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)(Y, output)
    pairs = zip(model.trainable_weights, tape.gradient(loss, model.trainable_weights), strict=True)
    return flat([(w - builds.CLIENT_RATE * tf.convert_to_tensor(gradient)).numpy() for w, gradient in pairs])


def simulated(bundle, x, folder, **options):
    """The checkpoint after training on one client."""
    folder.mkdir(exist_ok=True)
    np.savez(folder / "data.npz", x=x.astype(str) if x.dtype == object else x, y=Y, client=np.zeros(4, int))
    options = task_builder.SimulationOptions(run_dir=folder / "run", eval_data=folder / "data.npz", **options)
    return task_builder.simulate(bundle, folder / "data.npz", options).checkpoint


def trained(bundle, checkpoint):
    task_builder.export(bundle, checkpoint, output := checkpoint.parent / "weights.npz")
    return flat([value for name, value in np.load(output).items() if name.startswith("trainable")])


def by_the_jobs_graphs(bundle, x):
    assets = bundle.path / "nvflare" / "app" / ASSETS
    with Runner(graphs.load_round(assets / "training")) as runner:
        state = runner.initialize(dict(np.load(assets / WEIGHTS)))
        upload = runner.client(runner.broadcast(state), builds.to_examples(runner.round.schema, (x, Y)))
        state, _ = runner.finish(state, runner.add_up([upload]))
        return flat([state[port.name] for port in graphs.with_role(runner.round.state, graphs.Role.WEIGHTS)])


def client_ops(bundle):
    graph = GraphDef.FromString(graphs.load_round(bundle.path / "rounds" / "training").client.graph_def)
    return [node.op for node in all_nodes(graph)]


def identity_of(bundle):
    return Rules.load(bundle.path / "nvflare" / "app" / ASSETS).identity


def fixed_dropout(_generator, x, rate, **_):
    """A mask that differs with the row, the unit and the rate, and is the same in any graph."""
    places = tf.reshape(tf.range(tf.size(x), dtype=tf.float32), tf.shape(x))
    return x * tf.cast(tf.sin(7 * places + rate) > -0.3, tf.float32) / (1 - rate)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """For each model: its examples, Keras's weights after a step, and its bundles with loops and without."""
    found = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("keras.src.backend.RandomGenerator.dropout", fixed_dropout)
        for name, model, x in (("recurrent", recurrent(dropout=0.25), IDS), ("text", reading_text(), TEXT)):
            bundles = [
                builds.build(tmp_path_factory.mktemp(name), spec(), model, targets=["tff", "nvflare", *more])
                for more in ([], ["litert"])
            ]
            found[name] = x, after_a_step_in_keras(model, x), *bundles
    return found


@pytest.mark.parametrize("name", ["recurrent", "text"])
def test_looped_and_unrolled_layers_take_keras_step(cases, name, tmp_path):
    x, expected, looped, unrolled = cases[name]
    assert "TensorListGetItem" in client_ops(looped) and "TensorListGetItem" not in client_ops(unrolled)
    for found in (
        trained(looped, simulated(looped, x, tmp_path / "looped")),
        trained(unrolled, simulated(unrolled, x, tmp_path / "unrolled")),
        trained(unrolled, simulated(unrolled, x, tmp_path / "litert", device_runtime="litert")),
        by_the_jobs_graphs(looped, x),
    ):
        np.testing.assert_allclose(found, expected, atol=2e-6, rtol=0)
    assert identity_of(looped) == identity_of(unrolled)


@pytest.fixture(scope="module")
def from_tff(cases, tmp_path_factory):
    tasks = {name: (looped.path, [(x, Y)]) for name, (x, _, looped, _) in cases.items()}
    return tff_executor.run_processes(tasks, builds.BATCH, 1, tmp_path_factory.mktemp("tff"))


@pytest.mark.parametrize("name", ["recurrent", "text"])
def test_tffs_executor_takes_keras_step(cases, from_tff, name):
    expected, (weights, _) = cases[name][1], from_tff[name]["rounds"][0]
    np.testing.assert_allclose(flat(weights)[: len(expected)], expected, atol=2e-6, rtol=0)


def test_a_loop_draws_one_mask_for_all_steps_and_repeats_with_a_seed(tmp_path):
    model = sequential(layers.SimpleRNN(3, dropout=0.5), shape=(5, 40))
    bundle = builds.build(tmp_path / "bundle", spec(), model, targets=["tff"])
    x = (
        np.ones((4, 5, 40), np.float32) * (np.arange(4) == 0)[:, None, None]
    )  # Only one example moves the kernel.
    checkpoints = [
        simulated(bundle, x, tmp_path / str(index), seed=seed) for index, seed in enumerate((1, 1, 2))
    ]
    first, again, other = map(runs.weights, checkpoints)
    assert np.array_equal(first, again) and not np.allclose(first, other)
    kernel = trained(bundle, checkpoints[0])[:120].reshape(40, 3)
    assert 10 <= np.isclose(kernel, model.get_weights()[0], atol=1e-9, rtol=0).all(axis=1).sum() <= 30


def test_a_loop_has_the_same_ops_for_any_length_and_the_same_bytes_in_each_build(tmp_path):
    def build(name, steps):
        if not (path := tmp_path / f"{steps}.keras").exists():
            sequential(layers.LSTM(3), shape=(steps, 2)).save(path)
        return builds.build(tmp_path / name, spec(), path, targets=["tff", "nvflare"])

    short, long, again = build("short", 20), build("long", 200), build("again", 200)
    assert len(client_ops(short)) == len(client_ops(long))
    assert long.manifest.files == again.manifest.files


def test_a_looped_model_exports_to_built_in_ops(cases, tmp_path):
    x, _, looped, _ = cases["recurrent"]
    checkpoint = simulated(looped, x, tmp_path)
    for name in ("m.tflite", "m.keras"):
        assert task_builder.export(looped, checkpoint, tmp_path / name) == ()
    assert not blame.tensorflow_ops(tflite.unpack((tmp_path / "m.tflite").read_bytes()))
    (output,) = tf.lite.Interpreter(str(tmp_path / "m.tflite")).get_signature_runner()(x=x).values()
    np.testing.assert_allclose(output, tf.keras.models.load_model(tmp_path / "m.keras")(x), atol=1e-6)


def test_a_looped_model_with_code_of_its_own_exports_with_tensorflow_ops(tmp_path):
    model = sequential(layers.Lambda(tf.square), layers.GRU(3), shape=(5, 1))
    bundle, x = builds.build(tmp_path / "bundle", spec(), model, targets=["tff"]), IDS[..., None].astype("f4")
    checkpoint = simulated(bundle, x, tmp_path)
    (found,) = task_builder.export(bundle, checkpoint, tmp_path / "m.tflite")
    assert "TensorList" in found.message
    task_builder.export(bundle, checkpoint, tmp_path / "saved")
    (output,) = tf.lite.Interpreter(str(tmp_path / "m.tflite")).get_signature_runner()(x=x).values()
    np.testing.assert_allclose(output, tf.saved_model.load(str(tmp_path / "saved"))(x), atol=1e-6)


def test_each_target_refuses_only_what_it_cannot_run(cases, tmp_path):
    any_length = reading_text(length=None)
    with pytest.raises(InputError) as raised:
        builds.build(tmp_path / "all", spec(), any_length, targets=["tff", "edge", "odp"])
    on_device, on_odp = (str(each) for each in raised.value.diagnostics if each.severity == "error")
    assert "the layer 'words', which gives sequences of any length" in on_device
    assert "set its output_sequence_length" in on_device
    assert "the odp target cannot run a vocabulary, and the layer 'words' has one" in on_odp

    bundle = builds.build(tmp_path / "sites", spec(), any_length, targets=["nvflare"])
    np.testing.assert_allclose(
        by_the_jobs_graphs(bundle, TEXT), after_a_step_in_keras(any_length, TEXT), atol=2e-6
    )


def test_another_vocabulary_is_another_task(cases, tmp_path):
    swapped = reading_text(("cat", "the", "hat", "é"))
    bundle = builds.build(tmp_path, spec(), swapped, targets=["nvflare"])
    assert identity_of(bundle) != identity_of(cases["text"][2])


def test_the_report_lists_what_the_spec_declares_public(cases):
    note = "the vocabulary of the layer 'words'; the mean and variance of the layer 'scale'"
    assert any(note in each for each in cases["text"][2].report.privacy.assumptions)
    assert "adapted_to_public_data" not in str(cases["recurrent"][2].report.privacy)


@pytest.mark.parametrize("runtime", ["tensorflow", "litert"])
def test_simulate_names_a_token_that_no_bucket_takes(runtime, tmp_path):
    strict = layers.StringLookup(vocabulary=["hat"], num_oov_indices=0, output_mode="one_hot", name="kinds")
    model = sequential(strict, layers.Dense(3), shape=(1,), dtype="string")
    bundle = builds.build(tmp_path / "bundle", spec(), model, targets=["litert"])
    with pytest.raises(InputError, match=r"(?s)vocabulary (of the layer 'kinds' )?lacks.*num_oov_indices=0"):
        simulated(bundle, TEXT, tmp_path, device_runtime=runtime)


@pytest.mark.parametrize(("length", "targets"), [(4, '["tff", "edge"]'), (None, '["tff", "nvflare"]')])
def test_init_chooses_targets_that_run_the_model(length, targets, tmp_path):
    reading_text(length=length).save(tmp_path / "m.keras")
    assert f"targets: {targets}" in starter_spec(
        tmp_path / "m.keras", spec_folder=tmp_path, population_name="p"
    )
