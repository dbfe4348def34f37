"""In every runtime, a device program gives the round graph's upload, and an error where it cannot."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from task_builder import DeviceError, load_bundle
from task_builder.compiler.litert import tflite
from task_builder.spec.catalog import LOSS_NAMES, OPTIMIZERS
from tests import builds, padded
from tests.litert.test_models import MODELS, layers, stack
from tests.targets.litert.programs import Case

pytestmark = pytest.mark.slow
TRAINING = "mode: TRAINING_ONLY"
LOOSE = "clip_norm: 100"  # So that the whole update is compared.
_CAP = "policies { dataset_policy { max_training_batches_per_client: 5 } }"
_AUC = 'metrics { name: "auc-pr" parameter: "class_id=0" } metrics { name: "recall" parameter: "top_k=2" }'
RECIPES = {
    **{
        name: {"process": f"client_optimizer: {name} client_epochs: 2", "more": TRAINING}
        for name in OPTIMIZERS
    },
    **{name: {"mechanism": name, "more": TRAINING} for name in builds.MECHANISMS[1:]},
    "momentum, three epochs and a cap": {"process": "client_momentum: 0.9 client_epochs: 3", "more": _CAP},
    "FED_SGD with a cap": {"process": "type: FED_SGD", "more": _CAP},
    "FED_PROX": {"process": "type: FED_PROX proximal_strength: 0.5 client_epochs: 2"},
    "exact areas": {"process": _AUC},
    "noised areas": {"process": _AUC, "privacy": "metrics_share: 0.1"},
    "no metrics": {"privacy": "release_only_noised_values: true", "more": TRAINING},
}


def _frozen_base():
    base = tf.keras.Sequential([layers.Conv2D(4, 3), layers.BatchNormalization(), layers.ReLU(6)])
    base.trainable = False
    return stack([6, 6, 1], base)


def _named_inputs():
    inputs = {"flag": tf.keras.Input([1], dtype="bool"), "pixels": tf.keras.Input([4], dtype="uint8")}
    joined = layers.Concatenate()([tf.cast(each, tf.float32) for each in inputs.values()])
    return tf.keras.Model(inputs, layers.Dense(3)(joined))


FAMILIES = {name: make for name, make in MODELS.items() if name != "hashing"}
FAMILIES |= {"frozen base": _frozen_base, "named inputs": _named_inputs}
OTHERS = {
    "linear": builds.linear_model,
    "three million": lambda: builds.linear_model(3000, 1000),
    "dropout": lambda: stack(
        [1], layers.Dense(4000, use_bias=False, kernel_initializer="ones"), layers.Dropout(0.25)
    ),
    "gaussian noise": lambda: stack([4000], layers.GaussianNoise(2)),
}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    @functools.cache
    def build(model="linear", loss=None, **settings):
        builds.seed_weights()
        spec = builds.make_spec(**settings)
        if loss == "ctc":
            source = tf.keras.Sequential([layers.Input([5, 4]), layers.Dense(3)])
            spec.model.label_shape.append(2)
        elif loss:
            source = stack([4], activation="softmax" if "categorical" in loss else "sigmoid")
        else:
            source = (FAMILIES | OTHERS)[model]()
        if loss:
            spec.model.loss = loss
            spec.model.ClearField("from_logits")
            del spec.federated_learning.learning_process.metrics[:]
        if model == "named inputs":
            spec.label_name = "label"
        bundle = builds.build(tmp_path_factory.mktemp("bundle"), spec, source, targets=["litert"])
        assert not [each.message for each in bundle.report.diagnostics if each.field == "model"]
        return bundle

    return build


def cases(bundle):
    return _cases_in(bundle.path)


@functools.cache
def _cases_in(folder):
    """The runtimes share them, and so the round's sessions."""
    bundle = load_bundle(folder)
    return [Case(bundle, phase) for phase in ("training", "evaluation") if bundle.has("litert", phase)]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_of_models(build, runtime, family):
    for case in cases(build(family, privacy=LOOSE)):
        model = tflite.unpack((case.folder / "program.tflite").read_bytes())
        assert not any(code.customCode for code in model.operatorCodes)
        assert np.abs(case.assert_agrees(runtime, 2 * builds.BATCH + 1)).max() > 1e-3
        assert not case.assert_agrees(runtime, 0).any()


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_algorithm_optimizer_and_mechanism(build, runtime, recipe):
    for case in cases(build(**RECIPES[recipe])):
        for count in (0, 1, builds.BATCH, 7, 30):
            case.assert_agrees(runtime, count)


@pytest.mark.parametrize("loss", LOSS_NAMES)
def test_every_loss(build, runtime, loss):
    (case,) = cases(build(loss=loss, privacy=LOOSE, more=TRAINING))
    assert case.update(case.assert_agrees(runtime, 7)).any()


def test_padding_weights_and_several_outputs(runtime):
    for case in cases(padded.bundle("two outputs")):
        examples = padded.examples(9)
        upload = runtime.run(case.folder, case.broadcast, examples)
        np.testing.assert_allclose(upload, case.expected(examples), rtol=1e-5, atol=1e-5)
        with pytest.raises(
            DeviceError, match=r"has -99 in the feature .next., which takes whole numbers from 0 to 5"
        ):
            runtime.run(case.folder, case.broadcast, examples | {"next": 0 * examples["next"] - 99})
        with pytest.raises(DeviceError, match=r"has -1(.0)? in the feature .w."):
            runtime.run(case.folder, case.broadcast, examples | {"w": np.full(9, -1.0)})


