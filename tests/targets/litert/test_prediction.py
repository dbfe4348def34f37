"""The program that predicts, and the Python client that runs it, against a gateway's folder that the test writes."""

import contextlib
import shutil
import socket
import threading
import types

import numpy as np
import pytest
import tensorflow as tf

from task_builder import DeviceError, Predictor
from task_builder.runtime.device.prediction import PredictionManifest, output_values
from task_builder.runtime.edge.announcements import Announcer
from task_builder.runtime.edge.gateway import GatewaySettings, open_gateway
from task_builder.targets import litert as target
from tests import builds, predictions
from tests.runtime.edge.tree import until

pytestmark = pytest.mark.slow
layers = tf.keras.layers


class Served(contextlib.ExitStack):
    def __init__(self, case, folder):
        super().__init__()
        rules = types.SimpleNamespace(name=case.population_name, key="key", phases=(), training=None)
        self.announcer, self._state_dir = Announcer(folder / "gateway", rules, case.folder.parent), folder
        self.announcer.announce_model(3, case.weights)
        listening = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listening.getsockname()[1]}"
        self._gateway = self.enter_context(open_gateway(GatewaySettings(folder / "gateway"), listening))
        self._until_heard()

    def release(self, number, weights):
        self.announcer.announce_model(number, weights)
        self._until_heard()

    def _until_heard(self):
        until(lambda: any(task.announcement == self.announcer.announcement for task in self._gateway.tasks))

    def predictor(self, **settings):
        return Predictor(self.url, "test", **{"device_id": "one", "state_dir": self._state_dir, **settings})


@pytest.fixture
def case():
    return predictions.case("raw_columns")


@pytest.mark.parametrize("name", predictions.NAMES)
def test_predict_gives_what_the_exported_model_does(name, tmp_path):
    case = predictions.case(name)
    with Served(case, tmp_path) as served, served.predictor() as predictor:
        found = predictor.predict(case.examples)
        assert len(predictor.predict({key: [] for key in case.examples}).class_indices) == 0
    np.testing.assert_allclose(found.values, case.values, atol=1e-5, rtol=0)
    np.testing.assert_allclose(found.probabilities, case.probabilities, atol=1e-5, rtol=0)
    assert found.class_indices.tolist() == case.probabilities.argmax(axis=1).tolist()
    assert (found.class_names.tolist(), found.round) == (case.class_names, 3)


def test_it_predicts_from_its_cache_while_the_server_is_silent(case, tmp_path):
    with Served(case, tmp_path) as served, served.predictor() as predictor:
        predictor.refresh()
    with (
        socket.create_server(("127.0.0.1", int(served.url.rpartition(":")[2]))),
        served.predictor() as predictor,
    ):
        np.testing.assert_allclose(predictor.predict(case.examples).values, case.values, atol=1e-5)
        assert not predictor._follower.has_asked.is_set()


def test_it_moves_to_a_newer_model_by_itself_and_keeps_only_that(case, tmp_path):
    with Served(case, tmp_path) as served, served.predictor(refresh_seconds=0.05) as predictor:
        predictor.refresh()
        served.release(4, bytes(len(case.weights)))
        until(lambda: predictor.round == 4)
        assert (predictor.predict(case.examples).probabilities == 0.5).all()
        predictor.refresh()
    assert len(list(tmp_path.glob("models/*/*"))) == 4


def test_predicting_sends_nothing(case, tmp_path):
    with Served(case, tmp_path) as served, served.predictor() as predictor:
        for _ in range(20):
            predictor.predict(case.examples)
        assert served._gateway.counts["admitted"] == 1


def test_an_older_round_is_taken_only_if_the_server_keeps_to_it(case, tmp_path):
    with Served(case, tmp_path) as served, served.predictor() as predictor:
        predictor.predict(case.examples)
        served.release(1, bytes(len(case.weights)))
        assert [predictor.refresh() for _ in range(3)] == [3, 3, 1]


def test_a_model_that_does_not_load_leaves_the_last_one(case, tmp_path):
    with Served(case, tmp_path) as served, served.predictor() as predictor:
        predictor.refresh()
        served.release(4, b"1234")
        with pytest.raises(DeviceError, match="weights do not fit"):
            predictor.refresh()
        assert predictor.predict(case.examples).round == 3


