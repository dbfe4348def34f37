"""What someone can learn from released weights, for every mechanism on every target."""

import numpy as np
import pytest

from tests import builds, released_weights
from tests.released_weights import BLANK_CLIENT, FEATURES, lattice_signal
from tests.tff_executor import kernels_from_tff

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    model = builds.linear_model(FEATURES)
    model.set_weights([0 * weight for weight in model.get_weights()])
    settings = {
        "process": "server_learning_rate: 1",
        "privacy": "noise_multiplier: 0.1",
        "more": "mode: TRAINING_ONLY",
    }
    return {
        name: builds.build(
            tmp_path_factory.mktemp(name),
            builds.make_spec(name, **settings),
            model,
            targets=["tff", "odp", "nvflare"],
        )
        for name in builds.MECHANISMS
    }


@pytest.fixture(scope="module")
def from_tff(bundles, tmp_path_factory):
    paths = {name: bundle.path for name, bundle in bundles.items()}
    return kernels_from_tff(paths, BLANK_CLIENT, tmp_path_factory.mktemp("tff"))


@pytest.mark.parametrize("mechanism", builds.MECHANISMS)
@pytest.mark.parametrize("target", ["simulator", "nvflare", "odp", "tff"])
def test_there_is_no_lattice_and_a_restored_checkpoint_gets_new_noise(
    bundles, target, mechanism, tmp_path, request
):
    bundle = bundles[mechanism]
    if target == "tff":
        first, *seconds = request.getfixturevalue("from_tff")[mechanism]
    else:
        first, *seconds = getattr(released_weights, f"from_{target}")(bundle, tmp_path)
    assert first.std() == pytest.approx(bundle.report.privacy.noise.first_round_stddev, rel=0.03)
    assert abs(lattice_signal(first, bundle.report.privacy)) < 5.5

    # Correlated noise takes back part of round 1's, in both runs alike. What is left must be each run's own.
    first = first.ravel().astype(np.float64)
    own = [second.ravel() - first * (second.ravel() @ first) / (first @ first) for second in seconds]
    assert min(np.std(own, axis=1)) > 0.5 * first.std()
    assert abs(np.corrcoef(own)[0, 1]) < 5.5 / np.sqrt(first.size)
