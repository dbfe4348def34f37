"""A task that only evaluates adds the noise that its report states, wherever it runs."""

import stat

import numpy as np
import pytest

import task_builder
from task_builder.bundle.contents import initial_weights, read_round
from task_builder.runtime.round.checkpoints import encode_checkpoint
from task_builder.runtime.round.runner import Program, Runner
from task_builder.targets.odp.server_graph import with_constant_state
from task_builder.targets.odp.upload.artifacts import read_artifacts
from tests import builds
from tests.local import runs
from tests.odp_server import OdpTask

DRAWS = 100


def build(folder, *, describes_training=False, use_daf=False):
    spec = builds.make_spec(privacy="metrics_share: 0.1", more=f"mode: EVAL_ONLY use_daf: {use_daf}")
    if not describes_training:
        spec.ClearField("differential_privacy")
    return builds.build(folder, spec, targets=["tff", "odp"])


def assert_noised_as_reported(participants, bundle):
    metrics = bundle.report.privacy.metrics
    stddev = metrics.bound * metrics.evaluation_noise_multiplier
    assert bundle.report.privacy.epsilon == pytest.approx(10, rel=1e-4)
    # Five standard errors of each estimate.
    assert np.mean(participants) == pytest.approx(3, abs=5 * stddev / DRAWS**0.5)
    assert np.std(participants) == pytest.approx(stddev, rel=5 / (2 * DRAWS) ** 0.5)


@pytest.mark.parametrize(("describes_training", "use_daf"), [(False, False), (True, True)])
def test_on_odp_it_noises_a_checkpoint_that_has_only_weights(tmp_path, describes_training, use_daf):
    bundle = build(tmp_path / "bundle", describes_training=describes_training, use_daf=use_daf)
    task, checkpoint = (
        OdpTask(bundle.path / "odp/evaluation", tmp_path),
        encode_checkpoint(initial_weights(bundle)),
    )
    schema, broadcast = read_round(bundle, "evaluation").schema, task.broadcast(checkpoint)
    updates = [
        task.run_device(broadcast, builds.to_examples(schema, client)) for client in builds.make_clients()
    ]
    found = [task.apply(checkpoint, updates, flat=True)[1] for _ in range(DRAWS)]
    assert not any("num_examples" in name for name in found[0])
    assert_noised_as_reported([each["server/eval/participants"] for each in found], bundle)


def test_its_plan_has_a_secret_of_its_own_and_a_rebuild_is_still_the_same_upload(tmp_path):
    bundles = [build(tmp_path / name) for name in "ab"]
    first, second = (bundle.path / "odp/evaluation/plan.pb" for bundle in bundles)
    assert first.read_bytes() != second.read_bytes() and stat.S_IMODE(first.stat().st_mode) == 0o600
    assert len({read_artifacts(bundle).fingerprint for bundle in bundles}) == 1


def test_two_checkpoints_get_other_noise_even_from_the_same_fresh_words(tmp_path):
    bundle = builds.build(
        tmp_path / "bundle", builds.make_spec(privacy="noise_multiplier: 1 metrics_share: 0.1")
    )
    round_, weights = read_round(bundle, "evaluation").self_drawing(), initial_weights(bundle)
    with Runner(round_) as runner:
        result = with_constant_state(round_, runner.initialize(weights)).result
    sums = {port.name: np.ones(port.fixed_shape) for port in round_.client.outputs}
    moved = {name: weight + 1 for name, weight in weights.items()}
    program = Program(result)
    one, again, other = (
        program.run(w | sums, seed=[1])["metric/eval/participants"] for w in (weights, weights, moved)
    )
    assert one == again != other


def test_the_simulator_gives_it_that_noise(tmp_path):
    spec = builds.make_spec(
        more=f"mode: EVAL_ONLY policies {{ model_release_policy {{ num_max_training_rounds: {DRAWS} }} }}"
    )
    spec.ClearField("differential_privacy")
    bundle = builds.build(tmp_path / "bundle", spec, targets=["tff"])
    data = runs.write_clients(tmp_path / "clients.npz", builds.make_clients())
    options = task_builder.SimulationOptions(seed=1, rounds=DRAWS, run_dir=tmp_path / "run")
    curves = task_builder.simulate(bundle, data, options).metrics
    assert_noised_as_reported([value for _, value in curves["eval/participants"]], bundle)
