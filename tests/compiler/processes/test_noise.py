"""The noise that the emitted artifacts add is the noise that the report states."""

import dataclasses

import numpy as np
import pytest
import scipy.linalg

from task_builder.bundle.contents import initial_weights, read_round
from task_builder.compiler import phases
from task_builder.compiler.processes import queries
from task_builder.compiler.verify.verifier import verify
from task_builder.runtime.round.checkpoints import decode_checkpoint
from task_builder.runtime.round.runner import Runner
from tests import builds
from tests.numpy_rounds import flat
from tests.odp_server import OdpTask, weights_in

pytestmark = pytest.mark.slow
ROUNDS, GOAL = 8, 40
# With 30,100 weights, a standard deviation is measured to 0.4%, so 3% is seven standard errors.
WIDE = {"features": 300, "classes": 100}


def build_noisy(folder, mechanism, rounds=ROUNDS, use_daf=False):
    spec = builds.make_spec(
        mechanism,
        process=f"server_learning_rate: 1 runtime_config {{ report_goal: {GOAL} }}",
        privacy="noise_multiplier: 2",
        more=f"""mode: TRAINING_ONLY use_daf: {use_daf} policies {{
            min_separation_policy {{ minimum_separation: 3 }}
            model_release_policy {{ num_max_training_rounds: {rounds} }} }}""",
    )
    return builds.build(folder, spec, builds.linear_model(**WIDE))


def tree_covariance(length):
    """Of the prefix sums' noise. Each binary digit adds Honaker's estimate of a node, made from its whole subtree."""

    def nodes(count):
        return [
            (height, (count >> height) - 1) for height in range(count.bit_length()) if count >> height & 1
        ]

    def between(one, other):
        (low, low_index), (high, high_index) = sorted([one, other])
        is_under = low_index >> (high - low) == high_index
        return is_under * 0.5 ** (high - low) / (2 - 0.5**high)

    counts = range(1, length + 1)
    return np.array(
        [[sum(between(m, n) for m in nodes(a) for n in nodes(b)) for b in counts] for a in counts]
    )


def implied_covariance(privacy):
    """Of the rounds' noise on the mean update, from the report's figures alone."""
    rounds, mechanism = privacy.participation.rounds, privacy.mechanism
    covariance = np.eye(rounds)
    if mechanism.blt_decays:
        later = np.array(mechanism.blt_scales) @ np.power.outer(mechanism.blt_decays, np.arange(rounds - 1))
        inverse = np.linalg.inv(np.tril(scipy.linalg.toeplitz([1, *later])))
        covariance = inverse @ inverse.T
    elif mechanism.band_coefficients:
        column = np.pad(mechanism.band_coefficients, (0, rounds))[:rounds]
        inverse = np.linalg.inv(np.tril(scipy.linalg.toeplitz(column)))
        covariance = inverse @ inverse.T
    elif mechanism.tree_rounds:
        differences = [np.eye(length) - np.eye(length, k=-1) for length in mechanism.tree_rounds]
        covariance = scipy.linalg.block_diag(*(d @ tree_covariance(len(d)) @ d.T for d in differences))
    return covariance * privacy.noise.mean_update_stddev**2


def clip_in(values):
    """The clip norm among what is broadcast. An adaptive clip also sends its estimate, and the count's clip."""
    (name,) = (n for n in values if "global_model_weights" not in n and "quantile_estimator" not in n)
    return float(values[name])


def noise_from_plan(bundle, scratch, rounds=ROUNDS):
    """A row for each round, at the initial clip norm. The devices have no examples, so their updates are zero."""
    task = OdpTask(bundle.path / "odp" / "training", scratch)
    state, rows = task.checkpoint, []
    for _ in range(rounds):
        before, clip = flat(weights_in(state)), clip_in(decode_checkpoint(task.broadcast(state)))
        state, _ = task.run_round(state, [[], []])
        rows.append((flat(weights_in(state)) - before) * builds.CLIP / clip)
    return np.array(rows)


def assert_noise_is_as_reported(noise, privacy):
    covariance = implied_covariance(privacy)
    totals = np.tri(len(noise))
    np.testing.assert_allclose(noise.std(axis=1), np.sqrt(np.diag(covariance)), rtol=0.03)
    prefix_sums = (totals @ noise).std(axis=1)
    np.testing.assert_allclose(prefix_sums, np.sqrt(np.diag(totals @ covariance @ totals.T)), rtol=0.03)
    figures = privacy.noise
    assert noise[0].std() == pytest.approx(figures.first_round_stddev, rel=0.03)
    assert noise.std(axis=1).max() == pytest.approx(figures.largest_round_stddev, rel=0.03)
    assert prefix_sums.max() == pytest.approx(figures.largest_prefix_sum_stddev, rel=0.03)
    assert prefix_sums[-1] == pytest.approx(figures.model_stddev, rel=0.03)


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    return {name: build_noisy(tmp_path_factory.mktemp("noisy"), name) for name in builds.MECHANISMS}


@pytest.fixture(scope="module")
def drawn(bundles, tmp_path_factory):
    """Each bundle's noise, in its accounted rounds and beyond them."""
    return {
        name: noise_from_plan(bundle, tmp_path_factory.mktemp("rounds"), 2 * ROUNDS + 1)
        for name, bundle in bundles.items()
    }


@pytest.mark.parametrize("mechanism", builds.MECHANISMS)
def test_noise_per_round_and_per_prefix_sum(bundles, drawn, mechanism):
    assert_noise_is_as_reported(drawn[mechanism][:ROUNDS], bundles[mechanism].report.privacy)