def test_a_damaged_cache_is_filled_again(case, tmp_path):
    with Served(case, tmp_path) as served:
        for _ in range(2):
            with served.predictor() as predictor:
                np.testing.assert_allclose(predictor.predict(case.examples).values, case.values, atol=1e-5)
                predictor.refresh()
            for path in tmp_path.glob("models/*/*"):
                if not path.suffix:
                    path.write_bytes(bytes(path.stat().st_size))


def test_a_cache_that_was_removed_is_whole_again_after_the_next_model(case, tmp_path):
    with Served(case, tmp_path) as served, served.predictor() as predictor:
        predictor.refresh()
        shutil.rmtree(tmp_path / "models")
        served.release(4, bytes(len(case.weights)))
        predictor.refresh()
    with served.predictor() as predictor:
        assert predictor.round == 4


def test_it_says_why_it_cannot_predict(case, tmp_path):
    with Served(case, tmp_path) as served:
        with pytest.raises(DeviceError, match="no model yet: the server has no model of this task"):
            Predictor(served.url, "other", device_id="one").predict(case.examples)
        with pytest.raises(DeviceError, match="'sex'"):
            served.predictor().predict({"age": [1]})
    with pytest.raises(DeviceError, match="no model yet: the server cannot be reached"):
        served.predictor(state_dir=tmp_path / "new").predict(case.examples)


def test_dropping_a_predictor_ends_its_thread(case, tmp_path):
    with Served(case, tmp_path) as served:
        before = set(threading.enumerate())
        predictor = served.predictor()
        (thread,) = (each for each in set(threading.enumerate()) - before if "follow" in each.name)
        del predictor
        thread.join(60)
        assert not thread.is_alive()


def test_each_output_says_how_its_classes_are_read(tmp_path):
    x = tf.keras.Input([4, 2], name="x")
    flat = layers.Flatten()(x)
    heads = {
        "amount": (layers.Dense(1, "sigmoid"), "mse", "values"),
        "flag": (layers.Dense(1), tf.keras.losses.BinaryCrossentropy(from_logits=True), "logit"),
        "kind": (layers.Dense(3, "softmax"), "categorical_crossentropy", "probabilities"),
        "spare": (layers.Dense(2), None, "values"),
        "steps": (layers.Dense(3), tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True), "logits"),
        "tags": (layers.Dense(3), tf.keras.losses.BinaryCrossentropy(from_logits=True), "values"),
    }
    model = tf.keras.Model(
        x, {name: head(x if name == "steps" else flat) for name, (head, *_) in heads.items()}
    )
    model.compile(loss={name: loss for name, (_, loss, _) in heads.items()})
    spec = builds.make_spec(more="mode: TRAINING_ONLY")
    spec.ClearField("model")
    spec.federated_learning.learning_process.ClearField("metrics")
    folder = builds.build(tmp_path / "bundle", spec, model, targets=["litert"]).path / "litert/prediction"
    manifest = PredictionManifest.from_json((folder / "program.json").read_bytes())
    assert {each.name: each.gives for each in manifest.outputs} == {n: each[2] for n, each in heads.items()}
    assert [each.name for each in manifest.features] == ["x"]

    weights = b"".join(each.numpy().tobytes() for each in model.trainable_weights)
    rows = np.random.default_rng(0).normal(size=(5, 4, 2))
    with Served(
        types.SimpleNamespace(population_name="test", folder=folder, weights=weights), tmp_path
    ) as served:
        found = served.predictor().predict({"x": rows}).outputs
    for name, expected in model(rows).items():
        np.testing.assert_allclose(found[name].values, expected, atol=1e-5)
    np.testing.assert_allclose(
        found["flag"].probabilities[:, 1:], tf.sigmoid(found["flag"].values), atol=1e-6
    )
    assert found["steps"].class_indices.shape == (5, 4)
    assert found["tags"].probabilities is found["kind"].class_names is None


def test_a_program_that_is_wrong_is_left_out_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(target, "output_values", lambda *given: [y + 1 for y in output_values(*given)])
    bundle = builds.build(tmp_path, builds.make_spec(more="mode: TRAINING_ONLY"), targets=["litert"])
    assert [path.name for path in (bundle.path / "litert").iterdir()] == ["training"]
    assert any("devices get no program that predicts" in each.message for each in bundle.report.diagnostics)