def test_a_zero_update_is_sent_as_zeros(build, runtime):
    case = Case(build(loss="mean_squared_error", privacy=LOOSE, more=TRAINING))
    broadcast = np.where(np.arange(case.broadcast.size) < 15, np.float32(0), case.broadcast)  # It predicts ½.
    examples = {"x": np.ones((5, 4)), "y": np.full((5, 3), 0.5)}
    upload = runtime.run(case.folder, broadcast, examples)
    assert (
        not case.update(upload).any()
        and case.manifest.upload.unpack(upload)["upload/metrics/num_examples"] == 5
    )


@pytest.mark.parametrize("model", ["linear", "three million"])
def test_whatever_the_state_finish_keeps_within_the_clip_norm(build, runtime, model):
    case = Case(build(model, more=TRAINING))
    ticket = np.ones(1, np.int32)
    state = runtime.call(case.folder, "begin", {"broadcast": case.broadcast, "ticket": ticket})["next_state"]
    size = case.broadcast.size - 1
    np.testing.assert_array_equal(state[:size], case.broadcast[:size])  # The weights come first.

    def norm_after(change):
        changed = np.concatenate([state[:size] + change, state[size:]], dtype=np.float32)
        inputs = {"broadcast": case.broadcast, "state": changed, "ticket": ticket}
        upload = runtime.call(case.folder, "finish", inputs)["upload"]
        assert np.isfinite(upload).all()
        return np.linalg.norm(case.update(upload))

    step = 1e6 * builds.CLIP / np.sqrt(size)
    for huge in (np.full(size, step), np.random.default_rng(0).normal(0, step, size)):
        assert builds.CLIP * (1 - 1e-4) < norm_after(huge) <= builds.CLIP
    for wild, place in [(np.nan, 0), (np.nan, size - 1), (np.inf, size // 2), (-np.inf, 1), (3e38, size - 1)]:
        assert norm_after(np.where(np.arange(size) == place, wild, step)) == 0


def test_dropout_keeps_its_share_and_differs_in_each_run(build, runtime):
    case = Case(build("dropout", privacy=LOOSE, more=TRAINING))
    example = {"x": np.full((1, 1), 1e-3), "y": np.zeros((1, 1), int)}
    kept = [case.update(runtime.run(case.folder, case.broadcast, example))[4000:-3:3] != 0 for _ in range(2)]
    assert np.mean(kept) == pytest.approx(0.75, abs=0.03)
    assert np.mean(kept[0] & kept[1]) == pytest.approx(0.75**2, abs=0.045)


def test_a_layer_s_gaussian_noise_is_gaussian(build, runtime):
    case = Case(build("gaussian noise", process="type: FED_SGD", privacy="clip_norm: 1e6", more=TRAINING))
    broadcast = np.concatenate([0 * case.broadcast[:-1], case.broadcast[-1:]])
    update = case.update(
        runtime.run(case.folder, broadcast, {"x": np.zeros((1, 4000)), "y": np.zeros(1, int)})
    )
    noise = update[:-3:3] / update[-3]
    assert (noise.mean(), noise.std(), np.mean(abs(noise) < 2)) == pytest.approx((0, 2, 0.683), abs=0.18)


X, Y = np.zeros((5, builds.FEATURES)), np.zeros((5, 1), int)


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        (
            {"x": X, "y": np.array([0, 1, 2, 3, 0])},
            "example 3 has 3 in the feature .y., which takes whole numbers from 0 to 2",
        ),
        ({"x": X, "y": Y - 1}, "example 0 has -1"),
        ({"x": X, "y": Y + 0.5}, "example 0 has 0.5"),
        ({"x": X, "y": Y + 2**32}, "example 0 has 4294967296"),
        ({"x": X + np.nan, "y": Y}, "example 0 has (nan|NaN) in the feature .x."),
        ({"x": X + 1e39, "y": Y}, "example 0 has 1e.39"),
        ({"x": X[:, :4], "y": Y}, "the feature .x.*must have shape"),
        ({"x": X, "y": Y[:4]}, "one row for each example"),
        ({"x": X, "label": Y}, "lack the feature .y."),
    ],
)
def test_a_bad_example_is_an_error(build, runtime, examples, message):
    case = Case(build("linear", more=TRAINING))
    with pytest.raises(DeviceError, match=message):
        runtime.run(case.folder, case.broadcast, examples)


def test_so_is_another_task_s_broadcast(build, runtime):
    case = Case(build("linear", more=TRAINING))
    with pytest.raises(DeviceError, match="the broadcast has"):
        runtime.run(case.folder, case.broadcast[1:], {"x": X, "y": Y})


@pytest.mark.parametrize("phase", ["training", "evaluation"])
@pytest.mark.parametrize("wrong", [4, -1])
def test_a_kernel_that_fails_is_an_error(build, runtime, phase, wrong):
    case = Case(build("embedding", privacy=LOOSE), phase)
    examples = case.examples(6)
    examples["x"][5, 2] = wrong  # In the second step, after one that went well.
    with pytest.raises(DeviceError, match="the program's step"):
        runtime.run(case.folder, case.broadcast, examples)
