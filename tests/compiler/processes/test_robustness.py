"""No device moves the sum by more than the clip norm, whatever its data."""

import numpy as np
import pytest

from task_builder.bundle.contents import initial_weights, read_round
from task_builder.compiler.processes import packing
from task_builder.privacy.mechanisms import FIRST_TREE_ROUNDS
from task_builder.privacy.plan import LEAST_CLIP_NORM
from task_builder.runtime.round.checkpoints import decode_checkpoint, encode_checkpoint
from task_builder.runtime.round.runner import Runner
from tests import builds
from tests.builds import CLIP
from tests.numpy_rounds import flat
from tests.odp_server import OdpTask, weights_in

pytestmark = pytest.mark.slow
TRAINING = "mode: TRAINING_ONLY"


def update_norm(uploads):
    return np.linalg.norm(flat([value for name, value in uploads.items() if "model_update" in name]))


@pytest.fixture(scope="module", params=builds.MECHANISMS)
def bundle(request, tmp_path_factory):
    return builds.build(tmp_path_factory.mktemp("bundle"), builds.make_spec(request.param, more=TRAINING))


@pytest.mark.parametrize("scale", [0, 1e6, 1e25, np.inf, np.nan])
def test_wild_examples_on_a_phone(bundle, scale, tmp_path):
    task = OdpTask(bundle.path / "odp" / "training", tmp_path)
    x, y = builds.make_clients()[1]
    examples = builds.to_examples(read_round(bundle, "training").schema, (x * 0 + 1, y))
    with np.errstate(all="ignore"):
        wild = [e.replace(np.float32(1).tobytes(), np.float32(scale * CLIP).tobytes()) for e in examples]
    state, metrics = task.run_round(task.checkpoint, [wild, []])
    moved = flat(weights_in(state)) - flat(weights_in(task.checkpoint))
    assert np.linalg.norm(moved) * builds.GOAL / builds.SERVER_RATE <= CLIP * (1 + 1e-5)
    assert np.isfinite(list(metrics.values())).all()
    if not scale <= 1e6:
        assert metrics["server/aggregator/zeroed_updates"] == 1
    if scale > 1e6:  # Not for NaN, which TFLite's dense layer turns into a finite output.
        assert metrics["server/client_work/train/non_finite_devices"] == 1


@pytest.mark.parametrize(
    ("norm", "for_a_tree", "for_others"), [(0, 0, 0), (10, 1, 1), (1e6, 0, 1), (np.nan, 0, 0)]
)
def test_updates_are_clipped_or_zeroed(bundle, norm, for_a_tree, for_others):
    weights = initial_weights(bundle)
    size = sum(weight.size for weight in weights.values())
    with Runner(read_round(bundle, "training")) as runner:
        broadcast = runner.broadcast(runner.initialize(weights))
        uploads = runner.protect(broadcast, [np.full(size, norm * CLIP / np.sqrt(size))])
    expected = for_a_tree if "TREE" in bundle.report.privacy.mechanism.type else for_others
    assert update_norm(uploads) == pytest.approx(expected * builds.CLIPPED, rel=1e-6)


def test_nan_from_a_faulty_device_leaves_the_weights_alone(bundle, tmp_path):
    task = OdpTask(bundle.path / "odp" / "training", tmp_path)
    honest = task.run_device(task.broadcast(task.checkpoint), [])
    faulty = encode_checkpoint(
        {name: value * np.float32("nan") for name, value in decode_checkpoint(honest).items()}
    )
    state, _ = task.apply(task.checkpoint, [honest, faulty])
    np.testing.assert_array_equal(flat(weights_in(state)), flat(weights_in(task.checkpoint)))


def test_a_phone_clips_millions_of_equal_numbers_exactly(tmp_path):
    """Adding up squares one by one in float32 would find too small a norm, and let too much through."""
    features = packing.MAX_VECTOR_SIZE // 1000 + 400
    spec = builds.make_spec(more=TRAINING)
    model = builds.linear_model(features, 1000)
    model.set_weights([0 * weight for weight in model.get_weights()])
    bundle = builds.build(tmp_path / "bundle", spec, model)
    task = OdpTask(bundle.path / "odp" / "training", tmp_path)
    client = (np.full((1, features), 0.7, np.float32), np.zeros((1, 1), np.int64))
    examples = builds.to_examples(read_round(bundle, "training").schema, client)
    uploads = decode_checkpoint(task.run_device(task.broadcast(task.checkpoint), examples))
    assert sum("model_update" in name for name in uploads) == 2
    assert update_norm(uploads) == pytest.approx(builds.CLIPPED, rel=1e-5)


@pytest.mark.parametrize(
    ("mechanism", "rounds"), [("ADAPTIVE_GAUSSIAN", 12), ("ADAPTIVE_TREE", FIRST_TREE_ROUNDS)]
)
def test_tiny_updates_cannot_shrink_an_adaptive_clip_until_it_fails(mechanism, rounds, tmp_path):
    spec = builds.make_spec(mechanism, privacy=f"init_clip_norm: {2 * LEAST_CLIP_NORM}", more=TRAINING)
    bundle = builds.build(tmp_path / "bundle", spec, targets=["tff"])
    weights = initial_weights(bundle)
    size = sum(weight.size for weight in weights.values())
    with Runner(read_round(bundle, "training")) as runner:
        state = runner.initialize(weights, (0,))
        idle = runner.add_up([runner.protect(runner.broadcast(state), [np.full(size, 1e-15)])] * builds.GOAL)
        for index in range(rounds):
            state, _ = runner.finish(state, idle, (index,))
        uploads = runner.protect(runner.broadcast(state), [np.full(size, 10 * LEAST_CLIP_NORM)])
    assert update_norm(uploads) / LEAST_CLIP_NORM == pytest.approx(builds.CLIPPED / CLIP, rel=1e-5)


@pytest.mark.parametrize("mechanism", ["ADAPTIVE_GAUSSIAN", "ADAPTIVE_TREE"])
def test_a_device_without_examples_sends_a_count_of_zero(mechanism, tmp_path):
    bundle = builds.build(tmp_path / "bundle", builds.make_spec(mechanism, more=TRAINING))
    task, schema = OdpTask(bundle.path / "odp" / "training", tmp_path), read_round(bundle, "training").schema
    broadcast = task.broadcast(task.checkpoint)
    empty, *others = (
        decode_checkpoint(task.run_device(broadcast, examples))
        for examples in ([], *(builds.to_examples(schema, client) for client in builds.make_clients()))
    )
    assert not any(np.any(value) for value in empty.values())
    assert {float(each["upload/quantile_estimator_state"]) for each in others} == {-0.5, 0.5}