@pytest.mark.parametrize("mechanism", builds.MECHANISMS)
def test_halved_noise_fails_that_test(mechanism, tmp_path, monkeypatch):
    def halved(plan, specs):
        plan = dataclasses.replace(plan, update_noise_multiplier=plan.update_noise_multiplier / 2)
        return queries.mean_query(plan, specs)

    monkeypatch.setattr("task_builder.compiler.processes.aggregator.mean_query", halved)
    monkeypatch.setattr(
        phases, "verify", lambda lowered, *_, **__: verify(lowered)
    )  # It would stop the build.
    bundle = build_noisy(tmp_path / "bundle", mechanism, use_daf=True)
    noise = noise_from_plan(bundle, tmp_path)
    with pytest.raises(AssertionError):
        assert_noise_is_as_reported(noise, bundle.report.privacy)
    assert_noise_is_as_reported(2 * noise, bundle.report.privacy)


def test_adaptive_tree_restarts_as_reported_and_then_takes_up_the_new_clip(tmp_path):
    bundle = build_noisy(tmp_path, "ADAPTIVE_TREE", rounds=134)
    rows, clips = [], []
    with Runner(read_round(bundle, "training")) as runner:
        weights = initial_weights(bundle)
        state = runner.initialize(weights)
        for _ in range(134):
            broadcast = runner.broadcast(state)
            clips.append(clip_in(broadcast))
            sums = runner.add_up([])
            sums["upload/quantile_estimator_state"] += GOAL / 20  # More than half are unclipped.
            # Starting each round from zero keeps float32 from blurring the noise.
            state, _ = runner.finish(state | {name: 0 * value for name, value in weights.items()}, sums)
            rows.append(flat([state[name] for name in weights]) * builds.CLIP / clips[-1])
    assert len(set(clips[:128])) == len(set(clips[128:])) == 1
    assert clips[128] < 0.9 * clips[0]
    assert_noise_is_as_reported(np.array(rows), bundle.report.privacy)


@pytest.mark.parametrize("mechanism", builds.MECHANISMS)
def test_rounds_past_the_accounted_number_draw_new_noise(bundles, drawn, mechanism):
    # Each round has a part that no combination of the earlier rounds explains. It is least for a tree's
    # highest nodes, where it tends to 1/√3 of a draw; noise that was used before would leave none.
    new_parts = np.diag(np.linalg.cholesky(np.cov(drawn[mechanism])))
    assert new_parts.min() > 0.5 * bundles[mechanism].report.privacy.noise.mean_update_stddev


@pytest.mark.parametrize("mechanism", builds.MECHANISMS)
def test_two_builds_differ_only_in_their_secrets(bundles, drawn, mechanism, tmp_path):
    first, second = bundles[mechanism], build_noisy(tmp_path / "again", mechanism)
    changed = {name for name, record in first.manifest.files.items() if second.manifest.files[name] != record}
    # The page lists the files' hashes.
    assert changed == {"odp/training/checkpoint.ckp", "report.html"}

    paths = [bundle.path / "odp/training/checkpoint.ckp" for bundle in (first, second)]
    assert all(path.stat().st_mode & 0o077 == 0 for path in paths)
    one, other = (decode_checkpoint(path.read_bytes()) for path in paths)
    secret = {name for name in one if name.endswith("/secret")}
    assert {name for name in one if not np.array_equal(one[name], other[name])} == secret

    noises = drawn[mechanism][:2], noise_from_plan(second, tmp_path, 2)
    assert np.abs(np.corrcoef(*noises)[:2, 2:]).max() < 0.04


@pytest.mark.parametrize(
    ("schedule", "saving"), [("", 0.08), ("server_learning_rate_schedule { decay: COSINE }", 0.13)]
)
@pytest.mark.parametrize("mechanism", ["BLT", "BANDED"])
def test_tuning_leaves_less_noise_in_the_final_model(tmp_path, mechanism, schedule, saving):
    def noise_left(tuning):
        spec = builds.make_spec(
            mechanism,
            process=f"server_momentum: 0.9 server_learning_rate: 1 {schedule}",
            privacy=f"noise_multiplier: 0 noise_tuned_for: {tuning} {'bands: 50' * (mechanism == 'BANDED')}",
            more="""mode: TRAINING_ONLY policies {
                min_separation_policy { minimum_separation: 50 }
                model_release_policy { num_max_training_rounds: 200 } }""",
        )
        bundle = builds.build(tmp_path / tuning, spec, builds.linear_model(**WIDE), targets=["tff"])
        weights = initial_weights(bundle)
        with Runner(read_round(bundle, "training")) as runner:
            state = runner.initialize(weights)
            for index in range(200):
                state, _ = runner.finish(state, runner.add_up([]), seed=[index])
        return flat([state[name] - weights[name] for name in weights]).std(), bundle.report.privacy

    (plain, untuned), (less, tuned) = noise_left("PREFIX_SUMS"), noise_left("FINAL_MODEL")
    assert tuned.epsilon == pytest.approx(untuned.epsilon, rel=1e-4)
    assert less == pytest.approx(
        next(each.final_model_stddev for each in tuned.comparison if each.chosen), rel=0.03
    )
    assert (plain, less) == pytest.approx((untuned.noise.model_stddev, tuned.noise.model_stddev), rel=0.03)
    assert less < (1 - saving) * plain
